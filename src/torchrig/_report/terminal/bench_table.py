"""Benchmark results in the terminal."""

import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter

from torchrig._records.bench import BenchRecord, Change, Result, Torch
from torchrig._records.units import counted, format_duration, format_size, some_of
from torchrig._report.text import aligned, harmless

NOISY = "noisy; raise --budget, try --threads 1, or stop other work on the machine"
_WIDE_INTERVAL = 1.2


def _maybe(spell: Callable[[float], str], value: float | None) -> str:
    return "" if value is None else spell(value)


def _interval(result: Result) -> str:
    return " .. ".join(format_duration(end) for end in (result.low_s, result.high_s) if end)


def ratio(result: Result) -> str:
    if result.ratio is None or result.ratio_low is None or result.ratio_high is None:
        return ""
    return f"{result.ratio:.3f}x ({result.ratio_low:.3f} .. {result.ratio_high:.3f})"


def conclusion(result: Result) -> str:
    """The verdict or, for a case that ran in one version only, which that was."""
    return result.verdict or (result.change and _CHANGES[result.change]) or ""


def peak(result: Result) -> str:
    now = _maybe(format_size, result.peak_bytes)
    if result.baseline is None or result.memory_verdict in (None, "same"):
        return now
    return f"{_maybe(format_size, result.baseline.peak_bytes)} -> {now} ({result.memory_verdict})"


def path(counts: dict[str, int]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())


def baseline_time(result: Result) -> str:
    if result.baseline is None:
        return ""
    return _maybe(format_duration, result.baseline.median_s) or result.baseline.status


_CHANGES: dict[Change, str] = {
    "added": "current only",
    "removed": "baseline only",
    "newly-fails": "newly fails",
    "newly-runs": "runs on current only",
    "newly-skips": "runs on baseline only",
}
_NAMES: dict[str, Callable[[Result], str]] = {"case": attrgetter("id")} | {
    name: attrgetter(name) for name in ("variant", "device", "mode", "compiler", "status")
}
_FIGURES: dict[str, Callable[[Result], str]] = {
    "baseline": baseline_time,
    "median": lambda each: _maybe(format_duration, each.median_s),
    "95% interval": _interval,
    "device, cold": lambda each: _maybe(format_duration, each.device_median_s),
    "compile": lambda each: _maybe(format_duration, each.compile_s),
    "peak": peak,
    "compute": lambda each: _maybe(lambda rate: format_size(rate, "FLOP/s"), each.flops_per_s),
    "traffic": lambda each: _maybe(lambda rate: format_size(rate, "B/s"), each.bytes_per_s),
    "time over first variant's": ratio,
    "time over baseline's": ratio,
    "detectable": lambda each: _maybe("{:.1%}".format, each.detectable),
}
_LAST: dict[str, Callable[[Result], str]] = {
    "verdict": conclusion,
    "path": lambda each: path(each.path),
}
_GOES_WITHOUT_SAYING = {"device": "cpu", "mode": "forward", "compiler": "eager", "status": "ok"}


def columns(record: BenchRecord) -> dict[str, list[str]]:
    """Return the cells under each title, for the columns that have something to say."""
    kind = record.comparison and record.comparison.kind
    unwanted = ["time over first variant's", "95% interval"] if kind else ["time over baseline's"]
    unwanted += ["baseline"] if kind == "noise" else ["detectable"]
    found = {}
    for title, cell_of in (_NAMES | _FIGURES | _LAST).items():
        cells = [harmless(cell_of(result)).replace("\n", " ") for result in record.results]
        usual = None if record.check and title == "status" else _GOES_WITHOUT_SAYING.get(title)
        if title not in unwanted and set(cells) - {"", usual}:
            found[title] = cells
    return found


def is_figure(title: str) -> bool:
    return title in _FIGURES


def table(record: BenchRecord) -> Iterator[str]:
    return aligned(columns(record), is_figure)


def heading(record: BenchRecord) -> str:
    if (comparison := record.comparison) is None:
        return "Benchmark checks" if record.check else "Benchmarks"
    commit = f" ({comparison.commit[:9]})" if comparison.commit else ""
    return f"Against {comparison.baseline}{commit}, with a margin of {record.margin * 100:g}%"


def _noise(record: BenchRecord) -> Iterator[str]:
    if found := [each.detectable for each in record.results if each.detectable is not None]:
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
        if (old := result.baseline) is not None:
            if old.status != "ok" and old.message != result.message:
                first_line = old.message.partition("\n")[0]
                said[f"{old.status} on the baseline: {first_line}"].append(result.label)
            if result.path_changed:
                ways = (path(each.path) or "plain operators" for each in (old, result))
                said[f"the path changed: {' -> '.join(ways)}"].append(result.label)
            for warning in old.warnings:
                if warning not in result.warnings:
                    said[f"warning on the baseline: {warning}"].append(result.label)
    for text, labels in said.items():
        yield f"{some_of(labels)}: {text}"
    yield from record.notes
    if (comparison := record.comparison) is not None:
        for name, (theirs, ours) in comparison.imports.items():
            yield f"Imported {name}: {theirs} -> {ours}"
        if comparison.python not in (None, record.machine.python):
            yield f"Python: {comparison.python} -> {record.machine.python}"
        old_torch, torch = comparison.torch, record.machine.torch
        if old_torch is not None and torch is not None and old_torch != torch:
            yield f"{_build(old_torch)} -> {_build(torch)}"
        if comparison.kind == "noise":
            yield from _noise(record)


def _build(torch: Torch) -> str:
    return f"torch {torch.version}, {counted(torch.threads, 'thread')}"


def totals(record: BenchRecord) -> str:
    words = Counter(
        (conclusion(each) if record.comparison else "") or each.status for each in record.results
    )
    parts = [f"{count} {word}" for word, count in words.items()]
    if hungrier := sum(each.memory_verdict == "more" for each in record.results):
        parts.append(f"{hungrier} with a higher peak")
    if record.errors:
        parts.append(counted(len(record.errors), "file error"))
    build = "" if record.machine.torch is None else f"; {_build(record.machine.torch)}"
    return ", ".join(parts or ["no cases"]) + build + ("" if record.complete else " (interrupted)")


def remarks(record: BenchRecord) -> Iterator[str]:
    """Yield each failure with its evidence, then the notes, then the totals."""
    for result in record.results:
        if result.is_failure:
            yield harmless(f"\n{result.status.upper()} {result.label}: {result.message}")
            if result.details:
                yield harmless(textwrap.indent(result.details.rstrip(), "  "))
    yield ""
    yield from map(harmless, notes(record))
    yield harmless(f"{heading(record)}: " if record.comparison else "") + totals(record)
