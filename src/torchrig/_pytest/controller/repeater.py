"""Confirming a suspected leak, by repeating its test in another worker."""

import re
from dataclasses import replace

from torchrig._probes import machine
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.worker_handle import Shared, WorkerHandle
from torchrig._pytest.messages import Confirm
from torchrig._records.leaks import LeakCheck, total_by_device
from torchrig._records.status import StartMethod
from torchrig._schedule import attempts
from torchrig._schedule.events import Confirmed


def _allow_holders(patterns: tuple[str, ...], check: LeakCheck) -> LeakCheck:
    def allowed(holder: str) -> bool:
        steps = holder.split(" -> ")
        return attempts.is_allowed(patterns, holder, *steps, *re.split(": ", steps[0]))

    left = [each for each in check.kept if not allowed(each.holder)]
    if check.verdict != "leaked" or len(left) == len(check.kept):
        return check
    if not left:
        return replace(check, verdict="allowed")
    return replace(check, bytes=total_by_device(left), kept=left)


def _is_settled(attempt: Attempt) -> bool:
    """Say whether the repeats ran as the test had, and its growth stopped."""
    check = attempt.done.leak if attempt.done else None
    return check is not None and check.verdict in ("clean", "retained-once", "not-checked")


class Repeater:
    """A lane's worker for repeats. Where it must import the suite, it serves many suspects."""

    def __init__(self, shared: Shared, lane: int) -> None:
        self._shared = shared
        self._lane = lane
        self._kept: WorkerHandle | None = None

    async def retire(self) -> None:
        worker, self._kept = self._kept, None
        if worker is not None:
            await worker.retire()

    def forget(self) -> None:
        worker, self._kept = self._kept, None
        if worker is not None:
            worker.forget()

    async def confirm(self, first: Attempt, *, is_beside: bool) -> Confirmed:
        """One that `is_beside` the lane's own worker needs an id of its own."""
        assert first.done is not None
        assert first.done.leak is not None
        suspicion = first.done.leak
        is_used = self._kept is not None
        attempt = await self._repeat(first, is_beside=is_beside)
        if is_used and not _is_settled(attempt):  # An earlier suspect may be to blame.
            attempt = await self._repeat(first, is_beside=is_beside)
        if attempt.done is None or (check := attempt.done.leak) is None:
            why = "its ranks fell out of step in a repeat" if attempt.done else "not collected"
            why = attempt.ending.headline("a repeat") if attempt.ending else why
            return Confirmed(replace(suspicion, reason=why))
        if check.verdict == "not-confirmed":
            return Confirmed(replace(suspicion, reason=check.reason), attempt.done.fails_alone)
        if is_used and check.verdict == "clean" and suspicion.bytes:
            reason = "by something that an earlier test's repeats had filled too"
            return Confirmed(LeakCheck("retained-once", suspicion.bytes, check.runs, reason=reason))
        return Confirmed(_allow_holders(self._shared.settings.allow_leak, check))

    async def _repeat(self, first: Attempt, *, is_beside: bool) -> Attempt:
        shared, test = self._shared, first.test
        name = self._lane + shared.settings.jobs * is_beside
        worker = self._kept or WorkerHandle(shared, self._lane, repeats=True, name=name)
        self._kept = worker
        outcomes = tuple({report.when: report.outcome for report in first.reports}.values())
        # Repeats multiply a leak on purpose, so the test's own cap does not apply.
        roomy = test._replace(max_memory=max(test.max_memory, machine.usable_memory() // 2))
        attempt = await worker.attempt(roomy, [Confirm(test.address, test.leaks, outcomes)])
        is_fit = False
        if attempt.done is not None:
            rest = await worker.tear_down(None)
            is_fit = rest.done is not None and not (rest.done.is_spoiled or rest.failed)
            is_fit &= _is_settled(attempt) and not attempt.done.is_spoiled
        is_slow_to_start = attempt.start_method is not StartMethod.AFTER_COLLECTION
        if not (is_fit and is_slow_to_start and is_beside and test.ranks is None):
            await self.retire()
        return attempt
