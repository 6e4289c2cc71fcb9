"""Sorting a run's arguments: which belong in a command, and which a replay may take on trust."""

import argparse
import importlib.metadata
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torchrig._process.warm.address import ROOT_MARKS
from torchrig._pytest.options import typed_flags
from torchrig._pytest.registry import all_options
from torchrig._records.credentials import MASK

_SWITCHES = [option for option in all_options() if not option.metavar]
_WITH_VALUE = [option for option in all_options() if option.metavar]

# These would overwrite this run's reports, or choose other tests.
_DROPPED = {
    *("-ptorchrig", "--rig", "--rig-no-watch", "--cache-clear"),
    *("--lf", "--last-failed", "--ff", "--failed-first", "--sw", "--stepwise"),
    *(option.flag for option in _SWITCHES if not option.in_commands),
}
_DROPPED_WITH_VALUE = {
    *("--junitxml", "--junit-xml", "--basetemp", "--rig-only"),
    *(option.flag for option in _WITH_VALUE if not option.in_commands),
}
_OF_PYTEST_SPLIT = ("--splits", "--group")

# None of these writes a file, or runs code that is not the project's or an installed plugin's.
_HARMLESS_SWITCHES = (
    *("-q", "--quiet", "-v", "--verbose", "-s", "-l", "--showlocals", "--full-trace", "-x"),
    *("--exitfirst", "--no-header", "--no-summary", "--disable-warnings", "--runxfail"),
    *("--strict-markers", "--strict-config", "--doctest-modules", "--noconftest"),
    *("--continue-on-collection-errors", "--disable-plugin-autoload", "--forked", "--no-cov"),
    *("--randomly-dont-reorganize", "--randomly-dont-reset-seed"),
    *(option.flag for option in _SWITCHES if option.is_harmless),
    *(flag for option in _SWITCHES if option.is_harmless for flag in option.negations),
)
_HARMLESS_WITH_VALUE = (
    *("-k", "-m", "-r", "--deselect", "--ignore", "--ignore-glob", "--maxfail", "--tb"),
    *("--capture", "--show-capture", "--color", "--durations", "--assert", "--import-mode"),
    *("--doctest-glob", "--log-level", "--log-cli-level", "-n", "--numprocesses", "--dist"),
    *("--timeout", "--timeout-method", "--reruns", "--asyncio-mode"),
    *("--randomly-seed", "--hypothesis-seed", "--hypothesis-profile"),
    *(option.flag for option in _WITH_VALUE if option.is_harmless),
    *("-p", "-o", "--override-ini", "-W", "--pythonwarnings", "-c", "--config-file"),
)
_HARMLESS_SETTINGS = (
    *("xfail_strict", "strict_xfail", "empty_parameter_set_mark", "python_classes"),
    *("python_functions", "doctest_optionflags", "log_level", "timeout", "asyncio_mode"),
)


def options_of(
    arguments: Iterable[str], paths: Iterable[str], also_dropping: Iterable[str] = ()
) -> list[str]:
    """Return a run's arguments, less what chooses tests or writes reports."""
    kept = []
    words = without_paths(arguments, paths)
    dropped = {*_DROPPED_WITH_VALUE, *also_dropping}
    if "--splits" in typed_flags(words):
        dropped.update(_OF_PYTEST_SPLIT)
    remaining = iter(words)
    for word in remaining:
        name, has_value, _ = word.partition("=")
        if name in dropped:
            if not has_value:
                next(remaining, None)
        elif word not in _DROPPED:
            kept.append(word)
    return kept


def without_paths(arguments: Iterable[str], paths: Iterable[str]) -> list[str]:
    backwards = list(arguments)[::-1]
    for path in paths:
        if path in backwards:
            backwards.remove(path)
    return backwards[::-1]


def is_in_the_project(argument: str) -> bool:
    """Say whether it names a file or a folder in the project that holds the working folder."""
    here = Path.cwd()
    marked = (
        folder
        for folder in (here, *here.parents)
        if any((folder / name).exists() for name in ROOT_MARKS)
    )
    path = Path(argument.partition("::")[0])
    try:
        is_inside = path.resolve(strict=True).is_relative_to(next(marked, here).resolve())
    except (OSError, ValueError):
        return False
    return is_inside and not argument.startswith(("-", "@"))  # pytest reads arguments from @FILE.


def _is_harmless(flag: str, value: str) -> bool:
    if MASK in value:
        return False
    if flag == "-p":
        if value.startswith("no:"):
            return True
        installed = importlib.metadata.entry_points(group="pytest11")
        return any(value in (e.name, e.module) for e in installed)
    if flag in ("-o", "--override-ini"):
        return value == "addopts=" or value.partition("=")[0] in _HARMLESS_SETTINGS
    if flag in ("-W", "--pythonwarnings"):  # pytest imports the module of a filter's category.
        category = [*value.split(":"), "", ""][2].strip()
        return bool(re.fullmatch(r"((torch|numpy|pytest)\.[\w.]+|\w*)", category))
    if flag in ("-c", "--config-file"):
        return is_in_the_project(value)
    return True


class _Respell(argparse.Action):
    """Notes an option as one word, so that pytest cannot read its value as anything else."""

    def __call__(self, parser: Any, found: Any, value: Any, flag: str | None = None) -> None:
        assert flag is not None
        if self.nargs == 0:
            found.words.append(flag)
        elif not _is_harmless(flag, value):
            parser.error(flag)
        elif flag.startswith("--"):
            found.words.append(f"{flag}={value}")
        elif value:
            found.words.append(flag + value)


class _HarmlessParser(argparse.ArgumentParser):
    """Knows only the harmless options, and raises ValueError at any other."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        for flag in _HARMLESS_SWITCHES:
            self.add_argument(flag, action=_Respell, nargs=0)
        for flag in _HARMLESS_WITH_VALUE:
            self.add_argument(flag, action=_Respell)
        self.add_argument("paths", nargs="*")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class Sorted(NamedTuple):
    harmless: list[str]
    left_out: list[list[str]]
    """Each option with its values."""


def sort_by_harm(words: Iterable[str]) -> Sorted:
    """Part the options that are known to be harmless from all others."""
    options: list[list[str]] = []
    for word in words:
        if word.startswith("-") or not options:
            options.append([])
        options[-1].append(word)
    parser = _HarmlessParser()
    result = Sorted([], [])
    for option in options:
        try:
            found = parser.parse_args(option, argparse.Namespace(words=[]))
        except ValueError:
            result.left_out.append(option)
            continue
        result.harmless.extend(found.words)
        for path in found.paths:  # An early record does not list its paths apart.
            if is_in_the_project(path):
                result.harmless.append(path)
            else:
                result.left_out.append([path])
    return result
