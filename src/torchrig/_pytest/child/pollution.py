"""Telling what a test left behind from what a shared fixture did on purpose."""

import contextlib
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import pytest

from torchrig._probes.seeds import Seeds
from torchrig._probes.state import TorchState, stray_threads
from torchrig._pytest.compat import private


@dataclass
class Intent:
    """What one shared fixture changed: the values from before, and the threads that it began."""

    replaced: dict[str, object] = field(default_factory=dict)
    started: set[threading.Thread] = field(default_factory=set)


class Pollution:
    """The process-wide state that each test should find, and leave."""

    def __init__(self) -> None:
        self._expected: dict[str, object] = {}
        self._threads: set[threading.Thread] = set()
        self._should_end: set[threading.Thread] = set()
        self.state = TorchState(on_torch=self._expected.update)
        self.stale = False
        """Later tests would depend on order, as when a fixture has gone but not its changes."""

    def begin(self) -> None:
        self._expected.update(self.state.read())
        self._threads = set(threading.enumerate())

    @contextlib.contextmanager
    def on_purpose(self, intent: Intent) -> Iterator[None]:
        before = self.state.read()
        running = set(threading.enumerate())
        try:
            yield
        finally:
            for name, value in self.state.read().items():
                old = before.get(name, self._expected[name])  # torch may be new.
                if value != old:
                    intent.replaced.setdefault(name, old)
                    self._expected[name] = value
            started = set(threading.enumerate()) - running
            intent.started |= started
            self._threads |= started

    def check_undone(self, intent: Intent) -> None:
        self.stale |= any(self._expected[name] != old for name, old in intent.replaced.items())
        # To wait now would move their exceptions into this teardown, where xfail excuses them.
        self._should_end |= intent.started

    def undo(self) -> bool:
        """Put the settings back, and say whether nothing is left behind now."""
        self.state.restore(self._expected)
        return not self.left_behind()

    def left_behind(self) -> list[str]:
        if self._should_end:
            self.stale |= bool(stray_threads(set(threading.enumerate()) - self._should_end))
            self._should_end.clear()
        changes = [
            f"{name}: {self._expected[name]} -> {value}"
            for name, value in self.state.read().items()
            if value != self._expected[name]
        ]
        return changes + [
            f"thread {each.name!r} still running" for each in stray_threads(self._threads)
        ]


class SharedFixtures:
    """Seeds and times each shared fixture, and takes what that changes as meant."""

    def __init__(self, pollution: Pollution, seeds: Seeds) -> None:
        self._pollution = pollution
        self._seeds = seeds
        self._seconds = [0.0, 0.0]
        self._depth = 0

    def take_seconds(self) -> tuple[float, float]:
        """Return the file's and the session's, which pytest adds to whichever test is running."""
        (of_file, of_session) = self._seconds
        self._seconds = [0.0, 0.0]
        return round(of_file, 6), round(of_session, 6)

    @contextlib.contextmanager
    def _running(self, scope: str, intent: Intent) -> Iterator[None]:
        self._depth = self._depth + 1
        since = perf_counter()
        try:
            with self._pollution.on_purpose(intent):
                yield
        finally:
            self._depth -= 1
            if not self._depth:  # One fixture may ask for another.
                self._seconds[scope in ("session", "package")] += perf_counter() - since

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        scope = request.scope
        if scope == "function":
            return (yield)
        intent = Intent()
        tearing_down = contextlib.ExitStack()

        def torn_down() -> None:
            tearing_down.close()
            self._pollution.check_undone(intent)
            self._seeds.torn_down(fixturedef)

        # Finalizers run last first, so these two go round the fixture's own.
        request.addfinalizer(torn_down)
        name = private.fixture_instance_name(fixturedef, request)
        try:
            with self._running(scope, intent), self._seeds.setting_up(fixturedef, name):
                return (yield)
        finally:
            request.addfinalizer(lambda: tearing_down.enter_context(self._running(scope, intent)))
