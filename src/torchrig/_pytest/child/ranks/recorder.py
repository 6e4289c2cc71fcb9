"""Reading torch's flight recorder, which lists the collectives that this rank has called."""

import contextlib
import pickle
import sys
from typing import Any

from torchrig._schedule.deadlocks import Collective

_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")
_KEPT_OF_A_GROUP = 8
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def count_groups() -> int:
    """Those that have been made, or begun."""
    return int(_world().group_count) if _world() else 0


def shortest_timeout() -> float:
    """The seconds after which a call in one of this rank's groups gives up by itself."""
    seconds = [float("inf")]
    for group in list(_world().pg_map) if _world() else ():
        for device in group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):
                seconds.append(group._get_backend(device).options._timeout.total_seconds())
    return min(seconds)


def read() -> tuple[list[Collective], bool]:
    """Return those around each group's first pending one, and whether any of NCCL's is pending."""
    world = _world()
    if world is None:
        return [], False
    core = sys.modules["torch"]._C._distributed_c10d
    groups: dict[str, list[Collective]] = {}
    members = {
        name: (*world.pg_group_ranks.get(g, ()),) for g, name in list(world.pg_names.items())
    }
    is_on_device = False
    for dump in filter(None, (getattr(core, name, None) for name in _DUMPS)):
        for entry in pickle.loads(dump(True, False, False)).get("entries", ()):
            backend, _, name = entry["profiling_name"].partition(":")
            is_pending = not entry["retired"] and entry["state"] != "completed"
            is_on_device |= is_pending and backend == "nccl"
            if not entry["is_p2p"]:
                dtypes = (_DTYPES.get(each, each.lower()) for each in entry["input_dtypes"])
                inputs = tuple(zip(dtypes, map(tuple, entry["input_sizes"]), strict=False))
                group = entry["process_group"][0]
                facts = (group, members.get(group, ())), entry["collective_seq_id"], name, inputs
                groups.setdefault(group, []).append(Collective(*facts, is_pending))
    kept = []
    for calls in groups.values():
        first = next((n for n, call in enumerate(calls) if call.is_pending), len(calls))
        kept += calls[max(0, first - _KEPT_OF_A_GROUP) : first + _KEPT_OF_A_GROUP]
    return kept, is_on_device
