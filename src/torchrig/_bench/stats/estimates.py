"""Intervals across processes.

Samples from one process share its memory layout and its moment, so they say little about the
next process. Each process is therefore reduced to one figure before any interval is taken.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit

from torchrig._records.bench import Verdict

ERROR_RATE = 0.05
_WIDEST_LOG = 100.0


class Estimate(NamedTuple):
    middle: float
    low: float
    high: float

    @classmethod
    def of_logs(cls, *logs: float) -> "Estimate":
        return cls(*(math.exp(max(-_WIDEST_LOG, min(each, _WIDEST_LOG))) for each in logs))

    @property
    def spread(self) -> float:
        """Half the interval's width, as a fraction."""
        return (self.high - self.low) / (2 * self.middle)


class Mean(NamedTuple):
    value: float
    error: float
    freedom: float

    def reach(self, error_rate: float) -> float:
        """Return half the width of Student's interval."""
        return float(-stdtrit(self.freedom, error_rate / 2)) * self.error


def trimmed_mean(figures: Sequence[float], trim: float = 0.17) -> Mean:
    """Tukey and McLaughlin's estimate, which one wild process cannot drag."""
    count, ordered = len(figures), sorted(figures)
    cut = int(trim * count)
    kept = ordered[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    squares = statistics.variance(winsorized) * (count - 1)
    error = math.sqrt(squares / (len(kept) * (len(kept) - 1)))
    # With their degrees of freedom, the far tails are up to 1.8 times too thin; one fewer mends it.
    return Mean(statistics.fmean(kept), error, len(kept) - 1 - bool(cut))


def median_of_logs(figures: Sequence[float]) -> Mean:
    logs = [math.log(max(figure, 1e-15)) for figure in figures]
    middle = statistics.median(logs)
    # Around the median, not the mean, which widens it by any skew.
    variance = sum((each - middle) ** 2 for each in logs) / (len(logs) - 1)
    return Mean(middle, math.sqrt(variance / len(logs)), len(logs) - 1)


def estimate(figures: Sequence[float]) -> Estimate:
    """Return the median, with Student's interval on the logarithms."""
    mean = median_of_logs(figures)
    reach = mean.reach(ERROR_RATE)
    return Estimate.of_logs(mean.value, mean.value - reach, mean.value + reach)


def verdict(ratio: Estimate, margin: float) -> Verdict:
    if ratio.low > 1 and ratio.middle > 1 + margin:
        return "slower"
    if ratio.high < 1 and ratio.middle < 1 / (1 + margin):
        return "faster"
    return "same" if ratio.low >= 1 / (1 + margin) and ratio.high <= 1 + margin else "inconclusive"
