"""Which of a group's ranks went wrong first, and when to end the others."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

SECONDS_OF_GRACE = 0.45
"""For the other ranks to finish, fail in their own way, or say where they are."""


class Kind(IntEnum):
    """Ways of not passing. An earlier kind is the likelier cause, whenever it came."""

    OWN = auto()  # It failed or died.
    EXPECTED = auto()  # It failed under xfail.
    EFFECT = auto()  # It lost its connection to another rank.
    STRICT_PASS = auto()  # It passed under a strict xfail, which another rank may yet fail.


class Trouble(NamedTuple):
    kind: Kind
    at: float


class Progress(NamedTuple):
    """What has been heard of one rank in one attempt."""

    trouble: Trouble | None
    has_skipped: bool
    has_died: bool
    is_over: bool


def first_cause(ranks: Sequence[Progress]) -> int | None:
    troubled = [(each.trouble, rank) for rank, each in enumerate(ranks) if each.trouble]
    return min(troubled)[1] if troubled else None


def is_decided(ranks: Sequence[Progress]) -> bool:
    """Nothing that the other ranks do can make the test pass, or show an earlier cause."""
    return any(each.trouble and each.trouble.kind <= Kind.EXPECTED for each in ranks)


def may_finish(ranks: Sequence[Progress]) -> bool:
    """Ranks that have all failed are still in step, and may take their time to tear down."""
    return all((each.trouble or each.is_over) and not each.has_died for each in ranks)


def disagree_about_skipping(ranks: Sequence[Progress]) -> bool:
    has_failed = any(each.trouble and each.trouble.kind is Kind.OWN for each in ranks)
    return len({each.has_skipped for each in ranks}) > 1 and not has_failed
