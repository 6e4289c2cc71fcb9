"""Replaying a trace's memory events: the peak, what was alive at it, and what stayed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal, get_args

import msgspec

from torchrig._records.traces.trace_file import DEVICE_TYPES, KINDS, Args, Event
from torchrig._records.traces.trace_spans import Phase, Scope, Spans

_DEVICE_NAMES = {number: name for name, number in DEVICE_TYPES.items()}
Kind = Literal["parameter", "gradient", "optimizer", "activation", "input", "other"]
_KINDS: dict[str, Kind] = {name: name for name in get_args(Kind)}
_OUTLASTING: dict[Phase, Kind] = {"backward": "gradient", "optimizer": "optimizer"}
_ADDS_TO_A_GRADIENT = "torch::autograd::AccumulateGrad"
_ROUNDING = 512
"""The bytes to which CUDA's allocator rounds a block up."""


class Allocation(msgspec.Struct, gc=False):
    device: str
    bytes: int
    module: str | None
    operator: str | None
    backward: bool
    time_s: float
    """Since the trace's first event."""
    line: str | None = None
    kind: Kind = "other"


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


class _Kinds:
    """A block's kind comes from its phase and its life, unless the trace has a mark for it."""

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._pending: dict[int, tuple[Allocation, float, Kind]] = {}
        """Blocks that will be of this kind if they outlast that time."""
        self._has_gradient_marks = False
        self._passing: list[Allocation] = []
        """What a backward pass both made and freed."""
        self._sizes_in_forward: set[int] = set()
        self.sizes_of_parameters: set[int] = set()

    def allocated(
        self, block: Allocation, process: int | str, time: float, own: Phase | None
    ) -> None:
        around = self._spans.phase_at(process, time)
        if around is None:
            return
        phase = own or around.phase
        if phase != "optimizer":
            block.kind = "activation"
        if phase in _OUTLASTING:
            self._pending[id(block)] = block, around.end, _OUTLASTING[phase]
        else:
            self._sizes_in_forward.add(block.bytes)

    def freed(self, block: Allocation, time: float, operator: str | None) -> None:
        pending = self._pending.pop(id(block), None)
        if pending is None:
            return
        _, end, kind = pending
        if time > end or (kind == "gradient" and operator == _ADDS_TO_A_GRADIENT):
            block.kind = kind
        elif kind == "gradient":
            self._passing.append(block)

    def mark(self, block: Allocation, name: str, module: str | None) -> None:
        kind = _KINDS.get(name, "other")
        if kind != "input" or block.module is None:
            self._pending.pop(id(block), None)
            self._has_gradient_marks |= kind == "gradient"
            block.kind = kind
            block.module = block.module or module

    def finish(self) -> None:
        """A workspace that a library makes in the first backward pass stays for good too."""
        for block, _, kind in self._pending.values():
            block.kind = "other" if kind == "gradient" and self._has_gradient_marks else kind
        # A weight that is used twice has a gradient for each use, and autograd adds those up.
        sizes = set(map(_rounded, self.sizes_of_parameters))
        sizes.difference_update(map(_rounded, self._sizes_in_forward))
        for block in self._passing:
            if _rounded(block.bytes) in sizes and block.bytes > _ROUNDING:
                block.kind = "gradient"


def _rounded(size: int) -> int:
    return -(-size // _ROUNDING)


class _MappedFiles:
    """A checkpoint that is mapped is one block, with many tensors inside it."""

    def __init__(self) -> None:
        self._files: list[tuple[Pool, int, Allocation]] = []
        self._parts: dict[int, dict[int, Allocation]] = defaultdict(dict)

    def add(self, pool: Pool, address: int, block: Allocation) -> None:
        self._files = [each for each in self._files if each[0].live.get(each[1]) is each[2]]
        self._files.append((pool, address, block))

    def part_at(self, process: int | str, address: int, size: int) -> Allocation | None:
        for pool, start, file in self._files:
            is_inside = start <= address and address + size <= start + file.bytes
            if is_inside and pool.process == process and pool.live.get(start) is file:
                parts = self._parts[id(file)]
                return parts.setdefault(address, msgspec.structs.replace(file, bytes=size))
        return None

    def split(self, pool: Pool) -> None:
        """Put each file's tensors, and then what is left of it, in the place of its one block."""
        if not self._parts:
            return
        steps: list[tuple[float, int, Allocation]] = []
        peak_step = pool.peak_step
        for number, (time, change, block) in enumerate(pool.steps):
            parts = self._parts.get(id(block), {})
            if change > 0:
                block.bytes -= sum(each.bytes for each in parts.values())
            sign = 1 if change > 0 else -1
            steps += [(time, sign * b.bytes, b) for b in (*parts.values(), block) if b.bytes > 0]
            if number == peak_step:
                pool.peak_step = len(steps) - 1
        pool.steps = steps
        for address, block in list(pool.live.items()):
            if id(block) in self._parts:
                del pool.live[address]
                pool.live |= self._parts[id(block)]
                if block.bytes > 0:
                    pool.live[~address] = block  # A tensor may begin at the file's own address.


def _apply_marks(event: Event, pools: Iterable[Pool], kinds: _Kinds, files: _MappedFiles) -> None:
    assert event.args is not None
    own = [pool for pool in pools if pool.process == event.pid]
    for (address, kind, owner), size in zip_longest(event.args.blocks, event.args.sizes):
        if kind == "parameter" and size:
            kinds.sizes_of_parameters.add(size)
        part = files.part_at(event.pid, address, size) if size else None
        whole = [pool.live[address] for pool in own if address in pool.live]
        for block in whole if part is None else [part]:
            kinds.mark(block, kind, owner)


def replay(spans: Spans) -> list[Pool]:
    """Return the pools, and add what they allocated to the spans' modules and operators."""
    pools: dict[object, Pool] = {}
    allocated: Counter[tuple[Scope | None, str | None]] = Counter()
    kinds = _Kinds(spans)
    files = _MappedFiles()
    spans.memory.sort(key=lambda each: each[0].ts)
    for event, context in spans.memory:
        args = event.args
        time = event.ts
        assert args is not None
        if event.name == KINDS:
            _apply_marks(event, pools.values(), kinds, files)
            continue
        key = event.pid, args.backend, args.device_type, args.device_id
        pool = pools.get(key)
        if pool is None:
            pool = pools[key] = _new_pool(event.pid, args)
        if args.reserved > pool.most_reserved:
            pool.most_reserved = args.reserved
        size = args.bytes
        if not size:
            continue
        # An address that is given out again was freed unseen, on another thread.
        old = pool.live.pop(args.address, None)
        if old is not None:
            pool.level -= old.bytes
            pool.steps.append((time, -old.bytes, old))
            kinds.freed(old, time, context.operator)
        elif size < 0:
            pool.unmatched_frees += 1
        if size > 0:
            scope, operator, backward, phase, _ = context
            module = scope and scope.name
            since = (time - spans.start) * 1e-6
            block = pool.live[args.address] = Allocation(
                pool.name, size, module, operator, backward, since, spans.line_of(time, context)
            )
            kinds.allocated(block, event.pid, time, phase)
            if pool.name == "cpu" and args.reserved:  # The CPU reserves nothing else.
                files.add(pool, args.address, block)
            allocated[scope, operator] += size
            pool.level += size
            if pool.level > pool.peak:
                pool.peak, pool.peak_step = pool.level, len(pool.steps)
            pool.steps.append((time, size, block))
    kinds.finish()
    for pool in pools.values():
        files.split(pool)
    for (scope, operator), size in allocated.items():
        for name in scope.within if scope else ():
            spans.modules[name].allocated_bytes += size
        if operator is not None:
            spans.operators[operator].allocated_bytes += size
    if len({pool.process for pool in pools.values()}) > 1:
        for pool in pools.values():
            pool.name += f" in process {pool.process}"
    return list(pools.values())
