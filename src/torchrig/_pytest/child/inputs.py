"""The children's part in `--changed`: a scope for each file, shared fixture and test."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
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

    inputs: set[Input] = field(default_factory=set)
    value: object = None
    outline: object = None
    needs: set[str] = field(default_factory=set)
    """The fixtures that it may have asked for as it ran."""
    files: set[str] = field(default_factory=set)
    """Those of the tests that have used it."""
    ending: contextlib.ExitStack | None = None


class Inputs:
    """A plugin, made before the first conftest is imported."""

    def __init__(self, *, leaves_trace: bool) -> None:
        self.recorder = Recorder(leaves_trace=leaves_trace)
        self._shared: dict[Any, _Shared] = {}
        self._used: dict[Any, _Shared] = {}
        self._found: set[Input] = set()
        self._in_parameters: dict[int, set[Input]] = {}
        """By identity: the inputs of what tests have added to a parameter's value."""
        self._endings = contextlib.ExitStack()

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
        shared = self._shared[fixturedef] = _Shared()
        request.addfinalizer(functools.partial(self._end_teardown, fixturedef, shared))
        try:
            with self.recorder.scope() as scope:
                shared.value = yield
        finally:
            shared.inputs = scope.inputs
        if any("getfixturevalue" in code.co_names for code in scope.codes.values()):
            shared.needs = set(request.fixturenames)
        shared.outline = memos.outline(shared.value, _DEPTH_IN_A_FIXTURE)
        return shared.value

    def _begin_teardown(self, shared: _Shared) -> None:
        if shared.ending is None:
            shared.ending = self._endings.enter_context(contextlib.ExitStack())
            shared.ending.enter_context(self._tearing_down(shared))

    @contextlib.contextmanager
    def _tearing_down(self, shared: _Shared) -> Iterator[None]:
        """The tests that need it have been reported, and the one that is ending may not use it."""
        with self.recorder.scope(is_apart=True) as scope:
            yield
        self.recorder.add_to_files(shared.files, scope.inputs)
        self._found |= scope.inputs

    def _end_teardown(self, fixturedef: Any, shared: _Shared) -> None:
        self._shared.pop(fixturedef, None)
        shared.value = None
        if shared.ending is not None:
            shared.ending.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        names, self._used = set(private.fixture_names(item)), {}
        while more := {
            name for f, each in self._shared.items() if f.argname in names for name in each.needs
        }.difference(names):
            names |= more
        for fixturedef, shared in self._shared.items():
            if fixturedef.argname in names:
                self._used[fixturedef] = shared
                shared.files.add(str(item.path))
                # The last to be added runs first, and this test may have added some.
                fixturedef.addfinalizer(functools.partial(self._begin_teardown, shared))

    @contextlib.contextmanager
    def running(self, item: pytest.Item) -> Iterator[None]:
        """It serves a late teardown too."""
        values = getattr(getattr(item, "callspec", None), "params", {}).values()
        before = [(each, memos.outline(each)) for each in values]
        with self.recorder.scope() as scope, self._endings:
            yield
        self._found |= scope.inputs
        for value, then in before:
            self._found.update(self._in_parameters.get(id(value), ()))
            if memos.outline(value) != then:
                self._in_parameters.setdefault(id(value), set()).update(scope.inputs)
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
