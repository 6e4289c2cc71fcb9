"""Telling from a rank's stack that it is in a wait which involves NCCL."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torchrig._probes.devices import cuda
from torchrig._probes.frames import module_of
from torchrig._pytest.child.ranks import recorder
from torchrig._schedule.deadlocks import Collective, Communicator

C10D = "torch.distributed.distributed_c10d"
_WAIT_FOR_A_WHOLE_DEVICE = ("torch.cuda", "torch.accelerator", cuda.__name__)
_PEERS = {"isend": "group_dst", "irecv": "group_src"}
_FIRST_CALL_OF_DDP = "_verify_param_shape_across_processes"
_TAKE_THEIR_OWN_TIME = ("destroy_process_group", "_abort_process_group", "_coalescing_manager")


def is_synchronising(frame: FrameType) -> bool:
    return frame.f_code.co_name == "synchronize" and module_of(frame) in _WAIT_FOR_A_WHOLE_DEVICE


def may_be_busy_in_nccl(frame: FrameType) -> bool:
    """Say whether it may sleep for seconds with no need of other ranks.

    NCCL does as it makes or ends a communicator, and a collective of objects waits for its device.
    """
    if module_of(frame) != C10D or not (recorder.uses_nccl() or _has_device(frame)):
        return False
    name = frame.f_code.co_name
    return name in _TAKE_THEIR_OWN_TIME or "object" in name or _has_device(frame)


def _has_device(frame: FrameType) -> bool:
    """A group that is given a device makes its communicator at once."""
    return frame.f_locals.get("device_id") is not None


def _has_cuda_tensor(values: Sequence[object]) -> bool:
    tensor = sys.modules["torch"].Tensor
    items = (item for each in values for item in (each if type(each) is list else [each]))
    return any(isinstance(item, tensor) and item.is_cuda for item in items)


def group_of_call(frame: FrameType) -> Any:
    """Return the group of the collective, send or receive that this is, if NCCL serves it."""
    name = frame.f_code.co_name
    world = recorder.world()
    if name == _FIRST_CALL_OF_DDP:
        group = frame.f_locals["process_group"]
    elif module_of(frame) == C10D and (name in _PEERS or "async_op" in frame.f_code.co_varnames):
        group = frame.f_locals.get("group") or world.default_pg
    else:
        return None
    backends = world.pg_backend_config.get(group, "")
    is_on_device = "cpu:" not in backends or _has_cuda_tensor(list(frame.f_locals.values()))
    return group if "nccl" in backends and is_on_device else None


def communicator_of_call(
    frame: FrameType, group: Any, calls: Sequence[Collective]
) -> Communicator | None:
    """Return the one that this call must first make, for which each of its ranks must come."""
    if group.bound_device_id:  # It was made with the group.
        return None
    ranks = recorder.members_by_group()[group.group_name]
    earlier = [
        (call, call.launch.communicator)
        for call in calls
        if call.launch and call.launch.communicator.group == group.group_name
    ]
    variable = _PEERS.get(frame.f_code.co_name)
    if variable is None or group in recorder.world().pg_coalesce_state:
        is_made = any(not communicator.is_of_a_pair for _, communicator in earlier)
        return None if is_made else Communicator(group.group_name, ranks)
    peer = frame.f_locals.get(variable)
    if peer is None:
        return None
    pair = tuple(sorted((ranks[group.rank()], ranks[peer])))
    is_made = any(call.has_peer and {*call.group[1]} == {*pair} for call, _ in earlier)
    return None if is_made else Communicator(group.group_name, pair, is_of_a_pair=True)
