"""Splitting a suite into shards, the same way on every machine and in any order of collection."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torchrig._schedule.bundles import Costs, Placement, clusters

_LARGE_SHARE = 0.025
_SLACK = 1.01
_LEAST_SECONDS = 1e-4  # So that tests that take no time are still spread.


class _Target(NamedTuple):
    seconds: float
    name: str
    file: str
    indices: list[int]


def _targets(names: Sequence[str], tests: Sequence[Placement], costs: Costs) -> list[_Target]:
    """Return what cannot be split, longest first."""
    groups: dict[object, list[int]] = defaultdict(list)
    for index, cluster in enumerate(clusters(tests)):
        groups[index if cluster is None else cluster].append(index)
    targets = []
    for indices in groups.values():
        first = min(indices, key=names.__getitem__)
        seconds = math.fsum(max(_LEAST_SECONDS, costs.seconds[index]) for index in indices)
        targets.append(_Target(seconds, names[first], tests[first].file, indices))
    return sorted(targets, key=lambda each: (-each.seconds, each.name))


def split(names: Sequence[str], tests: Sequence[Placement], costs: Costs, count: int) -> list[int]:
    """Return each test's shard, from 0. `names` must all differ.

    Large targets go first, each to the emptiest shard. The rest go a file at a time, and a file
    is divided only where it does not fit.
    """
    targets = _targets(names, tests, costs)
    files = {test.file for test in tests}
    setups = math.fsum(costs.setups.get(file, 0.0) for file in files)
    total = math.fsum(target.seconds for target in targets) + setups
    fair = max([total / count, *(target.seconds for target in targets[:1])]) * _SLACK
    shards, loads, entered = [0] * len(tests), [0.0] * count, set[tuple[int, str]]()

    def load_with(target: _Target, shard: int) -> float:
        setup = 0.0 if (shard, target.file) in entered else costs.setups.get(target.file, 0.0)
        return loads[shard] + setup + target.seconds

    def place(target: _Target, shard: int | None) -> int:
        if shard is None or load_with(target, shard) > fair:
            shard = min(range(count), key=lambda each: load_with(target, each))
        loads[shard] = load_with(target, shard)
        entered.add((shard, target.file))
        for index in target.indices:
            shards[index] = shard
        return shard

    small: dict[str, list[_Target]] = defaultdict(list)
    for target in targets:
        if target.seconds > _LARGE_SHARE * fair:
            place(target, None)
        else:
            small[target.file].append(target)
    for group in sorted(
        small.values(), key=lambda group: -math.fsum(each.seconds for each in group)
    ):
        shard = None
        for target in sorted(group, key=lambda each: each.name):  # So that classes stay together.
            shard = place(target, shard)
    return shards
