"""The commands that repeat this run's failures."""

import copy

import pytest

from torchrig._pytest.compat import end_hooks
from torchrig._pytest.controller.repeating.arguments import options_of, sort_by_harm
from torchrig._pytest.options import typed_flags
from torchrig._pytest.registry import all_options
from torchrig._records import credentials, shell
from torchrig._records.files import printable
from torchrig._records.paths import relative
from torchrig._schedule.events import Test

_OURS = {f"--{option.name}" for option in all_options()}
# A replay has no use for these, and they would overwrite this run's reports.
_NOT_FOR_A_REPLAY = ("--cov", "--log-file", "--report-log", "--html", "--rig-", "--rootdir")


def _as_typed(options: list[str]) -> list[str]:
    """Respell pytest's arguments for torchrig's own commands."""
    if typed_flags(options) & _OURS:  # It is another plugin's too.
        return ["--", *options]
    return [
        word.replace("--rig-", "--", 1) if word.startswith("--rig-") else word for word in options
    ]


class Command:
    """This run's command line, less what chooses tests or writes reports."""

    def __init__(self, config: pytest.Config, seed: int, saved_as: str | None) -> None:
        """`saved_as` names the record that will tell what ran before each failure."""
        self._config = config
        self.seed = seed
        self._saved_as = saved_as
        here = config.invocation_params.dir
        typed = config.option.file_or_dir
        self.paths = {
            printable(word): printable(relative(here / path, config.rootpath) + rest + names)
            for word in typed
            for path, rest, names in [word.partition("::")]
        }
        if not typed and here != config.rootpath:
            self.paths[""] = printable(relative(here, config.rootpath))
        self._options = options_of(map(str, config.invocation_params.args), typed)

    def with_seed(self, seed: int) -> "Command":
        other = copy.copy(self)
        other.seed = seed
        return other

    def _join(self, options: list[str], chosen: list[str], *, after_others: bool) -> str:
        words = ["torchrig", "test", "--seed", str(self.seed)]
        if after_others and self._saved_as is not None:
            words += ["--after", self._saved_as]
        opening = credentials.for_a_shell([*words, *_as_typed(options)])
        return printable(f"{opening} {shell.join(chosen)}")

    def _choosing(self, test: Test) -> list[str]:
        """pytest cannot find by its id a test whose own name has `::` or `[` in it."""
        names = test.id.partition("::")[2]
        if test.is_found_by_id:
            return [self._argument(test.address.file, f"::{names}" if names else "")]
        return [self._argument(test.address.file), f"--rig-only={test.id}"]

    def for_imports(self, files: list[str], test: Test) -> str:
        """Import these files, and run that test alone."""
        paths = [self._argument(file) for file in (*files, test.address.file)]
        return self._join(self._options, [*paths, f"--rig-only={test.id}"], after_others=False)

    def for_sequence(self, tests: list[Test]) -> str:
        """Run these tests in one worker, in this order."""
        chosen = [word for test in tests for word in self._choosing(test)]
        if not all(test.is_found_by_id for test in tests):
            chosen += [f"--rig-only={test.id}" for test in tests if test.is_found_by_id]
        options = ["--rig-jobs=1", *options_of(self._options, (), ["--rig-jobs"])]
        if hasattr(self._config.option, "randomly_reorganize"):
            options.append("--randomly-dont-reorganize")
        may_be_reordered = bool(end_hooks.having(self._config, ["collection_modifyitems"]))
        return self._join(options, chosen, after_others=may_be_reordered)

    def for_test(self, test: Test, *, after_others: bool) -> str:
        """It was `after_others` if its worker had run another test, or imported another file."""
        # Where the suite seeds at import, a test draws what the file's earlier tests left.
        if test.seeded_by_suite:
            return self.for_file(test.address.file, after_others=after_others)
        return self._join(self._options, self._choosing(test), after_others=after_others)

    def for_file(self, path: str, *, after_others: bool) -> str:
        return self._join(self._options, [self._argument(path)], after_others=after_others)

    def for_replay(self) -> str:
        """Spell the options that `torchrig replay` needs, and will not take from a record."""
        left_out = sort_by_harm(self._options).left_out
        needed = [each for each in left_out if not each[0].startswith(_NOT_FOR_A_REPLAY)]
        words = [word for option in needed for word in option]
        return printable(credentials.for_a_shell(_as_typed(words)))

    def _argument(self, path: str, names: str = "") -> str:
        config = self._config
        return relative(config.rootpath / path, config.invocation_params.dir) + names
