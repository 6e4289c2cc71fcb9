"""The page for a test run."""

import re

from torchrig._records.leaks import by_device, explanation
from torchrig._records.run import RunRecord, TestRecord, Tolerance
from torchrig._records.units import counted, format_duration, format_size
from torchrig._report.pages.page import Table, render
from torchrig._report.sections import explanations, memory
from torchrig._report.sections.listing import sections
from torchrig._report.terminal import summary
from torchrig._report.text import harmless, legible

# These sections have a table on the page, so only their first lines stand among its notes.
_IN_TABLES = ("pollution", "leaks", "tolerances", "against")


def _evidence(test: TestRecord) -> str:
    parts = [test.reason]
    for failure in test.failures:
        parts += [
            f"subtest {failure.subtest}" if failure.subtest else "",
            failure.details,
            failure.output,
        ]
    if test.pollution:
        parts.append(f"left behind: {'; '.join(test.pollution)}")
    if test.blame is not None and test.blame.culprits:
        parts.append(f"fails after {' and '.join(test.blame.culprits)}: {test.blame.command}")
    return legible("\n\n".join(filter(None, parts)))


def _failures(record: RunRecord) -> Table:
    table = Table(["test", "outcome", "phase", "message"], [])
    if record.baseline:
        table.columns.append("change")
    of_files = {error.id: error.reproduce for error in record.collection_errors}
    for name, outcome, failure, test in record.latest_failures():
        failures = test.failures if test else [failure]
        phases = ", ".join(dict.fromkeys(each.phase for each in failures)) if test else "collection"
        cells = [name, outcome, phases, "\n".join(summary.messages(failures))]
        if record.baseline:
            cells.append(explanations.change_of(test))
        evidence = _evidence(test) if test else legible(f"{failure.details}\n\n{failure.output}")
        command = test.reproduce if test else of_files[name]
        is_new = test is not None and test.change not in (None, "fails-alike")
        table.add(cells, {}, outcome, evidence=evidence, command=harmless(command), isNew=is_new)
    table.rows.sort(key=lambda row: not row["isNew"])
    return table


def _pollution(record: RunRecord) -> Table:
    table = Table(["test", "left behind"], [])
    for test in record.tests:
        if test.pollution:
            table.add([test.id, "\n".join(test.pollution)], {}, evidence=_evidence(test))
    return table


def _leaks(record: RunRecord) -> Table:
    table = Table(["test", "verdict", "size", "held by"], ["size"])
    for test in record.tests:
        check = test.leak_check
        if check and check.verdict not in ("clean", "not-checked"):
            holder = check.kept[0].holder if check.kept else check.reason
            table.add(
                [test.id, check.verdict, by_device(check.bytes), holder],
                {"size": sum(check.bytes.values())},
                check.verdict,
                evidence=harmless(explanation(check.kept)),
            )
    return table


def _tone_of(entry: Tolerance) -> str:
    if entry.vacuous:
        return "vacuous"
    if entry.used > 1:
        return "failed"
    if entry.used > explanations.CLOSE_TO_FAILING:
        return "close"
    return "ok"


def _tolerances(record: RunRecord) -> Table:
    table = Table(
        ["line", "used", "median", "rtol", "atol", "remark", "test"],
        ["used", "median", "rtol", "atol"],
    )
    for each in record.tolerances:
        median = "" if each.median is None else explanations.share(each.median)
        remark = explanations.WHY_VACUOUS if each.vacuous else explanations.advice(each)
        cells = [explanations.share(each.used), median, f"{each.rtol:g}", f"{each.atol:g}"]
        keys = {"used": each.used, "median": each.median, "rtol": each.rtol, "atol": each.atol}
        table.add([each.line, *cells, remark, each.test], keys, _tone_of(each))
    return table


def _tests(record: RunRecord) -> Table:
    places = list(dict.fromkeys(place for test in record.tests for place in test.peak_bytes))
    titles = ["resident rise" if place == "resident" else f"peak on {place}" for place in places]
    table = Table(["test", "outcome", "worker", "time", *titles], ["time", *titles])
    for test in record.tests:
        rises = [memory.rise(test, place) for place in places]
        sizes = ["" if rise is None else format_size(rise) for rise in rises]
        time = "" if test.started_s is None else format_duration(test.duration_s)
        table.add(
            [test.id, test.outcome, test.worker or "", time, *sizes],
            {"time": test.duration_s, **dict(zip(titles, rises, strict=True))},
            test.outcome,
            start=test.started_s,
            evidence=_evidence(test),
            command=harmless(test.reproduce),
        )
    for name in record.unchanged:
        table.add([name, "unchanged", "", "", *("" for _ in places)], {}, "unchanged", start=None)
    return table


def page(record: RunRecord) -> str:
    facts = [
        f"{format_duration(record.duration_s)} with {counted(record.jobs, 'job')}",
        f"seed {record.seed}",
        f"Python {record.python}" + (f", torch {record.torch}" if record.torch else ""),
        record.started,
    ]
    notes = []
    for section in sections(record):
        is_in_a_table = section.name in _IN_TABLES
        notes += (
            [re.sub(":$", " (see below)", section.lines[0])] if is_in_a_table else section.lines
        )
    tables = {
        "failures": _failures(record),
        "leaks": _leaks(record),
        "tests": _tests(record),
        "tolerances": _tolerances(record),
        "pollution": _pollution(record),
    }
    shard = "" if record.shard is None else f", in shard {record.shard} alone"
    return render("run", summary.heading(record) + shard, facts, notes, tables)
