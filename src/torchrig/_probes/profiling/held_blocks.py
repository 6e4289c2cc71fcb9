"""The blocks that torch's allocators hold, for what a trace's own events do not show."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torchrig._probes import allocator, devices
from torchrig._probes.profiling.kinds import Block
from torchrig._records.traces.trace_file import DEVICE_TYPES

_CPU = DEVICE_TYPES["cpu"], -1


class Held(NamedTuple):
    """A block, on a device that is numbered as in the profiler's events."""

    device_type: int
    device_id: int
    address: int
    size: int


def _sizes_by_device() -> dict[tuple[int, int], dict[int, int]]:
    """An allocator that cannot list its blocks is left out."""
    found = {}
    with contextlib.suppress(allocator.UnprovedError):
        found[_CPU] = allocator.exact_counter().blocks()
    for index in devices.current.used():
        blocks = devices.current.blocks(index)
        if blocks is not None:
            found[DEVICE_TYPES["cuda"], index] = blocks
    return found


def addresses() -> dict[tuple[int, int], Collection[int]]:
    return dict(_sizes_by_device())


def now(known: Sequence[Block]) -> Iterator[Held]:
    """Yield them all, and each `known` one that lies elsewhere, as a mapped weight does."""
    by_device = _sizes_by_device()
    elsewhere = {each.address: each.size for each in known if each.is_on_cpu}
    by_device[_CPU] = elsewhere | by_device.get(_CPU, {})
    for device, sizes in by_device.items():
        yield from (Held(*device, address, size) for address, size in sizes.items() if size)
