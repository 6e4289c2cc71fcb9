"""Benchmark results in the terminal."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from rich.cells import cell_len

from torchrig._records.bench import BenchRecord, Result
from torchrig._records.units import counted, format_duration, format_size

_MOST_NAMED = 5


def harmless(text: str) -> str:
    """Spell out the control characters that a terminal would act on, or XML refuse."""
    return re.sub(
        r"[^\t\n -~\xa0-\ufffd\U00010000-\U0010ffff]", lambda found: ascii(found[0])[1:-1], text
    )


def _maybe(spell: Callable[[float], str], value: float | None) -> str:
    return "" if value is None else spell(value)


def _interval(result: Result) -> str:
    if result.low_s is None or result.high_s is None:
        return ""
    return f"{format_duration(result.low_s)} .. {format_duration(result.high_s)}"


def _ratio(result: Result) -> str:
    if result.ratio is None:
        return ""
    return (
        f"{result.ratio:.2f}x ({result.ratio_low:.2f} .. {result.ratio_high:.2f}) {result.verdict}"
    )


_NAMES: dict[str, Callable[[Result], str]] = {
    "case": lambda each: each.id,
    "variant": lambda each: each.variant,
    "device": lambda each: each.device,
    "mode": lambda each: each.mode,
    "compiler": lambda each: each.compiler,
    "status": lambda each: each.status,
}
_FIGURES: dict[str, Callable[[Result], str]] = {
    "median": lambda each: _maybe(format_duration, each.median_s),
    "95% interval": _interval,
    "device, cold": lambda each: _maybe(format_duration, each.device_median_s),
    "compile": lambda each: _maybe(format_duration, each.compile_s),
    "peak": lambda each: _maybe(format_size, each.peak_bytes),
    "compute": lambda each: _maybe(lambda rate: format_size(rate, "FLOP/s"), each.flops_per_s),
    "traffic": lambda each: _maybe(lambda rate: format_size(rate, "B/s"), each.bytes_per_s),
    "time over first variant's": _ratio,
}
_GOES_WITHOUT_SAYING = {"device": "cpu", "mode": "forward", "compiler": "eager", "status": "ok"}


def table(record: BenchRecord) -> Iterator[str]:
    """Yield aligned rows. They are never wrapped, so that an id can be copied or searched for."""
    columns = []
    for title, cell_of in (_NAMES | _FIGURES).items():
        cells = [harmless(cell_of(result)).replace("\n", " ") for result in record.results]
        usual = None if record.check and title == "status" else _GOES_WITHOUT_SAYING.get(title)
        if set(cells) - {"", usual}:
            width = max(map(cell_len, [title, *cells]))
            gaps = [(cell, " " * (width - cell_len(cell))) for cell in [title, *cells]]
            columns.append([cell + gap if title in _NAMES else gap + cell for cell, gap in gaps])
    for row in zip(*columns, strict=True):
        yield "  ".join(row).rstrip()


def remarks(record: BenchRecord) -> Iterator[str]:
    """Yield each failure with its evidence, then skips and warnings, then the totals."""
    said: dict[str, list[str]] = defaultdict(list)
    for result in record.results:
        if result.is_failure:
            yield harmless(f"\n{result.status.upper()} {result.label}: {result.message}")
            if result.details:
                yield harmless(textwrap.indent(result.details.rstrip(), "  "))
        elif result.status == "skipped":
            said[f"skipped: {result.message}"].append(result.label)
        for warning in result.warnings:
            said[f"warning: {warning}"].append(result.label)
    yield ""
    for text, labels in said.items():
        more = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
        yield harmless(f"{', '.join(labels[:_MOST_NAMED])}{more}: {text}")
    totals = [
        f"{count} {status}"
        for status, count in Counter(each.status for each in record.results).items()
    ]
    if record.errors:
        totals.append(counted(len(record.errors), "file error"))
    if (torch := record.machine.torch) is not None:
        totals[-1] += f"; torch {torch.version}, {counted(torch.threads, 'thread')}"
    yield ", ".join(totals) + ("" if record.complete else " (interrupted)")
