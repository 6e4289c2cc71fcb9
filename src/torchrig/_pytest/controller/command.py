"""The command that repeats one test of this run."""

import os
import shlex

import pytest

from torchrig._pytest.options import OPTIONS
from torchrig._schedule.events import Test

_OURS = {f"--{option.name}" for option in OPTIONS}
# These would overwrite this run's reports, or choose other tests.
_DROPPED = {"--rig", "--rig-blame", "--rig-watch", "--rig-no-watch"}
_DROPPED |= {"--lf", "--last-failed", "--ff", "--failed-first", "--sw", "--stepwise"}
_DROPPED_WITH_VALUE = {"--junitxml", "--junit-xml"} | {
    f"--rig-{name}"
    for name in ("seed", "json", "html", "debug-log", "shard", "timings", "traces", "retries")
}


def _names(test: Test) -> str:
    return "".join(test.id.partition("::")[1:])


class Command:
    """This run's command line, less what chooses tests or writes reports."""

    def __init__(self, config: pytest.Config, seed: int) -> None:
        self._config = config
        words = list(map(str, config.invocation_params.args))
        for path in config.option.file_or_dir:
            if path in words:
                del words[len(words) - 1 - words[::-1].index(path)]
        ours, others = ["--seed", str(seed)], []
        remaining = iter(words)
        for word in remaining:
            name, has_value, _ = word.partition("=")
            if name in _DROPPED_WITH_VALUE:
                if not has_value:
                    next(remaining, None)
            elif word not in _DROPPED and word != "-ptorchrig":
                others.append(word)
        if any(word.partition("=")[0] in _OURS for word in others):
            others.insert(0, "--")
        else:
            others = [
                word.replace("--rig-", "--", 1) if word.startswith("--rig-") else word
                for word in others
            ]
        self._words = ["torchrig", "test", *ours, *others]

    def for_sequence(self, tests: list[Test]) -> str:
        """Run these tests in one worker, in this order."""
        paths = [self._argument(test.address.file, _names(test)) for test in tests]
        in_order = (
            ["-p", "no:randomly"] if self._config.pluginmanager.has_plugin("randomly") else []
        )
        words = [word for word in self._words if not word.startswith(("--jobs=", "--rig-jobs="))]
        return shlex.join([*words[:2], "-j1", *words[2:], *in_order, *paths])

    def for_test(self, test: Test) -> str:
        # Where the suite seeds at import, a test draws what the file's earlier tests left.
        return self.for_file(test.address.file, "" if test.seeded_by_suite else _names(test))

    def for_file(self, path: str, names: str = "") -> str:
        return shlex.join([*self._words, self._argument(path, names)])

    def _argument(self, path: str, names: str) -> str:
        config = self._config
        return os.path.relpath(config.rootpath / path, config.invocation_params.dir) + names
