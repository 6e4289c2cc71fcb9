"""Which test each lane runs next. A lane is a place for one worker at a time.

Lanes pull whole files in collection order. Once none is left, an idle lane takes the later
half of what a busy one still has.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

SPLIT_AFTER = 0.1
"""Seconds that a file runs before it is split: a quicker one is not worth a second set-up."""


@dataclass(frozen=True, slots=True)
class Placement:
    file: str
    scope: str = ""
    """Its class or module. Splits fall between scopes where that is about as even."""
    bonds: tuple[str, ...] = ()
    """Tests that share a bond run in one lane, so never at the same time."""


@dataclass
class _Lane:
    waiting: deque[int] = field(default_factory=deque)
    current: int | None = None
    since: float = 0.0
    """When it began the file that it is in."""


def _clusters(tests: Sequence[Placement]) -> list[str | None]:
    """Give each test one name for all the bonds that reach it, however indirectly."""
    merged: dict[str, str] = {}

    def root(bond: str) -> str:
        while merged.setdefault(bond, bond) != bond:
            merged[bond] = merged[merged[bond]]
            bond = merged[bond]
        return bond

    for test in tests:
        for bond in test.bonds[1:]:
            merged[root(bond)] = root(test.bonds[0])
    return [root(test.bonds[0]) if test.bonds else None for test in tests]


class Queue:
    """Hands out each test, by its index, exactly once."""

    def __init__(self, tests: Sequence[Placement], lanes: int) -> None:
        self._tests = tests
        self._cluster = _clusters(tests) if lanes > 1 else [None] * len(tests)
        self._lanes = [_Lane() for _ in range(lanes)]
        self._bundles: deque[list[int]] = deque()
        clusters: dict[str, list[int]] = {}
        for _, run in groupby(range(len(tests)), lambda index: tests[index].file):
            loose: list[int] = []
            for index in run:
                name = self._cluster[index]
                bundle = loose if name is None else clusters.setdefault(name, [])
                if not bundle:
                    self._bundles.append(bundle)
                bundle.append(index)

    def take(self, number: int, now: float) -> int | None:
        """Return the lane's next test, or None if there is none for it just now."""
        lane = self._lanes[number]
        previous = lane.current
        self._refill(lane)
        stolen = not lane.waiting and self._steal(lane, now)
        if not lane.waiting:
            return None
        index = lane.current = lane.waiting.popleft()
        if not stolen and (previous is None or self._file(previous) != self._file(index)):
            lane.since = now
        return index

    def peek(self, number: int) -> int | None:
        """Guess the lane's next test, which tells its worker what fixtures to keep."""
        lane = self._lanes[number]
        self._refill(lane)
        if lane.waiting:
            return lane.waiting[0]
        victims = self._victims()
        return victims[0].waiting[-1] if victims else None

    def next_chance(self) -> float | None:
        """Say when an idle lane should ask again; None if it will never get anything."""
        return min((victim.since + SPLIT_AFTER for victim in self._victims()), default=None)

    def _file(self, index: int) -> str:
        return self._tests[index].file

    def _refill(self, lane: _Lane) -> None:
        if not lane.waiting and self._bundles:
            lane.waiting.extend(self._bundles.popleft())

    def _victims(self) -> list[_Lane]:
        def can_spare(lane: _Lane) -> bool:
            cluster = self._cluster[lane.waiting[0]]
            return cluster is None or lane.current is None or cluster != self._cluster[lane.current]

        lanes = [lane for lane in self._lanes if lane.waiting and can_spare(lane)]
        return sorted(lanes, key=lambda lane: -len(lane.waiting))

    def _steal(self, thief: _Lane, now: float) -> bool:
        for victim in self._victims():
            first = victim.waiting[0]
            untouched = victim.current is None or self._file(victim.current) != self._file(first)
            if untouched or self._cluster[first] is not None:
                thief.waiting, victim.waiting, thief.since = victim.waiting, deque(), now
                return True
            if thief.current is None or now >= victim.since + SPLIT_AFTER:
                tests = list(victim.waiting)
                cut = self._cut(tests)
                victim.waiting, thief.waiting = deque(tests[:cut]), deque(tests[cut:])
                thief.since = victim.since
                return True
        return False

    def _cut(self, tests: list[int]) -> int:
        middle = len(tests) // 2
        for distance in range(len(tests) // 4 + 1):
            for cut in (middle - distance, middle + distance):
                if cut and self._tests[tests[cut - 1]].scope != self._tests[tests[cut]].scope:
                    return cut
        return middle
