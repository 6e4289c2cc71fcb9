"""What became of the tests that went wrong, and how to see each failure again."""

import re
from collections import Counter
from collections.abc import Iterator

from torchrig._records import shell
from torchrig._records.run import FAILURES, Outcome, RunRecord, TestRecord
from torchrig._records.units import counted, some_of
from torchrig._report import wording
from torchrig._report.text import first_line

_MOST_WEIGHED = 20
_SLACK_SECONDS = 0.05
_COLLISION = re.compile(
    r"FileExistsError|FileNotFoundError|BlockingIOError|Connection\w+Error|DistNetworkError"
    r"|already in use|EADDRINUSE|is locked|resource busy|Directory not empty"
)
_FAULTS: tuple[Outcome, ...] = ("crashed", "timeout", "out-of-memory")


def deaths(record: RunRecord) -> Iterator[str]:
    outcomes = Counter(test.outcome for test in record.tests)
    counts = [
        f"{counted(outcomes[name], 'test')} {wording.verb(name)}"
        for name in _FAULTS
        if name in outcomes
    ]
    if counts:
        yield f"{', '.join(counts)}; {counted(record.workers_started, 'worker')} started"


def flaky(record: RunRecord) -> Iterator[str]:
    tests = [test for test in record.tests if test.outcome == "flaky"]
    if tests:
        yield f"{counted(len(tests), 'flaky test')} passed only on a retry:"
    for test in tests:
        first = first_line(test.failures[0].message)
        yield f"  FLAKY {test.id} (attempt {test.attempts}; at first: {first})"


def crowded_out(record: RunRecord) -> Iterator[str]:
    tests = [test for test in record.tests if test.ran_again_alone]
    if tests:
        how = "may have run out of GPU memory beside others, and ran again alone:"
        yield f"{counted(len(tests), 'test')} {how}"
    ids_by_error: dict[str, list[str]] = {}
    for test in tests:
        error = test.error_beside_others.partition(". ")[0]  # The rest has sizes, which all differ.
        ids_by_error.setdefault(error, []).append(test.id)
    for error, ids in ids_by_error.items():
        yield f"  {some_of(ids, 3)}: {error}".removesuffix(": ")


def pollution(record: RunRecord) -> Iterator[str]:
    tests = [test for test in record.tests if test.pollution]
    if tests:
        yield f"{counted(len(tests), 'test')} left state behind, which no later test saw:"
    for test in tests:
        yield f"  {test.id}: {'; '.join(test.pollution)}"


def blame_for_order(record: RunRecord) -> Iterator[str]:
    for test in record.tests:
        blame = test.blame
        if blame is None:
            continue
        if blame.verdict == "order":
            after = " and ".join(blame.culprits)
            if blame.by_import:
                after = f"the import of {after}"
            yield f"BLAME {test.id} passes alone, but fails after {after}"
            yield f"  see it: {blame.command}"
        elif blame.verdict == "fails-alone":
            yield f"BLAME {test.id} fails alone too; no earlier test is to blame"
        else:
            yield f"BLAME {test.id} fails only sometimes, whatever runs before it"


def _may_have_collided(test: TestRecord, record: RunRecord) -> bool:
    """Say whether it failed as tests do over a file or a port, while another lane was busy."""
    by_chance = test.blame is not None and test.blame.verdict == "sometimes"
    if test.started_s is None or not (by_chance or _COLLISION.search(test.failures[-1].message)):
        return False
    start = test.started_s
    end = test.started_s + test.duration_s + _SLACK_SECONDS
    return any(
        other.worker != test.worker
        and other.started_s is not None
        and other.started_s <= end
        and start <= other.started_s + other.duration_s + _SLACK_SECONDS
        for other in record.tests
    )


def ways_to_repeat(record: RunRecord, saved_as: str | None, options: str) -> Iterator[str]:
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
        command = shell.join(["torchrig", "replay", saved_as, failed[0].id])
        yield f"Repeat it after the tests that its worker had run: {command} {options}".rstrip()
    if record.jobs > 1 and any(_may_have_collided(each, record) for each in failed[:_MOST_WEIGHED]):
        yield (
            "Tests ran in parallel. If some share a file or a port, try -j1, "
            'or mark them @pytest.mark.rig(group="name").'
        )
