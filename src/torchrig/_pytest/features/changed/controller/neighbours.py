"""Which tests leave something that a later one could see, and so must run before it."""

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from torchrig._pytest.features.changed.controller.reading.words import digest
from torchrig._pytest.features.changed.controller.sight import RAN, Sights
from torchrig._records.inputs import Slot
from torchrig._records.store import Group, Known, Leaving, Occasion

_NEVER = float("inf")


class _Turns(NamedTuple):
    """For each of a slot's leavers in turn, positions among the leavings of one occasion."""

    last_so_far: list[float]
    """The latest of its own and those of the leavers before it."""
    first_to_come: list[float]
    """The earliest of its own and those of the leavers after it."""


@functools.lru_cache(maxsize=4096)
def _digest_of(group: Group) -> str:
    return digest(ascii(sorted((*map(str, what[:2]), then) for what, then in group)))


def version_of(groups: Sequence[Group]) -> str:
    """Return a digest of what a test ran and read."""
    return digest("".join(map(_digest_of, groups[RAN])))


def names_in_id(key: str) -> list[str]:
    """A parameter may be the name that the test looks something up by."""
    return re.findall(r"[^\W\d]\w*", key.partition("[")[2])


def _changes_of_fixtures(occasion: Occasion) -> dict[str, dict[Slot, int]]:
    """For each fixture, return the slots that it changed, with where each first stands."""
    changes: dict[str, dict[Slot, int]] = defaultdict(dict)
    for position, leaving in enumerate(occasion.leavings):
        if leaving.slot.through:
            changes[leaving.slot.through].setdefault(leaving.slot, position)
    return changes


class Seeing:
    """Finds, among some slots, those that a test could see."""

    def __init__(self, sights: Sights, slots: Iterable[Slot]) -> None:
        self._sights = sights
        self._slots = list(slots)
        self._names = {each.name for each in self._slots} | {each.owner for each in self._slots}
        self._seen = functools.cache(self._look)

    def _look(
        self, groups: tuple[Group, ...], more: tuple[str, ...], left: tuple[Slot, ...]
    ) -> list[Slot]:
        """One that wrote to a slot and changed nothing may have found its value there already."""
        sight = self._sights.of_test(groups, more)
        return [slot for slot in self._slots if sight.sees(slot, or_writes=slot not in left)]

    def by(
        self, key: str, groups: tuple[Group, ...], uses: Iterable[str], left: tuple[Slot, ...]
    ) -> list[Slot]:
        if not self._slots:
            return []
        named = self._names.intersection(names_in_id(key))
        return self._seen(groups, (*uses, *sorted(named)), left)


class Neighbours:
    """Of the tests of one collection, in its order, as each was when it last ran."""

    def __init__(self, sights: Sights, keys: Sequence[str], runs: Sequence[list[Known]]) -> None:
        """`runs` has, for each test, those that show what it would do now, the latest first."""
        self._keys = keys
        self._runs = runs
        self.latest = [next(iter(each), None) for each in runs]
        self.leavers: dict[Slot, list[int]] = defaultdict(list)
        for index, known in enumerate(self.latest):
            for slot in known.left if known else ():
                if not slot.is_cache:
                    self.leavers[slot].append(index)
        self._heirs = self._find_heirs()
        for slot, heirs in self._heirs.items():
            leavers = self.leavers[slot]
            if not leavers or heirs[0] < leavers[0]:
                leavers.insert(0, heirs[0])
        self._seeing = Seeing(sights, self.leavers)
        self._positions = functools.cache(self._positions_in)
        self._turns = functools.cache(self._find_turns)

    def _find_heirs(self) -> dict[Slot, list[int]]:
        """For each slot that a fixture changes, list the tests that found it already set up.

        Whichever of a fixture's users comes first makes the change, so each of these could.
        """
        changes_in = functools.cache(_changes_of_fixtures)
        heirs: dict[Slot, list[int]] = defaultdict(list)
        for index, known in enumerate(self.latest):
            if known is None:
                continue
            changes = changes_in(known.occasion)
            for fixture in changes.keys() & known.uses:
                for slot, position in changes[fixture].items():
                    if position < known.leavings_before:
                        heirs[slot].append(index)
        return heirs

    def in_sight_of(self, index: int, known: Known | None = None) -> list[Slot]:
        """List the slots that it could see, and that some test leaves changed."""
        known = known or self.latest[index]
        if known is None:
            return []
        return self._seeing.by(self._keys[index], known.footprint.groups, known.uses, known.left)

    def seen_by(self, index: int) -> list[Slot]:
        """List those of them that an earlier test leaves changed."""
        return [slot for slot in self.in_sight_of(index) if self.leavers[slot][0] < index]

    def before(self, index: int, slot: Slot) -> list[int]:
        return self.leavers[slot][: bisect.bisect_left(self.leavers[slot], index)]

    def _positions_in(self, occasion: Occasion) -> dict[Leaving, int]:
        return {leaving: position for position, leaving in enumerate(occasion.leavings)}

    def _find_turns(self, slot: Slot, occasion: Occasion) -> _Turns:
        positions: list[float] = []
        for index in self.leavers[slot]:
            # With the caches that its neighbours have filled, a test runs other functions.
            versions = (version_of(each.footprint.groups) for each in self._runs[index])
            leavings = (Leaving(self._keys[index], slot, version) for version in versions)
            positions.append(min(self._positions(occasion).get(each, _NEVER) for each in leavings))
        backwards = itertools.accumulate(reversed(positions), min)
        return _Turns(list(itertools.accumulate(positions, max)), list(backwards)[::-1])

    def unmet(self, index: int, known: Known) -> Iterator[tuple[int, Slot]]:
        """Yield a test for each slot that was not as it would now be, when this one ran."""
        for slot in self.in_sight_of(index, known):
            leavers = self.leavers[slot]
            turns = self._turns(slot, known.occasion)
            first_absent = bisect.bisect_left(turns.last_so_far, known.leavings_before)
            last_present = bisect.bisect_left(turns.first_to_come, known.leavings_before) - 1
            if first_absent < bisect.bisect_left(leavers, index):
                yield leavers[first_absent], slot
            elif last_present >= bisect.bisect_right(leavers, index):
                yield leavers[last_present], slot

    def related(self, indices: Collection[int], changed: Collection[int]) -> set[int]:
        """Return those of some tests whose order matters: one could see what another leaves.

        The `changed` ones among them may no longer do as they last did.
        """
        seers: dict[Slot, set[int]] = defaultdict(set)
        for index in indices:
            for slot in self.in_sight_of(index):
                seers[slot].add(index)
        unknown = {index for index in indices if self.latest[index] is None}.union(changed)
        found: set[int] = set()
        for slot, seeing in seers.items():
            could_leave = (*self.leavers[slot], *self._heirs.get(slot, ()))
            leaving = {each for each in could_leave if each in indices}
            if unknown or (leaving and len(seeing | leaving) > 1):
                found |= seeing | leaving
        if found:  # A new or a changed test may leave or see any slot.
            found |= unknown
        return found

    def needed_by(self, indices: Collection[int]) -> dict[int, Slot]:
        """Return the earlier tests that these need, and that those need, each with a slot."""
        needed: dict[int, Slot] = {}
        taken: dict[Slot, int] = defaultdict(int)
        pending = list(indices)
        for index in pending:
            for slot in self.seen_by(index):
                count = bisect.bisect_left(self.leavers[slot], index)
                new = [
                    each for each in self.leavers[slot][taken[slot] : count] if each not in needed
                ]
                taken[slot] = max(taken[slot], count)
                needed.update(dict.fromkeys(new, slot))
                pending += new
        return needed
