"""How much memory grows from one step of the optimizer to the next, and from which lines."""

from collections import Counter
from typing import NamedTuple

from torchrig._records.traces.trace_memory import Pool
from torchrig._records.traces.trace_spans import Spans

_FEWEST_RISES = 2


class Growth(NamedTuple):
    steps: int
    """How many it was measured over. The first is not among them, since it makes the state."""
    by_line: dict[str | None, float]
    """The mean bytes a step, for each line whose memory rose again and again and never fell."""


def growth(pool: Pool, spans: Spans) -> Growth | None:
    """Return None if the trace has too few steps to tell."""
    ends = [each.end for each in spans.phases.get(pool.process, ()) if each.phase == "optimizer"]
    if len(ends) <= _FEWEST_RISES:
        return None
    changes = [Counter[str | None]() for _ in ends]
    step = 0
    for time, change, block in pool.steps:
        while step < len(ends) and time > ends[step]:
            step += 1
        if step == len(ends):
            break
        changes[step][block.line] += change
    totals: Counter[str | None] = Counter()
    rises: Counter[str | None] = Counter()
    fallen: set[str | None] = set()
    for of_step in changes[1:]:
        totals.update(of_step)
        rises.update((+of_step).keys())
        fallen.update(-of_step)
    steps = len(ends) - 1
    steady = (
        line for line, count in rises.items() if count >= _FEWEST_RISES and line not in fallen
    )
    by_line = {line: totals[line] / steps for line in steady}
    return Growth(steps, dict(sorted(by_line.items(), key=lambda each: -each[1])))
