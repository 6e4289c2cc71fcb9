"""The command that repeats one test of this run."""

import copy
import os
import shlex
from collections.abc import Container, Iterable

import pytest

from torchrig._pytest.options import OPTIONS
from torchrig._records.files import printable
from torchrig._schedule.events import Test

_OURS = {f"--{option.name}" for option in OPTIONS}
# These would overwrite this run's reports, or choose other tests.
_DROPPED = {
    "--rig",
    "--rig-blame",
    "--rig-bisect",
    "--rig-changed",
    "--rig-watch",
    "--rig-no-watch",
}
_DROPPED |= {"--lf", "--last-failed", "--ff", "--failed-first", "--sw", "--stepwise"}
_DROPPED_WITH_VALUE = {"--junitxml", "--junit-xml"} | {
    f"--rig-{name}"
    for name in (
        "seed",
        "json",
        "html",
        "debug-log",
        "shard",
        "timings",
        "traces",
        "retries",
        "only",
        "seeds",
        "store",
        "against",
        "against-python",
    )
}


def options_of(
    arguments: Iterable[str], paths: Iterable[str], also_dropping: Container[str] = ()
) -> list[str]:
    """Return a run's arguments, less what chooses tests or writes reports."""
    words, kept = list(arguments), []
    for path in paths:
        if path in words:
            del words[len(words) - 1 - words[::-1].index(path)]
    remaining = iter(words)
    for word in remaining:
        name, has_value, _ = word.partition("=")
        if name in _DROPPED_WITH_VALUE or name in also_dropping:
            if not has_value:
                next(remaining, None)
        elif word not in _DROPPED and word != "-ptorchrig":
            kept.append(word)
    return kept


class Command:
    """This run's command line, less what chooses tests or writes reports."""

    def __init__(self, config: pytest.Config, seed: int) -> None:
        self._config = config
        here, typed = config.invocation_params.dir, config.option.file_or_dir
        self.paths = {
            printable(word): printable(os.path.relpath(here / path, config.rootpath) + rest + names)
            for word in typed
            for path, rest, names in [word.partition("::")]
        }
        if not typed and here != config.rootpath:
            self.paths[""] = printable(os.path.relpath(here, config.rootpath))
        others = options_of(map(str, config.invocation_params.args), typed)
        if any(word.partition("=")[0] in _OURS for word in others):
            others.insert(0, "--")
        else:
            others = [
                word.replace("--rig-", "--", 1) if word.startswith("--rig-") else word
                for word in others
            ]
        self._words = ["torchrig", "test", "--seed", str(seed), *others]

    def with_seed(self, seed: int) -> "Command":
        other = copy.copy(self)
        vars(other)["_words"] = [*self._words[:3], str(seed), *self._words[4:]]
        return other

    def _choosing(self, test: Test) -> list[str]:
        """pytest cannot find by its id a test whose own name has `::` or `[` in it."""
        names = test.id.partition("::")[2]
        if test.is_found_by_id:
            return [self._argument(test.address.file, f"::{names}" if names else "")]
        return [self._argument(test.address.file, ""), f"--rig-only={test.id}"]

    def for_imports(self, files: list[str], test: Test) -> str:
        """Import these files, and run that test alone."""
        paths = [self._argument(file, "") for file in (*files, test.address.file)]
        return shlex.join([*self._words, *paths, f"--rig-only={test.id}"])

    def for_sequence(self, tests: list[Test]) -> str:
        """Run these tests in one worker, in this order."""
        paths = [word for test in tests for word in self._choosing(test)]
        if not all(test.is_found_by_id for test in tests):
            paths += [f"--rig-only={test.id}" for test in tests if test.is_found_by_id]
        in_order = (
            ["-p", "no:randomly"] if self._config.pluginmanager.has_plugin("randomly") else []
        )
        words = [word for word in self._words if not word.startswith(("--jobs=", "--rig-jobs="))]
        return shlex.join([*words[:2], "-j1", *words[2:], *in_order, *paths])

    def for_test(self, test: Test) -> str:
        # Where the suite seeds at import, a test draws what the file's earlier tests left.
        if test.seeded_by_suite:
            return self.for_file(test.address.file)
        return shlex.join([*self._words, *self._choosing(test)])

    def for_file(self, path: str) -> str:
        return shlex.join([*self._words, self._argument(path, "")])

    def _argument(self, path: str, names: str) -> str:
        config = self._config
        return os.path.relpath(config.rootpath / path, config.invocation_params.dir) + names
