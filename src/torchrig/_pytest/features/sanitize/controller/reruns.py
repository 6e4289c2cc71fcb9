"""Rerunning a sanitized test, each time in a fresh worker, to find the line at fault."""

from dataclasses import replace

from torchrig._probes.native.guards import ALL_REGIONS
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.results import failure_of
from torchrig._pytest.controller.worker_handle import LaneContext, WorkerHandle
from torchrig._pytest.features.sanitize.findings import (
    Diagnosis,
    FailedWhenFilled,
    Filling,
    Overran,
    PartlyFilled,
    Unsanitized,
    WatchGuards,
)
from torchrig._records.overruns import explanation
from torchrig._report.text import first_line
from torchrig._schedule.attempts import has_failed
from torchrig._schedule.events import Run
from torchrig._schedule.findings import Check, first_of

MOST_BISECTED = 20
_SECONDS_TO_WATCH = 30
_SLOWDOWN = 10
_WHOLLY_FILLED = PartlyFilled(ALL_REGIONS, ALL_REGIONS, zeroes_the_rest=False)
_NOT_AGAIN = "It did not do so again when it was rerun alone, so the line that did it is not known."
_CUT_SHORT = (
    "Its rerun, which is slower, did not get that far, so the line that did it is not known."
)


def _has_passed(attempt: Attempt) -> bool:
    return attempt.done is not None and attempt.has_passed and not attempt.failed


def _first_regions(count: int, of: FailedWhenFilled, *, zeroes_the_rest: bool) -> PartlyFilled:
    """Count through the old blocks' regions, and then through the new ones'."""
    old_regions = 2 * of.old_blocks
    if count <= old_regions:
        return PartlyFilled(count, 0, zeroes_the_rest)
    return PartlyFilled(ALL_REGIONS, count - old_regions, zeroes_the_rest)


class Reruns:
    """The reruns of one attempt, whose own worker has been ended."""

    def __init__(self, context: LaneContext, lane: int, first: Attempt) -> None:
        self._context = context
        self._lane = lane
        self._first = first
        self._failure = next((failure_of(each) for each in first.reports if each.failed), None)

    async def _run(self, check: Check) -> Attempt:
        test = self._first.test
        if isinstance(check, WatchGuards):  # Watching is slow, and the verdict stands without it.
            seconds = sum(report.duration for report in self._first.reports)
            test = test._replace(timeout=_SECONDS_TO_WATCH + _SLOWDOWN * seconds, longest=0)
        worker = WorkerHandle(self._context, self._lane, repeats=True)
        order = Run(test.address, None, test.max_memory, (check,), unseen=True)
        attempt = await worker.attempt(test, [order])
        attempt.judge()
        await worker.retire()
        return attempt

    async def diagnose(self, bisected: set[str]) -> Diagnosis | None:
        """Return None if the attempt is under another feature's suspicion."""
        first = self._first
        overran = first_of(Overran, first.findings)
        if overran is not None:
            return await self._explain_overrun(overran)
        if first_of(Filling, first.findings) is None or not has_failed(first.test, first.facts):
            return None
        if first.ending is not None:
            return await self._explain_death()
        if first_of(FailedWhenFilled, first.findings) is None:  # As when its ranks are deadlocked.
            return Diagnosis()
        return await self._explain_failure(bisected)

    async def _explain_overrun(self, overran: Overran) -> Diagnosis:
        rerun = await self._run(WatchGuards(overran.overruns[0].allocation.size))
        return self._of_overruns(overran, rerun)

    def _of_overruns(self, overran: Overran, rerun: Attempt) -> Diagnosis:
        again = first_of(Overran, rerun.findings)
        shown = again or overran
        sizes = {each.allocation.size for each in shown.overruns}
        others = [each for each in overran.overruns if each.allocation.size not in sizes]
        details = [explanation([*shown.overruns, *others]).partition("\n")[2]]
        if again is None:
            details.append(_NOT_AGAIN if rerun.ending is None else _CUT_SHORT)
        if self._failure is not None:
            details.append(self._failure.details)
        who = "" if shown.rank is None else f"rank {shown.rank} "
        return Diagnosis(who + shown.overruns[0].headline, tuple(details), rank=shown.rank)

    async def _explain_death(self) -> Diagnosis:
        """A long overrun can crash a process far from the write. Otherwise the stack says where."""
        failure = self._failure
        if failure is not None and failure.outcome == "crashed":
            rerun = await self._run(WatchGuards(0))
            overran = first_of(Overran, rerun.findings)
            if overran is not None:
                return self._of_overruns(overran, rerun)
        if failure is None or not _has_passed(await self._run(Unsanitized())):
            return Diagnosis()
        if _has_passed(await self._run(_WHOLLY_FILLED)):
            return Diagnosis()
        headline, _, evidence = failure.details.partition("\n\n")
        headline = f"passes without --sanitize, and with it {headline}"
        return Diagnosis(headline, (evidence,), failure.outcome, self._first.rank)

    async def _explain_failure(self, bisected: set[str]) -> Diagnosis:
        """`bisected` has the ids of the tests that have been, which is too slow for every one."""
        failure = self._failure
        if failure is None:  # A plugin has run it again, and forgiven it.
            return Diagnosis()
        passes_without = _has_passed(await self._run(Unsanitized()))
        passes_on_zeros = _has_passed(await self._run(PartlyFilled(0, 0, zeroes_the_rest=True)))
        if not (passes_without or passes_on_zeros):
            return Diagnosis()
        whole = await self._run(_WHOLLY_FILLED)
        again = first_of(FailedWhenFilled, whole.findings)
        if again is None:  # It needs an earlier test, or luck.
            return Diagnosis()
        if len(bisected) < MOST_BISECTED:
            bisected.add(self._first.test.id)
        cause = (
            f"Only {MOST_BISECTED} tests of a run are searched for the line. Run this one alone."
        )
        if self._first.test.id in bisected:
            cause = await self._bisect(again, zeroes_the_rest=passes_on_zeros)
        how = "--sanitize" if passes_without else "--sanitize's fill, if memory starts as zeros"
        headline = f"passes without {how}, and fails with it: {first_line(failure.message)}"
        rank = self._first.rank
        return Diagnosis(headline, (cause, failure.details), failure.outcome, rank)

    async def _bisect(self, failed: FailedWhenFilled, *, zeroes_the_rest: bool) -> str:
        """Find the first region that fails the test, when all up to it are filled."""
        passing = 0
        failing = 2 * (failed.old_blocks + failed.new_blocks)
        unknown = "No one allocation could be shown to be the cause."
        untouched = PartlyFilled(0, 0, zeroes_the_rest=False)
        if not (zeroes_the_rest or _has_passed(await self._run(untouched))):
            return f"{unknown} It may pass only on what a freed tensor has left in fresh memory."
        while failing - passing > 1:
            middle = (passing + failing) // 2
            fill = _first_regions(middle, failed, zeroes_the_rest=zeroes_the_rest)
            if _has_passed(await self._run(fill)):
                passing = middle
            else:
                failing = middle
        fill = _first_regions(failing, failed, zeroes_the_rest=zeroes_the_rest)
        last = await self._run(replace(fill, names_the_last=True))
        found = first_of(FailedWhenFilled, last.findings)
        culprit = found and found.last_filled
        if not culprit:
            return unknown
        is_a_guard = failing % 2 == 0
        what = f"It reads part of {culprit} that was never written."
        if is_a_guard:
            what = f"It reads beyond the bounds of {culprit}, in its guard."
        return what if culprit.line is None else f"{what}\n  allocated at {culprit.line}"
