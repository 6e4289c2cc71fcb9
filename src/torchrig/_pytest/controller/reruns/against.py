"""`--against` and `--bisect`: trying the failures on the baseline, and on the commits since."""

from collections.abc import Iterable, Sequence

from torchrig._baseline import history
from torchrig._process import tasks
from torchrig._pytest.controller.reruns import aside
from torchrig._pytest.controller.reruns.baselines import Baselines
from torchrig._pytest.controller.worker_handle import Shared, WorkerHandle
from torchrig._records.files import printable
from torchrig._records.run import FAILURES
from torchrig._records.units import counted
from torchrig._report.terminal.summary import first_line
from torchrig._schedule import changes
from torchrig._schedule.bisecting import Bisection
from torchrig._schedule.changes import ABSENT, Tried
from torchrig._schedule.events import Rerun, Test

_CONFIRMATIONS = 3
_UNCOMMITTED = ""


def _is_bad(tried: Tried) -> bool | None:
    return None if tried.why_not_run or tried.cause.cannot_import else tried.failure is not None


class Comparison:
    """The failures of one run, by their indices."""

    def __init__(self, shared: Shared, baselines: Baselines) -> None:
        self._shared, self._baselines = shared, baselines
        self._tests, self._records = shared.dispatcher.tests, shared.results.record.tests
        baselines.workers = shared.machines.of(0)

    def _on(self, baseline: int | None, index: int) -> list[Test]:
        """Return the test last, after those whose stream of random numbers it continues."""
        test, record = self._tests[index], self._records[index]
        seed = (
            record.seeds.failed[0]
            if record.seeds and record.seeds.failed
            else self._shared.settings.seed
        )
        rerun = Rerun(seed, True, baseline)
        test = test if record.outcome == "leaked" else test._replace(leaks=())
        if not test.seeded_by_suite:
            return [aside.again(test, rerun, alone=self._shared.settings.against is not None)]
        earlier = [
            each._replace(leaks=())
            for each in self._tests[:index]
            if each.address.file == test.address.file
        ]
        return [aside.again(each, rerun) for each in (*earlier, test)]

    def _try(self, runs: Sequence[tuple[int | None, int]]) -> list[Tried]:
        """Each is a baseline and a test's index. One that comes twice runs twice."""
        tests: list[Test] = []
        positions, placed = [], dict[object, int]()
        for number, (baseline, index) in enumerate(runs):
            repeat = runs[:number].count((baseline, index))
            for test in self._on(baseline, index):
                if (
                    key := (baseline, repeat, test.address, test.rerun, bool(test.leaks))
                ) not in placed:
                    placed[key] = len(tests)
                    tests.append(test)
            positions.append(placed[key])
        found = aside.try_each(self._shared, tests)
        return [found[position] for position in positions]

    def judge(self) -> None:
        baselines, record = self._baselines, self._shared.results.record
        failed = [index for index, test in enumerate(self._records) if test.outcome in FAILURES]
        for index in failed:
            self._records[index].change = "unknown"
        if not failed:
            return
        tests, added = [self._tests[index] for index in failed], set[int]()
        if (baseline := baselines.other_python(tests)) is None:
            copy = baselines.export(baselines.commit)
            added = {index for index in failed if not baselines.holds(copy, self._tests[index])}
            if (
                old := [index for index in failed if index not in added]
            ) and baselines.has_other_tests(copy):
                added |= self._lacked_by(
                    baselines.as_it_is(copy, [self._tests[i] for i in old]), old
                )
            baseline = baselines.with_todays_tests(copy, tests)
        tried = dict.fromkeys(added, Tried(why_not_run=ABSENT))
        rest = [index for index in failed if index not in added]
        tried |= zip(rest, self._try([(baseline, index) for index in rest]), strict=True)
        for index, there in tried.items():
            test = self._records[index]
            test.change = changes.change(self._shared.results.failures[index], there)
            if test.change in ("unknown", "fails-differently"):
                test.on_baseline = (
                    first_line(there.failure.message) if there.failure else there.why_not_run
                )
        if self._shared.settings.bisect:
            self._bisect([index for index in failed if record.tests[index].change == "newly-fails"])

    def _lacked_by(self, baseline: int, indices: list[int]) -> set[int]:
        tests = [self._on(baseline, index)[-1] for index in indices]
        worker = WorkerHandle(aside.apart(self._shared, tests), 0, repeats=True)
        lacks = tasks.run(self._shared.machines.hub, worker.lacks(tests))
        return {index for index, is_absent in zip(indices, lacks, strict=True) if is_absent}

    def _try_commits(self, runs: Sequence[tuple[str, int]]) -> list[bool | None]:
        baselines, commits = self._baselines, {commit for commit, _ in runs} - {_UNCOMMITTED}
        copies = {commit: baselines.export(commit) for commit in commits}
        tests = [self._tests[index] for _, index in runs]
        numbers = {
            commit: baselines.with_todays_tests(copy, tests) for commit, copy in copies.items()
        }
        found = self._try([(numbers.get(commit), index) for commit, index in runs])
        for copy in copies.values():
            baselines.remove(copy)
        return list(map(_is_bad, found))

    def _bisect(self, indices: Iterable[int]) -> None:
        parents = dict(self._baselines.parents)
        if not parents or history.has_uncommitted_changes(self._baselines.tree):
            parents[_UNCOMMITTED] = [*parents][-1:] or [history.head(self._baselines.tree)]
        searches = {index: Bisection(parents) for index in indices}
        count = max(1, self._shared.settings.jobs // (len(searches) or 1))  # For idle lanes.
        while wanted := {commit for search in searches.values() for commit in search.next(count)}:
            # Each commit that one failure wants serves every failure that suspects it.
            runs = [
                (commit, index)
                for index, search in searches.items()
                for commit in search.suspects[:-1]
                if commit in wanted and commit not in search.is_bad
            ]
            for (commit, index), is_bad in zip(runs, self._try_commits(runs), strict=True):
                searches[index].is_bad[commit] = is_bad
        runs = [
            (commit, index)
            for index, search in searches.items()
            for commit in (search.suspects[-1], *search.last_good) * _CONFIRMATIONS
        ]
        confirmed: dict[int, list[tuple[str, bool | None]]] = {index: [] for index in searches}
        for (commit, index), is_bad in zip(runs, self._try_commits(runs), strict=True):
            confirmed[index].append((commit, is_bad))
        for index, search in searches.items():
            self._conclude(index, search.suspects, confirmed[index])

    def _conclude(
        self, index: int, suspects: list[str], confirmed: list[tuple[str, bool | None]]
    ) -> None:
        def title(commit: str) -> str:
            return (
                printable(history.title(self._baselines.tree, commit))
                if commit
                else "the uncommitted changes"
            )

        record, last = self._records[index], suspects[-1]
        at_last = {is_bad for commit, is_bad in confirmed if commit == last}
        before = {is_bad for commit, is_bad in confirmed if commit != last} - {None}
        if at_last == {False} and last == [*self._baselines.parents, _UNCOMMITTED][-1 - bool(last)]:
            record.bisection = "it cannot be bisected, since it passes when it runs alone"
        elif at_last == before == {True} and not any(
            c in self._baselines.parents for c, _ in confirmed if c != last
        ):
            record.bisection = f"it failed already where this branch left {self._baselines.label}"
        elif at_last != {True} or True in before:
            record.bisection = "it is too flaky to bisect: one commit gave it different results"
        elif len(suspects) > 1:
            record.suspect_commits = list(filter(None, suspects))
            record.bisection = (
                f"the first bad commit is one of {len(suspects)}, "
                f"from {title(suspects[0])} to {title(last)}; "
                f"{counted(len(suspects) - 1, 'commit')} could not be imported"
            )
        else:
            record.first_bad_commit = last or None
            record.bisection = (
                f"the first bad commit is {title(last)}" if last else f"{title(last)} broke it"
            )
