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

_CONFIDENCE = 0.95
MARGIN = 0.02


class Estimate(NamedTuple):
    middle: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        """Half the interval's width, as a fraction."""
        return (self.high - self.low) / (2 * self.middle)


def estimate(figures: Sequence[float]) -> Estimate:
    """Return the median, with Student's interval on the logarithms."""
    logs = [math.log(max(figure, 1e-15)) for figure in figures]
    middle = statistics.median(logs)
    # Around the median, not the mean, which widens it by any skew.
    variance = sum((each - middle) ** 2 for each in logs) / (len(logs) - 1)
    reach = stdtrit(len(logs) - 1, (1 + _CONFIDENCE) / 2) * math.sqrt(variance / len(logs))
    return Estimate(math.exp(middle), math.exp(middle - reach), math.exp(middle + reach))


def verdict(ratio: Estimate) -> Verdict:
    if ratio.low > 1 and ratio.middle > 1 + MARGIN:
        return "slower"
    if ratio.high < 1 and ratio.middle < 1 / (1 + MARGIN):
        return "faster"
    return "same" if ratio.low >= 1 / (1 + MARGIN) and ratio.high <= 1 + MARGIN else "inconclusive"
