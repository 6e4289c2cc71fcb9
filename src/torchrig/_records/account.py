"""The one place that decides how a run ended. Every report and exit status comes from here."""

from torchrig._records.bench import BenchRecord
from torchrig._records.run import FAILURES, RunRecord
from torchrig._records.status import FAILED, FINE, INTERRUPTED, NOTHING_RAN

NOTHING_COMPARED = "no case ran in both versions, so nothing was compared"
_WORDS = ("passed", "failed", "interrupted", "internal error", "did not start", "nothing ran")


def has_failures(record: RunRecord) -> bool:
    failed = any(test.outcome in FAILURES for test in record.tests)
    return failed or bool(record.collection_errors or record.faults)


def has_only_old_failures(record: RunRecord) -> bool:
    """The whole suite ran, and each of its failures is the baseline's too."""
    changes = {test.change for test in record.tests if test.outcome in FAILURES}
    is_whole = has_every_verdict(record) and not (record.collection_errors or record.faults)
    return is_whole and changes == {"fails-alike"}


def _counts_against(record: RunRecord) -> bool:
    return has_failures(record) and not has_only_old_failures(record)


def has_every_verdict(record: RunRecord) -> bool:
    return all(test.outcome != "not-run" for test in record.tests)


def status_of_tests(record: RunRecord, pytests: int, *, owed: int) -> int:
    """pytest's status stands unless it is green without proof. The first `owed` tests must run."""
    if pytests == FAILED and has_only_old_failures(record):
        return FINE
    if pytests not in (FINE, NOTHING_RAN):
        return pytests
    if _counts_against(record):
        return FAILED
    return INTERRUPTED if any(t.outcome == "not-run" for t in record.tests[:owed]) else pytests


def _compared_nothing(record: BenchRecord) -> bool:
    """One shard may have had only new cases. The merge of them all is judged."""
    is_part = record.shard is not None and bool(record.shard.elsewhere)
    return record.comparison is not None and not (record.has_verdicts or is_part)


def status_of_benchmarks(record: BenchRecord) -> int:
    if not record.complete:
        return INTERRUPTED
    if record.has_failed:
        return FAILED
    is_empty = not record.results and not (record.shard and record.shard.elsewhere)
    return NOTHING_RAN if is_empty or _compared_nothing(record) else FINE


def gap(record: BenchRecord) -> str | None:
    """Say why a run is not green, where no result of its shows that."""
    if not record.complete:
        return "incomplete: this is not the whole run"
    return NOTHING_COMPARED if _compared_nothing(record) and not record.has_failed else None


def _why_it_stopped(record: RunRecord) -> str:
    """Tell apart the causes that share the status of an interruption."""
    if not record.complete and has_every_verdict(record):
        return "incomplete"  # No test was cut short, so the record lacks some, as for a shard.
    if record.collection_errors and all(test.outcome == "not-run" for test in record.tests):
        return "collection failed"
    return "interrupted"


def verdict(record: BenchRecord | RunRecord) -> str:
    """Say in a word or two how the run ended."""
    if isinstance(record, BenchRecord):
        if record.has_failed or not record.complete:
            return "failed" if record.has_failed else "incomplete"
        verdicts = {each.verdict for each in record.results if each.verdict}
        if record.comparison is not None and verdicts <= {"inconclusive"}:
            return "inconclusive" if verdicts else "nothing was compared"
        return _WORDS[status_of_benchmarks(record)]
    status = record.exit_status or (FAILED if _counts_against(record) else FINE)
    if status == FINE and not (record.complete and has_every_verdict(record)):
        return "incomplete"
    if status == INTERRUPTED:
        return _why_it_stopped(record)
    return _WORDS[status] if 0 <= status < len(_WORDS) else f"exit status {status}"
