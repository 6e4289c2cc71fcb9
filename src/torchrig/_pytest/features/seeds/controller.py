"""The controller's part in `--seeds`: holding each report until every seed has had its say."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torchrig._pytest.controller.attempt import Verdict
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.controller.results import Result, failure_of
from torchrig._pytest.features.seeds import RESEED, SEEDS
from torchrig._pytest.features.seeds.findings import Drawn, LookForDraws
from torchrig._pytest.hooks import ControllerPart
from torchrig._records.run import FAILURES, SeedsTried
from torchrig._records.status import Draws, StartMethod
from torchrig._records.units import counted, some_of
from torchrig._report.text import first_line
from torchrig._schedule.events import Circumstances
from torchrig._schedule.findings import first_of
from torchrig._schedule.reruns.alike import Likeness
from torchrig._schedule.reruns.rerun import ABSENT, Rerun, RerunResult

_MOST_SEEDS_NAMED = 10
_MAY_NEED_ITS_SEED = "If it passes without --reseed, it expects what its own seed gives."


class ManySeeds(ControllerPart):
    """Runs the other seeds once the run's own has shown which tests draw anything."""

    @contextlib.contextmanager
    def rig_around_tests(self, run: LiveRun) -> Iterator[None]:
        search = _Search(run)
        run.hold_results(search.hear_first_run)
        try:
            yield
            search.try_other_seeds()
        finally:
            search.report_the_rest()


@dataclass
class _Tally:
    """One test's runs so far."""

    shown: Result
    """That of the lowest seed that failed or, with none, the first."""
    awaited: int
    run: int = 1
    failed: dict[int, RerunResult] = field(default_factory=dict)
    """By seed."""
    repeats: bool | None = None
    """Whether the lowest seed that failed did so again, with the test alone."""


class _Search:
    """The tests that are held back, by their indices."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._tests = run.tests
        self._seed = run.settings.seed
        self._count = run.settings[SEEDS]
        self._tallies: dict[int, _Tally] = {}
        self._doubted: dict[int, Draws] = {}
        """The tests that seem to draw nothing that varies, but may have found it in a cache."""
        self._draw_when_first: set[int] = set()
        self._imports_draw = any(test.drawn_at_import is Draws.VARYING for test in self._tests)
        root = str(run.config.rootpath)
        self._likeness = Likeness([root], [root], tempfile.gettempdir())

    def hear_first_run(self, index: int, result: Result) -> None:
        """Report a test at once if no other seed could change its result."""
        drawn = first_of(Drawn, result.findings)
        draws = Draws.VARYING if drawn is None else drawn.draws  # A crash has told nothing.
        has_run = result.record.outcome != "skipped" or draws is not Draws.NOTHING
        if has_run:
            draws = max(draws, self._tests[index].drawn_at_import)
        tally = _Tally(shown=result, awaited=self._count - 1)
        self._tallies[index] = tally
        if result.record.outcome in FAILURES:
            tally.failed[self._seed] = result.in_brief
        if result.has_failed_a_check:
            self._report_after_one_seed(index, draws)
        elif drawn is not None and draws is not Draws.VARYING:
            if has_run and (drawn.follows_a_draw or self._imports_draw):
                self._doubted[index] = draws
            else:
                self._report_after_one_seed(index, draws)

    def _report_after_one_seed(self, index: int, draws: Draws) -> None:
        tally = self._tallies.pop(index)
        word: Any = draws.name.lower()
        tally.shown.record.seeds = SeedsTried(1, list(tally.failed), word)
        tally.shown.release(index)

    def _look_for_cached_draws(self) -> None:
        """Run the doubted tests where nothing has drawn before, so that they fill any cache."""
        doubted = sorted(self._doubted)

        def hear(position: int, result: Result) -> None:
            index = doubted[position]
            draws = self._doubted.pop(index)
            drawn = first_of(Drawn, result.findings)
            if drawn is not None and drawn.draws is Draws.VARYING:
                self._draw_when_first.add(index)
            else:
                self._report_after_one_seed(index, draws)

        circumstances = Circumstances(self._seed, imports_again=self._imports_draw)
        tests = [self._tests[index].unchecked().with_check(LookForDraws()) for index in doubted]
        self._run.rerun([Rerun(test, circumstances) for test in tests], hear)

    def _rerun(self, index: int, seed: int, *, alone: bool = False) -> Rerun:
        test = self._tests[index]
        checks = tuple(check for check in test.checks if check.is_made_under_each_seed)
        test = test._replace(checks=checks)
        imports_again = test.drawn_at_import is Draws.VARYING
        if index in self._draw_when_first:
            imports_again |= self._imports_draw
            alone |= self._run.record.start is StartMethod.AFTER_COLLECTION
        return Rerun(test, Circumstances(seed, imports_again), is_isolated=alone)

    def try_other_seeds(self) -> None:
        if not self._run.is_stopping():
            self._look_for_cached_draws()
        if self._run.is_stopping():
            return
        seeds = range(self._seed + 1, self._seed + self._count)
        wanted = [(index, seed) for seed in seeds for index in sorted(self._tallies)]

        def hear(position: int, result: Result) -> None:
            index, seed = wanted[position]
            self._hear_other_seed(index, seed, result)

        record = self._run.rerun([self._rerun(index, seed) for index, seed in wanted], hear)
        for fault in record.faults:
            self._run.note(fault, is_fault=True)
        self._repeat_failures()

    def _hear_other_seed(self, index: int, seed: int, result: Result) -> None:
        tally = self._tallies[index]
        tally.awaited -= 1
        self._run.credit(index, result.findings)
        brief = result.in_brief
        was_collected = brief.why_not_run != ABSENT  # Its id may hold a value that it drew.
        if was_collected:
            tally.run += 1
        if result.record.outcome in FAILURES and was_collected:
            if all(seed < other for other in tally.failed):
                tally.shown = result
            tally.failed[seed] = brief
        elif result.record.outcome == "flaky" and not tally.failed:
            tally.shown = result
        if not (tally.awaited or tally.failed):
            self._report(index)

    def _repeat_failures(self) -> None:
        """Run the first failing seed again alone, and also the run's own seed if that passed."""
        wanted = []
        for index, tally in self._tallies.items():
            if tally.failed:
                wanted += [(index, seed) for seed in {min(tally.failed), self._seed}]
        reruns = [self._rerun(index, seed, alone=True) for index, seed in wanted]
        results = dict(zip(wanted, self._run.results_of(reruns), strict=True))
        for index, tally in self._tallies.items():
            if not tally.failed:
                continue
            lowest = min(tally.failed)
            tally.repeats = self._likeness.is_among(tally.failed[lowest], results[index, lowest])
            if self._seed not in tally.failed and results[index, self._seed].symptoms:
                tally.repeats = False

    def report_the_rest(self) -> None:
        for index in sorted(self._tallies):
            self._report(index)

    def _report(self, index: int) -> None:
        tally = self._tallies.pop(index)
        shown = tally.shown
        record = self._run.record.tests[index]
        record.outcome = shown.record.outcome
        record.failures = shown.record.failures
        record.reproduce = shown.record.reproduce
        if tally.repeats is False and min(tally.failed) != self._seed and shown.earlier:
            command = self._run.command.with_seed(min(tally.failed))
            record.reproduce = command.for_sequence([*shown.earlier, self._tests[index]])
        record.seeds = SeedsTried(tally.run, sorted(tally.failed), repeats=tally.repeats)
        if tally.failed and shown.failed_report is not None:
            self._run.failures[index] = dict(sorted(tally.failed.items()))
            self._explain(index, tally, shown.failed_report)
        shown.release(index)

    def _explain(self, index: int, tally: _Tally, report: Any) -> None:
        """Rewrite a failed report, so that it begins with the seeds that it failed under."""
        record = self._run.record.tests[index]
        before = failure_of(report)
        share = f"{len(tally.failed)} of {counted(tally.run, 'seed')}"
        headline = f"failed under {share}: {first_line(before.message)}"
        details = [_by_line(tally), before.details]
        if self._run.settings[RESEED] and len(tally.failed) == tally.run:
            details[0] += f"\n{_MAY_NEED_ITS_SEED}"
        if not isinstance(report.longrepr, Verdict):  # One of those has its command already.
            details.append(f"reproduce: {record.reproduce}")
        rank = before.rank if isinstance(before.rank, int) else None
        test = self._tests[index]
        report.longrepr = Verdict(test, before.outcome, headline, *details, rank=rank)
        after = failure_of(report)
        record.failures = [after if each == before else each for each in record.failures]


def _place_of(result: RerunResult) -> str:
    if not result.symptoms:
        return result.why_not_run.strip()
    first = result.symptoms[0]
    if result.has_failed_a_check:
        return "a check"
    return f"{first.line} {first.exception or first.outcome}".strip()


def _by_line(tally: _Tally) -> str:
    """Say which seeds failed at which line, and whether the seed is the cause."""
    seeds_by_place: dict[str, list[int]] = defaultdict(list)
    for seed, result in sorted(tally.failed.items()):
        seeds_by_place[_place_of(result)].append(seed)
    lines = [
        f"{counted(len(seeds), 'seed')} failed at {place}: "
        f"--seed {some_of(seeds, _MOST_SEEDS_NAMED)}"
        for place, seeds in seeds_by_place.items()
    ]
    if tally.repeats and len(tally.failed) == tally.run > 1:
        lines.append("It failed under every seed, so the seed is not the cause.")
    elif tally.repeats:
        lowest = min(tally.failed)
        lines.append(f"The seed decides it: seed {lowest} failed again, with the test alone.")
    elif tally.repeats is not None:
        lines.append(
            "Something other than the seed decides it: alone, the same seed gave another result."
        )
    return "\n".join(lines)
