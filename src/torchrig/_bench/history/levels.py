"""The steps in one machine's unpaired times: where one level ends and another begins."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from torchrig._bench.history.commits import Measured
from torchrig._bench.stats.estimates import (
    DEVIATIONS_IN_A_SIGMA,
    ERROR_RATE,
    LEAST_DRIFT,
    students_t,
)
from torchrig._records.history import Mark

_RUNS_TO_MEASURE_NOISE = 10
_LEAST_NOISE = 0.002
_SURE = 1000.0
"""The degrees of freedom of a noise that is assumed."""


def _noise(logs: Sequence[float]) -> tuple[float, float]:
    """Return the deviation of one run, and its degrees of freedom. A few steps do not raise it."""
    gaps = [abs(b - a) for a, b in itertools.pairwise(logs)]
    noise = DEVIATIONS_IN_A_SIGMA * statistics.median(gaps) / math.sqrt(2)
    if len(logs) < _RUNS_TO_MEASURE_NOISE:
        return max(noise if len(gaps) > 2 else 0, LEAST_DRIFT), _SURE
    return max(noise, _LEAST_NOISE), len(gaps) / 3  # A median makes poor use of its figures.


def _without_spikes(logs: Sequence[float]) -> list[float]:
    """One run that is unlike both of its neighbours was disturbed."""
    inner = map(statistics.median, zip(logs, logs[1:], logs[2:], strict=False))
    return [logs[0], *inner, logs[-1]]


def _splits(logs: Sequence[float], least: float) -> list[int]:
    """Split where the two sides differ most, for as long as that is by `least` for one run."""
    sums = list(itertools.accumulate(logs, initial=0.0))

    def contrast(start: int, split: int, end: int) -> float:
        before = (sums[split] - sums[start]) / (split - start)
        after = (sums[end] - sums[split]) / (end - split)
        return abs(after - before) / math.sqrt(1 / (split - start) + 1 / (end - split))

    found = []
    stretches = [(0, len(logs))]
    while stretches:
        start, end = stretches.pop()
        tried = ((contrast(start, split, end), split) for split in range(start + 1, end))
        largest, split = max(tried, default=(0.0, 0))
        if largest > least:
            found.append(split)
            stretches += [(start, split), (split, end)]
    return sorted(found)


def _change(logs: Sequence[float], start: int, split: int, end: int) -> float:
    return statistics.median(logs[split:end]) - statistics.median(logs[start:split])


def marks(timed: Sequence[Measured], share: float) -> Iterator[Mark]:
    """`share` is this series' part of the history's error rate."""
    if len(timed) < 2:
        return
    logs = [math.log(each.result.median_s or 1) for each in timed]
    yardsticks = [math.log(each.yardstick_s or 1) for each in timed]
    noise, freedom = _noise(logs)
    least = noise * students_t(freedom, ERROR_RATE * share / (len(timed) - 1))
    edges = [0, *_splits(_without_spikes(logs), least), len(timed)]
    for start, split, end in zip(edges, edges[1:], edges[2:], strict=False):
        measured = timed[split]
        change = _change(logs, start, split, end)
        beyond_the_machines = change - _change(yardsticks, start, split, end)
        by_chance = least * math.sqrt(1 / (split - start) + 1 / (end - split))
        smallest = max(math.log1p(measured.margin), LEAST_DRIFT)
        is_clear = abs(change) > max(smallest, by_chance)
        if is_clear and beyond_the_machines * math.copysign(1, change) > smallest:
            since = measured.since(timed[split - 1].commit.hash)
            yield Mark(measured.position, since, math.exp(change))
