"""Each benchmark case over many commits, as it is worked out from their records."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torchrig._records.bench import MemoryFigure, Status, Work


class Commit(NamedTuple):
    hash: str
    title: str
    parents: tuple[str, ...] | None
    """None where the record does not give them."""
    time: float

    @property
    def label(self) -> str:
        return f"{self.hash[:9]} {self.title}".rstrip()


class Point(NamedTuple):
    """How a case stood at one commit."""

    position: int
    """The commit's, among the history's."""
    status: Status
    time_s: tuple[float, float, float] | None
    """With the two ends of its interval."""
    memory: dict[MemoryFigure, int]


@dataclass
class Mark:
    """What stepped at one commit."""

    position: int
    since: str | None = None
    """The commit that it was set against, unless that is its parent."""
    ratio: float | None = None
    is_of_device_time: bool = False
    is_inconclusive: bool = False
    """The time leans the way that the work changed, but noise could account for it."""
    work: Work | None = None
    memory: dict[MemoryFigure, tuple[int, int]] = field(default_factory=dict)
    """Before and after."""
    failure: Status | None = None

    @property
    def is_a_step(self) -> bool:
        return bool(self.ratio or self.memory or self.failure)


class CaseHistory(NamedTuple):
    label: str
    is_chained: bool
    """Its times come from paired ratios, and not from each machine's own clock."""
    points: list[Point]
    marks: list[Mark]


class History(NamedTuple):
    commits: list[Commit]
    """The oldest first."""
    cases: list[CaseHistory]
    notes: list[str]
    lacks_a_latest_shard: bool

    def latest_steps_first(self) -> list[tuple[Mark, CaseHistory]]:
        marks = [(mark, case) for case in self.cases for mark in case.marks]
        return sorted(marks, key=lambda each: -each[0].position)
