"""Intervals across processes.

Samples from one process share its memory layout and its moment, so they say little about the
next process. Each process is therefore reduced to one figure before any interval is taken.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from torchrig._records.bench import Verdict

ERROR_RATE = 0.05
LEAST_DRIFT = 0.04
"""How far a machine is taken to differ from itself, between runs that are not paired."""
DEVIATIONS_IN_A_SIGMA = 1.4826
_WIDEST_LOG = 100.0
_NEARLY_NORMAL = 150  # Degrees of freedom. With many more, mpmath's floats would overflow.


@functools.lru_cache(maxsize=1024)
def students_t(freedom: float, error_rate: float) -> float:
    """Return the value that Student's t passes, in either direction, at this rate."""
    from mpmath import fp  # Listing cases needs none of it.

    z = -statistics.NormalDist().inv_cdf(error_rate / 2)
    if freedom > _NEARLY_NORMAL:  # Fisher's expansion.
        return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)

    def excess(log_t: float) -> float:
        within = freedom / (freedom + math.exp(2 * log_t))
        return math.log(fp.betainc(freedom / 2, 0.5, 0, within, regularized=True) / error_rate)

    return math.exp(fp.findroot(excess, (math.log(z), math.log(z) + 0.05), tol=1e-12, verify=False))


class Estimate(NamedTuple):
    """A figure with its interval."""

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
    """A figure with its standard error, and that error's degrees of freedom."""

    value: float
    error: float
    freedom: float

    def reach(self, error_rate: float) -> float:
        """Return half the width of Student's interval."""
        return students_t(self.freedom, error_rate) * self.error


def trimmed_mean(figures: Sequence[float], trim: float = 0.17) -> Mean:
    """Tukey and McLaughlin's estimate, which one wild process cannot drag."""
    count = len(figures)
    ordered = sorted(figures)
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
