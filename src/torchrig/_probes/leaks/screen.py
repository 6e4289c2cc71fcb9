"""Screening every test for memory that it keeps. A suspect is confirmed by repeating it."""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from torchrig._probes import devices
from torchrig._probes.leaks import census, outside_tensors
from torchrig._probes.leaks.caches import Caches
from torchrig._probes.leaks.census import Address
from torchrig._probes.leaks.growth import group
from torchrig._records.leaks import (
    OUTSIDE_TENSORS,
    LeakCheck,
    Place,
    outside_allocator,
    total_by_device,
)
from torchrig._records.units import some_of


class Screen:
    """A check that is cheap enough for every test: what survives one is frozen for good."""

    def __init__(self) -> None:
        self.sightings = 0
        """Goes up whenever tensor memory is seen to stay."""
        self.thaw_wanted = False
        self._places: Collection[Place] = ()
        self.caches = Caches()

    def thaw(self) -> None:
        """Frozen cycles are never collected, so look at everything once a fixture has gone."""
        if self.thaw_wanted:
            self.thaw_wanted = False
            gc.unfreeze()
            census.collect_garbage()
            gc.freeze()

    def begin(self, places: Collection[Place], bare: Callable[[int], int] | None = None) -> None:
        """`bare` gives a device's count outside the allocator, were its context new."""
        self._places = places
        self._bare = bare
        self._grown: Counter[str] = Counter()
        self._by_fixtures: Counter[str] = Counter()
        self._fixtures: list[str] = []
        self._excused: set[Address] = set()
        census.collect_garbage()
        gc.freeze()
        self._counts = census.counts(places)
        self._outside_tensors = 0
        """What the test has gained there."""
        self._held = self._held_outside_tensors()

    def _held_outside_tensors(self) -> int:
        if "cpu" not in self._places:
            return 0
        return outside_tensors.held_beside(self._counts["cpu"])

    def _change(self) -> Counter[str]:
        census.collect_garbage()
        before = self._counts
        self._counts = census.counts(self._places)
        held_before = self._held
        self._held = self._held_outside_tensors()
        self._outside_tensors += self._held - held_before
        change = self._counts.copy()
        change.subtract(before)
        for device, index in devices.in_use().items() if "devices" in self._places else ():
            name = outside_allocator(device)
            if name not in before and self._bare:
                change[name] -= self._bare(index)
            change[name] = abs(change[name])  # What another process frees could hide a leak.
        return change

    @contextlib.contextmanager
    def excusing(self, fixture: str) -> Iterator[None]:
        """Leave out what a shared fixture's set-up or teardown does in the middle of a test."""
        if not self._places:
            yield
            return
        self._grown.update(self._change())
        earlier = census.scan(gc.get_objects(), self._places)
        by_the_test = self._outside_tensors
        try:
            yield
        finally:
            grown = +self._change()
            self._outside_tensors = by_the_test
            for device in devices.in_use():
                del grown[outside_allocator(device)]
            self._by_fixtures += grown
            if grown:
                self._fixtures.append(fixture)
            new = census.scan(gc.get_objects(), self._places).keys() - earlier.keys()
            self._excused |= new
            self.sightings += bool(grown or new)

    def excuse_the_frozen(self) -> None:
        """Unfreeze in the middle of a test, without taking old tensors for new ones."""
        if self._places and gc.get_freeze_count():
            new = census.scan(gc.get_objects(), self._places).keys()
            gc.unfreeze()
            self._excused |= census.scan(gc.get_objects(), self._places).keys() - new

    def end(self) -> LeakCheck:
        try:
            self._grown.update(self._change())
            new = census.scan(gc.get_objects(), self._places)
        finally:
            self.abandon()
        seen = {address: block for address, block in new.items() if address not in self._excused}
        suspect = bool(+self._grown or seen)
        self.sightings += suspect
        if self._outside_tensors >= outside_tensors.LEAST_BYTES:
            sizes = dict(+self._grown) | {OUTSIDE_TENSORS: self._outside_tensors}
            return LeakCheck("not-confirmed", sizes, runs=1)
        if suspect and (names := self.caches.holders_of_all(seen, +self._grown)):
            sizes = total_by_device(group(seen, {}, {}))
            return LeakCheck("retained-once", sizes, 1, reason=f"by the cache of {some_of(names)}")
        if suspect:
            return LeakCheck("not-confirmed", dict(+self._grown), runs=1)
        sizes = dict(self._by_fixtures)
        if sizes:
            return LeakCheck("retained-once", sizes, runs=1, reason=f"by {some_of(self._fixtures)}")
        return LeakCheck("clean", runs=1)

    def abandon(self) -> None:
        self._places = ()
        census.pause()
