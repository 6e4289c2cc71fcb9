"""A command's words, sorted by what they can do. No conftest is needed to read them."""

import itertools
import os
import re
import shlex

import pytest

from torchrig._pytest import registry
from torchrig._pytest.compat import private
from torchrig._records.paths import relative

_OF_PYTEST_WITH_NO_EFFECT = re.compile(
    r"-[qvxl]+|-r\w+|-j\d+|-n\w+|-ptorchrig|--(rig|quiet|verbose|exitfirst|no-header|showlocals"
    r"|ff|nf|failed-first|new-first|cov|cov-branch|cov-append|no-cov|collect-only|co|full-trace"
    r"|disable-warnings|continue-on-collection-errors)"
)
_OF_PYTEST_WITH_AN_IDLE_VALUE = re.compile(
    r"-n|-r|--(tb|color|maxfail|durations(-min)?|junit-?xml|cov|cov-(report|fail-under)|basetemp"
    r"|dist)"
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


def _is_an_idle_switch(word: str) -> bool:
    """Say whether it takes no value, and can change no test's outcome."""
    for option in registry.all_options():
        if not option.metavar and word in (option.flag, *option.negations):
            return not option.changes_outcomes
    return bool(_OF_PYTEST_WITH_NO_EFFECT.fullmatch(word))


def _has_an_idle_value(flag: str) -> bool:
    """Say whether it takes a value, which can change no test's outcome."""
    for option in registry.all_options():
        if option.metavar and flag == option.flag:
            return not option.changes_outcomes
    return bool(_OF_PYTEST_WITH_AN_IDLE_VALUE.fullmatch(flag))


def _may_take_the_next_word(config: pytest.Config, word: str) -> bool:
    is_a_lone_flag = word.startswith("--") or (word.startswith("-") and len(word) == len("-p"))
    return is_a_lone_flag and "=" not in word and not private.is_a_switch(config, word)


def _words(config: pytest.Config, addopts: object) -> list[str]:
    configured = addopts if isinstance(addopts, list) else shlex.split(str(addopts))
    inherited = shlex.split(os.getenv("PYTEST_ADDOPTS", ""))
    return [str(word) for word in (*configured, *inherited, *config.invocation_params.args)]


class Invocation:
    """The words of the configuration's `addopts`, of PYTEST_ADDOPTS and of the command."""

    def __init__(self, config: pytest.Config, addopts: object) -> None:
        root = config.rootpath
        here = config.invocation_params.dir
        self.options: list[str] = []
        """Those that may change an outcome."""
        self.filters: list[str] = []
        self.ignores: list[str] = []
        self.paths: list[str] = []
        self.folder = relative(here, root)
        words = iter(_words(config, addopts))
        next_may_be_a_value = False
        for word in words:
            flag, has_value, value = word.partition("=")
            may_be_a_value = next_may_be_a_value
            next_may_be_a_value = False
            if _is_an_idle_switch(word):
                continue
            if _has_an_idle_value(flag):
                if not has_value:
                    next(words, None)
            elif flag in _CHOOSE_FILES:
                self.ignores.append(relative(here / (value or next(words, "")), root))
            elif flag in _CHOOSE_TESTS or word[:2] in _CHOOSE_TESTS or flag in _GO_BY_THE_LAST_RUN:
                self.filters.append(word)
                if word in _CHOOSE_TESTS:
                    self.filters += itertools.islice(words, 1)
            elif word.startswith("-") or may_be_a_value:
                self.options.append(word.replace(str(root), ""))
                next_may_be_a_value = _may_take_the_next_word(config, word)
            else:
                self.paths.append(relative(here / word, root))
        is_partial = any("::" in each or each.startswith("..") for each in self.paths)
        self.goes_by_the_last_run = not set(self.filters).isdisjoint(_GO_BY_THE_LAST_RUN)
        self.can_be_listed = not (is_partial or self.goes_by_the_last_run)
        """The same files would give it the same tests."""
