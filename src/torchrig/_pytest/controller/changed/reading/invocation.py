"""A command's words, sorted by what they can do. No conftest is needed to read them."""

import itertools
import os
import re
import shlex

import pytest

from torchrig._pytest.compat import private

# These can change no test's outcome.
_SWITCHES = re.compile(
    r"-[qvxl]+|-r\w+|-j\d+|-n\w+|-ptorchrig|--(rig|quiet|verbose|exitfirst|no-header|showlocals"
    r"|ff|nf|failed-first|new-first|cov|cov-branch|cov-append|no-cov|collect-only|co|full-trace"
    r"|disable-warnings|continue-on-collection-errors"
    r"|(rig-no-|no-rig-|rig-)(changed|watch|leaks|blame|bisect|plan))"
)
_WITH_A_VALUE = re.compile(
    r"-n|-r|--(tb|color|maxfail|durations(-min)?|junit-?xml|cov|cov-(report|fail-under)|basetemp|dist"
    r"|rig-(jobs|json|html|debug-log|timings|store|shard|retries|hungriest|start|build"
    r"|changed-ignore|against(-python)?))"
)
_CHOOSE_TESTS = ("-k", "-m", "--deselect", "--rig-only")
_CHOOSE_FILES = ("--ignore", "--ignore-glob")
_GO_BY_THE_LAST_RUN = (
    "--lf",
    "--last-failed",
    "--sw",
    "--stepwise",
    "--sw-skip",
    "--stepwise-skip",
)


class Invocation:
    """They come from the configuration's `addopts`, from PYTEST_ADDOPTS and from the command."""

    def __init__(self, config: pytest.Config, addopts: object) -> None:
        root, here = config.rootpath, config.invocation_params.dir
        configured = addopts if isinstance(addopts, list) else shlex.split(str(addopts))
        inherited = shlex.split(os.getenv("PYTEST_ADDOPTS", ""))
        self.options: list[str] = []
        self.filters: list[str] = []
        self.ignores: list[str] = []
        self.paths: list[str] = []
        self.folder = os.path.relpath(here, root)
        words = iter(map(str, [*configured, *inherited, *config.invocation_params.args]))
        may_be_a_value = False
        for word in words:
            flag, has_value, value = word.partition("=")
            is_value, may_be_a_value = may_be_a_value, False
            if _SWITCHES.fullmatch(word):
                continue
            if _WITH_A_VALUE.fullmatch(flag):
                list(itertools.islice(words, not has_value))
            elif flag in _CHOOSE_FILES:
                self.ignores.append(os.path.relpath(here / (value or next(words, "")), root))
            elif flag in _CHOOSE_TESTS or word[:2] in _CHOOSE_TESTS or flag in _GO_BY_THE_LAST_RUN:
                self.filters += [word, *itertools.islice(words, word in _CHOOSE_TESTS)]
            elif word.startswith("-") or is_value:
                self.options.append(word.replace(str(root), ""))
                is_a_flag = word.startswith("--") or (
                    word.startswith("-") and len(word) == len("-p")
                )
                may_be_a_value = is_a_flag and not (has_value or private.is_a_switch(config, word))
            else:
                self.paths.append(os.path.relpath(here / word, root))
        is_partial = any("::" in each or each.startswith("..") for each in self.paths)
        self.goes_by_the_last_run = bool({*self.filters} & {*_GO_BY_THE_LAST_RUN})
        self.can_be_listed = not (is_partial or self.goes_by_the_last_run)
        """The same files would give it the same tests."""
