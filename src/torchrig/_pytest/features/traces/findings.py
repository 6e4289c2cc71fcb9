"""What a worker says of a test's trace."""

from collections.abc import Mapping
from dataclasses import dataclass

from torchrig._schedule.findings import Finding

SHIPMENT = "trace"


@dataclass(frozen=True)
class Traced(Finding):
    """The file that the trace is in, or why there is none."""

    file: str | None
    why_not: str = ""

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "Traced"], shown_rank: int) -> "Traced | None":
        """Each rank has written its own file, and the record names one."""
        return by_rank.get(shown_rank)
