"""Putting each input down to the file, the shared fixture or the test that it is for."""

import contextlib
import functools
import hashlib
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import pytest

from torchrig._pytest.compat import private
from torchrig._pytest.features.changed.probes.calls import address_of
from torchrig._pytest.features.changed.probes.fingerprints import ATOMS
from torchrig._pytest.features.changed.probes.recorder import Scope
from torchrig._pytest.features.changed.probes.slots import Namespace
from torchrig._pytest.features.changed.session_inputs import SessionInputs
from torchrig._records.inputs import Input, Kind, Observed, Recorded, Slot
from torchrig._records.shards import steady

_OF_EACH_TEST = " of each test in "
_WITH_TELLING_TEXTS = ("filterwarnings", "usefixtures", "skipif", "xfail")


def shape_of(item: pytest.Item) -> str:
    """Return a digest of what collection has made of a test: its function, markers and fixtures."""
    function = getattr(item, "function", None)
    parts: list[object] = [getattr(function, name, None) for name in ("__module__", "__qualname__")]
    parts.append(sorted(getattr(item, "fixturenames", ())))
    for mark in item.iter_markers():
        kinds = (bool, str) if mark.name in _WITH_TELLING_TEXTS else (bool,)
        given = [each for name, each in mark.kwargs.items() if name != "reason"]
        parts += [mark.name, *(each for each in (*mark.args, *given) if type(each) in kinds)]
    return hashlib.blake2b(ascii(parts).encode(), digest_size=6).hexdigest()


def _parameters(item: pytest.Item) -> dict[str, object]:
    values: dict[str, object] = getattr(getattr(item, "callspec", None), "params", {})
    return values


def _observed(scope: Scope) -> Observed:
    return Observed(
        frozenset(scope.ran), frozenset(scope.inputs), frozenset(scope.left), frozenset(scope.uses)
    )


@dataclass
class _SharedFixture:
    """A shared fixture, whose value a test may change for the later ones."""

    setup: Observed = field(default_factory=Observed)
    value: Namespace | None = None
    needs: set[str] = field(default_factory=set)
    """The fixtures that it may have asked for as it ran."""
    files: set[str] = field(default_factory=set)
    """Those of the tests that have used it."""
    ending: contextlib.ExitStack | None = None


class Scopes(SessionInputs):
    """Opens a scope of the recorder round each of those. Make it before any conftest loads."""

    def __init__(self, config: pytest.Config, logs: str, *, is_collector: bool) -> None:
        """The children of tests keep their logs in the folder `logs`."""
        super().__init__(config)
        self._logs = logs
        self._shared: dict[Any, _SharedFixture] = {}
        self._first_changes: dict[Any, Observed] = {}
        self._found: Observed | None = None
        self._test: Scope | None = None
        self._names_of_parameters: dict[int, str] = {}
        self._users_of_parameters: Counter[int] = Counter()
        self._held_parameters: set[int] = set()
        self._endings = contextlib.ExitStack()
        self._session_end = contextlib.ExitStack()
        self.recorder.follow_children(self._logs)
        if is_collector:  # Another would hear the tests that are running meanwhile.
            self.recorder.watch_data()

    def end_collection(self) -> Recorded | None:
        self.recorder.stop_watching_data()
        return self.recorder.take()

    def begin_work(self) -> None:
        self.recorder.settle()
        self.recorder.follow_children(self._logs)
        self.recorder.watch_data()

    def end_work(self) -> None:
        self.recorder.stop_watching_data()
        self._session_end.enter_context(self.ending())

    def end_session(self) -> Recorded | None:
        self._session_end.close()
        return self.recorder.take()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        if collector.getparent(pytest.File) is None:  # type: ignore[type-abstract]
            return (yield)
        with self.recorder.scope(str(collector.path)):
            return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Name each parameter's value after the first test that has it."""
        for name, value in _parameters(item).items():
            if type(value) not in ATOMS:
                self._users_of_parameters[address := address_of(value)] += 1
                if address not in self._names_of_parameters:
                    self._names_of_parameters[address] = f"{name} of {steady(item.nodeid)}"

    def _shared_parameters(self, item: pytest.Item) -> Iterator[str]:
        for value in _parameters(item).values():
            if self._users_of_parameters[address := address_of(value)] > 1:
                if address not in self._held_parameters:
                    self._held_parameters.add(address)
                    with contextlib.suppress(Exception):
                        self.recorder.slots.add_value(self._names_of_parameters[address], value, "")
                yield self._names_of_parameters[address]

    def _add(self, observed: Observed) -> None:
        self._found = observed if self._found is None else self._found.joined(observed)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope != "function":
            return (yield from self._set_up_shared(fixturedef, request))
        if private.is_autouse(fixturedef, request):
            return (yield from self._set_up_for_each_test(fixturedef))
        return (yield)

    def _as_the_fixtures(self, scope: Scope, name: str) -> Observed:
        """Put a setup's changes down to the fixture, and return what each of its users gets."""
        left = (each._replace(through=each.through or name) for each in scope.left)
        self._add(Observed(left=frozenset(left)))
        observed = _observed(scope)
        return observed._replace(left=frozenset(), uses=observed.uses | {name})

    def _set_up_for_each_test(self, fixturedef: Any) -> Generator[None, object, object]:
        """Its first change is one that any test would have made, and owes nothing to this one."""
        __tracebackhide__ = True
        try:
            with self.recorder.scope(uses_children=False) as scope:
                scope.names.update(self._names_of(set(fixturedef.argnames)))
                return (yield)
        finally:
            if scope.left and self._test is not None:  # Its teardown may change them back.
                self._test.names |= scope.names
                self._test.files |= scope.files
            if scope.left and fixturedef not in self._first_changes:
                name = f"{fixturedef.argname}{_OF_EACH_TEST}{fixturedef.baseid}"
                self._first_changes[fixturedef] = self._as_the_fixtures(scope, name)
            else:
                self._add(_observed(scope))
            self._add(self._first_changes.get(fixturedef, Observed()))

    def _set_up_shared(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        name = f"{fixturedef.argname} of {request.node.nodeid or 'the session'}"
        shared = self._shared[fixturedef] = _SharedFixture()
        request.addfinalizer(functools.partial(self._end_teardown, fixturedef, shared))
        try:
            with self.recorder.scope() as scope:
                scope.names.update(self._names_of(set(fixturedef.argnames)))
                value = yield
        finally:
            shared.setup = self._as_the_fixtures(scope, name)
            if scope.left:
                self.recorder.journal.forget()
        if "getfixturevalue" in scope.names:
            shared.needs = set(request.fixturenames)
        with contextlib.suppress(Exception):
            shared.value = self.recorder.slots.add_value(name, value, "")
        return value

    def _names_of(self, fixtures: set[str]) -> set[str]:
        used = (each for fixture, each in self._shared.items() if fixture.argname in fixtures)
        return {name for each in used for name in each.setup.uses}

    def _begin_teardown(self, shared: _SharedFixture) -> None:
        if shared.ending is None:
            shared.ending = self._endings.enter_context(contextlib.ExitStack())
            shared.ending.enter_context(self._tearing_down(shared))

    @contextlib.contextmanager
    def _tearing_down(self, shared: _SharedFixture) -> Iterator[None]:
        """The tests that need it have been reported, and the one that is ending may not use it."""
        with self.recorder.scope(uses_children=False) as scope:
            yield
        self.recorder.add_to_files(shared.files, scope.everything())
        self._add(_observed(scope)._replace(left=frozenset()))

    def _end_teardown(self, fixturedef: Any, shared: _SharedFixture) -> None:
        self._shared.pop(fixturedef, None)
        if shared.ending is not None:
            shared.ending.close()
        if shared.value is not None:
            self.recorder.slots.remove(shared.value)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        names = set(private.fixture_names(item))
        while more := {
            name for f, each in self._shared.items() if f.argname in names for name in each.needs
        }.difference(names):
            names |= more
        for fixturedef, shared in self._shared.items():
            if fixturedef.argname in names:
                self._add(shared.setup)
                shared.files.add(str(item.path))
                # The last to be added runs first, and this test may have added some.
                fixturedef.addfinalizer(functools.partial(self._begin_teardown, shared))
        if self._test is not None:
            self._test.names |= self._names_of(names)

    @contextlib.contextmanager
    def running(self, item: pytest.Item) -> Iterator[None]:
        """It serves a late teardown too."""
        parameters = frozenset(self._shared_parameters(item))
        with self.recorder.scope() as scope, self._endings:
            self.recorder.journal.forget()
            self._test = scope
            scope.names |= parameters
            scope.names.update(each for each in _parameters(item).values() if type(each) is str)
            yield
        self._add(_observed(scope))
        self._add(Observed(inputs=frozenset([_own_source(item)]), uses=parameters))
        self._drop_undone()

    def _drop_undone(self) -> None:
        """Drop the changes that the test or its own fixtures have put back."""
        undone: set[Slot] = set()
        with contextlib.suppress(Exception):  # Then each counts as left.
            undone = self.recorder.journal.take_undone()
        if not undone or self._found is None:
            return

        def is_undone(slot: Slot) -> bool:
            is_the_tests = not slot.through or _OF_EACH_TEST in slot.through
            return is_the_tests and slot._replace(through="") in undone

        left = frozenset(slot for slot in self._found.left if not is_undone(slot))
        self._found = self._found._replace(left=left)

    def take(self) -> Observed | None:
        found = self._found
        self._found = None
        return found


def _own_source(item: pytest.Item) -> Input:
    """A test that skips may never run its function."""
    if isinstance(item, pytest.Function):
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        return Input(Kind.FUNCTION, str(item.path), "." + ".".join([*classes, item.originalname]))
    return Input(Kind.FILE, str(item.path))
