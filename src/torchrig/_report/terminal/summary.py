"""The lines that torchrig adds to a test run's header and summary."""

import heapq
import os
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from torchrig._records import account
from torchrig._records.run import FAILURES, Failure, Outcome, RunRecord, TestRecord
from torchrig._records.status import StartMethod
from torchrig._records.units import counted, format_duration, some_of
from torchrig._report.terminal import explanations, memory

_LISTED = 5
_MOST_WEIGHED = 20
_SLACK_SECONDS = 0.05
_COLLISION = re.compile(
    r"FileExistsError|FileNotFoundError|BlockingIOError|Connection\w+Error|DistNetworkError"
    r"|already in use|EADDRINUSE|is locked|resource busy|Directory not empty"
)
START_METHODS = {
    StartMethod.AFTER_COLLECTION: "fork after collection",
    StartMethod.AFTER_TORCH: "fork after importing torch",
    StartMethod.SPAWN: "spawn fresh interpreters",
}
_FAULTS: dict[Outcome, str] = {
    "crashed": "crashed",
    "timeout": "timed out",
    "out-of-memory": "ran out of memory",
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


def _blame(record: RunRecord) -> Iterator[str]:
    for test in record.tests:
        if (blame := test.blame) is None:
            continue
        if blame.verdict == "order":
            after = "the import of " * blame.by_import + " and ".join(blame.culprits)
            yield f"BLAME {test.id} passes alone, but fails after {after}"
            yield f"  see it: {blame.command}"
        elif blame.verdict == "fails-alone":
            yield f"BLAME {test.id} fails alone too; no earlier test is to blame"
        else:
            yield f"BLAME {test.id} fails only sometimes, whatever runs before it"


def _traces(record: RunRecord) -> Iterator[str]:
    if written := [test.trace for test in record.tests if test.trace]:
        yield f"{counted(len(written), 'trace')} written to {os.path.dirname(written[0])}"
    dropped: dict[str, list[str]] = {}
    for test in record.tests:
        if test.why_no_trace:
            dropped.setdefault(test.why_no_trace, []).append(test.id)
    for why, ids in dropped.items():
        yield f"No trace of {some_of(ids)}: {why}"


def _may_have_collided(test: TestRecord, record: RunRecord) -> bool:
    """It failed as tests do over a file or a port, while another lane was running a test."""
    by_chance = test.blame is not None and test.blame.verdict == "sometimes"
    if test.started_s is None or not (by_chance or _COLLISION.search(test.failures[-1].message)):
        return False
    start, end = test.started_s, test.started_s + test.duration_s + _SLACK_SECONDS
    return any(
        other.worker != test.worker
        and other.started_s is not None
        and other.started_s <= end
        and start <= other.started_s + other.duration_s + _SLACK_SECONDS
        for other in record.tests
    )


def _ways_to_repeat(record: RunRecord, saved_as: str | None, options: str) -> Iterator[str]:
    for error in record.collection_errors[:1]:
        if error.reproduce:
            yield f"Repeat the error in collecting {error.id}: {error.reproduce}"
    failed = [test for test in record.tests if test.outcome in FAILURES and test.failures]
    failed.sort(key=lambda test: test.change == "fails-alike")
    if not failed:
        return
    command = (failed[0].blame and failed[0].blame.command) or failed[0].reproduce
    yield f"Repeat {'the' if len(failed) == 1 else 'a'} failure: {command}"
    if saved_as is not None and any(len(each) > 1 for each in record.sequences):
        command = shlex.join(["torchrig", "replay", saved_as, failed[0].id])
        yield f"Repeat it after the tests that its worker had run: {command} {options}".rstrip()
    if record.jobs > 1 and any(_may_have_collided(each, record) for each in failed[:_MOST_WEIGHED]):
        yield (
            "Tests ran in parallel. If some share a file or a port, try -j1, "
            'or mark them @pytest.mark.rig(group="name").'
        )


def summary(
    record: RunRecord, hungriest: int, saved_as: str | None = None, options: str = ""
) -> Iterator[str]:
    """A replay of the record that is `saved_as` would have to be given these `options` again."""
    outcomes = Counter(test.outcome for test in record.tests)
    if faults := [f"{outcomes[name]} {verb}" for name, verb in _FAULTS.items() if name in outcomes]:
        yield f"{', '.join(faults)}; {counted(record.workers_started, 'worker')} started"
    if flaky := [test for test in record.tests if test.outcome == "flaky"]:
        yield f"{len(flaky)} flaky, passing only on a retry:"
        for test in flaky:
            first = first_line(test.failures[0].message)
            yield f"  FLAKY {test.id} (attempt {test.attempts}; at first: {first})"
    if crowded := [test.id for test in record.tests if test.ran_again_alone]:
        how = "ran out of GPU memory beside others, and ran again alone"
        yield f"{counted(len(crowded), 'test')} {how}: {some_of(crowded, 3)}"
    if polluters := [test for test in record.tests if test.pollution]:
        yield f"{counted(len(polluters), 'test')} left state behind, which no later test saw:"
        for test in polluters:
            yield f"  {test.id}: {'; '.join(test.pollution)}"
    if record.coverage_lost:
        yield f"The coverage of {counted(record.coverage_lost, 'test')} was lost with a worker."
    yield from memory.leaks(record)
    yield from memory.hungriest(record, hungriest)
    yield from _blame(record)
    yield from _traces(record)
    yield from explanations.seeds(record)
    yield from explanations.tolerances(record)
    yield from explanations.changes(record)
    yield from record.notes
    yield from (f"ERROR: {fault}" for fault in record.faults)
    yield from _ways_to_repeat(record, saved_as, options)


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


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
    parts = [f"{outcomes[name]} {name}" for name in get_args(Outcome) if name in outcomes]
    parts += [f"{len(record.unchanged)} unchanged"] * bool(record.unchanged)
    if record.collection_errors:
        parts.append(counted(len(record.collection_errors), "collection error"))
    return (", ".join(parts) or "none") + ("" if record.complete else " (not the whole run)")


def heading(record: RunRecord) -> str:
    """The totals, after the verdict wherever they alone would not show it."""
    verdict = account.verdict(record)
    if verdict == "passed" and account.has_only_old_failures(record):
        verdict = "no new failure"
    is_shown = verdict == "failed" and any(test.outcome in FAILURES for test in record.tests)
    return f"Tests{'' if is_shown or verdict == 'passed' else f' ({verdict})'}: {totals(record)}"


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
    if slowest := heapq.nlargest(_LISTED, ran, key=lambda test: test.duration_s):
        yield f"Slowest {counted(len(slowest), 'test')}:"
        yield from (f"  {format_duration(test.duration_s):>8}  {test.id}" for test in slowest)
    yield from summary(record, _LISTED if ran else 0, saved_as)
    if (verdict := account.verdict(record)) != "passed":
        yield f"The run: {verdict}"
    yield f"{totals(record)} in {format_duration(record.duration_s)}"
