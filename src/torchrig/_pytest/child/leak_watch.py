"""The worker's part in `--leaks`: screening each test, and repeating a suspect unseen."""

import contextlib
import gc
from collections.abc import Callable, Collection, Generator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from torchrig._probes.allocator import UnprovedError
from torchrig._probes.imports import after_import
from torchrig._probes.leaks import census, growth, holders
from torchrig._probes.leaks.children import ChildWatch
from torchrig._pytest.child.device_watch import DeviceWatch
from torchrig._pytest.compat import peers, private
from torchrig._pytest.messages import Confirm
from torchrig._records.leaks import LeakCheck, Place
from torchrig._schedule.events import Confirmed

if TYPE_CHECKING:
    from torchrig._pytest.child.ranks.rank import Rank


def start_counting() -> None:
    after_import("torch", census.cpu_counter)


class LeakWatch:
    """A plugin, installed only when some test is to be checked."""

    def __init__(self) -> None:
        self.screen = growth.Screen()
        self._fixtures: dict[str, object] = {}
        self._failure: str | None = None
        self._children = ChildWatch()
        start_counting()

    def check(
        self,
        item: pytest.Item,
        places: Collection[Place],
        run: Callable[[], object],
        devices: DeviceWatch | None,
    ) -> LeakCheck:
        """`run` must leave the shared fixtures up, since freeing those could hide a leak."""
        self._failure = None
        self._children.begin()
        with self._noting_failure():
            self.screen.begin(places, devices.bare if devices else None)
        run()
        private.forget_run(item)
        with self._noting_failure():
            screened = self.screen.end()
        if self._failure is not None:
            self.screen.abandon()
            return LeakCheck("not-checked", reason=self._failure)
        return replace(self._unless_in_children(screened), caveat=census.caveat(places))

    def _unless_in_children(self, check: LeakCheck) -> LeakCheck:
        if check.verdict == "clean" and self._children.have_worked():
            return LeakCheck("not-checked", reason="worked in child processes")
        return check

    @contextlib.contextmanager
    def _noting_failure(self) -> Generator[None, None, None]:
        try:
            yield
        except UnprovedError as error:
            self._failure = str(error)

    def confirm(
        self,
        item: pytest.Item,
        order: Confirm,
        run: Callable[[], list[pytest.TestReport]],
        rank: "Rank | None",
    ) -> Confirmed:
        endings: list[tuple[str, ...]] = []
        peers.allow_repeats(item)
        restore = private.doctest_restorer(item)

        def step() -> None:
            restore()
            with private.keeping_shared_fixtures(item):
                endings.append(tuple(report.outcome for report in run()))
            private.forget_run(item)

        confirmed = self._confirm(order, partial(rank.in_step, step) if rank else step, endings)
        if rank is not None:
            rank.keep_company(step)
        return confirmed

    def _confirm(
        self, order: Confirm, step: Callable[[], None], endings: list[tuple[str, ...]]
    ) -> Confirmed:
        take_census, outcomes = partial(census.Census, order.leaks), order.outcomes
        repeats = growth.Repeats(step)
        census.collect_garbage()
        gc.freeze()  # A worker that has just imported the suite would scan all of it each time.
        self._children.begin()
        try:
            check = growth.repeat(
                repeats,
                take_census,
                lambda blocks: holders.find(blocks, self._fixtures, may_unfreeze=True),
                is_patient=True,
            )
            if check.verdict == "leaked":
                named = self._fixtures.copy
                check = growth.explain(check, repeats, take_census, named=named, disposable=True)
                if check.verdict == "leaked":
                    longer = growth.outlast(check, repeats, take_census)
                    check = longer if set(endings) == {outcomes} else check
                return Confirmed(check)
        except UnprovedError as error:
            return Confirmed(LeakCheck("not-confirmed", reason=str(error)))
        # A repeat that stops short may not have reached the leak.
        if set(endings) != {outcomes}:
            reason = f"it cannot run {'twice' if endings[0] == outcomes else 'alone'}"
            check = replace(check, verdict="not-confirmed", reason=reason)
        return Confirmed(self._unless_in_children(check), fails_alone=endings[0] != outcomes)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        screen, name = self.screen, f"fixture {fixturedef.argname}"
        sightings = screen.sightings

        def torn_down() -> None:
            # pytest gives every unittest class a fixture, and a full collection takes long.
            had_value = self._fixtures.pop(name, None) is not None
            screen.thaw_wanted |= had_value or screen.sightings != sightings

        request.addfinalizer(torn_down)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._noting_failure())
            with self._noting_failure():
                stack.enter_context(screen.excusing(f"the shared {name}"))
            value = self._fixtures[name] = yield
        return value
