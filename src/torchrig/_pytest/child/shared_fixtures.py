"""Going round the set-up and the teardown of each fixture that outlives a test."""

import contextlib
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Any

import pytest

from torchrig._probes.seeds import Seeds
from torchrig._pytest.child.pollution import Intent, Pollution


class SharedFixtures:
    """A plugin. It seeds and times such a fixture, and takes what that changes as meant."""

    def __init__(self, pollution: Pollution, seeds: Seeds) -> None:
        self._pollution, self._seeds = pollution, seeds
        self._seconds, self._depth = [0.0, 0.0], 0

    def take_seconds(self) -> tuple[float, float]:
        """Return the file's and the session's, which pytest adds to whichever test is running."""
        (of_file, of_session), self._seconds = self._seconds, [0.0, 0.0]
        return round(of_file, 6), round(of_session, 6)

    @contextlib.contextmanager
    def _running(self, scope: str, intent: Intent) -> Iterator[None]:
        self._depth, since = self._depth + 1, perf_counter()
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
        if (scope := request.scope) == "function":
            return (yield)
        intent, tearing_down = Intent(), contextlib.ExitStack()

        def torn_down() -> None:
            tearing_down.close()
            self._pollution.check_undone(intent)
            self._seeds.torn_down(fixturedef)

        # Finalizers run last first, so these two go round the fixture's own.
        request.addfinalizer(torn_down)
        name = f"{request.node.nodeid}::{fixturedef.argname}[{request.param_index}]"
        try:
            with self._running(scope, intent), self._seeds.setting_up(fixturedef, name):
                return (yield)
        finally:
            request.addfinalizer(lambda: tearing_down.enter_context(self._running(scope, intent)))
