"""Replaying a trace's memory events: the peak, what was alive at it, and what stayed."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from torchrig._records.traces.trace_file import DEVICE_TYPES, Args
from torchrig._records.traces.trace_spans import Context, Spans

_DEVICE_NAMES = {number: name for name, number in DEVICE_TYPES.items()}


class Allocation(msgspec.Struct, gc=False):
    device: str
    bytes: int
    module: str | None
    operator: str | None
    backward: bool
    time_s: float
    """Since the trace's first event."""


@dataclass
class Pool:
    """One device's memory in one process. It counts only what was allocated within the trace."""

    name: str
    process: int | str
    before: int
    """What the allocator held at the first event, where it says so reliably."""
    level: int = 0
    peak: int = 0
    peak_step: int = -1
    most_reserved: int = 0
    unmatched_frees: int = 0
    steps: list[tuple[float, int, Allocation]] = field(default_factory=list)
    """The trace's time, the change in bytes, and the block."""
    live: dict[int, Allocation] = field(default_factory=dict)

    def alive_at_peak(self) -> list[Allocation]:
        alive: dict[int, Allocation] = {}
        for _, change, block in self.steps[: self.peak_step + 1]:
            if change > 0:
                alive[id(block)] = block
            else:
                del alive[id(block)]
        return largest_first(list(alive.values()))


def largest_first(blocks: list[Allocation]) -> list[Allocation]:
    return sorted(blocks, key=lambda block: -block.bytes)


def _new_pool(process: int | str, args: Args) -> Pool:
    kind = _DEVICE_NAMES.get(args.device_type, f"device type {args.device_type}")
    name = args.backend or (kind if args.device_id < 0 else f"{kind}:{args.device_id}")
    # On the CPU, blocks freed between two profiles stay in PyTorch's total.
    return Pool(name, process, 0 if name == "cpu" else max(0, args.total - args.bytes))


def replay(spans: Spans) -> list[Pool]:
    """Return the pools, and add what they allocated to the spans' modules and operators."""
    pools: dict[object, Pool] = {}
    allocated: Counter[Context] = Counter()
    spans.memory.sort(key=lambda each: each[0].ts)
    for event, context in spans.memory:
        args, time = event.args, event.ts
        assert args is not None
        key = event.pid, args.backend, args.device_type, args.device_id
        if (pool := pools.get(key)) is None:
            pool = pools[key] = _new_pool(event.pid, args)
        if args.reserved > pool.most_reserved:
            pool.most_reserved = args.reserved
        if not (size := args.bytes):
            continue
        # An address that is given out again was freed unseen, on another thread.
        if (old := pool.live.pop(args.address, None)) is not None:
            pool.level -= old.bytes
            pool.steps.append((time, -old.bytes, old))
        elif size < 0:
            pool.unmatched_frees += 1
        if size > 0:
            scope, operator, backward = context
            module, since = scope and scope.name, (time - spans.start) * 1e-6
            block = pool.live[args.address] = Allocation(
                pool.name, size, module, operator, backward, since
            )
            allocated[context] += size
            pool.level += size
            if pool.level > pool.peak:
                pool.peak, pool.peak_step = pool.level, len(pool.steps)
            pool.steps.append((time, size, block))
    for (scope, operator, _), size in allocated.items():
        for name in scope.within if scope else ():
            spans.modules[name].allocated_bytes += size
        if operator is not None:
            spans.operators[operator].allocated_bytes += size
    if len({pool.process for pool in pools.values()}) > 1:
        for pool in pools.values():
            pool.name += f" in process {pool.process}"
    return list(pools.values())
