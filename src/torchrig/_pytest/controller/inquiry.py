"""Questions put to fresh workers apart from the run: is it a leak, and which test is to blame?"""

import re
from dataclasses import replace

from torchrig._probes import machine
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.worker_handle import Shared, WorkerHandle
from torchrig._pytest.messages import Confirm
from torchrig._records.files import printable
from torchrig._records.leaks import LeakCheck, total_by_device
from torchrig._records.run import Blame
from torchrig._schedule.attempts import is_allowed
from torchrig._schedule.blame import find_culprits
from torchrig._schedule.events import Confirmed, Run


def _allow_holders(patterns: tuple[str, ...], check: LeakCheck) -> LeakCheck:
    def allowed(holder: str) -> bool:
        steps = holder.split(" -> ")
        return is_allowed(patterns, holder, *steps, *re.split(": ", steps[0]))

    left = [each for each in check.kept if not allowed(each.holder)]
    if check.verdict != "leaked" or len(left) == len(check.kept):
        return check
    if not left:
        return replace(check, verdict="allowed")
    return replace(check, bytes=total_by_device(left), kept=left)


async def confirm_leak(shared: Shared, lane: int, first: Attempt) -> Confirmed:
    assert first.done is not None
    assert first.done.leak is not None
    test, suspicion = first.test, first.done.leak
    phases = {report.when: report.outcome for report in first.reports}
    worker = WorkerHandle(shared, lane, repeats=True)
    # Repeats multiply a leak on purpose, so the test's own cap does not apply.
    roomy = test._replace(max_memory=max(test.max_memory, machine.usable_memory() // 2))
    attempt = await worker.attempt(roomy, [Confirm(test.address, test.leaks, (*phases.values(),))])
    if attempt.done is not None:
        await worker.tear_down(None)
    await worker.retire()
    if attempt.done is None or (check := attempt.done.leak) is None:
        why = attempt.ending.headline("a repeat") if attempt.ending else "not collected"
        return Confirmed(replace(suspicion, reason=why))
    if check.verdict == "not-confirmed":
        return Confirmed(replace(suspicion, reason=check.reason), attempt.done.fails_alone)
    return Confirmed(_allow_holders(shared.settings.allow_leak, check))


async def blame(shared: Shared, lane: int, victim: int, earlier: list[int]) -> Blame:
    async def fails_after(indices: list[int]) -> bool:
        worker = WorkerHandle(shared, lane, repeats=True)
        tests = [shared.dispatcher.tests[index] for index in (*indices, victim)]
        for test, upcoming in zip(
            tests, [*(each.address for each in tests[1:]), None], strict=True
        ):
            order = Run(test.address, upcoming, test.max_memory, unseen=True)
            if not (attempt := await worker.attempt(test, [order])).judge().done:
                break
        await worker.retire()
        return attempt.test is tests[-1] and attempt.failed

    verdict, culprits = await find_culprits(earlier, fails_after)
    chain = [shared.dispatcher.tests[index] for index in (*culprits, victim)]
    return Blame(
        verdict=verdict,
        culprits=[printable(test.id) for test in chain[:-1]],
        command=printable(shared.replay.command.for_sequence(chain)) if culprits else "",
    )
