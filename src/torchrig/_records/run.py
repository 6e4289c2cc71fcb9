"""The record of a test run, as `--json` stores it."""

from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from torchrig._records.leaks import LeakCheck
from torchrig._records.shards import Shard
from torchrig._records.status import StartMethod

Outcome = Literal[
    "passed",
    "flaky",
    "failed",
    "error",
    "crashed",
    "timeout",
    "out-of-memory",
    "leaked",
    "skipped",
    "xfailed",
    "xpassed",
    "not-run",
]
FAILURES: frozenset[Outcome] = frozenset(
    {"failed", "error", "crashed", "timeout", "out-of-memory", "leaked"}
)
LEFT_OUT_WHEN_EMPTY = (
    *("faults", "paths", "sequences", "gpus", "device_bytes", "picking_devices"),
    *("tolerances", "baseline", "unchanged"),
)
Change = Literal["newly-fails", "fails-differently", "added", "unknown", "fails-alike"]
BlameVerdict = Literal["order", "fails-alone", "sometimes"]


class Failure(msgspec.Struct, kw_only=True):
    outcome: Outcome
    phase: str
    message: str
    details: str
    output: str = ""
    rank: int | msgspec.UnsetType = msgspec.UNSET
    subtest: str | msgspec.UnsetType = msgspec.UNSET


class Blame(msgspec.Struct, kw_only=True, omit_defaults=True):
    verdict: BlameVerdict
    culprits: list[str]
    command: str
    by_import: bool = False
    """The culprits are files, whose import is enough."""


class SeedsTried(msgspec.Struct, omit_defaults=True):
    run: int
    failed: list[int]
    draws: Literal["nothing", "fixed", "varying"] = "varying"
    repeats: bool | None = None
    """Whether the first of those that failed did so again."""


class Tolerance(msgspec.Struct, omit_defaults=True):
    line: str
    used: float
    vacuous: bool
    test: str
    rtol: float
    atol: float
    median: float | None = None
    enough_rtol: float | None = None
    enough_atol: float | None = None


class TestRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    outcome: Outcome
    duration_s: float = 0.0
    fixtures_s: float = 0.0
    session_fixtures_s: float = 0.0
    """The parts of its duration that went on fixtures that other tests share."""
    started_s: float | None = None
    """Since the run began."""
    worker: str | None = None
    attempts: int = 0
    reason: str = ""
    """Why it was skipped, or expected to fail."""
    failures: list[Failure] = []
    reproduce: str = ""
    pollution: list[str] = []
    peak_bytes: dict[str, int] = {}
    """Under "resident" the worker's own, and under each device's name its allocator's."""
    resident_before: int | None = None
    device_bytes: int | None = None
    """The room to find for it on a device in later runs."""
    ran_again_alone: bool = False
    error_beside_others: str = ""
    """How it had failed, if it ran again alone."""
    picks_devices: bool = False
    leak_check: LeakCheck | None = None
    blame: Blame | None = None
    seeds: SeedsTried | None = None
    change: Change | None = None
    on_baseline: str = ""
    """How it failed there, or why it could not run."""
    first_bad_commit: str | None = None
    suspect_commits: list[str] = []
    bisection: str = ""
    """What that found, in words."""
    trace: str | None = None
    why_no_trace: str = ""


class CollectionError(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    failure: Failure
    reproduce: str = ""


class RunRecord(msgspec.Struct, kw_only=True):
    """A whole test run."""

    format: Literal["torchrig-test-run"] = "torchrig-test-run"
    version: int = 1
    torchrig: str
    python: str
    torch: str | None = None
    arguments: list[str]
    started: str
    duration_s: float = 0.0
    exit_status: int | None = None
    seed: int
    jobs: int
    isolate: str
    start: StartMethod | None = None
    start_reason: str = ""
    gpus: str = ""
    """The header's line on them."""
    workers_started: int = 0
    shard: Shard | None = None
    imports_s: dict[str, float] = {}
    coverage_lost: int = 0
    leak_caveat: str | None = None
    notes: list[str] = []
    faults: list[str] = []
    """What went wrong outside any test. Each fails the run."""
    paths: dict[str, str] = {}
    """The arguments that name tests, each with its path from the root folder."""
    sequences: list[list[int]] = []
    """For each worker, the positions in `tests` of those that it ran, in its order."""
    unchanged: list[str] = []
    """The tests that `--changed` left out."""
    baseline: str = ""
    tolerances: list[Tolerance] = []
    collection_errors: list[CollectionError] = []
    tests: list[TestRecord] = []
    complete: bool = False
    """Every test has a verdict. It comes last, and so is false in a file that was cut short."""

    def rewrite_evidence(self, rewrite: Callable[[str], str]) -> None:
        """Change each text that came from a test or a hook."""
        failures = [error.failure for error in self.collection_errors]
        for test in self.tests:
            failures += test.failures
            test.reason, test.on_baseline = rewrite(test.reason), rewrite(test.on_baseline)
        for each in failures:
            each.message, each.details = rewrite(each.message), rewrite(each.details)
            each.output = rewrite(each.output)
        self.notes, self.faults = list(map(rewrite, self.notes)), list(map(rewrite, self.faults))

    def latest_failures(self) -> Iterator[tuple[str, Outcome, Failure, TestRecord | None]]:
        """Yield each file that could not be collected, and each test that failed or was flaky.

        Those that fail on the baseline too come last.
        """
        for error in self.collection_errors:
            yield error.id, error.failure.outcome, error.failure, None
        for test in sorted(self.tests, key=lambda each: each.change == "fails-alike"):
            if test.failures and test.outcome in (*FAILURES, "flaky"):
                yield test.id, test.outcome, test.failures[-1], test
