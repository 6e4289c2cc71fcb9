"""A trace in the terminal."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from typing import Any

from torchrig._records.traces import trace_file
from torchrig._records.traces.trace_growth import growth
from torchrig._records.traces.trace_memory import Allocation, Pool
from torchrig._records.traces.trace_spans import Spans
from torchrig._records.units import counted, format_duration, format_size, some_of
from torchrig._report.text import aligned, harmless

_MOST_ROWS = 10
_MOST_TOTALS = 6
_FEW_MODULES = 6
_PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
}
OUTSIDE = "(outside any module)"
NO_LINE = "(no line)"
BLOCK_COLUMNS = ("bytes", "blocks", "kind", "module", "operator", "line")
MODULE_COLUMNS = ("module", "calls", "forward", "backward", "allocated")
OPERATOR_COLUMNS = ("operator", "calls", "time", "allocated")
FIGURES: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("bytes", "allocated"), format_size),
    "share": "{:.0%}".format,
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
    sizes: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for block in blocks:
        owner = block.module or OUTSIDE, block.operator or "(no operator)", block.line or ""
        sizes[(block.kind, *owner)].append(block.bytes)
    by_size = sorted(sizes.items(), key=lambda each: -sum(each[1]))
    return [_row(BLOCK_COLUMNS, sum(each), len(each), *owner) for owner, each in by_size]


def _cut(module: str | None, depth: int) -> str:
    return ".".join(module.split(".")[:depth]) if module else OUTSIDE


def telling_depth(blocks: Sequence[Allocation]) -> int:
    """The fewest parts of the modules' paths that tell several of them apart."""
    names = {each.module for each in blocks}
    enough = min(_FEW_MODULES, len(names))
    return next((n for n in range(1, 20) if len({_cut(each, n) for each in names}) >= enough), 20)


def _totals(blocks: Sequence[Allocation]) -> Iterator[str]:
    depth = telling_depth(blocks)
    whole = sum(each.bytes for each in blocks)
    keys: dict[str, Callable[[Allocation], str]] = {
        "kind": lambda block: block.kind,
        "module": lambda block: _cut(block.module, depth),
        "line": lambda block: block.line or NO_LINE,
    }
    for title, key in keys.items():
        sizes: Counter[str] = Counter()
        columns = ("bytes", "share", title)
        for block in blocks:
            sizes[key(block)] += block.bytes
        if sizes.keys() - {OUTSIDE, NO_LINE}:
            rows = [_row(columns, size, size / whole, name) for name, size in sizes.most_common()]
            yield from _rows(columns, rows, _MOST_TOTALS)
            yield ""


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
        time = pool.steps[pool.peak_step][0]
        text += f" at {format_duration((time - spans.start) * 1e-6)}"
        around = spans.phase_at(pool.process, time)
        if around is not None:
            text += f", in {_PHASES[around.phase]}"
    if pool.before:
        text += f", above {format_size(pool.before)} from before"
    if pool.most_reserved >= pool.peak > 0:  # The CPU reports only mapped files as reserved.
        text += f"; up to {format_size(pool.most_reserved)} reserved"
    return text


def mishaps(spans: Spans) -> Iterator[tuple[float, str]]:
    """Yield the time of each failed allocation and of the last signal, with a few words for it."""
    for event, context in spans.mishaps:
        assert event.args is not None
        what = f"{event.args.signal} ended the run"
        if event.name == trace_file.NO_MEMORY:
            what = f"An allocation of {format_size(event.args.bytes)} failed"
        line = spans.line_of(event.ts, context)
        yield event.ts, what + (f" in {line}" if line else "")


def _growth(pool: Pool, spans: Spans) -> str | None:
    found = growth(pool, spans)
    if found is None:
        return None
    over = f"over the {counted(found.steps, 'step')} after the first"
    if not found.by_line:
        return f"On {pool.name}, no line's memory grew steadily {over}."
    lines = [f"{format_size(size)} from {line or NO_LINE}" for line, size in found.by_line.items()]
    total = format_size(sum(found.by_line.values()))
    return f"On {pool.name}, memory grew by {total} a step {over}: {some_of(lines)}."


def notes(spans: Spans, pools: list[Pool]) -> Iterator[str]:
    for time, what in itertools.islice(mishaps(spans), _MOST_ROWS):
        yield f"{what}, at {format_duration((time - spans.start) * 1e-6)}."
    yield from filter(None, (_growth(pool, spans) for pool in pools))
    if spans.other_threads:
        yield (
            f"Other Python threads ran: {some_of(spans.other_threads)}. Their operators and the "
            "tensors that they made are not traced, and what they freed counts until the end."
        )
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
    if spans.lacks_lines:
        yield "It has no lines, since a debugger or coverage held Python's trace function."
    for pool in pools:
        if pool.unmatched_frees:
            frees = counted(pool.unmatched_frees, "free")
            yield f"On {pool.name}, the trace leaves out {frees} of memory from before it began."


def _rows(columns: Sequence[str], rows: list[Row], most: int = _MOST_ROWS) -> Iterator[str]:
    cells = [[" ".join(harmless(cell).split()) for cell in row] for row, _ in rows[:most]]
    by_title = zip(columns, zip(*cells, strict=True), strict=True)
    filled = {title: each for title, each in by_title if any(each)}
    yield from (f"  {line}" for line in aligned(filled, FIGURES))
    if len(rows) > most:
        yield f"  and {len(rows) - most} more"


def _table(title: str, columns: Sequence[str], rows: list[Row]) -> Iterator[str]:
    if rows:
        yield f"\n{harmless(title)}"
        yield from _rows(columns, rows)


def summary(spans: Spans, pools: list[Pool], *, is_part: bool = False) -> Iterator[str]:
    """Where the trace `is_part` of a run, what outlives it may yet have been freed."""
    yield f"A trace of {extent(spans)}."
    yield from map(harmless, notes(spans, pools))
    for pool in pools:
        alive = pool.alive_at_peak()
        if alive:
            yield harmless(f"\n{peak(pool, spans)}. Alive then:")
            yield from _totals(alive)
            yield from _rows(BLOCK_COLUMNS, block_rows(alive))
        level = format_size(pool.level)
        title = f"Never freed on {pool.name}: {level} was still alive at the end"
        if is_part:
            title = f"Held on {pool.name} after the last of these steps: {level}"
        yield from _table(title, BLOCK_COLUMNS, block_rows(pool.live.values()))
    yield from _table("Modules, with those inside them:", MODULE_COLUMNS, module_rows(spans))
    yield from _table("Outermost operators:", OPERATOR_COLUMNS, operator_rows(spans))
