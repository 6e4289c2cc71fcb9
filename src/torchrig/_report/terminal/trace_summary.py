"""A trace in the terminal."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from typing import Any

from torchrig._records.traces.trace_memory import Allocation, Pool
from torchrig._records.traces.trace_spans import Spans
from torchrig._records.units import counted, format_duration, format_size
from torchrig._report.text import aligned, harmless

_MOST_ROWS = 10
BLOCK_COLUMNS = ("bytes", "blocks", "module", "operator")
MODULE_COLUMNS = ("module", "calls", "forward", "backward", "allocated")
OPERATOR_COLUMNS = ("operator", "calls", "time", "allocated")
FIGURES: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("bytes", "allocated"), format_size),
    **dict.fromkeys(("blocks", "calls"), lambda count: str(count or "")),
    **dict.fromkeys(("forward", "backward", "time"), lambda s: format_duration(s) if s else ""),
}
Row = tuple[list[str], dict[str, float | None]]
"""The cells, and what the figures sort by."""


def _row(columns: Sequence[str], *values: Any) -> Row:
    named = dict(zip(columns, values, strict=True))
    cells = [FIGURES.get(title, str)(value) for title, value in named.items()]
    return cells, {title: value for title, value in named.items() if title in FIGURES}


def block_rows(blocks: Iterable[Allocation]) -> list[Row]:
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for block in blocks:
        sizes[block.module or "", block.operator or "(no operator)"].append(block.bytes)
    by_size = sorted(sizes.items(), key=lambda each: -sum(each[1]))
    return [_row(BLOCK_COLUMNS, sum(each), len(each), *owner) for owner, each in by_size]


def module_rows(spans: Spans) -> list[Row]:
    by_time = sorted(
        spans.modules.items(), key=lambda each: -each[1].forward_s - each[1].backward_s
    )
    return [_row(MODULE_COLUMNS, name, *astuple(each)) for name, each in by_time]


def operator_rows(spans: Spans) -> list[Row]:
    by_time = sorted(spans.operators.items(), key=lambda each: -each[1].seconds)
    return [_row(OPERATOR_COLUMNS, name, *astuple(each)) for name, each in by_time]


def extent(spans: Spans) -> str:
    calls = sum(each.calls for each in spans.operators.values())
    seconds = max(0.0, spans.end - spans.start) * 1e-6
    return f"{format_duration(seconds)}, {counted(calls, 'operator call')}"


def peak(pool: Pool, spans: Spans) -> str:
    text = f"Peak on {pool.name}: {format_size(pool.peak)}"
    if pool.steps:
        text += f" at {format_duration((pool.steps[pool.peak_step][0] - spans.start) * 1e-6)}"
    if pool.before:
        text += f", above {format_size(pool.before)} from before"
    if pool.most_reserved >= pool.peak > 0:  # The CPU reports only mapped files as reserved.
        text += f"; up to {format_size(pool.most_reserved)} reserved"
    return text


def notes(spans: Spans, pools: list[Pool]) -> Iterator[str]:
    if spans.children_s:
        yield (
            f"Child processes worked for {format_duration(spans.children_s)}, and are not traced. "
            "To see their work, use torchrig.trace() inside them."
        )
        if not spans.operators:
            return
    if not pools:
        yield (
            "It has no memory events. Record them with torchrig.trace(), or with "
            "torch.profiler.profile(profile_memory=True)."
        )
    if not spans.modules:
        yield "It names no modules: none was called, or torch.profiler ran without with_stack=True."
    for pool in pools:
        if pool.unmatched_frees:
            frees = counted(pool.unmatched_frees, "free")
            yield f"On {pool.name}, {frees} of memory from before the trace is left out."


def _table(title: str, columns: Sequence[str], rows: list[Row]) -> Iterator[str]:
    if rows:
        cells = [[" ".join(harmless(cell).split()) for cell in row] for row, _ in rows[:_MOST_ROWS]]
        by_title = dict(zip(columns, zip(*cells, strict=True), strict=True))
        yield f"\n{harmless(title)}"
        yield from (f"  {line}" for line in aligned(by_title, FIGURES))
        if len(rows) > _MOST_ROWS:
            yield f"  and {len(rows) - _MOST_ROWS} more"


def summary(spans: Spans, pools: list[Pool]) -> Iterator[str]:
    yield f"A trace of {extent(spans)}."
    yield from map(harmless, notes(spans, pools))
    for pool in pools:
        alive = block_rows(pool.alive_at_peak())
        yield from _table(f"{peak(pool, spans)}. Alive then:", BLOCK_COLUMNS, alive)
        title = f"Never freed on {pool.name}: {format_size(pool.level)} was still alive at the end"
        yield from _table(title, BLOCK_COLUMNS, block_rows(pool.live.values()))
    yield from _table("Modules, with those inside them:", MODULE_COLUMNS, module_rows(spans))
    yield from _table("Outermost operators:", OPERATOR_COLUMNS, operator_rows(spans))
