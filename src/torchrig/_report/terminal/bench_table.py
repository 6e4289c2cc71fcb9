"""Benchmark results in the terminal."""

import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator

from torchrig._records.bench import BenchRecord, Change, MemoryFigure, Result, Torch, memory_figure
from torchrig._records.units import counted, format_duration, format_size, some_of
from torchrig._report import wording
from torchrig._report.terminal import causes
from torchrig._report.text import aligned, harmless

NOISY = "noisy; raise --budget, try --threads 1, or stop other work on the machine"
_WIDE_INTERVAL = 1.2


def ratio(result: Result) -> str:
    if result.ratio is None or result.ratio_low is None or result.ratio_high is None:
        return ""
    figures = f"{result.ratio:.3f}x ({result.ratio_low:.3f} .. {result.ratio_high:.3f})"
    return f"{figures} on the device" if result.ratio_of == "device" else figures


def conclusion(result: Result) -> str:
    """The verdict or, for a case that was not compared, why not."""
    return (result.change and _CHANGES[result.change]) or result.verdict or ""


def path(counts: dict[str, int]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())


_CHANGES: dict[Change, str] = {
    "added": "current only",
    "removed": "baseline only",
    "newly-fails": "newly fails",
    "newly-runs": "runs on current only",
    "newly-skips": "runs on baseline only",
    "unknown": "unknown",
}
_CHANGES_IN_TOTALS: dict[Change, str] = {
    "added": "added",
    "removed": "removed",
    "newly-fails": "newly failing",
    "newly-runs": "newly running",
    "newly-skips": "no longer running",
    "unknown": "not compared",
}
_RISEN: dict[MemoryFigure, str] = {
    "peak": "with a higher peak",
    "held": "holding more memory",
    "gain": "gaining more memory a call",
}
_NAMES = ("variant", "device", "mode", "compiler", "status")
FIGURES = {
    "baseline": "baseline.median_s",
    "median": "median_s",
    "95% interval": "low_s",
    "device, cold": "device_median_s",
    "compile": "compile_s",
    "peak": "peak_bytes",
    "held": "held_bytes",
    "gain a call": "gain_bytes",
    "compute": "flops_per_s",
    "traffic": "bytes_per_s",
    "time over first variant's": "ratio",
    "time over baseline's": "ratio",
    "detectable": "detectable",
}
"""The field of a result that each column of figures shows, and sorts by."""
_GOES_WITHOUT_SAYING = {
    "device": "cpu",
    "mode": "forward",
    "compiler": "eager",
    "status": "ok",
    "held": "0 B",
    "gain a call": "0 B",
}


def figure(result: Result, title: str) -> float | None:
    owner, _, name = FIGURES[title].rpartition(".")
    return getattr(result.baseline if owner else result, name, None)


def _memory(result: Result, name: MemoryFigure) -> str:
    move = result.moved_memory.get(name)
    if move is None:
        return format_size(memory_figure(result, name) or 0)
    return f"{causes.memory_sizes(result, name)} ({move})"


def _spelled(result: Result, title: str) -> str:
    value = figure(result, title)
    old = result.baseline
    if value is None:
        return old.status if title == "baseline" and old is not None else ""
    match FIGURES[title]:
        case "low_s":
            return f"{format_duration(value)} .. {format_duration(result.high_s or 0)}"
        case "peak_bytes":
            return _memory(result, "peak")
        case "held_bytes":
            return _memory(result, "held")
        case "gain_bytes":
            return _memory(result, "gain")
        case "flops_per_s":
            return format_size(value, "FLOP/s")
        case "bytes_per_s":
            return format_size(value, "B/s")
        case "ratio":
            return ratio(result)
    return f"{value:.1%}" if title == "detectable" else format_duration(value)


def columns(record: BenchRecord) -> dict[str, list[str]]:
    """Return the cells under each title, for the columns that have something to say."""
    kind = record.comparison and record.comparison.kind
    unwanted = ["time over first variant's", "95% interval"] if kind else ["time over baseline's"]
    unwanted += ["baseline"] if kind == "noise" else ["detectable"]
    found = defaultdict(list)
    for result in record.results:
        row = {"case": result.id} | {name: getattr(result, name) for name in _NAMES}
        row |= {title: _spelled(result, title) for title in FIGURES if title not in unwanted}
        row |= {
            "verdict": conclusion(result),
            "operators": causes.work(result),
            "path": path(result.path),
        }
        for title, cell in row.items():
            found[title].append(harmless(cell).replace("\n", " "))
    usual = _GOES_WITHOUT_SAYING | ({"status": ""} if record.check else {})
    return {title: cells for title, cells in found.items() if set(cells) - {"", usual.get(title)}}


def table(record: BenchRecord) -> Iterator[str]:
    return aligned(columns(record), FIGURES)


def heading(record: BenchRecord) -> str:
    comparison = record.comparison
    if comparison is None:
        return "Benchmark checks" if record.check else "Benchmarks"
    commit = f" ({comparison.commit[:9]})" if comparison.commit else ""
    margins = f"a margin of {record.margin * 100:g}%"
    if record.memory_margin is not None:
        margins += f", and of {record.memory_margin * 100:g}% for memory"
    return f"Against {comparison.baseline}{commit}, with {margins}"


def _noise(record: BenchRecord) -> Iterator[str]:
    found = [each.detectable for each in record.results if each.detectable is not None]
    if found:
        yield (
            "Smallest change that this machine can detect, 9 times in 10 within the budget: "
            f"{statistics.median(found):.1%} for the median case, {max(found):.1%} for the worst."
        )


def notes(record: BenchRecord) -> Iterator[str]:
    """Yield skips and warnings, each once, and what a comparison has to add."""
    said: dict[str, list[str]] = defaultdict(list)
    is_saved = record.comparison is not None and record.comparison.kind == "saved"
    for result in record.results:
        if result.status == "skipped" and result.change != "removed":
            said[f"skipped: {result.message}"].append(result.label)
        for warning in result.warnings:
            said[f"warning: {warning}"].append(result.label)
        is_wide = (result.ratio_high or 0) > _WIDE_INTERVAL * (result.ratio_low or 0)
        if result.verdict == "inconclusive" and is_wide and not is_saved:
            said[f"warning: {NOISY}"].append(result.label)
        old = result.baseline
        if old is not None:
            if old.status != "ok" and old.message != result.message:
                first_line = old.message.partition("\n")[0]
                said[f"{wording.verb(old.status)} on the baseline: {first_line}"].append(
                    result.label
                )
            if result.path_changed:
                ways = (path(each.path) or "plain operators" for each in (old, result))
                said[f"the path changed: {' -> '.join(ways)}"].append(result.label)
            for warning in old.warnings:
                if warning not in result.warnings:
                    said[f"warning on the baseline: {warning}"].append(result.label)
    for text, labels in said.items():
        yield f"{some_of(labels)}: {text}"
    yield from record.notes
    comparison = record.comparison
    if comparison is not None:
        for name, (theirs, ours) in comparison.imports.items():
            yield f"Imported {name}: {theirs} -> {ours}"
        if comparison.python not in (None, record.machine.python):
            yield f"Python: {comparison.python} -> {record.machine.python}"
        old_torch = comparison.torch
        torch = record.machine.torch
        if old_torch is not None and torch is not None and old_torch != torch:
            yield f"{_build(old_torch)} -> {_build(torch)}"
        if comparison.kind == "noise":
            yield from _noise(record)


def _build(torch: Torch) -> str:
    return f"torch {torch.version}, {counted(torch.threads, 'thread')}"


def _in_totals(record: BenchRecord, result: Result) -> str:
    """Return the words that the last line counts this result under."""
    if record.comparison is None:
        return result.status
    if result.change:
        return _CHANGES_IN_TOTALS[result.change]
    return result.verdict or result.status


def totals(record: BenchRecord) -> str:
    words = Counter(_in_totals(record, each) for each in record.results)
    parts = [wording.tally(count, word) for word, count in words.items()]
    risen = Counter(
        name
        for each in record.results
        for name, move in each.moved_memory.items()
        if move == "more"
    )
    parts += [f"{count} {_RISEN[name]}" for name, count in risen.items()]
    works = Counter(causes.work(each) for each in record.results if not each.has_moved)
    parts += [f"{count} with {words}" for words, count in works.items() if words]
    if record.errors:
        parts.append(counted(len(record.errors), "file error"))
    build = "" if record.machine.torch is None else f"; {_build(record.machine.torch)}"
    return (
        ", ".join(parts or ["no cases"])
        + build
        + ("" if record.complete else " (not the whole run)")
    )


def remarks(record: BenchRecord) -> Iterator[str]:
    """Yield each failure with its evidence and each change with its causes, then the rest."""
    for result in record.results:
        if result.is_failure:
            yield harmless(f"\n{result.status.upper()} {result.label}: {result.message}")
            if result.details:
                yield harmless(textwrap.indent(result.details.rstrip(), "  "))
        elif found := list(causes.lines(result)):
            yield harmless(f"\n{result.label} {causes.headline(result)}:")
            yield from (harmless(f"  {line}") for line in found)
    yield ""
    yield from map(harmless, notes(record))
    yield harmless(f"{heading(record)}: " if record.comparison else "") + totals(record)
