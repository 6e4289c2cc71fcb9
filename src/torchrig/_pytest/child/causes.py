"""Adding to a failed report its whole message and its frames, which pytest would cut short."""

import contextlib
import doctest
import inspect
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import pytest

from torchrig._records.paths import relative

_MOST_FRAMES = 100
_comparison: list[str] = []
"""How the values in the latest failed `assert` differ."""


def files_of(item: pytest.Item) -> set[str]:
    """A test may be inherited from a class in another file."""
    code = getattr(inspect.unwrap(getattr(item, "function", id)), "__code__", None)
    return {str(item.path), *([code.co_filename] if code else ())}


def line_of(innermost_first: Iterable[tuple[str, int]], files: set[str]) -> tuple[str, int] | None:
    """Pick the test's own line or, for a fixture, a conftest's."""
    return next(
        (each for each in innermost_first if each[0] in files or each[0].endswith("conftest.py")),
        None,
    )


def place(file: str, number: int, root: str) -> str:
    return f"{relative(file, root)}:{number}"


def _within(error: BaseException) -> list[BaseException | None]:
    """List the errors that this one came from, or stands for."""
    if isinstance(error, doctest.UnexpectedException):
        return [error.exc_info[1]]
    inner = [error.__cause__ or (None if error.__suppress_context__ else error.__context__)]
    for name in ("exceptions", "failures"):  # Of a group, and of several doctests.
        members = getattr(error, name, None)
        if isinstance(members, list | tuple):
            inner += [each for each in members if isinstance(each, BaseException)]
    return inner


def _messages(error: BaseException | None, seen: set[int]) -> Iterator[str]:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    if isinstance(error, doctest.DocTestFailure):
        yield f"{error.example.source} expected {error.example.want} got {error.got}"
    elif isinstance(error, doctest.UnexpectedException):
        yield error.example.source
    elif isinstance(error, pytest.FixtureLookupError):
        yield f"no fixture {error.argname}"
    elif type(error).__name__ != "MultipleDoctestFailures":
        yield from traceback.format_exception_only(type(error), error)
    said = getattr(error, "stderr", None)
    if isinstance(said, str | bytes):  # By a child process.
        yield from map(os.fsdecode, said.strip().splitlines()[-1:])
    for each in _within(error):
        yield from _messages(each, seen)


def _not_finite(entry: Any) -> set[str]:
    """Say what a failed `assert` has among its arrays, of which pytest shows only the ends."""
    torch = sys.modules.get("torch")
    numpy = sys.modules.get("numpy")
    # A subclass may talk to other ranks, or hold no data.
    kinds = {torch.Tensor: torch, torch.nn.Parameter: torch} if torch else {}
    kinds |= {numpy.ndarray: numpy} if numpy else {}
    found = set()
    with contextlib.suppress(Exception):
        words = set(re.findall(r"\w+", str(entry.statement)))
        for name, value in entry.locals.items():
            if (name in words or name.startswith("@py_assert")) and type(value) in kinds:
                library = kinds[type(value)]
                tests = {"nan": library.isnan, "inf": library.isinf}
                with contextlib.suppress(Exception):
                    found |= {f"with {what}" for what, test in tests.items() if test(value).any()}
    return found


@pytest.hookimpl(wrapper=True)
def pytest_assertrepr_compare() -> Generator[None, list[list[str]], list[list[str]]]:
    explanations = yield
    _comparison[:] = next(filter(None, explanations), [])
    return explanations


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    report = yield
    if report.failed and (error := call.excinfo) is not None:
        frames = [
            (frame.f_code.co_filename, number or 0, frame.f_code.co_name)
            for frame, number in traceback.walk_tb(error.tb)
        ]
        frames[_MOST_FRAMES:-_MOST_FRAMES] = []
        line = line_of((each[:2] for each in reversed(frames)), files_of(item))
        where = place(*line, str(item.config.rootpath)) if line else ""
        message = "\n".join(_messages(error.value, set()))
        if "Full output truncated" in message:
            message = "\n".join([message, *_comparison])
        if error.errisinstance(AssertionError):
            message = "\n".join([message, *sorted(_not_finite(error.traceback[-1]))])
        if isinstance(error.value, subprocess.CalledProcessError) and error.value.stderr is None:
            message = "\n".join([message, *report.capstderr.strip().splitlines()[-1:]])
        report.rig_cause = (error.typename, message, frames, where)
    _comparison.clear()
    return report
