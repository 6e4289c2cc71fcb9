"""What the children tell the controller of each test."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torchrig._records.inputs import Observed
from torchrig._schedule.events import Test
from torchrig._schedule.findings import Finding, all_of, first_of


class Shape(NamedTuple):
    """A detail of a collected test: the digest of its function's name, markers and fixtures."""

    digest: str


def shape_of(test: Test) -> str:
    shape = first_of(Shape, test.details)
    return "" if shape is None else shape.digest


@dataclass(frozen=True)
class InputsSeen(Finding):
    """What an attempt ran, read and left behind."""

    observed: Observed

    @classmethod
    def across_ranks(cls, by_rank: Mapping[int, "InputsSeen"], shown_rank: int) -> "InputsSeen":
        each = (finding.observed for finding in by_rank.values())
        return cls(functools.reduce(Observed.joined, each))


def observed_in(findings: Iterable[Finding], earlier: Observed | None = None) -> Observed | None:
    """Return all the inputs that these findings have, with the `earlier` ones."""
    for finding in all_of(InputsSeen, findings):
        earlier = finding.observed if earlier is None else finding.observed.joined(earlier)
    return earlier
