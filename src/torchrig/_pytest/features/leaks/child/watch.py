"""Screening each test for memory that it keeps, and repeating a suspect unseen."""

import contextlib
import gc
from collections.abc import Callable, Collection, Generator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from torchrig._probes.allocator import UnprovedError
from torchrig._probes.imports import after_import
from torchrig._probes.leaks import census, growth, holders, outside_tensors
from torchrig._probes.leaks.children import ChildWatch
from torchrig._probes.leaks.screen import Screen
from torchrig._probes.profiling import compilers
from torchrig._pytest.child.device_watch import DeviceWatch
from torchrig._pytest.compat import peers, private
from torchrig._pytest.features.leaks.findings import LeakFinding
from torchrig._records.leaks import LeakCheck, Place

if TYPE_CHECKING:
    from torchrig._pytest.child.ranks.rank import Rank


_COMPILES = "it compiles in each run, and torch's compiler keeps memory of its own"


def start_counting() -> None:
    after_import("torch", census.cpu_counter)


def _times_compiled() -> int:
    return compilers.compilations() + compilers.script_functions()


def _with_the_rest(
    check: LeakCheck, outside: outside_tensors.Growth, repeats: growth.Repeats
) -> LeakCheck:
    """Add to a verdict on tensors what each run keeps outside them."""
    compilations = _times_compiled()
    kept = outside.of_each_run(repeats)
    if kept is None:
        return check
    sizes = {kept.device: kept.bytes}
    if _times_compiled() > compilations:
        if check.verdict in ("leaked", "kept-by-torch"):
            return check
        return LeakCheck("not-confirmed", sizes, repeats.runs, reason=_COMPILES)
    if check.verdict == "leaked":
        return replace(check, bytes=check.bytes | sizes, kept=[*check.kept, kept])
    return LeakCheck("leaked", sizes, repeats.runs, [kept])


class LeakWatch:
    """Counts memory round each checked test, and leaves out what shared fixtures hold."""

    def __init__(self) -> None:
        self.screen = Screen()
        self._fixtures: dict[str, object] = {}
        self._failure: str | None = None
        self._children = ChildWatch()
        start_counting()

    def begin(self, places: Collection[Place], devices: DeviceWatch | None) -> None:
        self._failure = None
        self._children.begin()
        with self._noting_failure():
            self.screen.begin(places, devices.bare if devices else None)

    def end(self, item: pytest.Item, places: Collection[Place]) -> LeakCheck:
        """Judge the test. Its shared fixtures must still be up: freeing those could hide a leak."""
        private.forget_run(item)
        with self._noting_failure():
            screened = self.screen.end()
        if self._failure is not None:
            self.screen.abandon()
            return LeakCheck("not-checked", reason=self._failure)
        return replace(self._unless_in_children(screened), caveat=census.caveat_for_tests(places))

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
        places: tuple[Place, ...],
        outcomes: tuple[str, ...],
        run: Callable[[], list[pytest.TestReport]],
        rank: "Rank | None",
    ) -> LeakFinding:
        """Repeat a suspect, whose phases had these `outcomes`, until its growth is understood."""
        endings: list[tuple[str, ...]] = []
        peers.allow_repeats(item)
        restore = private.doctest_restorer(item)

        def step() -> None:
            restore()
            with private.keeping_shared_fixtures(item):
                endings.append(tuple(report.outcome for report in run()))
            private.forget_run(item)

        if rank is None:
            return self._confirm(places, outcomes, step, endings)
        finding = self._confirm(places, outcomes, partial(rank.in_step, step), endings)
        rank.keep_company(step)
        return finding

    def _confirm(
        self,
        places: tuple[Place, ...],
        outcomes: tuple[str, ...],
        step: Callable[[], None],
        endings: list[tuple[str, ...]],
    ) -> LeakFinding:
        """Each `step` adds its outcomes to `endings`."""
        repeats = growth.Repeats(step)
        outside = outside_tensors.Growth(partial(census.Census, places), lambda: repeats.runs)
        census.collect_garbage()
        gc.freeze()  # A worker that has just imported the suite would scan all of it each time.
        self._children.begin()
        try:
            check = self._of_tensors(
                repeats, outside.take_census, lambda: set(endings) == {outcomes}
            )
            if "cpu" in places:
                check = _with_the_rest(check, outside, repeats)
        except UnprovedError as error:
            return LeakFinding(LeakCheck("not-confirmed", reason=str(error)))
        if check.verdict in ("leaked", "kept-by-torch"):
            return LeakFinding(check)
        fails_alone = endings[0] != outcomes
        # A repeat that stops short may not have reached the leak.
        if set(endings) != {outcomes}:
            reason = "it cannot run alone" if fails_alone else "it cannot run twice"
            check = replace(check, verdict="not-confirmed", reason=reason)
        return LeakFinding(self._unless_in_children(check), fails_alone=fails_alone)

    def _of_tensors(
        self,
        repeats: growth.Repeats,
        take_census: Callable[[], census.Census],
        have_run_alike: Callable[[], bool],
    ) -> LeakCheck:
        check = growth.repeat(
            repeats,
            take_census,
            lambda blocks: holders.find(blocks, self._fixtures, may_unfreeze=True),
            is_patient=True,
        )
        if check.verdict != "leaked":
            return check
        named = self._fixtures.copy
        check = growth.explain(check, repeats, take_census, named=named, disposable=True)
        if check.verdict != "leaked":
            return check
        longer = growth.outlast(check, repeats, take_census)
        return longer if have_run_alike() else check

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        screen = self.screen
        name = f"fixture {fixturedef.argname}"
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
