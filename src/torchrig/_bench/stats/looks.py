"""Verdicts from paired timings: taken only at planned looks, and guarded across a whole suite.

Samples from one process share its layout and its moment, so the unit of replication is a pair of
processes. Testing after every pair would find a difference sooner or later, so the error rate is
split between a few looks that are fixed beforehand.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from torchrig._bench.stats.estimates import ERROR_RATE, Estimate, Mean, trimmed_mean, verdict
from torchrig._records.bench import Result, Verdict

LOOKS = (4, 8, 12, 16, 24, 40, 64, 96)
_MOST_BUDGETS_FOR_A_CASE = 4
_IN_DEBT = 0.75
_LEANING = 0.75
HELD_UP = 0.25
_CASES_EXPECTED = 20
_NINE_IN_TEN = 1.282


def log_ratio(new: Sequence[float], old: Sequence[float]) -> float:
    """Reduce a pair's rounds to one figure, from the third in which neither was held up."""
    ours, theirs = ([math.log(max(time, 1e-15)) for time in times] for times in (new, old))
    usual = statistics.median(ours), statistics.median(theirs)
    rounds = sorted(
        zip(ours, theirs, strict=True), key=lambda each: max(each[0] - usual[0], each[1] - usual[1])
    )
    return statistics.median(a - b for a, b in rounds[: math.ceil(len(rounds) / 3)])


def share_of_case(number: int, count: int | None) -> float:
    """Split a file's false alarms among its cases; if they are not counted, in a series."""
    if count:
        return 1 / count
    return _CASES_EXPECTED / ((number + _CASES_EXPECTED) * (number + _CASES_EXPECTED + 1))


class Judgement(NamedTuple):
    """What one look makes of a ratio."""

    ratio: Estimate
    verdict: Verdict
    detectable: float
    """The change, as a fraction, that this many pairs would tell from none 9 times in 10."""
    looks_changed: bool
    """Its operators differ, or most pairs lean the same way by more than the margin."""
    is_refused: bool = False
    """Waiting for a core may account for it, and more pairs would not help."""
    is_of_device_time: bool = False

    def unless_held_up(self, new: float, old: float) -> "Judgement":
        """Take the shares of their time that each version waited for a core."""
        if self.verdict == "same":
            is_refused = min(new, old) > HELD_UP
        elif self.verdict == "inconclusive" or abs(new - old) < HELD_UP:
            is_refused = False
        else:
            by_waiting = math.log(max(1 - old, 0.001) / max(1 - new, 0.001))
            is_refused = by_waiting / math.log(self.ratio.middle) > 0.5 or max(new, old) > 0.9
        return self._replace(verdict="inconclusive", is_refused=True) if is_refused else self

    def enter_in(self, result: Result) -> None:
        result.ratio, result.ratio_low, result.ratio_high = self.ratio
        result.verdict = self.verdict
        result.detectable = self.detectable
        if self.is_of_device_time:
            result.ratio_of = "device"


def _mean(figures: Sequence[float], families: int | None) -> Mean:
    if families is None:
        return trimmed_mean(figures)
    # Pairs from the same two fork servers share their bias, and count as one.
    kin = [figures[start::families] for start in range(min(families, len(figures)))]
    return trimmed_mean(list(map(statistics.median, kin)), trim=0)


def judge(
    figures: Sequence[float], share: float, margin: float, families: int | None = None
) -> Judgement:
    """Judge the log ratios of one look. `share` is this ratio's part of the suite's error rate."""
    mean = _mean(figures, families)
    per_look = ERROR_RATE / len(LOOKS)
    low = mean.value - mean.reach(per_look)
    high = mean.value + mean.reach(per_look)
    # Most cases of a suite have not changed, so leaving out "no change" takes the stricter test.
    if abs(mean.value) <= (strict := mean.reach(per_look * share)):
        low = min(low, 0)
        high = max(high, 0)
    ratio = Estimate.of_logs(mean.value, low, high)
    detectable = math.expm1(min(strict + _NINE_IN_TEN * mean.error, 100))
    agreeing = max(sum(each > 0 for each in figures), sum(each < 0 for each in figures))
    is_large = abs(statistics.median(figures)) > math.log1p(margin)
    leans = is_large and agreeing >= _LEANING * len(figures)
    return Judgement(ratio, verdict(ratio, margin), detectable, leans)


class Budget:
    """Seconds for a run's comparisons. What a clear case saves goes to those that are not."""

    def __init__(self, budget: float, *, saves: bool = True) -> None:
        self._budget = budget
        self._saves = saves
        self._saved = 0.0
        self._cases = 0
        self.cases_to_come = 0

    def buys_another_look(self, judgements: Sequence[Judgement], pairs: int, spent: float) -> bool:
        undecided = [
            each
            for each in judgements
            if (each.verdict == "inconclusive" and not each.is_refused) or not self._saves
        ]
        if not undecided or pairs >= LOOKS[-1]:
            return False
        most = _MOST_BUDGETS_FOR_A_CASE * self._budget
        # A case that looks changed may borrow from the cases to come.
        borrows = self._saves and any(each.looks_changed for each in undecided)
        # Any other may borrow what those are likely to save, going by the cases so far.
        likely = max(0, self._saved + self._budget / 2) / (self._cases + 1) * self.cases_to_come
        own = max(self._budget + self._saved + likely * self._saves, _IN_DEBT * self._budget)
        allowed = most if borrows else min(most, own)
        return spent * LOOKS[LOOKS.index(pairs) + 1] / pairs <= allowed

    def pay(self, spent: float) -> None:
        if self._saves:  # A case that is slow by nature does not starve the rest.
            self._cases += 1
            self._saved += self._budget - min(spent, _MOST_BUDGETS_FOR_A_CASE * self._budget)
