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
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._pytest.child.causes import files_of, line_of, place
from torchrig._pytest.features.tolerances import comparisons
from torchrig._pytest.features.tolerances.comparisons import Comparison
from torchrig._pytest.features.tolerances.shares import Share, SharesUsed, together
from torchrig._pytest.hooks import ChildContext, ChildPart

_OF_TESTS = re.compile(r"(^|[/\\_])(test|conftest)")
_PASSES_IT_ON = re.compile(r"\s*return\b")


def _is_asserted(frame: FrameType | None, files: set[str], root: str) -> bool:
    """Say whether a test acts on this comparison. The code under test may compare for itself."""
    while frame is not None:
        file = frame.f_code.co_filename
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("torch.", "_pytest.")):
            text = linecache.getline(file, frame.f_lineno or 0)
            is_in_tests = file in files or _OF_TESTS.search(file.removeprefix(root))
            if is_in_tests or "assert" in text.lower():
                return True
            if not _PASSES_IT_ON.match(text):
                return False
        frame = frame.f_back
    return False


def _measure_approx(approx: Any, actual: Any, *, has_passed: bool) -> Comparison:
    rtol = approx.rel or 0
    if not approx.rel and approx.abs is None:
        rtol = approx.DEFAULT_RELATIVE_TOLERANCE
    atol = approx.abs
    if atol is None:
        atol = approx.DEFAULT_ABSOLUTE_TOLERANCE
    expected = complex(approx.expected)
    allowed = float(approx.tolerance) if expected == expected else 0.0
    return comparisons.of_numbers(complex(actual), expected, allowed, rtol, atol, passed=has_passed)


def _watch_approx(watch: comparisons.Watch) -> None:
    """Have `pytest.approx` tell the watch of each number that it compares."""
    kind = type(pytest.approx(1.0))
    equals: Any = kind.__eq__

    def watched(approx: Any, actual: Any) -> Any:
        __tracebackhide__ = True
        passed = equals(approx, actual)

        def measure() -> Comparison:
            return _measure_approx(approx, actual, has_passed=bool(passed))

        if not getattr(actual, "shape", ()):  # For an array, it has called itself for each element.
            watch.tell(measure, sys._getframe(1), raises=False)
        return passed

    hide_from_dynamo(watched, with_callees=True)
    _patches.APPROX.put(kind, __eq__=watched)


class ToleranceWatch(ChildPart):
    """Records how much of its tolerance each assertion used."""

    def __init__(self, context: ChildContext) -> None:
        super().__init__(context)
        self._root = str(context.config.rootpath)
        self._files: set[str] = set()
        """Those that hold the code of the test that is running."""
        self._shares: dict[tuple[str, int, bool], Share] = {}
        """By file and line, and by whether the comparisons passed."""
        self._failed_at: set[tuple[str, int]] = set()

    def rig_before_tests(self) -> None:
        _watch_approx(comparisons.Watch(self._hear))
        self.context.config.pluginmanager.register(self)

    def _hear(self, found: Comparison, frame: FrameType, raises: bool) -> None:
        if not self._files:
            return
        if not (raises or _is_asserted(frame, self._files, self._root)):
            return
        stack = ((each.f_code.co_filename, number) for each, number in traceback.walk_stack(frame))
        line = line_of(stack, self._files)
        if line is None:
            return
        share = Share("", *found[:4])
        key = (*line, found.has_passed)
        self._shares[key] = together([share, self._shares.get(key, share)])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._files = files_of(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and call.excinfo is not None:
            for entry in call.excinfo.traceback:
                self._failed_at.add((os.fspath(entry.path), entry.lineno + 1))
        return report

    def rig_findings(self, item: pytest.Item, *, has_raised: bool) -> list[SharesUsed]:
        """Return a share for each line, but for those that were meant to be false.

        Such a line was false and the test went on, or it was true and the test failed there.
        """
        by_line: dict[tuple[str, int], dict[bool, Share]] = defaultdict(dict)
        for (file, number, has_passed), share in self._shares.items():
            by_line[file, number][has_passed] = share
        shares = []
        for (file, number), by_result in by_line.items():
            was_false = False in by_result
            if was_false == self._is_within_a_failure(file, number):
                share = together(list(by_result.values()))
                shares.append(share._replace(line=place(file, number, self._root)))
        self._shares = {}
        self._failed_at = set()
        self._files = set()
        return [SharesUsed(shares)] if shares else []

    def _is_within_a_failure(self, file: str, number: int) -> bool:
        """Say whether a statement that failed holds this line. It may have begun further up."""
        for failed_file, start in self._failed_at:
            if failed_file == file and start <= number:
                above = "".join(linecache.getlines(file)[start - 1 : number - 1])
                if not above or above.count("(") > above.count(")"):
                    return True
        return False
