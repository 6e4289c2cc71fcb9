"""What the controller and the workers tell each other of leaks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torchrig._pytest.features.leaks import MARKER_ARGUMENT
from torchrig._records.leaks import LeakCheck, Place
from torchrig._schedule.findings import Check, Finding

_WORST_FIRST = (
    "leaked",
    "not-confirmed",
    "allowed",
    "not-checked",
    "kept-by-torch",
    "retained-once",
    "clean",
)


@dataclass(frozen=True)
class LookForLeaks(Check):
    """Asks a worker to check a test in these places."""

    places: tuple[Place, ...]

    marker_argument = MARKER_ARGUMENT
    is_made_under_each_seed = False

    @property
    def needs_device_sizes(self) -> bool:
        return "devices" in self.places


@dataclass(frozen=True)
class LeakFinding(Finding):
    """What came of a test's first run, or of its repeats."""

    check: LeakCheck
    fails_alone: bool = False
    """Its first repeat ended otherwise than the test had."""

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "LeakFinding"], shown_rank: int) -> "LeakFinding":
        worst = min(by_rank, key=lambda rank: _WORST_FIRST.index(by_rank[rank].check.verdict))
        fails_alone = any(finding.fails_alone for finding in by_rank.values())
        return cls(replace(by_rank[worst].check, rank=worst), fails_alone)

    @property
    def is_suspicion(self) -> bool:
        return self.check.verdict == "not-confirmed"


@dataclass(frozen=True)
class Caveat:
    """The collector's news that memory cannot be counted as exactly as usual."""

    text: str | None


def is_allowed(patterns: tuple[str, ...], *texts: str) -> bool:
    """Match `--allow-leak`. Ids and holders are full of brackets, so only * and ? are special."""
    literal = [pattern.replace("[", "[[]") for pattern in patterns]
    return any(fnmatchcase(text, pattern) for pattern in literal for text in texts)
