"""What the controller and the workers tell each other of guards and fills."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torchrig._records.overruns import Allocation, Overrun
from torchrig._records.run import Outcome
from torchrig._schedule.findings import Check, Finding


class Unsanitized(Check):
    """Asks for a rerun as if there were no `--sanitize`."""


@dataclass(frozen=True)
class WatchGuards(Check):
    """Asks for a rerun that looks after each line and operator at the blocks of a size, or all."""

    size: int


@dataclass(frozen=True)
class PartlyFilled(Check):
    """Asks for a rerun with only the first so many regions filled.

    A block has two regions: its body, and then its guards. The old blocks are older than the test.
    """

    old_regions: int
    new_regions: int
    zeroes_the_rest: bool
    names_the_last: bool = False


class Filling(Finding):
    """A sanitized test has begun. It is posted, so that a crash or a hang is looked into too."""

    bears_on_a_failure = True

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "Filling"], shown_rank: int) -> "Filling":
        return cls()


class _OfASanitizedTest(Finding):
    """After either kind, the heap or a shared fixture may be unfit for another test."""

    bears_on_a_failure = True

    @property
    def is_suspicion(self) -> bool:
        return True

    @property
    def spoils_worker(self) -> bool:
        return True


@dataclass(frozen=True)
class Overran(_OfASanitizedTest):
    overruns: list[Overrun]
    rank: int | None = None

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "Overran"], shown_rank: int) -> "Overran":
        return replace(by_rank[min(by_rank)], rank=min(by_rank))


@dataclass(frozen=True)
class FailedWhenFilled(_OfASanitizedTest):
    old_blocks: int
    new_blocks: int
    """Those that it had made when it first failed."""
    last_filled: Allocation | None = None

    @classmethod
    def across_ranks(
        cls, by_rank: Mapping[int, "FailedWhenFilled"], shown_rank: int
    ) -> "FailedWhenFilled":
        return by_rank.get(shown_rank) or by_rank[min(by_rank)]


@dataclass(frozen=True)
class Diagnosis(Finding):
    """What the reruns came to. With no headline, the test's own failure stands as it is."""

    headline: str = ""
    details: tuple[str, ...] = ()
    outcome: Outcome = "failed"
    rank: int | None = None

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "Diagnosis"], shown_rank: int) -> None:
        """Only the controller makes one."""
