"""Proving, from where each rank says it is, that none can ever go on."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

_SECONDS_IN_A_KNOWN_CALL = 0.5
_SECONDS_IN_ANY_WAIT = 2.5
_OF_ONE_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather")
_OF_NCCL = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce")


class Communicator(NamedTuple):
    """One of NCCL's, which runs its launches in order."""

    group: str
    ranks: tuple[int, ...]
    is_of_a_pair: bool = False
    """It serves the sends and receives between two ranks that are in no batch."""


class Launch(NamedTuple):
    """One call, or one batch of calls, that a rank has queued on its device."""

    communicator: Communicator
    position: int


class Collective(NamedTuple):
    """A call in a rank's flight recorder. A send or a receive is one in a group of two."""

    group: tuple[str, tuple[int, ...]]
    """Its name and its ranks. In a group of two for sends, the sender is first."""
    number: int
    name: str
    inputs: tuple[tuple[str, tuple[int, ...]], ...]
    """The dtype and the shape of each."""
    is_pending: bool
    launch: Launch | None = None
    """gloo's have none."""

    @property
    def has_peer(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def signature(self) -> object:
        """What every rank's call must have alike, or None if that is not known."""
        if self.launch is not None:
            return self._for_nccl()
        sizes = [(dtype, math.prod(shape)) for dtype, shape in self.inputs]
        return self.name, *(sizes if self.name in _OF_ONE_SIZE else ())

    def _for_nccl(self) -> tuple[str, int] | None:
        """torch has several names for each of NCCL's operations, which see only bytes."""
        name = self.name.replace("_", "").replace("barrier", "allreduce")
        operation = next((each for each in _OF_NCCL if each in name), None)
        if operation is None or "oop" in name:
            return None
        size = sum(_bits(dtype) * math.prod(shape) for dtype, shape in self.inputs)
        return operation, 0 if operation == "reducescatter" else size


def _bits(dtype: str) -> int:
    found = re.search(r"\d+", dtype)
    return int(found[0]) if found else 8


def _differ(calls: Iterable[Collective]) -> bool:
    return len({each.signature for each in calls} - {None}) > 1


class State(Enum):
    """What a rank is doing."""

    RUNNING = auto()
    FAILING = auto()  # It has just raised, or is about to abort.
    WAITING = auto()  # Asleep, in a call of gloo's that waits for other ranks.
    QUEUED = auto()  # At one instruction with launches pending. It may be waiting, or computing.
    SYNCHRONISING = auto()  # In a wait for its whole device, and so for all its launches.
    FINISHING = auto()  # In the same wait, after its test and teardown.
    JOINING = auto()  # In a first call of NCCL's, which blocks until its communicator is made.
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
    """The first pending ones, and the latest of each group."""
    has_lost_count: bool = False
    """NCCL's recorder has dropped its oldest entries, so sends are not numbered from the first."""
    joining: Communicator | None = None
    error: str = ""
    """What it has raised, if it is clearing up after that."""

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
    differing = [call for call in _by_call(ranks) if _differ(call.values())]
    return min(differing, key=lambda call: min(each.number for each in call.values()), default={})


def _is_under_way(call: dict[int, Collective]) -> bool:
    some, *_ = call.values()
    is_whole = call.keys() >= {*some.group[1]} and not _differ(call.values())
    return is_whole and any(each.is_pending for each in call.values())


class _Outlook:
    """Which of NCCL's launches could end, and which ranks could go on, if all went at its best.

    A device may take any time to reach a launch, so time proves nothing. A launch is hopeless only
    if a partner has made another call in its place, or can never come to make it.
    """

    def __init__(self, ranks: Sequence[Whereabouts]) -> None:
        self._ranks = ranks
        self._has_lost_count = any(each.has_lost_count for each in ranks)
        self._hopeless: list[dict[Launch, list[Collective]]] = []
        """By rank, the pending launches that have not yet been shown able to end."""
        for where in ranks:
            launches = defaultdict(list)
            for call in where.collectives:
                if call.is_pending and call.launch is not None:
                    launches[call.launch].append(call)
            self._hopeless.append(launches)
        self._free: set[int] = set()
        """The ranks that may yet make any call."""
        while self._advance():
            pass

    @property
    def is_stuck(self) -> bool:
        staying = {rank for rank, each in enumerate(self._ranks) if each.state is State.RETURNED}
        return any(self._hopeless) or len(self._free | staying) < len(self._ranks)

    def _advance(self) -> bool:
        has_advanced = False
        for rank, launches in enumerate(self._hopeless):
            for launch, calls in list(launches.items()):
                if all(self._can_end(rank, call) for call in calls):
                    del launches[launch]
                    has_advanced = True
            if rank not in self._free and self._can_go_on(rank):
                self._free.add(rank)
                has_advanced = True
        return has_advanced

    def _can_reach(self, rank: int, communicator: Communicator, position: float) -> bool:
        return not any(
            each.communicator == communicator and each.position < position
            for each in self._hopeless[rank]
        )

    def _can_end(self, rank: int, call: Collective) -> bool:
        if call.has_peer and self._has_lost_count:
            return True
        return all(self._can_take_part(member, call) for member in {rank, *call.group[1]})

    def _can_take_part(self, rank: int, call: Collective) -> bool:
        assert call.launch is not None
        where = self._ranks[rank]
        made = {each.number: each for each in where.collectives if each.group == call.group}
        own = made.get(call.number)
        if own is not None and own.launch is not None:
            is_reached = not own.is_pending or self._can_reach(rank, *own.launch)
            return is_reached and not _differ([own, call])
        if max(made, default=math.inf if where.has_lost_count else 0) > call.number:
            return True
        return rank in self._free and self._can_reach(rank, call.launch.communicator, math.inf)

    def _can_go_on(self, rank: int) -> bool:
        where = self._ranks[rank]
        if where.state in (State.SYNCHRONISING, State.FINISHING):
            return not self._hopeless[rank]
        if where.state is State.WAITING:
            return bool(self._free)
        if where.joining is not None:
            return all(self._can_join(member, where) for member in where.joining.ranks)
        return where.state is State.QUEUED

    def _can_join(self, rank: int, waiting: Whereabouts) -> bool:
        """Say whether a rank may come to the call that another is in, or has been there already."""
        assert waiting.joining is not None
        where = self._ranks[rank]
        if rank in self._free or where.joining == waiting.joining or self._has_lost_count:
            return True
        theirs = _counts_of_calls(where, waiting.joining)
        return bool(theirs - _counts_of_calls(waiting, waiting.joining))


def _counts_of_calls(where: Whereabouts, communicator: Communicator) -> Counter[object]:
    """Count a rank's calls that this communicator could have served, by their group."""
    counts: Counter[object] = Counter()
    for call in where.collectives:
        if call.launch is None or call.launch.communicator.group != communicator.group:
            continue
        is_between_them = call.has_peer and {*call.group[1]} == {*communicator.ranks}
        if is_between_them or not (
            communicator.is_of_a_pair or call.launch.communicator.is_of_a_pair
        ):
            counts[call.group] = max(counts[call.group], call.number)
    return counts


def is_deadlock(ranks: Sequence[Whereabouts | None]) -> bool:
    """There must be one stretch of time in which no rank moved, and some could never have."""
    known = [each for each in ranks if each and each.state not in (State.RUNNING, State.FAILING)]
    stuck = [each for each in known if each.state is not State.RETURNED]
    if len(known) < len(ranks) or not stuck:
        return False
    is_explained = not any(map(_is_under_way, _by_call(ranks))) and all(
        each.state is State.WAITING and (each.pending or each.has_peer) for each in stuck
    )
    stretch = min(each.at for each in known) - max(each.since for each in known)
    is_long = stretch >= (_SECONDS_IN_A_KNOWN_CALL if is_explained else _SECONDS_IN_ANY_WAIT)
    return is_long and _Outlook(known).is_stuck
