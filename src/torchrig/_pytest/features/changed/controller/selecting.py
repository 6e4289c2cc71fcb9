"""Which tests `--changed` runs, and in which order."""

from collections.abc import Collection, Mapping, Sequence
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


def with_their_groups(
    tests: Sequence[Placement], chosen: Mapping[int, Reason]
) -> dict[int, Reason]:
    """Tests that are kept together may count on each other, so they run as one or not at all."""
    names = clusters(tests)
    urgent: dict[object, Urgency] = {}
    for index, reason in chosen.items():
        name = names[index]
        if name is not None:
            urgent[name] = min(reason.urgency, urgent.get(name, reason.urgency))
    found = dict(chosen)
    for index, name in enumerate(names):
        if name in urgent:
            text = chosen[index].text if index in chosen else "it is kept with a test that runs"
            found[index] = Reason(urgent[name], text)
    return found


def in_order(chosen: Mapping[int, Reason], related: Collection[int]) -> dict[int, Reason]:
    """Put the most urgent first. Those that are `related` keep their order among themselves."""
    shared = min((chosen[index].urgency for index in related), default=Urgency.OTHER)
    urgent = {
        index: reason._replace(urgency=shared) if index in related else reason
        for index, reason in chosen.items()
    }
    return dict(sorted(urgent.items(), key=lambda each: (each[1].urgency, each[0])))
