"""The worker's part in `--tolerances`: putting each comparison down to a line of the test."""

import linecache
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Generator
from types import FrameType
from typing import Any

import pytest

from torchrig import _patches
from torchrig._probes import tolerances
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._probes.tolerances import Comparison
from torchrig._pytest.child.causes import files_of, line_of, place
from torchrig._schedule.tolerances import Share, together

_OF_TESTS = re.compile(r"(^|[/\\_])(test|conftest)")
_PASSES_IT_ON = re.compile(r"\s*return\b")


def _is_asserted(frame: FrameType | None, files: set[str], root: str) -> bool:
    """The code under test may call `allclose` for its own ends."""
    while frame is not None:
        file = frame.f_code.co_filename
        text = linecache.getline(file, frame.f_lineno or 0)
        if not str(frame.f_globals.get("__name__")).startswith(("torch.", "_pytest.")):
            if (
                file in files
                or "assert" in text.lower()
                or _OF_TESTS.search(file.removeprefix(root))
            ):
                return True
            if not _PASSES_IT_ON.match(text):
                return False
        frame = frame.f_back
    return False


class Tolerances:
    """A plugin."""

    def __init__(self, config: pytest.Config) -> None:
        self._root, self._files = str(config.rootpath), set[str]()
        self._shares: dict[tuple[str, int, bool], Share] = {}
        """By line, and by whether the comparisons passed."""
        self._failed_at: set[tuple[str, int]] = set()
        self._watch_approx(tolerances.Watch(self._hear))

    def _watch_approx(self, watch: tolerances.Watch) -> None:
        kind = type(pytest.approx(1.0))
        equals: Any = kind.__eq__

        def watched(approx: Any, actual: Any) -> Any:
            __tracebackhide__ = True
            passed = equals(approx, actual)

            def measure() -> Comparison:
                rtol = approx.rel or (approx.abs is None) * approx.DEFAULT_RELATIVE_TOLERANCE
                atol = approx.DEFAULT_ABSOLUTE_TOLERANCE if approx.abs is None else approx.abs
                values = complex(actual), complex(approx.expected), float(approx.tolerance)
                return tolerances.of_numbers(*values, rtol, atol, passed=bool(passed))

            if not getattr(actual, "shape", ()):  # It has called itself for each element.
                watch.tell(measure, sys._getframe(1), raises=False)
            return passed

        hide_from_dynamo(watched, with_callees=True)
        _patches.APPROX.put(kind, __eq__=watched)

    def _hear(self, found: Comparison, frame: FrameType, raises: bool) -> None:
        if not self._files or not (raises or _is_asserted(frame, self._files, self._root)):
            return
        if line := line_of(
            ((f.f_code.co_filename, n) for f, n in traceback.walk_stack(frame)), self._files
        ):
            share, key = Share("", *found[:4]), (*line, found.has_passed)
            self._shares[key] = together([share, self._shares.get(key, share)])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._files = files_of(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo is not None:
            self._failed_at |= {(os.fspath(e.path), e.lineno + 1) for e in call.excinfo.traceback}
        return report

    def take(self) -> list[Share]:
        """A line was meant to be false if it was and the test went on, or was not and it failed."""
        by_line: dict[tuple[str, int], dict[bool, Share]] = defaultdict(dict)
        for (file, number, has_passed), share in self._shares.items():
            by_line[file, number][has_passed] = share
        shares = [
            together(list(found.values()))._replace(line=place(*line, self._root))
            for line, found in by_line.items()
            if (False in found) == self._is_within_a_failure(*line)
        ]
        self._shares, self._failed_at, self._files = {}, set(), set()
        return shares

    def _is_within_a_failure(self, file: str, number: int) -> bool:
        """A statement may span lines, and raise at another than the one that compared."""
        starts = (n for failed, n in self._failed_at if failed == file and n <= number)
        lines = (linecache.getlines(file)[n - 1 : number - 1] for n in starts)
        return any(not each or sum(t.count("(") - t.count(")") for t in each) > 0 for each in lines)
