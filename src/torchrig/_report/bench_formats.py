"""Benchmark results for spreadsheets, CI systems and dashboards."""

import csv
import io
import re
import xml.etree.ElementTree as ET
from collections.abc import Iterable
from typing import Any

import msgspec

from torchrig._records import account
from torchrig._records.bench import MEMORY_FIGURES, BenchRecord, Result, memory_figure
from torchrig._records.units import counted
from torchrig._report.terminal import causes
from torchrig._report.terminal.bench_table import path, ratio
from torchrig._report.text import harmless

CSV_COLUMNS: tuple[str, ...] = (
    *("id", "variant", "device", "mode", "compiler", "status"),
    *("median_s", "low_s", "high_s", "peak_bytes", "ratio", "ratio_low", "ratio_high", "verdict"),
    *("device_median_s", "compile_s", "flops_per_s", "bytes_per_s", "message", "warnings"),
    *("change", "memory_verdict", "baseline_status", "baseline_median_s", "baseline_peak_bytes"),
    *("path", "ratio_of", "work"),
    *("held_bytes", "gain_bytes", "baseline_held_bytes", "baseline_gain_bytes"),
)


_LIKE_A_FORMULA = re.compile(r"[\s\x01-\x1f]*[-=+@\t\r]")


def csv_line(cells: Iterable[object]) -> str:
    """A spreadsheet would run text that starts like a formula; a quote in front keeps it text."""
    line = io.StringIO()
    # Python 3.10 cannot write a NUL, and spreadsheets drop it.
    cells = (cell.replace("\0", "") if isinstance(cell, str) else cell for cell in cells)
    csv.writer(line).writerow(
        f"'{cell}" if isinstance(cell, str) and _LIKE_A_FORMULA.match(cell) else cell
        for cell in cells
    )
    return line.getvalue()


def csv_row(result: Result) -> str:
    cells = msgspec.structs.asdict(result)
    cells |= {"warnings": "; ".join(result.warnings), "path": path(result.path)}
    cells["ratio_of"] = "device" if result.ratio_of == "device" else ""
    cells["work"] = result.work or ""
    return csv_line(
        cells.get(each, getattr(result.baseline, each.removeprefix("baseline_"), None))
        for each in CSV_COLUMNS
    )


def _why_it_counts(record: BenchRecord, result: Result) -> tuple[str, str]:
    """Give the kind of failure, and its message, for a case that ran."""
    if result.verdict == "slower":
        return "slower", ratio(result)
    if record.needs_too_much_memory(result):
        return "more-memory", "; ".join(causes.memory_lines(result))
    return "unknown", "; ".join(result.warnings)


def junit(record: BenchRecord) -> bytes:
    results = record.results
    root = ET.Element("testsuites")
    suite = ET.SubElement(root, "testsuite", name="torchrig bench")
    for result in results:
        file = harmless(result.location.rpartition(":")[0])
        case = ET.SubElement(suite, "testcase", classname=file, name=harmless(result.label))
        if result.status == "ok" and record.counts_against(result):
            kind, message = _why_it_counts(record, result)
            ET.SubElement(case, "failure", type=kind, message=harmless(message))
        elif result.status != "ok":
            tag = "failure" if record.counts_against(result) else "skipped"
            entry = ET.SubElement(case, tag, type=result.status, message=harmless(result.message))
            entry.text = harmless(result.details)
    for error in map(harmless, [*record.errors, *filter(None, [account.gap(record)])]):
        case = ET.SubElement(suite, "testcase", classname="", name=error.partition(":")[0])
        ET.SubElement(case, "error", message=error)
    suite.set("tests", str(len(suite)))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"*/{tag}"))))
    return bytes(ET.tostring(root, "utf-8", xml_declaration=True))


def github_action(record: BenchRecord) -> list[dict[str, Any]]:
    """The entries of github-action-benchmark's customSmallerIsBetter tool: times, then memory."""
    times = [
        {
            "name": each.label,
            "unit": "us",
            "value": each.median_s * 1e6,
            "range": f"\u00b1 {(each.high_s - each.low_s) / 2 * 1e6:.3g}",
            "extra": "\n".join(
                [counted(len(each.processes), "process", "processes"), *each.warnings]
            ),
        }
        for each in record.results
        if each.median_s is not None and each.low_s is not None and each.high_s is not None
    ]
    sizes = [
        {"name": f"{each.label}: {causes.MEMORY_WORDS[name]}", "unit": "B", "value": size}
        for each in record.results
        for name in MEMORY_FIGURES
        if (size := memory_figure(each, name))
    ]
    return [*times, *sizes]
