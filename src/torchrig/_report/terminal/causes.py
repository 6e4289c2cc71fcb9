"""Why a benchmark case is slower or faster, and since which commit."""

from collections.abc import Iterator

from torchrig._records.bench import Explanation, OperatorChange, Result, Step
from torchrig._records.units import format_duration, format_size, some_of

_MOST_OPERATORS = 6


def _operator(change: OperatorChange) -> str:
    old = change.baseline
    new = change.current
    parts = []
    if old.calls != new.calls:
        parts.append(f"calls {old.calls:g} -> {new.calls:g}")
    if old.calls and new.calls and {*old.shapes} != {*new.shapes}:
        gone, come = (
            [s for s in a.shapes if s not in b.shapes] for a, b in ((old, new), (new, old))
        )
        parts.append(f"shapes {some_of(gone, 2) or 'as before'} -> {some_of(come, 2) or 'fewer'}")
    times = (format_duration(each.seconds) if each.seconds else "0" for each in (old, new))
    return f"{change.name}: {'; '.join([*parts, 'time ' + ' -> '.join(times)])}"


def _operators(found: Explanation) -> Iterator[str]:
    yield from map(_operator, found.operators[:_MOST_OPERATORS])
    if len(found.operators) > _MOST_OPERATORS:
        yield "more operators differ, and --json has them"
    same = "" if found.operators else "the operators are the same, and "
    if found.python_s is not None:
        change = (
            f"{format_duration(abs(found.python_s))} {'more' if found.python_s > 0 else 'less'}"
        )
        yield f"{same}{change} is spent outside them, in Python or in native code that it calls"
    elif same:
        yield f"{same}the profiler does not show where the time went"


def _step(step: Step) -> str:
    if step.ratio is not None:
        return f"{step.title} ({step.ratio:.3f}x)"
    if step.commit:
        return f"{step.title}, though it is not clearly slower than its parent"
    return step.title


def lines(result: Result) -> Iterator[str]:
    if isinstance(result.explanation, Explanation) and (old := result.baseline) is not None:
        yield from _operators(result.explanation)
        if ("compile.executed" in result.path) != ("compile.executed" in old.path):
            when = "now" if "compile.executed" in result.path else "no longer"
            yield f"compiled code {when} runs"
        if result.memory_verdict in ("more", "less"):
            sizes = (format_size(each.peak_bytes or 0) for each in (old, result))
            yield f"peak memory {' -> '.join(sizes)}"
    if isinstance(result.steps, list) and len(result.steps) == 1:
        yield f"first slow: {_step(result.steps[0])}"
    elif isinstance(result.steps, list):
        yield f"it slowed down in {len(result.steps)} steps:"
        yield from (f"  {_step(each)}" for each in result.steps)
