"""Timing wide fixtures, whose cost pytest adds to whichever test happens to need them first."""

from collections.abc import Generator
from time import perf_counter
from typing import Any

import pytest


class FixtureClock:
    """A plugin."""

    def __init__(self) -> None:
        self._seconds = [0.0, 0.0]
        self._depth = 0

    def take(self) -> tuple[float, float]:
        """Return the seconds of the file's fixtures and the session's, since the last time."""
        (of_file, of_session), self._seconds = self._seconds, [0.0, 0.0]
        return round(of_file, 6), round(of_session, 6)

    def _start(self) -> None:
        if not self._depth:
            self._since = perf_counter()
        self._depth += 1

    def _stop(self, is_sessions: bool) -> None:
        self._depth -= 1
        if not self._depth:
            self._seconds[is_sessions] += perf_counter() - self._since

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        is_sessions = request.scope in ("session", "package")
        # Finalizers run last first, so these two go round the fixture's own.
        request.addfinalizer(lambda: self._stop(is_sessions))
        self._start()
        try:
            return (yield)
        finally:
            self._stop(is_sessions)
            request.addfinalizer(self._start)
