"""The page for a test run."""

from torchrig._records.leaks import by_device, explanation
from torchrig._records.run import RunRecord, TestRecord
from torchrig._records.units import counted, format_duration, format_size
from torchrig._report.pages.page import Table, render
from torchrig._report.terminal import memory, summary
from torchrig._report.text import harmless


def _evidence(test: TestRecord) -> str:
    parts = [test.reason]
    for failure in test.failures:
        parts += [failure.details, failure.output]
    if test.reproduce and not any(test.reproduce in part for part in parts):
        parts.append(f"reproduce: {test.reproduce}")
    if test.pollution:
        parts.append(f"left behind: {'; '.join(test.pollution)}")
    if test.blame is not None and test.blame.culprits:
        parts.append(f"fails after {' and '.join(test.blame.culprits)}: {test.blame.command}")
    return harmless("\n\n".join(filter(None, parts)))


def _failures(record: RunRecord) -> Table:
    table = Table(["test", "outcome", "phase", "message"], [])
    for name, outcome, failure, test in record.latest_failures():
        phase = failure.phase if test else "collection"
        cells = [name, outcome, phase, summary.first_line(failure.message)]
        table.add(
            cells, {}, outcome, evidence=_evidence(test) if test else harmless(failure.details)
        )
    return table


def _leaks(record: RunRecord) -> Table:
    table = Table(["test", "verdict", "size", "held by"], ["size"])
    for test in record.tests:
        if (check := test.leak_check) and check.verdict not in ("clean", "not-checked"):
            holder = check.kept[0].holder if check.kept else check.reason
            table.add(
                [test.id, check.verdict, by_device(check.bytes), holder],
                {"size": sum(check.bytes.values())},
                check.verdict,
                evidence=harmless(explanation(check.kept)),
            )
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
        )
    return table


def page(record: RunRecord) -> str:
    facts = [
        f"{format_duration(record.duration_s)} with {counted(record.jobs, 'job')}",
        f"seed {record.seed}",
        f"Python {record.python}" + (f", torch {record.torch}" if record.torch else ""),
        record.started,
    ]
    notes = [*record.faults, *record.notes, *list(memory.leaks(record))[:1]]
    data = {"failures": _failures(record), "leaks": _leaks(record), "tests": _tests(record)}
    return render("run", summary.heading(record), facts, notes, data)
