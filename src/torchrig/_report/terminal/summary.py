"""The lines that torchrig adds to a test run's header and summary."""

import heapq
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from torchrig._records import account
from torchrig._records.run import FAILURES, Failure, Outcome, RunRecord
from torchrig._records.status import StartMethod
from torchrig._records.units import counted, format_duration
from torchrig._report import wording
from torchrig._report.sections.listing import sections
from torchrig._report.text import first_line

_LISTED = 5
_ENDINGS = {
    "passed": "The run passed.",
    "failed": "The run failed.",
    "incomplete": "The run is incomplete.",
    "interrupted": "The run was interrupted.",
    "collection failed": "The run stopped at an error in collection.",
    "internal error": "The run ended with an internal error.",
    "did not start": "The run did not start.",
    "nothing ran": "No test ran.",
}
START_METHODS = {
    StartMethod.AFTER_COLLECTION: "fork after collection",
    StartMethod.AFTER_TORCH: "fork after importing torch",
    StartMethod.SPAWN: "spawn fresh interpreters",
}


def header(record: RunRecord) -> str:
    assert record.start is not None
    caveat = "" if record.leak_caveat is None else f"\ntorchrig: {record.leak_caveat}."
    gpus = f"\ntorchrig: {record.gpus}" if record.gpus else ""
    shard = "" if record.shard is None else f"shard {record.shard}, "
    why = "" if record.start is StartMethod.AFTER_COLLECTION else f", because {record.start_reason}"
    return (
        f"torchrig: {shard}{counted(record.jobs, 'job')}, seed {record.seed}; "
        f"workers {START_METHODS[record.start]}{why}{gpus}{caveat}"
    )


def summary(
    record: RunRecord, hungriest: int, saved_as: str | None = None, options: str = ""
) -> Iterator[str]:
    """Yield the lines of every section. See `sections` for the arguments."""
    for section in sections(record, hungriest=hungriest, saved_as=saved_as, options=options):
        yield from section.lines


def _of_subtest(failure: Failure) -> str:
    return f"{failure.subtest} " if failure.subtest else ""


def messages(failures: Iterable[Failure]) -> list[str]:
    """The first line of each, with its phase if they differ in that."""
    found = dict.fromkeys(
        (each.phase, _of_subtest(each) + first_line(each.message)) for each in failures
    )
    is_mixed = len({phase for phase, _ in found}) > 1
    return [f"{phase}: {text}" if is_mixed else text for phase, text in found]


def totals(record: RunRecord) -> str:
    outcomes = Counter(test.outcome for test in record.tests)
    parts = [wording.tally(outcomes[name], name) for name in get_args(Outcome) if name in outcomes]
    if record.unchanged:
        parts.append(f"{len(record.unchanged)} unchanged")
    if record.collection_errors:
        parts.append(counted(len(record.collection_errors), "collection error"))
    return (", ".join(parts) or "no tests") + ("" if record.complete else " (not the whole run)")


def heading(record: RunRecord) -> str:
    """The totals, after the verdict wherever they alone would not show it."""
    verdict = account.verdict(record)
    if verdict == "passed" and account.has_only_old_failures(record):
        verdict = "no new failure"
    is_shown = verdict == "failed" and any(test.outcome in FAILURES for test in record.tests)
    return f"Tests{'' if is_shown or verdict == 'passed' else f' ({verdict})'}: {totals(record)}"


def ending(record: RunRecord) -> str:
    """Say in a sentence how the run ended."""
    verdict = account.verdict(record)
    return _ENDINGS.get(verdict, f"The run ended with {verdict}.")


def in_full(record: RunRecord, saved_as: str | None = None) -> Iterator[str]:
    """Tell a saved run from its failures to its totals."""
    failures = [(each.id, each.failure) for each in record.collection_errors]
    failures += [
        (test.id, failure)
        for test in record.tests
        if test.outcome in FAILURES
        for failure in test.failures
    ]
    for name, failure in failures:
        yield f"{failure.outcome.upper()} {name} {_of_subtest(failure)}".rstrip()
        yield textwrap.indent(f"{failure.details}\n{failure.output}".rstrip(), "  ") + "\n"
    ran = [test for test in record.tests if test.started_s is not None]
    slowest = heapq.nlargest(_LISTED, ran, key=lambda test: test.duration_s)
    if slowest:
        yield f"{wording.ranked('Slowest', len(slowest))}:"
        yield from (f"  {format_duration(test.duration_s):>8}  {test.id}" for test in slowest)
    yield from summary(record, _LISTED if ran else 0, saved_as)
    if account.verdict(record) != "passed":
        yield ending(record)
    yield f"{totals(record)} in {format_duration(record.duration_s)}"
