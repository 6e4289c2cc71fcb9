"""Trying single failures on many commits, each in a worker that imports one file of it."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence

from torchrig._baseline import history
from torchrig._baseline.building.command import BuildError
from torchrig._baseline.checkout import Checkout
from torchrig._baseline.history import UNCOMMITTED
from torchrig._process.git import GitError
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.features.against.controller.baselines import Baselines
from torchrig._pytest.features.against.controller.proving import Asked, proven_results
from torchrig._records.files import printable
from torchrig._schedule.events import Circumstances
from torchrig._schedule.reruns.alike import Likeness
from torchrig._schedule.reruns.rerun import ABSENT, Rerun, RerunResult


class Commits:
    """The other versions of one run. It knows where each has lain, and so can compare failures."""

    def __init__(self, run: LiveRun, baselines: Baselines) -> None:
        self._run = run
        self._baselines = baselines

    @property
    def likeness(self) -> Likeness:
        projects = roots = [self._run.config.rootpath]
        checkouts = self._baselines.checkouts
        if checkouts is not None:
            tree = checkouts.tree
            projects = [tree.root, *checkouts.code_folders, *tree.installed]
            roots = [tree.root, *checkouts.code_folders, *checkouts.folders, *tree.install_folders]
        return Likeness(map(str, projects), map(str, roots), tempfile.gettempdir())

    def title(self, commit: str) -> str:
        return printable(history.title(self._baselines.tree, commit))

    def check_out(self, commit: str, *, with_todays_tests: bool = False) -> Checkout | str:
        """Return it, or why it cannot be had."""
        baselines = self._baselines
        assert baselines.checkouts is not None
        label = baselines.label if commit == baselines.commit else commit[:9]
        try:
            checkout = baselines.checkouts.of(commit, label, is_mixed=with_todays_tests)
        except (BuildError, GitError, OSError) as error:
            self._run.note(str(error))
            return printable(str(error).partition("\n")[0])
        if with_todays_tests:
            baselines.lay_todays_tests_over(checkout)
        return checkout

    def _rerun(self, index: int, seed: int, baseline: int | None) -> Rerun:
        tests = self._run.tests
        test = tests[index]
        if not self._run.failures[index][seed].has_failed_a_check:
            test = test.unchecked()
        # Where the suite seeds itself, a test continues the random numbers of those before it.
        earlier = tests[:index] if test.seeded_by_suite else []
        after = [each for each in earlier if each.address.file == test.address.file]
        return Rerun(test, Circumstances(seed, True, baseline), after, is_isolated=True)

    def try_on(
        self,
        versions: Mapping[str, Checkout | str],
        runs: Sequence[tuple[str, int, int]],
        *,
        is_spawned: bool = False,
    ) -> list[RerunResult]:
        """Each run names a commit, one of today's tests and a seed."""
        tests = self._run.tests
        baselines = self._baselines
        files = [tests[index].address.file for _, index, _ in runs]
        numbers = {
            commit: baselines.by_file(version, files, is_spawned=is_spawned)
            for commit, version in versions.items()
            if isinstance(version, Checkout)
        }
        found: dict[int, RerunResult] = {}
        todays: dict[int, Rerun] = {}
        others: dict[int, Asked] = {}
        for position, (commit, index, seed) in enumerate(runs):
            if commit == UNCOMMITTED:
                todays[position] = self._rerun(index, seed, None)
            elif isinstance(version := versions[commit], str):
                found[position] = RerunResult(why_not_run=version)
            elif not baselines.has_file(version, files[position]):
                found[position] = RerunResult(why_not_run=ABSENT)
            else:
                others[position] = version, self._rerun(index, seed, numbers[commit])
        found |= zip(todays, self._run.results_of([*todays.values()]), strict=True)
        found |= zip(others, proven_results(self._run, [*others.values()]), strict=True)
        return [found[position] for position in range(len(runs))]

    def try_each(
        self, runs: Sequence[tuple[str, int, int]], *, with_todays_tests: bool, is_spawned: bool
    ) -> list[RerunResult]:
        """Check the commits out, try the runs, and clear the commits away."""
        with contextlib.ExitStack() as held:
            versions = {}
            for commit in dict.fromkeys(run[0] for run in runs if run[0] != UNCOMMITTED):
                versions[commit] = self.check_out(commit, with_todays_tests=with_todays_tests)
                version = versions[commit]
                if isinstance(version, Checkout):
                    held.callback(version.close)
            return self.try_on(versions, runs, is_spawned=is_spawned)
