"""Which tests `--changed` runs, and in which order."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from torchrig._schedule.bundles import Placement, clusters


class Urgency(IntEnum):
    """The likeliest to fail comes first."""

    FAILED = auto()
    NEW = auto()
    REACHED = auto()  # It ran the very function that changed, or read the file.
    OTHER = auto()


class Reason(NamedTuple):
    urgency: Urgency
    text: str


def choose(tests: Sequence[Placement], reasons: Sequence[Reason | None]) -> dict[int, Reason]:
    """Tests that are kept together may count on each other, so they run as one or not at all."""
    names, urgent = clusters(tests), dict[object, Urgency]()
    for name, reason in zip(names, reasons, strict=True):
        if name is not None and reason is not None:
            urgent[name] = min(reason.urgency, urgent.get(name, reason.urgency))
    chosen = {}
    for index, (name, reason) in enumerate(zip(names, reasons, strict=True)):
        if name in urgent:
            text = reason.text if reason else "it is kept together with a test that runs"
            chosen[index] = Reason(urgent[name], text)
        elif reason is not None:
            chosen[index] = reason
    return dict(sorted(chosen.items(), key=lambda each: each[1].urgency))
