"""The children's part in `--changed`: a scope for each file, shared fixture and test."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from torchrig._probes.inputs import memos
from torchrig._probes.inputs.recorder import Recorder
from torchrig._pytest.compat import private
from torchrig._records.inputs import Input, Kind

_DEPTH_IN_A_FIXTURE = 3


@dataclass
class _Shared:
    """A shared fixture, whose value a test may add to for the later ones."""

    inputs: set[Input]
    value: object
    outline: object


class Inputs:
    """A plugin, made before the first conftest is imported."""

    def __init__(self, *, leaves_trace: bool) -> None:
        self.recorder = Recorder(leaves_trace=leaves_trace)
        self._shared: dict[Any, _Shared] = {}
        self._used: dict[Any, _Shared] = {}
        self._found: set[Input] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if collector.getparent(pytest.File) is None:  # type: ignore[type-abstract]
            return (yield)
        with self.recorder.scope(str(collector.path)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        shared = self._shared[fixturedef] = _Shared(set(), None, None)
        request.addfinalizer(lambda: vars(self._shared.pop(fixturedef, shared)).update(value=None))
        try:
            with self.recorder.scope() as scope:
                shared.value = yield
        finally:
            shared.inputs = scope.inputs
        shared.outline = memos.outline(shared.value, _DEPTH_IN_A_FIXTURE)
        return shared.value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        names = private.fixture_names(item)
        self._used = {f: each for f, each in self._shared.items() if f.argname in names}

    @contextlib.contextmanager
    def running(self, item: pytest.Item) -> Iterator[None]:
        """It serves a late teardown too."""
        with self.recorder.scope() as scope:
            yield
        self._found |= scope.inputs
        for shared in self._used.values():
            self._found |= shared.inputs
            if (now := memos.outline(shared.value, _DEPTH_IN_A_FIXTURE)) != shared.outline:
                shared.inputs, shared.outline = shared.inputs | scope.inputs, now
        self._used = {}
        if isinstance(
            item, pytest.Function
        ):  # A new function could take the place of an imported one.
            self._found.add(Input(Kind.FUNCTION, str(item.path), item.originalname))
        else:
            self._found.add(Input(Kind.FILE, str(item.path)))

    def take(self) -> frozenset[Input]:
        found, self._found = self._found, set()
        return frozenset(found)
