"""What has changed in a benchmark case, and since which commit."""

from collections.abc import Iterator

from torchrig._records.bench import (
    Explanation,
    MemoryFigure,
    OperatorChange,
    Result,
    Step,
    memory_figure,
)
from torchrig._records.units import format_duration, format_size, some_of

_MOST_OPERATORS = 6
MEMORY_WORDS: dict[MemoryFigure, str] = {
    "peak": "peak memory",
    "held": "memory held",
    "gain": "memory gained with each call",
}


def work(result: Result) -> str:
    return f"{result.work} work" if result.work else ""


def memory_sizes(result: Result, name: MemoryFigure) -> str:
    before = result.baseline and memory_figure(result.baseline, name)
    return f"{format_size(before or 0)} -> {format_size(memory_figure(result, name) or 0)}"


def memory_lines(result: Result) -> Iterator[str]:
    for name in result.moved_memory:
        yield f"{MEMORY_WORDS[name]} {memory_sizes(result, name)}"


def headline(result: Result) -> str:
    """Say, after a case's name, what `lines` explains."""
    if result.has_moved:
        return f"is {result.verdict}"
    if result.work:
        time = "the same" if result.verdict == "same" else result.verdict
        return f"does {work(result)}, though its time is {time}"
    return f"needs {result.memory_verdict} memory"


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
    if result.explanation or result.memory_verdict == "more":
        yield from memory_lines(result)
    if isinstance(result.steps, list) and len(result.steps) == 1:
        yield f"first slow: {_step(result.steps[0])}"
    elif isinstance(result.steps, list):
        yield f"it slowed down in {len(result.steps)} steps:"
        yield from (f"  {_step(each)}" for each in result.steps)
