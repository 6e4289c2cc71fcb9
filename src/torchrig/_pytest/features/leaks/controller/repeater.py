"""Confirming a suspected leak, by repeating its test in another worker."""

from dataclasses import replace

from torchrig._probes import machine
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.worker_handle import LaneContext, WorkerHandle
from torchrig._pytest.features.leaks import ALLOW_LEAK
from torchrig._pytest.features.leaks.findings import LeakFinding, is_allowed
from torchrig._pytest.hooks import LanePart
from torchrig._pytest.messages import Confirm
from torchrig._records.leaks import (
    OUTSIDE_TENSORS,
    LeakCheck,
    is_outside_allocator,
    total_by_device,
)
from torchrig._records.status import StartMethod
from torchrig._schedule.events import Confirmed
from torchrig._schedule.findings import first_of

_FILLED_EARLIER = "by something that an earlier test's repeats had filled too"


def _is_allowed_holder(patterns: tuple[str, ...], holder: str) -> bool:
    """A pattern may match the whole chain, one of its steps, or a half of the first."""
    steps = holder.split(" -> ")
    return is_allowed(patterns, holder, *steps, *steps[0].split(": "))


def _without_allowed_holders(patterns: tuple[str, ...], check: LeakCheck) -> LeakCheck:
    left = [each for each in check.kept if not _is_allowed_holder(patterns, each.holder)]
    if check.verdict != "leaked" or len(left) == len(check.kept):
        return check
    if not left:
        return replace(check, verdict="allowed")
    return replace(check, bytes=total_by_device(left), kept=left)


def _is_settled(attempt: Attempt) -> bool:
    """Say whether the repeats ran as the test had, and its growth stopped."""
    finding = first_of(LeakFinding, attempt.findings)
    if finding is None:
        return False
    return finding.check.verdict in ("clean", "retained-once", "not-checked")


def _may_be_a_first_use(first: Attempt) -> bool:
    """Say whether a suspect grew only outside torch's allocators, as a first import does."""
    screened = first_of(LeakFinding, first.findings)
    places = screened.check.bytes if screened else {}
    return bool(places) and all(is_outside_allocator(p) or p == OUTSIDE_TENSORS for p in places)


def _why_no_finding(attempt: Attempt) -> str:
    if attempt.ending is not None:
        return attempt.ending.headline("a repeat")
    if attempt.done is not None:
        return "its ranks fell out of step in a repeat"
    return "not collected"


class Repeater(LanePart):
    """A lane's worker for repeats. Where a new one would cost much, it serves many suspects."""

    def __init__(self, context: LaneContext, lane: int) -> None:
        self._context = context
        self._lane = lane
        self._kept: WorkerHandle | None = None

    async def rig_retire(self) -> None:
        worker = self._kept
        self._kept = None
        if worker is not None:
            await worker.retire()

    def rig_forget(self) -> None:
        if self._kept is not None:
            self._kept.forget()
        self._kept = None

    async def rig_confirm(self, first: Attempt, *, is_beside: bool) -> Confirmed | None:
        screened = first_of(LeakFinding, first.findings)
        if screened is None or not screened.is_suspicion:
            return None
        suspicion = screened.check
        was_used = self._kept is not None
        attempt = await self._repeat(first, is_beside=is_beside)
        if was_used and not _is_settled(attempt):  # An earlier suspect may be to blame.
            attempt = await self._repeat(first, is_beside=is_beside)
        finding = first_of(LeakFinding, attempt.findings)
        if finding is None:
            return Confirmed(LeakFinding(replace(suspicion, reason=_why_no_finding(attempt))))
        check = finding.check
        if check.verdict == "not-confirmed":
            unconfirmed = replace(suspicion, reason=check.reason)
            return Confirmed(LeakFinding(unconfirmed), finding.fails_alone)
        if (
            was_used
            and check.verdict == "clean"
            and suspicion.bytes
            and not _may_be_a_first_use(first)
        ):
            check = LeakCheck("retained-once", suspicion.bytes, check.runs, reason=_FILLED_EARLIER)
        patterns = self._context.settings[ALLOW_LEAK]
        return Confirmed(LeakFinding(_without_allowed_holders(patterns, check)))

    def _worker(self, *, is_beside: bool) -> WorkerHandle:
        if self._kept is None:
            name = self._lane
            if is_beside:  # Two living workers must not share an id.
                name += self._context.settings.jobs
            self._kept = WorkerHandle(self._context, self._lane, repeats=True, name=name)
        return self._kept

    async def _repeat(self, first: Attempt, *, is_beside: bool) -> Attempt:
        test = first.test
        worker = self._worker(is_beside=is_beside)
        by_phase = {report.when: report.outcome for report in first.reports}
        order = Confirm(test.address, test.checks, tuple(by_phase.values()))
        # Repeats multiply a leak on purpose, so the test's own cap does not apply.
        cap = max(test.max_memory, machine.usable_memory() // 2)
        attempt = await worker.attempt(test._replace(max_memory=cap), [order])
        is_fit = await self._is_fit_after(worker, attempt)
        is_slow_to_start = attempt.start_method is not StartMethod.AFTER_COLLECTION
        is_worth_keeping = is_slow_to_start or _may_be_a_first_use(first)  # Many tests have one.
        if not (is_fit and is_worth_keeping and is_beside and test.ranks is None):
            await self.rig_retire()
        return attempt

    async def _is_fit_after(self, worker: WorkerHandle, attempt: Attempt) -> bool:
        """Tear its fixtures down, and say whether the worker could serve another suspect."""
        if attempt.done is None:
            return False
        rest = await worker.tear_down(None)
        if rest.done is None or rest.done.is_spoiled or rest.failed:
            return False
        return _is_settled(attempt) and not attempt.done.is_spoiled
