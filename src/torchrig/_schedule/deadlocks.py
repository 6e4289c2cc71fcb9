"""Proving, from where each rank says it is, that none can ever go on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

_SECONDS_IN_A_KNOWN_CALL = 0.5
_SECONDS_IN_ANY_WAIT = 2.5
_OF_ONE_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather")


class Collective(NamedTuple):
    """One entry of a rank's flight recorder."""

    group: tuple[str, tuple[int, ...]]
    """Its name and its ranks."""
    number: int
    name: str
    inputs: tuple[tuple[str, tuple[int, ...]], ...]
    """The dtype and the shape of each."""
    is_pending: bool

    @property
    def signature(self) -> object:
        """What every rank's call must have alike."""
        sizes = [(dtype, math.prod(shape)) for dtype, shape in self.inputs]
        return self.name, *(sizes if self.name in _OF_ONE_SIZE else ())


class State(Enum):
    """What a rank is doing. In the last three, only another rank can make it go on."""

    RUNNING = auto()
    FAILING = auto()  # It has just raised, or is about to abort.
    WAITING = auto()  # Asleep, in a call that waits for other ranks.
    SPINNING = auto()  # At one instruction with NCCL's work pending, which it may be polling.
    RETURNED = auto()


class Whereabouts(NamedTuple):
    """A rank's word on itself. It has been in this state and place from `since` to `at`."""

    state: State
    since: float
    at: float
    place: str = ""
    line: str = ""
    call: str = ""
    """The function of torch.distributed that it is in, with its peer if it has one."""
    has_peer: bool = False
    collectives: Sequence[Collective] = ()
    """The pending ones, and the latest of each group."""

    @property
    def pending(self) -> Collective | None:
        return next((each for each in self.collectives if each.is_pending), None)


def _by_call(ranks: Sequence[Whereabouts | None]) -> list[dict[int, Collective]]:
    calls: dict[object, dict[int, Collective]] = defaultdict(dict)
    for rank, where in enumerate(ranks):
        for each in where.collectives if where else ():
            calls[each.group, each.number][rank] = each
    return list(calls.values())


def mismatch(ranks: Sequence[Whereabouts | None]) -> dict[int, Collective]:
    """Find the first call of a group that its ranks made differently, by rank."""
    differing = [c for c in _by_call(ranks) if len({each.signature for each in c.values()}) > 1]
    return min(differing, key=lambda call: min(each.number for each in call.values()), default={})


def _is_under_way(call: dict[int, Collective]) -> bool:
    some, *_ = call.values()
    is_whole = call.keys() >= {*some.group[1]} and len({c.signature for c in call.values()}) == 1
    return is_whole and any(each.is_pending for each in call.values())


def is_deadlock(ranks: Sequence[Whereabouts | None]) -> bool:
    """There must be one stretch of time in which no rank moved, and each waited for another."""
    known = [each for each in ranks if each and each.state not in (State.RUNNING, State.FAILING)]
    stuck = [each for each in known if each.state is not State.RETURNED]
    if len(known) < len(ranks) or not stuck:
        return False
    is_under_way = any(map(_is_under_way, _by_call(ranks)))
    spins = any(each.state is State.SPINNING for each in stuck)
    if spins and is_under_way:  # A device may take any time over it.
        return False
    is_explained = not (spins or is_under_way) and all(e.pending or e.has_peer for e in stuck)
    stretch = min(each.at for each in known) - max(each.since for each in known)
    return stretch >= (_SECONDS_IN_A_KNOWN_CALL if is_explained else _SECONDS_IN_ANY_WAIT)
