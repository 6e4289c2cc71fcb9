"""The one list of sections. A section that is added here appears in every kind of report."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from torchrig._records.run import RunRecord
from torchrig._records.units import counted, some_of
from torchrig._report.sections import explanations, failures, memory


class Section(NamedTuple):
    """A line that begins with a space belongs under the one before it."""

    name: str
    """A report that has a table for the same facts knows them by this."""
    lines: list[str]


def _lost_coverage(record: RunRecord) -> Iterator[str]:
    if record.coverage_lost:
        yield f"The coverage of {counted(record.coverage_lost, 'test')} was lost with a worker."


def _traces(record: RunRecord) -> Iterator[str]:
    written = [test.trace for test in record.tests if test.trace]
    if written:
        yield f"{counted(len(written), 'trace')} written to {os.path.dirname(written[0])}"
    dropped: dict[str, list[str]] = {}
    for test in record.tests:
        if test.why_no_trace:
            dropped.setdefault(test.why_no_trace, []).append(test.id)
    for why, ids in dropped.items():
        yield f"No trace of {some_of(ids)}: {why}"


def sections(
    record: RunRecord, *, hungriest: int = 0, saved_as: str | None = None, options: str = ""
) -> list[Section]:
    """Return those that have anything to say, in the order to tell them.

    `hungriest` is how many tests to rank by memory. A replay of the record, which is `saved_as`,
    would have to be given these `options` again.
    """
    lines_by_name = {
        "deaths": failures.deaths(record),
        "flaky": failures.flaky(record),
        "crowded out": failures.crowded_out(record),
        "pollution": failures.pollution(record),
        "coverage": _lost_coverage(record),
        "leaks": memory.leaks(record),
        "hungriest": memory.hungriest(record, hungriest),
        "blame": failures.blame_for_order(record),
        "traces": _traces(record),
        "seeds": explanations.seeds(record),
        "tolerances": explanations.tolerances(record),
        "against": explanations.changes(record),
        "notes": record.notes,
        "faults": [f"ERROR: {fault}" for fault in record.faults],
        "commands": failures.ways_to_repeat(record, saved_as, options),
    }
    every = [Section(name, list(lines)) for name, lines in lines_by_name.items()]
    return [section for section in every if section.lines]
