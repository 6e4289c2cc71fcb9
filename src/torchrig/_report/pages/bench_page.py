"""The page for a benchmark run or a comparison."""

import statistics
from collections import Counter

import msgspec

from torchrig._records import account
from torchrig._records.bench import FAILING_CHANGES, Baseline, BenchRecord, Result
from torchrig._records.units import counted
from torchrig._report import wording
from torchrig._report.pages.page import Table, render
from torchrig._report.terminal import bench_table, causes
from torchrig._report.text import harmless, legible


def _times(of: Result | Baseline | None) -> dict[str, object] | None:
    if of is None or of.median_s is None:
        return None
    boxes = []
    for process in of.processes:
        times = process.times_s
        if len(times) > 1:
            five = (min(times), *statistics.quantiles(times, method="inclusive"), max(times))
            boxes.append([float(f"{each:.4g}") for each in five])
    return {"time": [of.median_s, of.low_s, of.high_s], "boxes": boxes}


def _evidence(result: Result) -> str:
    parts = [result.message, result.details, "\n".join(causes.lines(result)), *result.warnings]
    if isinstance(result.extra_info, dict):
        parts.append("\n".join(f"{name}: {value}" for name, value in result.extra_info.items()))
    old = result.baseline
    if old is not None and old.status != "ok":
        parts += [f"On the baseline, it {wording.verb(old.status)}: {old.message}", old.details]
    return legible("\n\n".join(filter(None, parts)))


def _file(result: Result) -> str:
    return result.location.rpartition(":")[0]


def _urgency(record: BenchRecord, result: Result) -> int:
    if result.change in FAILING_CHANGES:
        return 0
    return 1 if result.verdict == "slower" or record.needs_too_much_memory(result) else 2


def page(record: BenchRecord) -> str:
    columns = bench_table.columns(record)
    columns["file"] = [harmless(_file(each)) for each in record.results]
    table = Table(list(columns), list(bench_table.FIGURES))
    rows = enumerate(zip(record.results, *columns.values(), strict=True))
    homes = Counter(name for name, _ in {(each.name, _file(each)) for each in record.results})
    for order, (result, *cells) in sorted(rows, key=lambda row: _urgency(record, row[1][0])):
        table.add(
            cells,
            {title: bench_table.figure(result, title) for title in bench_table.FIGURES},
            bench_table.conclusion(result) or result.status,
            order=order,
            label=harmless(result.label),
            name=harmless(
                f"{result.name} in {_file(result)}" if homes[result.name] > 1 else result.name
            ),
            variant=harmless(result.variant),
            failed=result.status if result.is_failure else "",
            isNew=result.change in FAILING_CHANGES,
            params=result.params,
            setting=harmless(msgspec.structs.replace(result, id="", variant="").label),
            ratio=result.ratio and [result.ratio, result.ratio_low, result.ratio_high],
            ours=_times(result),
            theirs=_times(result.baseline),
            evidence=_evidence(result),
        )
    machine = record.machine
    facts = [
        bench_table.totals(record),
        f"{machine.processor}, {counted(machine.cores, 'core')}",
        *machine.devices.values(),
        f"commit {record.commit[:9]}{record.commit[40:]}" if record.commit else "",
        record.started,
    ]
    return render(
        "bench",
        bench_table.heading(record),
        facts,
        [*record.errors, *filter(None, [account.gap(record)]), *bench_table.notes(record)],
        {"table": table, "margin": record.margin, "compared": record.comparison is not None},
    )
