"""Benchmark results for spreadsheets, CI systems and dashboards."""

import csv
import io
import xml.etree.ElementTree as ET
from collections.abc import Iterable
from typing import Any

from torchrig._records.bench import BenchRecord, Result
from torchrig._report.terminal.bench_table import path, ratio
from torchrig._report.text import harmless

CSV_COLUMNS = (
    *("id", "variant", "device", "mode", "compiler", "status"),
    *("median_s", "low_s", "high_s", "peak_bytes", "ratio", "ratio_low", "ratio_high", "verdict"),
    *("device_median_s", "compile_s", "flops_per_s", "bytes_per_s", "message", "warnings"),
    *("change", "memory_verdict", "baseline_status", "baseline_median_s", "baseline_peak_bytes"),
    "path",
)


def csv_line(cells: Iterable[object]) -> str:
    """A spreadsheet would run text that starts like a formula; a quote in front keeps it text."""
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{cell}"
        if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        else cell
        for cell in cells
    )
    return line.getvalue()


def csv_row(result: Result) -> str:
    cells = (
        getattr(result.baseline, column.removeprefix("baseline_"), None)
        if column.startswith("baseline_")
        else getattr(result, column)
        for column in CSV_COLUMNS
    )
    return csv_line(
        "; ".join(cell)
        if isinstance(cell, list)
        else path(cell)
        if isinstance(cell, dict)
        else cell
        for cell in cells
    )


def junit(record: BenchRecord) -> bytes:
    results = record.results
    suite = ET.Element(
        "testsuite",
        name="torchrig bench",
        tests=str(len(results) + len(record.errors)),
        failures=str(sum(map(record.counts_against, results))),
        errors=str(len(record.errors)),
        skipped=str(
            sum(each.status != "ok" and not record.counts_against(each) for each in results)
        ),
    )
    for result in results:
        file = harmless(result.location.rpartition(":")[0])
        case = ET.SubElement(suite, "testcase", classname=file, name=harmless(result.label))
        if result.status == "ok" and record.counts_against(result):
            ET.SubElement(case, "failure", type="slower", message=ratio(result))
        elif result.status != "ok":
            tag = "failure" if record.counts_against(result) else "skipped"
            entry = ET.SubElement(case, tag, type=result.status, message=harmless(result.message))
            entry.text = harmless(result.details)
    for error in map(harmless, record.errors):
        case = ET.SubElement(suite, "testcase", classname="", name=error.partition(":")[0])
        ET.SubElement(case, "error", message=error)
    root = ET.Element("testsuites")
    root.append(suite)
    text: bytes = ET.tostring(root, "utf-8", xml_declaration=True)
    return text


def github_action(record: BenchRecord) -> list[dict[str, Any]]:
    """The entries of github-action-benchmark's customSmallerIsBetter tool."""
    return [
        {
            "name": each.label,
            "unit": "us",
            "value": each.median_s * 1e6,
            "range": f"\u00b1 {(each.high_s - each.low_s) / 2 * 1e6:.3g}",
            "extra": "\n".join([f"{len(each.processes)} processes", *each.warnings]),
        }
        for each in record.results
        if each.median_s is not None and each.low_s is not None and each.high_s is not None
    ]
