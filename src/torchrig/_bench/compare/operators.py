"""Which operators account for a change in a case, from its profiled blocks."""

import math
import statistics
from collections.abc import Sequence

from torchrig._bench.messages import Profile
from torchrig._bench.stats import work
from torchrig._records.bench import Explanation, OperatorChange, OperatorUse
from torchrig._records.files import printable

_MOST_OPERATORS = 20
_MOST_SHAPES = 20
# As shares of the whole change.
_NOTABLE = 0.15
_MOST = 0.5
_NEARLY_ALL = 0.8
_AGREEING = 0.75


def _usual(uses: Sequence[OperatorUse]) -> OperatorUse:
    return OperatorUse(
        round(statistics.median(each.calls for each in uses), 2),
        sorted({shapes for each in uses for shapes in each.shapes}),
        statistics.median(each.seconds for each in uses),
    )


def _share(new: Sequence[float], old: Sequence[float], change_s: float) -> float:
    """Say how much of the change lies here, if most rounds agree that some does."""
    if not change_s:
        return 0.0
    shares = [(a - b) / change_s for a, b in zip(new, old, strict=False)]
    is_agreed = sum(each > 0 for each in shares) >= math.ceil(_AGREEING * len(shares))
    return statistics.median(shares) if is_agreed else 0.0


def explain(new: Sequence[Profile], old: Sequence[Profile], change_s: float) -> Explanation:
    """`change_s` is what the timing found, or 0 if it found no change."""
    outside = [[each.outside_s for each in run if each.outside_s is not None] for run in (new, old)]
    in_python = _share(outside[0], outside[1], change_s) if all(outside) else 0.0
    changes = []
    for name in work.operator_names(new, old):
        ours, theirs = ([p.operators.get(name, OperatorUse()) for p in run] for run in (new, old))
        now = _usual(ours)
        before = _usual(theirs)
        share = _share([u.seconds for u in ours], [u.seconds for u in theirs], change_s)
        is_slower = share >= _NOTABLE and in_python < _NEARLY_ALL
        if is_slower or (now.calls, now.shapes) != (before.calls, before.shapes):
            common = {*now.shapes} & {*before.shapes}
            for use in (now, before):  # What differs must outlast the cut.
                use.shapes = sorted(use.shapes, key=common.__contains__)[:_MOST_SHAPES]
            changes.append(OperatorChange(printable(name), before, now))
    changes.sort(key=lambda each: -abs(each.current.seconds - each.baseline.seconds))
    # The profiler's own cost for each operator falls outside it.
    is_pythons = in_python >= _MOST and all(c.current.calls == c.baseline.calls for c in changes)
    return Explanation(
        changes[:_MOST_OPERATORS], min(in_python, 1) * change_s if is_pythons else None
    )
