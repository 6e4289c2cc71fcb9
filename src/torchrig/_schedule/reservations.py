"""Which tests may run at once: each starts only when its devices have room for it.

A worker holds memory between tests too: its context, and its fixtures. Where that alone keeps a
test out, the worker is asked to make way, and its lane goes on with a fresh one.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from torchrig._records.devices import Room, Use
from torchrig._schedule.events import Sharing
from torchrig._schedule.resources import rotated

MOST_OVERTAKES = 8
_SHARE_WORTH_A_MOVE = 0.05


class Need(NamedTuple):
    gpus: int | None = None
    """Devices to itself. With None it shares its lane's first."""
    bytes: int | None = None
    """On each, beyond a context. None is unknown."""
    sharing: Sharing = Sharing.SHARES
    share_of_jobs: Fraction = Fraction(0)
    """It takes this much of `-j`, or all if that is too little."""


class Holder(NamedTuple):
    """A lane's worker, or the one that repeats a test beside it."""

    lane: int
    repeats: bool = False


@dataclass
class _Claim:
    """One test's place in line, and then on its devices."""

    holder: Holder
    devices: frozenset[str]
    bytes: int | None
    sharing: Sharing
    can_make_way: bool
    share_of_jobs: Fraction
    is_granted: bool = False
    overtaken: int = 0
    most_beside: dict[str, float] = field(default_factory=dict)
    least_beside: dict[str, float] = field(default_factory=dict)
    """By device, what the run's other workers may have had while it ran."""

    def clashes_with(self, other: "_Claim") -> bool:
        both = {self.sharing, other.sharing}
        is_on_same = bool(self.devices & other.devices)
        return Sharing.ALONE in both or (is_on_same and both != {Sharing.SHARES})

    def competes_with(self, other: "_Claim") -> bool:
        return 0 not in (self.bytes, other.bytes) and bool(self.devices & other.devices)


class Reservations:
    """Admits tests in the order that they ask. Only so many may pass one, so none starves."""

    def __init__(
        self, devices: Sequence[str], rooms: Mapping[str, Room] = {}, *, spreads: bool = True
    ) -> None:
        self._devices = list(devices)
        self.rooms = dict(rooms)
        self.spreads = spreads
        self._claims: dict[int, _Claim] = {}
        self._held: dict[Holder, dict[str, int]] = {}
        self._firsts: dict[int, str] = {}
        """A lane's first device, where that is not the one that its number gives."""
        self._last_used: dict[int, set[str]] = {}
        self._parked: set[int] = set()
        self._in_the_way: set[Holder] = set()

    def order(self, lane: int) -> list[str]:
        """The devices as the lane's workers are to see them; empty if they are left as they are."""
        order = self._order(lane)
        return order if self.spreads and order != self._devices else []

    def _order(self, lane: int) -> list[str]:
        first = self._firsts.get(lane)
        open_devices = self.open_devices()
        if first is None:
            open_devices = rotated(open_devices, lane * self.spreads)
        firsts = [] if first is None else [first]
        return list(dict.fromkeys([*firsts, *open_devices, *self._devices]))

    def open_devices(self) -> list[str]:
        """List those that lanes go round: all but the ones that other jobs have filled."""
        if not self.spreads:
            return self._devices
        filled = {name for name, room in self.rooms.items() if room.is_filled}
        return [name for name in self._devices if name not in filled] or self._devices

    def stop_spreading(self) -> None:
        self.spreads = False
        self._firsts.clear()

    def ask(self, holder: Holder, need: Need, *, can_make_way: bool = False) -> None:
        """Join the line. A lane that is in it already keeps its place."""
        claim = self._claims.get(lane := holder.lane)
        if claim is None:
            self._move_to_a_roomier_device(lane, need)
            devices = self._order(lane)[: 1 if need.gpus is None else need.gpus]
            sharing = need[2]
            if sharing is Sharing.EMPTIES:
                devices += self._reach(lane)
            elif need.gpus and sharing is not Sharing.ALONE:  # Of unknown size, it may need all.
                sharing = Sharing.EMPTIES if need.bytes is None else Sharing.EXCLUDES
            claim = _Claim(holder, frozenset(devices), need.bytes, sharing, can_make_way, need[3])
        self._claims[lane] = claim
        claim.can_make_way = can_make_way
        self._grant()

    def _room_on(self, name: str) -> float:
        """Return what the run could have of a device. One that is not measured may have any."""
        room = self.rooms.get(name)
        return math.inf if room is None else room.free - room.context

    def _roomier_than_first(self, lane: int) -> list[str]:
        """List the devices that have much more room than the lane's first, the roomiest first."""
        order = self._order(lane) if self.spreads else []
        if not order or order[0] not in self.rooms:
            return []
        first = self.rooms[order[0]]
        least = self._room_on(order[0]) + _SHARE_WORTH_A_MOVE * first.total
        is_ours_alone = first.others < _SHARE_WORTH_A_MOVE * first.total
        known = (name for name in order if name in self.rooms or not is_ours_alone)
        roomier = [name for name in known if self._room_on(name) > least]
        return sorted(roomier, key=self._room_on, reverse=True)

    def _move_to_a_roomier_device(self, lane: int, need: Need) -> None:
        """Do so for a test that has run out, or whose size does not fit on the lane's first."""
        first = next(iter(self._order(lane)), None)
        if first is None or not self.spreads:
            return
        if need.sharing is Sharing.EMPTIES:
            roomier = self._roomier_than_first(lane)[:1]
        elif need.bytes and need.bytes > self._room_on(first):
            measured = (name for name in self._order(lane) if name in self.rooms)
            roomier = [name for name in measured if need.bytes <= self._room_on(name)]
            roomier = roomier or self._roomier_than_first(lane)[:1]
        else:
            is_filled = first not in self.open_devices() and lane in self._firsts
            roomier = self.open_devices() if is_filled and need.bytes is None else []
        if roomier:
            self._firsts[lane] = roomier[lane % len(roomier)]

    def _reach(self, lane: int) -> set[str]:
        """The devices that the lane's last test may have wanted."""
        if not self.spreads:
            return {*self._devices, *self.rooms}
        return {*self._order(lane)[:1], *self._last_used.get(lane, ())}

    def granted(self, lane: int) -> bool:
        return self._claims[lane].is_granted

    def must_make_way(self, lane: int) -> bool:
        """Its worker for repeats, if it has kept one, ends along with its own."""
        return any(holder.lane == lane for holder in self._in_the_way)

    def had_company(self, lane: int) -> bool:
        """Say whether its test shared a device: with another worker, or needlessly with a job."""
        claim = self._claims[lane]
        if not self._reach(lane).isdisjoint(claim.most_beside):
            return True
        has_moved = not claim.devices.issuperset(self._order(lane)[:1])
        return bool(claim.devices) and (has_moved or bool(self._roomier_than_first(lane)))

    def hear(self, holder: Holder, uses: Mapping[str, Use]) -> None:
        """Take what a worker holds as its test ends, and so correct what other jobs hold."""
        claim = self._claims.get(holder.lane)
        self._last_used[holder.lane] = set(uses)
        self._held[holder] = held = {}
        for name, use in uses.items():
            room = self.rooms.setdefault(name, Room(use.total, 0, 0))
            held[name] = max(1, room.context + use.held)
            if claim is not None and claim.is_granted and claim.holder == holder:
                rest = use.taken - held[name]
                others = max(room.others, rest - claim.most_beside.get(name, 0))
                others = min(others, rest - claim.least_beside.get(name, 0))
                self.rooms[name] = room._replace(others=max(0, int(others)))
        if not self.spreads and any(use.peak for use in uses.values()):
            self._firsts[holder.lane] = max(uses, key=lambda name: uses[name].peak)
        self._grant()

    def release(self, lane: int) -> None:
        self._claims.pop(lane, None)
        self._grant()

    def forget(self, holder: Holder) -> None:
        """Its process has ended."""
        self._held.pop(holder, None)
        self._grant()

    def park(self, lane: int) -> None:
        """Its worker will run no more tests, but must live until the others have run theirs."""
        self._parked.add(lane)
        self.release(lane)

    def unpark(self, lane: int) -> None:
        self._parked.discard(lane)

    def _footprint(self, claim: _Claim, name: str) -> int:
        context = self.rooms[name].context if name in self.rooms else 0
        wanted = 0 if claim.bytes == 0 else max(1, context + (claim.bytes or 0))
        return max(wanted, self._held.get(claim.holder, {}).get(name, 0))

    def _loads(self, name: str, running: Iterable[_Claim] = ()) -> dict[Holder, int]:
        loads = {holder: held[name] for holder, held in self._held.items() if name in held}
        return loads | {c.holder: self._footprint(c, name) for c in running if name in c.devices}

    def _excess(self, claim: _Claim, name: str, loads: Mapping[Holder, int]) -> float:
        """The bytes that the others would have to give up."""
        if claim.sharing is Sharing.EMPTIES and loads.keys() - {claim.holder}:
            return math.inf
        if claim.bytes == 0 or name not in self.rooms:
            return 0
        if self.rooms[name].is_exclusive and any(
            size for holder, size in loads.items() if holder != claim.holder
        ):
            return math.inf
        others = sum(size for holder, size in loads.items() if holder != claim.holder)
        return others + self._footprint(claim, name) - self.rooms[name].free

    def _can_leave(self, holder: Holder) -> bool:
        claim = self._claims.get(holder.lane)
        is_stuck = claim is not None and not (claim.is_granted or claim.can_make_way)
        return not (is_stuck or holder.lane in self._parked)

    def _obstacles(self, claim: _Claim) -> set[Holder]:
        """The fewest workers whose ends would make room, were no test running."""
        found = set()
        for name in claim.devices:
            loads = self._loads(name)
            for holder in sorted(loads, key=lambda each: -loads[each]):
                is_other = holder != claim.holder and self._can_leave(holder)
                if is_other and self._excess(claim, name, loads) > 0:
                    found.add(holder)
                    del loads[holder]
        return found

    def _fits(self, claim: _Claim, running: list[_Claim]) -> bool:
        """One that can never fit runs once nothing more can be done for it."""
        if all(self._excess(claim, n, self._loads(n, running)) <= 0 for n in claim.devices):
            return True
        return not (any(map(claim.competes_with, running)) or self._obstacles(claim))

    def _may_pass(self, claim: _Claim, earlier: _Claim) -> bool:
        if claim.clashes_with(earlier) or not claim.competes_with(earlier):
            return not claim.clashes_with(earlier)
        # A new worker would only take the place of one that has made way.
        is_new = not self._held.get(claim.holder)
        is_tight = is_new and any(
            self._excess(earlier, name, self._loads(name)) + self.rooms[name].context > 0
            for name in earlier.devices & self.rooms.keys()
        )
        return earlier.overtaken < MOST_OVERTAKES and not is_tight

    def _grant(self) -> None:
        running = [claim for claim in self._claims.values() if claim.is_granted]
        waiting: list[_Claim] = []
        self._in_the_way = set()
        lacks_jobs = False
        for claim in [claim for claim in self._claims.values() if not claim.is_granted]:
            if claim.share_of_jobs and running:  # Once one lacks them, none may pass it.
                lacks_jobs |= sum(each.share_of_jobs for each in (claim, *running)) > 1
            may_go = not lacks_jobs and all(self._may_pass(claim, earlier) for earlier in waiting)
            if may_go and not any(map(claim.clashes_with, running)) and self._fits(claim, running):
                claim.is_granted = True
                running.append(claim)
                for earlier in filter(claim.competes_with, waiting):
                    earlier.overtaken += 1
            else:
                if not any(claim.devices & earlier.devices for earlier in waiting):
                    self._in_the_way |= self._obstacles(claim)
                waiting.append(claim)
        for claim in running if self._devices else ():
            self._note_neighbours(claim, running)

    def _note_neighbours(self, claim: _Claim, running: list[_Claim]) -> None:
        least: Counter[str] = Counter()
        most: dict[str, float] = {}
        for holder, held in self._held.items():
            if holder != claim.holder:
                least.update(held)
        most |= least
        for other in running:
            for name in other.devices if other is not claim else ():
                rise = self._footprint(other, name) - self._held.get(other.holder, {}).get(name, 0)
                most[name] = most.get(name, 0) + (math.inf if other.bytes is None else rise)
        for name in {*self._devices, *self.rooms}:
            claim.least_beside[name] = min(least[name], claim.least_beside.get(name, math.inf))
        for name, size in most.items():
            claim.most_beside[name] = max(size, claim.most_beside.get(name, 0))
