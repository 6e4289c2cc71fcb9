"""What a worker on another commit tells the controller."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchrig._schedule.findings import Finding, all_of


@dataclass(frozen=True)
class HasLoaded(Finding):
    """The modules and libraries in its process, some of which may be today's."""

    files: list[str]

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "HasLoaded"], shown_rank: int) -> "HasLoaded":
        return cls([file for finding in by_rank.values() for file in finding.files])


def loaded_files(findings: Iterable[Finding]) -> set[Path]:
    return {Path(file) for finding in all_of(HasLoaded, findings) for file in finding.files}
