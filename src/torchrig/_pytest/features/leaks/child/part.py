"""The children's part in `--leaks`. It loads the watch only once some test is to be checked."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from torchrig._pytest.child.device_watch import DeviceWatch
from torchrig._pytest.features.leaks import ALLOW_LEAK, LEAKS, MARKER_ARGUMENT
from torchrig._pytest.features.leaks.findings import Caveat, LeakFinding, LookForLeaks, is_allowed
from torchrig._pytest.hooks import Around, ChildContext, ChildPart
from torchrig._pytest.messages import Confirm, News
from torchrig._records.leaks import EVERYWHERE, Place
from torchrig._schedule.events import Run, Test
from torchrig._schedule.findings import first_of

if TYPE_CHECKING:
    from torchrig._pytest.child.ranks.rank import Rank
    from torchrig._pytest.features.leaks.child.watch import LeakWatch

_TORCHS_SWITCH = "_do_cuda_memory_leak_check"
_shared_check = functools.cache(LookForLeaks)


def _said_by_torchs_switch(item: pytest.Item) -> bool | None:
    """Return what PyTorch's own decorators or class attribute say of checks on accelerators."""
    function = getattr(item, "function", None)
    owners = [] if function is None else [function]
    for base in getattr(getattr(item, "cls", None), "__mro__", ()):
        if not base.__module__.startswith("torch."):  # Its TestCase says False for everyone.
            owners.append(base)
    for owner in owners:
        said = vars(owner).get(_TORCHS_SWITCH)
        if said is not None:
            return bool(said)
    return None


def _places(item: pytest.Item, marked: bool | None, *, by_default: bool) -> tuple[Place, ...]:
    """Say where to check a test."""
    if marked is not None:
        return EVERYWHERE if marked else ()
    on_devices = _said_by_torchs_switch(item)
    if on_devices is None:
        on_devices = by_default
    places: list[Place] = []
    if by_default:
        places.append("cpu")
    if on_devices:
        places.append("devices")
    return tuple(places)


class LeakChecker(ChildPart):
    """Says which tests to check, screens each of them, and repeats a suspect when asked."""

    def __init__(self, context: ChildContext) -> None:
        super().__init__(context)
        self._is_on = context.settings[LEAKS]
        self._watch: LeakWatch | None = None
        self._devices: DeviceWatch | None = None
        self._rank: Rank | None = None
        self._found: list[LeakFinding] = []
        if self._is_on:
            from torchrig._pytest.features.leaks.child import watch

            watch.start_counting()

    def rig_describe(self, item: pytest.Item, marked: Mapping[str, Any], test: Test) -> Test:
        places = _places(item, marked.get(MARKER_ARGUMENT), by_default=self._is_on)
        return test.with_check(_shared_check(places)) if places else test

    def rig_before_forks(self, tests: Sequence[Test]) -> None:
        checks = (first_of(LookForLeaks, test.checks) for test in tests if test.checks)
        if any(check is not None and "cpu" in check.places for check in checks):
            from torchrig._probes.leaks import census
            from torchrig._pytest.features.leaks.child import watch  # noqa: F401 (for the forks)

            self.context.link.post(News(Caveat(census.caveat_for_tests())))

    def _start_watching(self) -> "LeakWatch":
        if self._watch is None:
            from torchrig._pytest.features.leaks.child.watch import LeakWatch

            self._watch = LeakWatch()
            self.context.config.pluginmanager.register(self._watch)
        return self._watch

    def rig_before_tests(self) -> None:
        if self._is_on:
            self._start_watching()

    def rig_begin_work(self, devices: DeviceWatch | None, rank: "Rank | None") -> None:
        self._devices = devices
        self._rank = rank

    @contextlib.contextmanager
    def rig_around_import(self) -> Iterator[None]:
        yield
        if self._watch is not None:
            self._watch.screen.caches.look_again()

    def rig_before_test(self, item: pytest.Item, order: Run | Confirm) -> None:
        if first_of(LookForLeaks, order.checks) is not None:
            self._start_watching()
        if self._watch is not None:
            self._watch.screen.thaw()

    def rig_around_test(self, item: pytest.Item, order: Run) -> Around:
        wanted = first_of(LookForLeaks, order.checks)
        if wanted is None:
            return super().rig_around_test(item, order)
        return self._screening(item, order.test.id, wanted)

    @contextlib.contextmanager
    def _screening(self, item: pytest.Item, test_id: str, wanted: LookForLeaks) -> Iterator[None]:
        watch = self._start_watching()
        watch.begin(wanted.places, self._devices)
        yield
        check = watch.end(item, wanted.places)
        if check.verdict == "not-confirmed":
            without_parameters = test_id.partition("[")[0]
            if is_allowed(self.context.settings[ALLOW_LEAK], test_id, without_parameters):
                check = replace(check, verdict="allowed")
        self._found.append(LeakFinding(check))

    def rig_confirm(
        self, item: pytest.Item, order: Confirm, repeat: Callable[[], list[pytest.TestReport]]
    ) -> None:
        wanted = first_of(LookForLeaks, order.checks)
        if wanted is not None:
            watch = self._start_watching()
            finding = watch.confirm(item, wanted.places, order.outcomes, repeat, self._rank)
            self._found.append(finding)

    def rig_before_thaw(self) -> None:
        if self._watch is not None:
            self._watch.screen.excuse_the_frozen()

    def rig_findings(self, item: pytest.Item, *, has_raised: bool) -> list[LeakFinding]:
        found = self._found
        self._found = []
        return found
