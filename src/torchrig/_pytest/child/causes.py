"""Saying where a test failed, in terms that hold for another seed or another commit."""

import inspect
import linecache
import os
import traceback
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest

from torchrig._probes.installed import is_installed
from torchrig._schedule.changes import Cause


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
    return f"{Path(os.path.relpath(file, root)).as_posix()}:{number}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    report = yield
    if report.failed and (error := call.excinfo) is not None:
        frames = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.tb)][::-1]
        line = line_of(frames, files_of(item))
        own = next((each for each in frames if not is_installed(each[0])), ("", 0))
        where = place(*line, str(item.config.rootpath)) if line else ""
        cannot_import = error.errisinstance((ImportError, SyntaxError))
        report.rig_cause = Cause(
            error.typename, where, linecache.getline(*own).strip(), cannot_import
        )
    return report
