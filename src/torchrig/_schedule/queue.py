"""Which test each lane runs next. A lane is a place for one worker at a time.

Lanes pull whole bundles. Once none is left, an idle lane takes a file that a busy one has not
begun or, failing that, the later half of the one that it is in.
"""

import heapq
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from torchrig._schedule.bundles import Bundle, Costs, Placement, clusters

SPLIT_AFTER = 0.1
"""The least seconds that a file runs before it is split: a quicker one is not worth two set-ups."""


@dataclass
class _Lane:
    """The tests that one lane holds."""

    waiting: deque[int] = field(default_factory=deque)
    later: deque[list[int]] = field(default_factory=deque)
    current: int | None = None
    since: float = 0.0
    """When it began the file that it is in."""


class Queue:
    """Hands out each test, by its index, exactly once unless it is given back."""

    def __init__(
        self, tests: Sequence[Placement], costs: Costs, bundles: Sequence[Bundle], lanes: int
    ) -> None:
        self._tests = tests
        self._costs = costs
        self._cluster = clusters(tests) if lanes > 1 else [None] * len(tests)
        self._lanes = [_Lane() for _ in range(lanes)]
        self.head_starts: Mapping[str, float] = {}
        """For each file, the seconds that a second lane would spend on importing it."""
        self.goes_back = True
        """A lane may take earlier tests of its file, though that costs it a fresh worker."""
        self._bundles = deque(bundle.units for bundle in bundles)

    @property
    def has_unclaimed(self) -> bool:
        return bool(self._bundles)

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
        if lane.waiting:
            return lane.waiting[0]
        units = lane.later or (self._bundles and self._bundles[0])
        if units:
            return units[0][0]  # It is not claimed: another lane may be free for it sooner.
        victims = self._victims(lane)
        return victims[0].waiting[-1] if victims else None

    def held_by(self, number: int) -> int:
        """Count the tests that a lane has left of the file or the cluster that it is in."""
        return len(self._lanes[number].waiting)

    def expected_seconds(self, index: int) -> float:
        return self._costs.seconds[index]

    def next_chance(self, number: int | None = None) -> float | None:
        """Say when an idle lane should ask again; None if it will never get anything."""
        thief = _Lane() if number is None else self._lanes[number]
        return min(map(self._splits_at, self._victims(thief)), default=None)

    def give_back(self, number: int, unfinished: int | None, *early: int) -> None:
        """Take back all that a lost lane held, for whichever asks next."""
        lane = self._lanes[number]
        self._lanes[number] = _Lane()
        units = [[*early, *lane.waiting], *lane.later]
        if unfinished is not None:
            name = self._cluster[unfinished]
            if not (name is not None and units[0] and self._cluster[units[0][0]] == name):
                units.insert(0, [])
            units[0].insert(0, unfinished)
        units = list(filter(None, units))
        if units:
            self._bundles.appendleft(units)

    def _file(self, index: int) -> str:
        return self._tests[index].file

    def _splits_at(self, lane: _Lane) -> float:
        file = self._file(lane.waiting[0])
        setup = self._costs.setups.get(file, 0.0)
        return lane.since + max(SPLIT_AFTER, 2 * setup, self.head_starts.get(file, 0.0))

    def _outlasts_an_import(self, lane: _Lane) -> bool:
        head_start = self.head_starts.get(self._file(lane.waiting[0]), 0.0)
        return head_start <= SPLIT_AFTER or head_start < sum(
            map(self.expected_seconds, lane.waiting)
        )

    def _refill(self, lane: _Lane) -> None:
        if lane.waiting:
            return
        if not lane.later and self._bundles:
            lane.later.extend(self._bundles.popleft())
        if lane.later:
            lane.waiting.extend(lane.later.popleft())
        elif (fullest := max(self._lanes, key=lambda each: len(each.later))).later:
            lane.waiting.extend(fullest.later.pop())

    def _victims(self, thief: _Lane) -> list[_Lane]:
        def can_spare(lane: _Lane) -> bool:
            last = lane.waiting[-1]
            ours = thief.current
            if (
                not self.goes_back
                and ours is not None
                and ours > last
                and self._file(ours) == self._file(last)
            ):
                return False
            cluster = self._cluster[lane.waiting[0]]
            return cluster is None or lane.current is None or cluster != self._cluster[lane.current]

        lanes = [lane for lane in self._lanes if lane.waiting and can_spare(lane)]
        return sorted(lanes, key=lambda lane: -len(lane.waiting))

    def _steal(self, thief: _Lane, now: float) -> bool:
        for victim in self._victims(thief):
            first = victim.waiting[0]
            untouched = victim.current is None or self._file(victim.current) != self._file(first)
            if untouched or self._cluster[first] is not None:
                thief.waiting = victim.waiting
                victim.waiting = deque()
                thief.since = now
                return True
            is_fresh = thief.current is None and self._outlasts_an_import(victim)
            if is_fresh or now >= self._splits_at(victim):
                tests = list(victim.waiting)
                cut = self._cut(tests)
                victim.waiting = deque(tests[:cut])
                thief.waiting = deque(tests[cut:])
                thief.since = victim.since
                return True
        return False

    def _cut(self, tests: list[int]) -> int:
        # A nanosecond each, so that tests that take no time are halved by their number.
        sums = list(accumulate(self._costs.seconds[index] + 1e-9 for index in tests))
        middle = sum(each <= sums[-1] * 0.5001 for each in sums)
        for distance in range(min(middle, len(tests) - middle) // 2 + 1):
            for cut in (middle - distance, middle + distance):
                if cut and self._tests[tests[cut - 1]].scope != self._tests[tests[cut]].scope:
                    return cut
        return middle


def predict(
    tests: Sequence[Placement], costs: Costs, bundles: Sequence[Bundle], lanes: int
) -> float:
    """Play the run through with the expected times, and return its seconds."""
    queue = Queue(tests, costs, bundles, lanes)
    end = 0.0
    free = [(0.0, lane, "") for lane in range(lanes)]
    while free:
        now, lane, file = heapq.heappop(free)
        index = queue.take(lane, now)
        if index is not None:
            entered = tests[index].file
            done = now + costs.seconds[index] + (entered != file) * costs.setups.get(entered, 0.0)
            end = max(end, done)
            heapq.heappush(free, (done, lane, entered))
        elif (chance := queue.next_chance(lane)) is not None:
            heapq.heappush(free, (chance, lane, file))
    return end
