"""The lines that torchrig adds to a test run's header and summary."""

from collections import Counter
from collections.abc import Iterator

from torchrig._records.run import FAILURES, Outcome, Rung, RunRecord
from torchrig._records.units import counted

RUNGS: dict[Rung, str] = {
    "collected-template": "fork the collected template",
    "torch-template": "fork a torch-only template",
    "spawn": "spawn fresh interpreters",
}
_FAULTS: dict[Outcome, str] = {
    "crashed": "crashed",
    "timeout": "timed out",
    "out-of-memory": "ran out of memory",
}


def header(record: RunRecord) -> str:
    assert record.start is not None
    return (
        f"torchrig: {counted(record.jobs, 'job')}, seed {record.seed}; "
        f"workers {RUNGS[record.start]} ({record.start_reason})"
    )


def summary(record: RunRecord) -> Iterator[str]:
    outcomes = Counter(test.outcome for test in record.tests)
    if faults := [f"{outcomes[name]} {verb}" for name, verb in _FAULTS.items() if name in outcomes]:
        yield f"{', '.join(faults)}; {counted(record.workers_started, 'worker')} started"
    if flaky := [test for test in record.tests if test.outcome == "flaky"]:
        yield f"{len(flaky)} flaky, passing only on a retry:"
        for test in flaky:
            first = test.failures[0].message.partition("\n")[0]
            yield f"  FLAKY {test.id} (attempt {test.attempts}; at first: {first})"
    if polluters := [test for test in record.tests if test.pollution]:
        yield f"{counted(len(polluters), 'test')} left state behind, and cost a fresh worker:"
        for test in polluters:
            yield f"  {test.id}: {'; '.join(test.pollution)}"
    yield from record.notes
    if failed := [test for test in record.tests if test.outcome in FAILURES]:
        yield f"Repeat {'the' if len(failed) == 1 else 'a'} failure: {failed[0].reproduce}"
        if record.jobs > 1 and any(test.outcome in ("failed", "error") for test in failed):
            yield (
                "Tests ran in parallel. If some share a file or a port, try -j1, "
                'or mark them @pytest.mark.rig(group="name").'
            )
