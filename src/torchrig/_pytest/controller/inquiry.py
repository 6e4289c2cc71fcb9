"""Questions put to fresh workers on the side: is it a leak, and which test is to blame?"""

import re
from dataclasses import replace
from fnmatch import fnmatchcase

from torchrig._probes import machine
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.worker_handle import Seat, Shared
from torchrig._pytest.messages import Confirm, Run, Test
from torchrig._records.files import printable
from torchrig._records.leaks import LeakCheck, total_by_device
from torchrig._records.run import Blame
from torchrig._report import evidence
from torchrig._schedule.blame import find_culprits


def _matches(patterns: tuple[str, ...], *texts: str) -> bool:
    # Ids and chains are full of brackets, so only * and ? are special.
    literal = [pattern.replace("[", "[[]") for pattern in patterns]
    return any(fnmatchcase(text, pattern) for pattern in literal for text in texts)


def allows_test(patterns: tuple[str, ...], test: Test) -> bool:
    return _matches(patterns, test.id, test.id.partition("[")[0])


def _allow_holders(patterns: tuple[str, ...], check: LeakCheck) -> LeakCheck:
    def allowed(holder: str) -> bool:
        steps = holder.split(" -> ")
        return _matches(patterns, holder, *steps, *re.split(": ", steps[0]))

    left = [each for each in check.kept if not allowed(each.holder)]
    if check.verdict != "leaked" or len(left) == len(check.kept):
        return check
    if not left:
        return replace(check, verdict="allowed")
    return replace(check, bytes=total_by_device(left), kept=left)


async def confirm_leak(
    shared: Shared, lane: int, first: Attempt, suspicion: LeakCheck
) -> LeakCheck:
    test = first.test
    phases = {report.when: report.outcome for report in first.reports}
    seat = Seat(shared, lane, follows_others=True)
    # Repeats multiply a leak on purpose, so the test's own cap does not apply.
    roomy = replace(test, max_memory=max(test.max_memory, machine.usable_memory() // 2))
    attempt = await seat.attempt(
        roomy, Confirm(test.address, test.leaks, tuple(phases.values())), kept_for=test
    )
    await seat.retire()
    if attempt.done is None or attempt.done.leak is None:
        why = evidence.headline(attempt.ending, "a repeat") if attempt.ending else "not collected"
        return replace(suspicion, reason=why)
    check = attempt.done.leak
    if check.verdict == "not-confirmed":
        return replace(suspicion, reason=check.reason)
    return _allow_holders(shared.settings.allow_leak, check)


async def blame(shared: Shared, lane: int, victim: int, earlier: list[int]) -> Blame:
    async def fails_after(indices: list[int]) -> bool:
        seat = Seat(shared, lane, follows_others=True)
        tests = [shared.tests[index] for index in (*indices, victim)]
        attempt: Attempt | None = None
        for test, upcoming in zip(tests, [*tests[1:], None], strict=True):
            order = Run(test.address, upcoming and upcoming.address, test.max_memory, unseen=True)  # type: ignore[arg-type]
            attempt = await seat.attempt(test, order, kept_for=upcoming)
            attempt.judge()
            if attempt.done is None:
                break
        await seat.retire()
        return attempt is not None and attempt.test is tests[-1] and attempt.failed

    verdict, culprits = await find_culprits(earlier, fails_after)
    chain = [shared.tests[index] for index in (*culprits, victim)]
    return Blame(
        verdict=verdict,
        culprits=[printable(test.id) for test in chain[:-1]],
        command=printable(shared.replay.command.for_sequence(chain)) if culprits else "",
    )
