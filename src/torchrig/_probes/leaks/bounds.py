"""Showing that steady growth must stop: by a bound on its holder, or by seeing it stop."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Mapping
from time import monotonic
from typing import Any

from torchrig._probes import machine
from torchrig._probes.leaks.census import Address, Block, Census
from torchrig._probes.leaks.holders import Holder, container_length

_CACHE = type(functools.lru_cache(int))
_MOST_RUNS = 2200
_MOST_SECONDS = 2.0
_MOST_BYTES = 256 << 20
_RUNS_WITHOUT_GROWTH = 8
_FEWEST_RISES = 4

Find = Callable[[Collection[Address], list[object]], Mapping[Address, Holder]]
"""Finds the holders of some blocks, by ways that avoid some objects."""


def _bound(container: Any) -> int | None:
    if type(container) is _CACHE:
        return container.cache_info().maxsize
    if issubclass(type(container), deque):
        return deque.maxlen.__get__(container)  # type: ignore[no-any-return]
    return None


def _length(container: Any) -> int | None:
    if type(container) is _CACHE:
        return container.cache_info().currsize
    return container_length(container)


def containers_on_the_way(
    blocks: Collection[Address], found: Mapping[Address, Holder]
) -> dict[Address, list[object]]:
    """For each block that lies in a bounded container, list those from its name to that one."""
    ways = {}
    for address in found.keys() & blocks:
        way = [each for each in found[address].path if _length(each) is not None]
        while way and _bound(way[-1]) is None:
            way.pop()
        if way:
            ways[address] = way
    return ways


def _empty(container: Any, keeping: int) -> None:
    if type(container) is _CACHE:
        container.cache_clear()
        return
    while deque.__len__(container) > keeping:
        deque.rotate(container, -(keeping // 2))  # The newest may be at either end.
        deque.popleft(container)
        deque.rotate(container, keeping // 2)


def within_a_bound(
    blocks: Mapping[Address, Block],
    ways: Mapping[Address, list[object]],
    step: Callable[[], object],
    take_census: Callable[[], Census],
    find: Find | None,
) -> dict[Address, int]:
    """Return the blocks that only fill a deque or an `lru_cache`, each with that one's bound.

    Nothing else may hold them. With no `find` to show that, the containers are emptied.
    """
    if not ways:
        return {}
    before = {id(each): _length(each) or 0 for way in ways.values() for each in way}
    step()
    bounded: dict[Address, object] = {}
    gains: dict[int, int] = {}
    for address, way in ways.items():
        grown = [each for each in way if (_length(each) or 0) > before[id(each)]]
        if len(grown) != 1 or (bound := _bound(grown[0])) is None:
            continue
        gains[id(grown[0])] = gain = (_length(grown[0]) or 0) - before[id(grown[0])]
        if blocks[address].size * bound / gain < machine.usable_memory():
            bounded[address] = grown[0]
    filling = list({id(each): each for each in bounded.values()}.values())
    candidates = {address: blocks[address] for address in bounded}
    if find is not None:
        held_elsewhere = set(find(candidates, filling))
    else:
        for container in filling:
            _empty(container, keeping=2 * gains[id(container)])
        held_elsewhere = set(take_census().survivors(candidates))
    return {a: _bound(each) or 0 for a, each in bounded.items() if a not in held_elsewhere}


def has_grown(before: Census, after: Census) -> bool:
    """Leave out the driver's figure, which also moves with other processes."""
    in_bytes = (after.totals() - before.totals()).keys() - after.driver.keys()
    return bool(in_bytes or after.block_counts() - before.block_counts())


def _rises_between_flushes(step: Callable[[], object], take_census: Callable[[], Census]) -> bool:
    """A buffer that is emptied now and then may leave a little more behind each time."""
    deadline = monotonic() + _MOST_SECONDS
    last = take_census()
    lowest = None
    rises = 0
    for _ in range(_MOST_RUNS):
        if monotonic() > deadline or rises == _FEWEST_RISES:
            break
        step()
        before = last
        last = take_census()
        if has_grown(last, before) and not has_grown(before, last):
            if lowest is not None and not has_grown(lowest, last):
                return False
            rises += lowest is not None
            lowest = last
    return rises == _FEWEST_RISES


def stops_growing(step: Callable[[], object], take_census: Callable[[], Census]) -> bool:
    """Go on for as long as that is cheap, as a history that trims itself needs."""
    deadline = monotonic() + _MOST_SECONDS
    last = take_census()
    first = last.totals()
    runs = 0
    stretch = _RUNS_WITHOUT_GROWTH
    while runs < _MOST_RUNS:
        # A long stretch gets past the bound, and a short one shows whether it has.
        for count in (stretch, _RUNS_WITHOUT_GROWTH):
            for _ in range(count):
                if monotonic() > deadline:
                    return False
                step()
            runs += count
            before = last
            last = take_census()
            if not has_grown(before, last):
                return not (has_grown(last, before) and _rises_between_flushes(step, take_census))
            if (last.totals() - first).total() > _MOST_BYTES / 2:
                return False
        stretch = runs // 2
    return False
