"""What the controller and the workers tell each other of random numbers."""

from collections.abc import Mapping
from dataclasses import dataclass

from torchrig._records.status import Draws
from torchrig._schedule.findings import Check, Finding


@dataclass(frozen=True)
class LookForDraws(Check):
    """Asks that no test follow this one if it draws, since they could share a cache."""


@dataclass(frozen=True)
class Drawn(Finding):
    """What a test has drawn, with the fixtures that it uses."""

    draws: Draws
    follows_a_draw: bool
    """An earlier test in its worker drew numbers that the run's seed decides."""
    must_be_last: bool

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "Drawn"], shown_rank: int) -> "Drawn":
        findings = by_rank.values()
        return cls(
            draws=max(each.draws for each in findings),
            follows_a_draw=any(each.follows_a_draw for each in findings),
            must_be_last=any(each.must_be_last for each in findings),
        )

    @property
    def spoils_worker(self) -> bool:
        return self.must_be_last
