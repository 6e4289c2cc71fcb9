"""Splitting a suite into shards, the same way on every machine and in any order of collection."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torchrig._schedule.bundles import Costs, Placement, clusters

_LARGE_SHARE = 0.025
_SLACK = 1.01
_LEAST_SECONDS = 1e-4  # So that tests that take no time are still spread.


class _Unit(NamedTuple):
    """What cannot be split: a test, or tests that are bound together."""

    seconds: float
    name: str
    file: str
    indices: list[int]


def _units(names: Sequence[str], tests: Sequence[Placement], costs: Costs) -> list[_Unit]:
    groups: dict[object, list[int]] = defaultdict(list)
    for index, cluster in enumerate(clusters(tests)):
        groups[index if cluster is None else cluster].append(index)
    units = []
    for indices in groups.values():
        first = min(indices, key=names.__getitem__)
        seconds = math.fsum(max(_LEAST_SECONDS, costs.seconds[index]) for index in indices)
        units.append(_Unit(seconds, names[first], tests[first].file, indices))
    return sorted(units, key=lambda each: (-each.seconds, each.name))


def split(names: Sequence[str], tests: Sequence[Placement], costs: Costs, count: int) -> list[int]:
    """Return each test's shard, from 0. `names` must all differ.

    Large units go first, each to the emptiest shard. The rest go a file at a time, and a file
    is divided only where it does not fit.
    """
    units = _units(names, tests, costs)
    files = {test.file for test in tests}
    setups = math.fsum(costs.setups.get(file, 0.0) for file in files)
    total = math.fsum(unit.seconds for unit in units) + setups
    fair = max([total / count, *(unit.seconds for unit in units[:1])]) * _SLACK
    shards = [0] * len(tests)
    loads = [0.0] * count
    entered: set[tuple[int, str]] = set()

    def load_with(unit: _Unit, shard: int) -> float:
        setup = 0.0 if (shard, unit.file) in entered else costs.setups.get(unit.file, 0.0)
        return loads[shard] + setup + unit.seconds

    def place(unit: _Unit, shard: int | None) -> int:
        if shard is None or load_with(unit, shard) > fair:
            shard = min(range(count), key=lambda each: load_with(unit, each))
        loads[shard] = load_with(unit, shard)
        entered.add((shard, unit.file))
        for index in unit.indices:
            shards[index] = shard
        return shard

    small: dict[str, list[_Unit]] = defaultdict(list)
    for unit in units:
        if unit.seconds > _LARGE_SHARE * fair:
            place(unit, None)
        else:
            small[unit.file].append(unit)
    for group in sorted(
        small.values(), key=lambda group: -math.fsum(each.seconds for each in group)
    ):
        shard = None
        for unit in sorted(group, key=lambda each: each.name):  # So that classes stay together.
            shard = place(unit, shard)
    return shards
