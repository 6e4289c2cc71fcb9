"""`--seeds`: holding a test's report back until it has run under each seed that can differ."""

import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torchrig._pytest.controller.attempt import Verdict
from torchrig._pytest.controller.reruns import aside
from torchrig._pytest.controller.results import Result, failure_of
from torchrig._pytest.controller.worker_handle import Shared
from torchrig._records.run import FAILURES, SeedsTried
from torchrig._records.status import Draws, StartMethod
from torchrig._records.units import counted, some_of
from torchrig._report.terminal.summary import first_line
from torchrig._schedule.events import Circumstances
from torchrig._schedule.reruns.alike import Likeness
from torchrig._schedule.reruns.rerun import ABSENT, Rerun, RerunResult

_MOST_SEEDS_NAMED = 10


@dataclass
class _Tally:
    """One test's runs so far."""

    shown: Result
    """That of the lowest seed that failed or, with none, the first."""
    awaited: int
    run: int = 1
    failed: dict[int, RerunResult] = field(default_factory=dict)
    repeats: bool | None = None


class SeedSearch:
    """The run's own seed comes first, and shows which tests draw anything."""

    def __init__(self, shared: Shared) -> None:
        self._shared, self._seed = shared, shared.settings.seed
        self._tests, self._results = shared.dispatcher.tests, shared.results
        self._tallies: dict[int, _Tally] = {}
        self._doubted: dict[int, Draws] = {}
        """The tests that seem to draw nothing that varies, but may have found it in a cache."""
        self._draw_when_first: set[int] = set()
        self._imports_draw = any(test.drawn_at_import is Draws.VARYING for test in self._tests)
        root = str(shared.session.config.rootpath)
        self._likeness = Likeness([root], [root], tempfile.gettempdir())
        shared.results.hold = self._hear_first

    def _hear_first(self, index: int, result: Result) -> None:
        record, own = result.record, Draws.VARYING if result.draws is None else result.draws
        has_run = record.outcome != "skipped" or own is not Draws.NOTHING
        draws = max(own, self._tests[index].drawn_at_import) if has_run else own
        tally = self._tallies[index] = _Tally(result, self._shared.settings.seeds - 1)
        if record.outcome in FAILURES:
            tally.failed[self._seed] = result.in_brief
        if record.outcome == "leaked":
            self._report_after_one_seed(index, draws)
        elif draws is not Draws.VARYING:
            if has_run and (result.follows_a_draw or self._imports_draw):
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
        circumstances = Circumstances(self._seed, self._imports_draw, looks_for_draws=True)

        def hear(position: int, result: Result) -> None:
            draws = self._doubted.pop(index := doubted[position])
            if result.draws is Draws.VARYING:
                self._draw_when_first.add(index)
            else:
                self._report_after_one_seed(index, draws)

        tests = (self._tests[index]._replace(leaks=()) for index in doubted)
        aside.run(self._shared, [Rerun(test, circumstances) for test in tests], hear)

    def _under(self, index: int, seed: int, *, alone: bool = False) -> Rerun:
        test = self._tests[index]._replace(leaks=())
        imports_again = test.drawn_at_import is Draws.VARYING
        if index in self._draw_when_first:
            imports_again |= self._imports_draw
            alone |= self._results.record.start is StartMethod.AFTER_COLLECTION
        return Rerun(test, Circumstances(seed, imports_again), is_isolated=alone)

    def finish(self) -> None:
        if not self._shared.is_stopping():
            self._look_for_cached_draws()
        seeds = range(self._seed + 1, self._seed + self._shared.settings.seeds)
        runs = [(index, seed) for seed in seeds for index in sorted(self._tallies)]
        if not self._shared.is_stopping():
            asked = [self._under(*each) for each in runs]
            others = aside.run(self._shared, asked, lambda n, result: self._hear(*runs[n], result))
            self._results.shares += others.shares
            for fault in others.record.faults:
                self._results.note(fault, True)
            self._repeat_failures()

    def _hear(self, index: int, seed: int, result: Result) -> None:
        tally, tried = self._tallies[index], result.in_brief
        tally.awaited -= 1
        self._results.add_inputs(index, result.inputs)
        tally.run += tried.why_not_run != ABSENT  # Its id may hold a value that it drew.
        if result.record.outcome in FAILURES and tried.why_not_run != ABSENT:
            if seed < min(tally.failed, default=seed + 1):
                tally.shown = result
            tally.failed[seed] = tried
        elif result.record.outcome == "flaky" and not tally.failed:
            tally.shown = result
        if not (tally.awaited or tally.failed):
            self._report(index)

    def _repeat_failures(self) -> None:
        """Run the first failing seed again alone, and also the run's own seed if that passed."""
        runs = [
            (i, s)
            for i, t in self._tallies.items()
            if t.failed
            for s in {min(t.failed), self._seed}
        ]
        found = aside.results_of(self._shared, [self._under(*each, alone=True) for each in runs])
        for (index, seed), tried in zip(runs, found, strict=True):
            tally = self._tallies[index]
            if seed in tally.failed:
                tally.repeats = self._likeness.is_among(tally.failed[seed], tried)
        for (index, seed), tried in zip(runs, found, strict=True):
            if seed not in (tally := self._tallies[index]).failed and tried.symptoms:
                tally.repeats = False

    def release_all(self) -> None:
        for index in sorted(self._tallies):
            self._report(index)

    def _report(self, index: int) -> None:
        tally, record = self._tallies.pop(index), self._results.record.tests[index]
        shown, report = tally.shown.record, tally.shown.failed_report
        record.outcome, record.failures, record.reproduce = (
            shown.outcome,
            shown.failures,
            shown.reproduce,
        )
        if tally.repeats is False and min(tally.failed) != self._seed and tally.shown.earlier:
            command = self._results.command.with_seed(min(tally.failed))
            record.reproduce = command.for_sequence([*tally.shown.earlier, self._tests[index]])
        record.seeds = SeedsTried(tally.run, sorted(tally.failed), repeats=tally.repeats)
        if tally.failed and report is not None:
            self._results.failures[index] = dict(sorted(tally.failed.items()))
            was = failure_of(report)
            share = f"{len(tally.failed)} of {counted(tally.run, 'seed')}"
            headline = f"failed under {share}: {first_line(was.message)}"
            details = [_by_line(tally), was.details]
            details += [f"reproduce: {record.reproduce}"] * (
                not isinstance(report.longrepr, Verdict)
            )
            rank = was.rank if isinstance(was.rank, int) else None
            report.longrepr = Verdict(
                self._tests[index], was.outcome, headline, *details, rank=rank
            )  # type: ignore[assignment]
            record.failures = [
                failure_of(report) if each == was else each for each in record.failures
            ]
        tally.shown.release(index)


def _by_line(tally: _Tally) -> str:
    groups: dict[str, list[int]] = defaultdict(list)
    for seed, result in sorted(tally.failed.items()):
        places = (f"{each.line} {each.exception or each.outcome}" for each in result.symptoms)
        groups[next(places, result.why_not_run).strip()].append(seed)
    lines = [
        f"{len(seeds)} at {where}: --seed {some_of(seeds, _MOST_SEEDS_NAMED)}"
        for where, seeds in groups.items()
    ]
    if tally.repeats and len(tally.failed) == tally.run > 1:
        lines.append("It failed under every seed, so the seed is not the cause.")
    elif tally.repeats:
        lines.append(
            f"The seed decides it: seed {min(tally.failed)} failed again, with the test alone."
        )
    elif tally.repeats is not None:
        lines.append(
            "Something other than the seed decides it: alone, the same seed gave another result."
        )
    return "\n".join(lines)
