"""Reading torch's flight recorders, which list the collectives that this rank has called."""

import contextlib
import pickle
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchrig._probes.devices import cuda_graphs
from torchrig._schedule.deadlocks import Collective, Communicator, Launch

_Entry = dict[str, Any]
_TRANSFER = re.compile(r"nccl:(send|recv) (\d+)(?:->|<-)(\d+)")
_NAMES = {"all_reduce_barrier": "barrier"}
_KEPT_OF_A_GROUP = 8
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


def world() -> Any:
    """Return torch's register of this rank's groups, once it has been imported."""
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def count_groups() -> int:
    """Those that have been made, or begun."""
    return int(world().group_count) if world() else 0


def shortest_timeout() -> float:
    """The seconds after which a call in one of this rank's groups gives up by itself."""
    seconds = [float("inf")]
    for group in list(world().pg_map) if world() else ():
        for device in group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):
                seconds.append(group._get_backend(device).options._timeout.total_seconds())
    return min(seconds)


class Calls(NamedTuple):
    """What the recorders show. The fields are those of `Whereabouts`."""

    collectives: list[Collective]
    has_lost_count: bool = False


def members_by_group() -> dict[str, tuple[int, ...]]:
    names = list(world().pg_names.items()) if world() else []
    return {name: tuple(world().pg_group_ranks.get(group, ())) for group, name in names}


def uses_nccl() -> bool:
    backends = list(world().pg_backend_config.values()) if world() else []
    return any("nccl" in each for each in backends)


def can_read_nccl() -> bool:
    """A graph's replays are not recorded, and what is recorded in its capture never ends."""
    return not cuda_graphs.any_was_made()


def _entries(dump: str, *, with_stacks: bool = False) -> list[_Entry]:
    function = getattr(sys.modules["torch"]._C._distributed_c10d, dump, None)
    if function is None:
        return []
    return list(pickle.loads(function(True, with_stacks, False)).get("entries", ()))


def _entries_of_nccl(*, with_stacks: bool = False) -> list[_Entry]:
    """A dump asks after each entry's event, which would break a capture that is under way."""
    if not uses_nccl():
        return []
    with cuda_graphs.holding_new_ones():
        return _entries("_dump_nccl_trace", with_stacks=with_stacks) if can_read_nccl() else []


def _is_pending(entry: _Entry) -> bool:
    return not entry["retired"] and entry["state"] != "completed"


def _name(entry: _Entry) -> str:
    name = entry["profiling_name"].partition(":")[2]
    return str(_NAMES.get(name, name))


def _inputs(entries: Sequence[_Entry]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple(
        (_DTYPES.get(dtype, dtype.lower()), tuple(shape))
        for entry in entries
        for dtype, shape in zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    )


def _calls_of_gloo(members: dict[str, tuple[int, ...]]) -> Iterator[Collective]:
    for entry in _entries("_dump_fr_trace"):
        if not entry["is_p2p"]:
            name = entry["process_group"][0]
            yield Collective(
                group=(name, members.get(name, ())),
                number=entry["collective_seq_id"],
                name=_name(entry),
                inputs=_inputs([entry]),
                is_pending=_is_pending(entry),
            )


def _launches(entries: Sequence[_Entry]) -> list[list[_Entry]]:
    """Gather the parts of each batch. Only the entry that closes a batch is ever seen to end."""
    newest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}  # Names are reused.
    launches: dict[object, list[_Entry]] = defaultdict(list)
    for entry in entries:
        if entry["pg_id"] == newest[entry["process_group"][0]]:
            launches[entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]].append(entry)
    return list(launches.values())


def _transfer(entry: _Entry, ranks: tuple[int, ...]) -> tuple[str, tuple[int, ...]] | None:
    """Return "send" or "recv", with the sender and the receiver."""
    found = _TRANSFER.match(entry["profiling_name"])
    if found is None:
        return None
    own_and_peer = ranks[int(found[2])], ranks[int(found[3])]
    return found[1], own_and_peer if found[1] == "send" else own_and_peer[::-1]


def _calls_of_nccl(
    entries: Sequence[_Entry], members: dict[str, tuple[int, ...]]
) -> Iterator[Collective]:
    transfers_so_far: Counter[object] = Counter()
    for parts in _launches(entries):
        first = parts[0]
        group = first["process_group"][0]
        ranks = members.get(group)
        if ranks is None:
            continue
        is_pending = _is_pending(parts[-1])
        launch = Launch(Communicator(group, ranks), first["record_id"])
        if not first["is_p2p"]:
            whole = f"nccl {group}", ranks
            number = first["collective_seq_id"]
            yield Collective(whole, number, _name(first), _inputs(parts), is_pending, launch)
        for part in parts:
            transfer = _transfer(part, ranks)
            if transfer is None:
                continue
            name, ends = transfer
            if len(parts) == 1:
                pair = Communicator(group, tuple(sorted(ends)), is_of_a_pair=True)
                launch = launch._replace(communicator=pair)
            route = f"nccl {group} from {ends[0]}", ends
            transfers_so_far[route, name] += 1
            number = transfers_so_far[route, name]
            yield Collective(route, number, name, _inputs([part]), is_pending, launch)


def read() -> Calls:
    """Return the calls around each group's first pending one, and its last."""
    if world() is None:
        return Calls([])
    members = members_by_group()
    of_nccl = _entries_of_nccl()
    every = [*_calls_of_gloo(members), *_calls_of_nccl(of_nccl, members)]
    groups: dict[object, list[int]] = defaultdict(list)
    for position, call in enumerate(every):
        groups[call.group].append(position)
    kept: set[int] = set()
    for positions in groups.values():
        pending = (place for place, each in enumerate(positions) if every[each].is_pending)
        first = next(pending, len(positions))
        kept.update(positions[max(0, first - _KEPT_OF_A_GROUP) : first + _KEPT_OF_A_GROUP])
        kept.add(positions[-1])
    has_lost_count = bool(of_nccl) and of_nccl[0]["record_id"] > 0
    return Calls([every[position] for position in sorted(kept)], has_lost_count)


def may_have_queued_work() -> bool:
    """Say whether a wait for the device could be a wait for other ranks."""
    if not uses_nccl():
        return False
    return not can_read_nccl() or any(_is_pending(p[-1]) for p in _launches(_entries_of_nccl()))


def callers_of_queued_work() -> list[tuple[str, int, str]]:
    """Return the stack that made the first pending launch, as files, lines and functions."""
    for parts in _launches(_entries_of_nccl(with_stacks=True)):
        if _is_pending(parts[-1]):
            return [(each["filename"], each["line"], each["name"]) for each in parts[0]["frames"]]
    return []
