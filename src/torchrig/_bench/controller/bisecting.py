"""Finding the commits that made a case slower, by the same paired test."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from torchrig._baseline import history, versions
from torchrig._baseline.building.command import BuildError
from torchrig._baseline.checkouts import Checkouts
from torchrig._baseline.history import UNCOMMITTED
from torchrig._baseline.versions import RefusedError, Version
from torchrig._bench import cases
from torchrig._bench.controller.collectors import BASELINE, CURRENT, Collectors, WarmStarts
from torchrig._bench.controller.sweep import Sweep
from torchrig._bench.messages import BenchFile
from torchrig._bench.plan import BadInputError
from torchrig._bench.stats.looks import Budget
from torchrig._records.bench import BenchRecord, Comparison, Result, Step
from torchrig._records.files import printable
from torchrig._records.units import some_of
from torchrig._schedule.reruns.bisecting import Bisection, narrow_down

_MOST_STEPS = 5
_MOST_UNTRIED = 6
_SHARE_OF_A_TRY = 1 / 8


class Bisector:
    """For the cases of one file. Each commit runs today's benchmarks."""

    def __init__(
        self,
        warm: WarmStarts,
        checkouts: Checkouts,
        both: Sequence[Version],
        file: BenchFile,
        record: BenchRecord,
    ) -> None:
        self._checkouts = checkouts
        self._warm = warm
        self._ours = both[CURRENT]
        self._record = record
        self._file = file._replace(method=replace(file.method, traces=None))
        self._tree = Path(str(self._ours.code.tree))
        self._base = str(both[BASELINE].commit)
        self._last = [history.head(self._tree)]
        if history.has_uncommitted_changes(self._tree):
            self._last.append(UNCOMMITTED)

    def _version(self, commit: str, held: contextlib.ExitStack) -> Version:
        if commit == UNCOMMITTED:
            return self._ours
        checkout = self._checkouts.of(commit, commit[:9])
        held.callback(checkout.close)
        return versions.of_checkout(checkout, self._ours.env)

    def _note_skip(self, error: Exception) -> None:
        note = printable(f"--bisect passed over a commit: {error}".partition("\n")[0])
        if note not in self._record.notes:
            self._record.notes.append(note)

    def _compare(self, case: Result, new: str, old: str) -> Result | None:
        """Return None if the case does not run at both."""
        only = case.id.rpartition("#")[0] if case.operator_case and "#" in case.id else case.id
        file = self._file._replace(selection=replace(self._file.selection, only=only))
        # Two commits may well load the same code.
        comparison = Comparison(kind="noise", baseline=old)
        record = msgspec.structs.replace(
            self._record, comparison=comparison, notes=[], memory_margin=None
        )
        with contextlib.ExitStack() as held, contextlib.suppress(BadInputError):
            try:
                both = [self._version(new, held), self._version(old, held)]
                collectors = held.enter_context(
                    contextlib.closing(Collectors(self._warm, both, file))
                )
                return self._measure(case, collectors, file, record)
            except (BuildError, RefusedError) as error:
                self._note_skip(error)
        return None

    def _measure(
        self, case: Result, collectors: Collectors, file: BenchFile, record: BenchRecord
    ) -> Result | None:
        sweep = Sweep(collectors, file, record, Budget(2 * file.method.comparing_budget))
        collectors.open(record)
        wanted = {(case.device, mode, case.compiler) for mode in (case.mode, "")}
        for info in collectors.cases():
            if cases.key(info)[1:] in wanted:
                for found in sweep.measure(info, _SHARE_OF_A_TRY):
                    if found.identity[1:] == case.identity[1:] and found.verdict:
                        return None if found.change == "unknown" else found
        return None

    def _is_slower(self, case: Result, commit: str, base: str) -> bool | None:
        found = self._compare(case, commit, base)
        if found is None:
            return None
        if found.verdict != "inconclusive":
            return found.verdict == "slower"
        # It has at most a small part of the slowdown, and a later step will say so.
        return False if (found.ratio or 1) - 1 < ((case.ratio or 1) - 1) / 3 else None

    def _title(self, commit: str) -> str:
        return printable(history.title(self._tree, commit))

    def _first_step(self, case: Result, base: str) -> tuple[Step, str] | None:
        """Return it with the first commit that is known to be slower than `base`."""
        parents = history.since(self._tree, base)
        if self._last[1:]:
            parents[UNCOMMITTED] = self._last[:1]
        if not parents:
            return None
        search = Bisection(parents)
        narrow_down(
            {case.id: search},
            lambda questions: [self._is_slower(case, commit, base) for commit, _ in questions],
            most_passed_over=_MOST_UNTRIED,
        )
        *others, first = search.suspects
        if others:
            titles = some_of([self._title(each) for each in search.suspects])
            return Step(None, f"one of {titles}, which could not be told apart", None), first
        before = (parents[first] or [base])[0]
        is_whole = (first, before) == (self._last[-1], base) and base == self._base
        alone = case if is_whole else self._compare(case, first, before)
        ratio = alone.ratio if alone and alone.verdict == "slower" else None
        return Step(first or None, self._title(first), ratio), first

    def blame(self, case: Result) -> Result:
        steps: list[Step] = []
        base = self._base
        while case.verdict == "slower" and (found := self._first_step(case, base)):
            steps.append(found[0])
            base = found[1]
            if base == self._last[-1] or len(steps) == _MOST_STEPS:
                break
            rest = self._compare(case, self._last[-1], base)
            if rest is None or rest.verdict != "slower":
                break
        if steps:
            case.steps = steps
            case.first_bad_commit = steps[0].commit or msgspec.UNSET
        return case
