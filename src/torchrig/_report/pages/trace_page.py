"""The page for a trace."""

from collections.abc import Sequence

from torchrig._records.traces.trace_memory import Allocation, Pool
from torchrig._records.traces.trace_spans import Spans
from torchrig._records.units import format_size
from torchrig._report.pages.page import Table, render
from torchrig._report.terminal import trace_summary
from torchrig._report.terminal.trace_summary import BLOCK_COLUMNS, Row, block_rows
from torchrig._report.text import harmless


def _table(columns: Sequence[str], rows: list[Row]) -> Table:
    table = Table(list(columns), list(trace_summary.FIGURES))
    for cells, keys in rows:
        table.add(cells, keys)
    return table


def _pool(pool: Pool, spans: Spans) -> dict[str, object]:
    numbers: dict[tuple[str | None, ...], int] = {}

    def number(block: Allocation) -> int:
        return numbers.setdefault((block.module, block.kind, block.line), len(numbers))

    def since_start(time: float) -> float:
        return round((time - spans.start) / 1000, 6)

    owners = [number(block) for *_, block in pool.steps]
    alive = pool.alive_at_peak()
    phases = spans.phases.get(pool.process, [])
    return {
        "name": harmless(pool.name),
        "headline": harmless(trace_summary.peak(pool, spans)),
        "peak": {"step": pool.peak_step, "size": format_size(pool.peak)},
        "times": [since_start(time) for time, *_ in pool.steps],
        "changes": [change for _, change, _ in pool.steps],
        "owners": owners,
        "labels": [[each and harmless(each) for each in label] for label in numbers],
        "depth": trace_summary.telling_depth(alive),
        "phases": [[since_start(start), since_start(end), name] for start, end, name in phases],
        "alive": _table(BLOCK_COLUMNS, block_rows(alive)),
        "kept": _table(BLOCK_COLUMNS, block_rows(pool.live.values())),
    }


def page(name: str, spans: Spans, pools: list[Pool]) -> str:
    data = {
        "pools": [
            _pool(pool, spans) for pool in sorted(pools, key=lambda p: -p.peak) if pool.steps
        ],
        "modules": _table(trace_summary.MODULE_COLUMNS, trace_summary.module_rows(spans)),
        "operators": _table(trace_summary.OPERATOR_COLUMNS, trace_summary.operator_rows(spans)),
    }
    facts = [trace_summary.extent(spans)]
    return render("trace", f"Trace: {name}", facts, trace_summary.notes(spans, pools), data)
