"""`--bisect`: finding the first commit at which each test fails as it does today."""

from collections.abc import Mapping, Sequence
from functools import partial

from torchrig._baseline import history
from torchrig._baseline.history import UNCOMMITTED
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.features.against import BUILD
from torchrig._pytest.features.against.controller.baselines import Baselines
from torchrig._pytest.features.against.controller.commits import Commits
from torchrig._records.units import counted
from torchrig._report.text import first_line
from torchrig._schedule.reruns.bisecting import Bisection, narrow_down
from torchrig._schedule.reruns.rerun import RerunResult

PASSES_ALONE = "it cannot be bisected, since it passes when it runs alone"
_CONFIRMATIONS = 3


class Search:
    """For some of today's failures, each under one seed. One step serves all that it can."""

    def __init__(
        self,
        run: LiveRun,
        baselines: Baselines,
        commits: Commits,
        seeds: Mapping[int, int],
        *,
        with_todays_tests: bool = False,
        is_spawned: bool = False,
    ) -> None:
        """`seeds` are by the tests' indices."""
        self._run = run
        self._baselines = baselines
        self._commits = commits
        self._seeds = seeds
        self._try_each = partial(
            commits.try_each, with_todays_tests=with_todays_tests, is_spawned=is_spawned
        )
        self._results: dict[int, dict[str, RerunResult]] = {index: {} for index in seeds}
        self._parents = parents = dict(baselines.parents)
        if not parents or history.has_uncommitted_changes(baselines.tree):
            parents[UNCOMMITTED] = [*parents][-1:] or [history.head(baselines.tree)]

    def _try(self, runs: Sequence[tuple[str, int]]) -> list[RerunResult]:
        return self._try_each([(commit, index, self._seeds[index]) for commit, index in runs])

    def _is_todays(self, index: int, result: RerunResult, *, is_exact: bool = False) -> bool:
        today = self._run.failures[index][self._seeds[index]]
        return self._commits.likeness.is_among(today, result, is_exact=is_exact)

    def _is_bad(self, index: int, result: RerunResult, *, is_exact: bool = False) -> bool | None:
        """Another failure could hide today's, so such a commit is neither good nor bad."""
        if result.has_passed:
            return False
        if result.why_not_run:
            return None
        if not self._is_todays(index, result):
            return None
        return not is_exact or self._is_todays(index, result, is_exact=True)

    def _search(self, indices: Sequence[int], *, is_exact: bool) -> dict[int, Bisection]:
        """Search for each of these tests, beginning from the results that are known."""
        searches = {index: Bisection(self._parents) for index in indices}
        for index, search in searches.items():
            for commit, result in self._results[index].items():
                search.is_bad[commit] = self._is_bad(index, result, is_exact=is_exact)

        def are_bad(questions: list[tuple[str, int]]) -> list[bool | None]:
            answers = []
            for (commit, index), result in zip(questions, self._try(questions), strict=True):
                self._results[index][commit] = result
                answers.append(self._is_bad(index, result, is_exact=is_exact))
            return answers

        # Idle lanes may as well try more commits, unless each could cost a build.
        lanes = 1 if self._run.settings[BUILD] else self._run.settings.jobs
        narrow_down(searches, are_bad, commits_at_once=max(1, lanes // (len(searches) or 1)))
        return searches

    def _may_have_been_mended(self, index: int, search: Bisection) -> bool:
        """The commit that was found fails with other numbers, so a later one may be the cause."""
        result = self._results[index].get(search.suspects[-1])
        return result is not None and not self._is_todays(index, result, is_exact=True)

    def run(self) -> None:
        searches = self._search([*self._seeds], is_exact=False)
        doubted = [
            index for index in searches if self._may_have_been_mended(index, searches[index])
        ]
        for index, search in self._search(doubted, is_exact=True).items():
            before = (self._results[index].get(commit) for commit in search.last_good)
            if all(result is not None and result.has_passed for result in before):
                searches[index] = search
        runs = [
            (commit, index)
            for index, search in searches.items()
            for commit in (search.suspects[-1], *search.last_good) * _CONFIRMATIONS
        ]
        confirmed: dict[int, list[tuple[str, bool | None]]] = {index: [] for index in searches}
        for (commit, index), result in zip(runs, self._try(runs), strict=True):
            confirmed[index].append((commit, self._is_bad(index, result)))
            self._results[index][commit] = result
        for index, search in searches.items():
            self._conclude(index, search.suspects, confirmed[index])

    def _why_passed_over(self, index: int, commit: str) -> str:
        result = self._results[index][commit]
        return result.why_not_run or f"it failed with {first_line(result.symptoms[0].headline)}"

    def _conclude(
        self, index: int, suspects: list[str], confirmed: list[tuple[str, bool | None]]
    ) -> None:
        record = self._run.record.tests[index]
        last = suspects[-1]
        title = self._commits.title
        since = self._baselines.parents
        at_last = {is_bad for commit, is_bad in confirmed if commit == last}
        before = {is_bad for commit, is_bad in confirmed if commit != last} - {None}
        is_first = not any(commit in since for commit, _ in confirmed if commit != last)
        if at_last == {False} and last == [*self._parents][-1]:
            record.bisection = PASSES_ALONE
        elif at_last == {None}:
            why = self._why_passed_over(index, last)
            record.bisection = (
                f"it cannot be bisected, since its failure did not come back alone ({why})"
            )
        elif at_last == before == {True} and is_first:
            record.bisection = f"it failed already where this branch left {self._baselines.label}"
        elif at_last != {True} or True in before:
            record.bisection = "it is too flaky to bisect: one commit gave it different results"
        elif len(suspects) > 1:
            record.suspect_commits = list(filter(None, suspects))
            record.bisection = (
                f"the first bad commit is one of {len(suspects)}, "
                f"from {title(suspects[0])} to {title(last)}; "
                f"{counted(len(suspects) - 1, 'commit')} had to be passed over "
                f"({self._why_passed_over(index, suspects[0])})"
            )
        else:
            record.first_bad_commit = last or None
            record.bisection = (
                f"the first bad commit is {title(last)}" if last else f"{title(last)} broke it"
            )
