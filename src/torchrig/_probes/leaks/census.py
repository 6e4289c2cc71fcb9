"""The tensor memory that is alive now, by the allocators' counts and by a scan of objects.

Each sees what the other cannot: the allocators miss storage from NumPy or shared memory, and
the scan misses tensors that only C++ holds.
"""

import contextlib
import functools
import gc
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchrig._probes import devices
from torchrig._probes.allocator import ExactCounter, UnprovedError, exact_counter
from torchrig._probes.profiling import reported
from torchrig._probes.profiling.profiler import Listener, ProfilerError
from torchrig._records.leaks import EVERYWHERE, Place, outside_allocator

Address = tuple[str, int]
_MOST_COLLECTIONS = 10
_slices: "weakref.WeakKeyDictionary[Any, tuple[int, int]]" = weakref.WeakKeyDictionary()
"""Storages that lie inside another, each with the address and size of that one."""
_DISPLACED = "it runs a profiler, and this torch needs one to count memory"
CAN_WEIGH_PROCESS = sys.platform == "linux"
_ONLY_TENSORS = "memory outside tensors is not checked, since that needs Linux"
_NO_STATISTICS = (
    "the CUDA allocator keeps no statistics, so a GPU tensor that only C++ holds is not seen "
    "until the allocator asks the driver for more"
)


@dataclass(frozen=True, slots=True)
class Block:
    """One piece of tensor memory."""

    size: int
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    storage: "weakref.ref[Any] | None" = None

    @property
    def is_alive(self) -> bool:
        """Say whether its storage is known to exist still."""
        return self.storage is not None and self.storage() is not None


class EventCounter:
    """Counts the blocks allocated on this thread, from each reading until `pause`."""

    def __init__(self, why: str) -> None:
        self.caveat = (
            f"{why}, so CPU memory is counted from the profiler's events. They miss what other "
            "threads allocate in C++, and take what other threads free for kept"
        )
        self._listener: Listener | None = None
        self._blocks: dict[int, int] = {}

    def _catch_up(self, listener: Listener) -> None:
        for stretch in listener.take():
            for address, size in stretch.cpu_memory:
                if size > 0:
                    self._blocks[address] = size
                else:
                    self._blocks.pop(address, None)

    def pause(self) -> None:
        listener = self._listener
        if listener is not None:
            self._listener = None
            listener.stop()
            self._catch_up(listener)

    def blocks(self) -> dict[int, int]:
        try:
            if self._listener is None:
                self._listener = Listener(memory=True, yields=True)
                self._listener.start()
            else:
                self._catch_up(self._listener)
        except ProfilerError as error:
            self._listener = None
            raise UnprovedError(_DISPLACED) from error
        if self._listener.lost is not None:
            self.pause()
            raise UnprovedError(_DISPLACED)
        return dict(self._blocks)

    def bytes(self) -> int:
        return sum(self.blocks().values())


@functools.cache
def cpu_counter() -> ExactCounter | EventCounter:
    """Start counting. The sooner after `import torch`, the fewer blocks are missed."""
    try:
        return exact_counter()
    except UnprovedError as error:
        return EventCounter(str(error))


def collect_garbage() -> None:
    """Freeing one cycle can release another through C++, so repeat until nothing goes."""
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Look at tensors without running the code of subclasses and modes."""
    core = sys.modules["torch"]._C
    with core.DisableTorchFunction(), core._DisableTorchDispatch(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def tensor_types() -> set[type]:
    """Matching exact types is quick, and unlike isinstance wakes no lazy proxy."""
    torch = sys.modules["torch"]
    found: set[type] = set()
    pending = [torch.Tensor, torch.UntypedStorage]
    while pending:
        found.add(kind := pending.pop())
        pending += type.__subclasses__(kind)
    return found


def memory_of(value: Any) -> Iterator[tuple[Address, Block]]:
    """Yield the blocks under a tensor or storage. Call it `unobserved`."""
    torch = sys.modules["torch"]
    is_tensor = issubclass(type(value), torch.Tensor)
    # Fake, wrapper and functorch tensors raise: they have no memory to be seen here.
    with contextlib.suppress(Exception):
        parts = [value]
        if is_tensor and value.is_mkldnn:  # It has no storage, and detach() shares its memory.
            size = torch.ops.mkldnn._nbytes(value)
            dtype = str(value.dtype).removeprefix("torch.")
            block = Block(size, tuple(value.shape), dtype, weakref.ref(value))
            parts = []
            yield ("cpu", torch.ops.mkldnn.data_ptr(value)), block
        elif is_tensor and value.layout == torch.sparse_coo:
            parts = [value._values(), value._indices()]
        elif is_tensor and value.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [value.values(), value.crow_indices(), value.col_indices()]
        elif is_tensor and value.layout in (torch.sparse_csc, torch.sparse_bsc):
            parts = [value.values(), value.ccol_indices(), value.row_indices()]
        for part in parts:
            storage = torch._C.TensorBase.untyped_storage(part) if is_tensor else part
            if storage.device.type == "meta" or not storage.nbytes() or not storage.data_ptr():
                continue
            block = Block(storage.nbytes(), storage=weakref.ref(storage))
            if is_tensor and not part.is_nested:
                dtype = str(part.dtype).removeprefix("torch.")
                block = replace(block, shape=tuple(part.shape), dtype=dtype)
            start, size = _slices.get(storage, (storage.data_ptr(), block.size))
            yield (str(storage.device), start), replace(block, size=size)


def gradient(tensor: Any) -> Any:
    with contextlib.suppress(Exception):
        return sys.modules["torch"]._C.TensorBase.grad.__get__(tensor)


def scan(objects: Iterable[object], places: Collection[Place]) -> dict[Address, Block]:
    blocks: dict[Address, Block] = {}
    if "torch" not in sys.modules:
        return blocks
    kinds = tensor_types()
    found = [each for each in objects if type(each) in kinds]
    if found:
        with unobserved():
            found += [grad for grad in map(gradient, found) if grad is not None]
            for value in found:
                for address, block in memory_of(value):
                    known = blocks.get(address)
                    place = "cpu" if address[0] == "cpu" else "devices"
                    if place in places and (known is None or known.shape is None):
                        blocks[address] = block
    return _without_slices(blocks)


def _without_slices(blocks: dict[Address, Block]) -> dict[Address, Block]:
    """Count once the storages that lie inside another, as a mapped file's do."""
    whole = None
    for address in sorted(blocks):
        block = blocks[address]
        if (
            whole
            and whole[0] == address[0]
            and address[1] + block.size <= whole[1] + blocks[whole].size
        ):
            if block.storage is not None and (storage := block.storage()) is not None:
                _slices[storage] = whole[1], blocks[whole].size
            del blocks[address]
        else:
            whole = address
    return blocks


def _settled_devices(places: Collection[Place]) -> dict[str, int]:
    used = devices.in_use() if "devices" in places else {}
    for index in used.values():
        devices.current.settle(index)
    return used


def _counts_cpu(places: Collection[Place]) -> bool:
    return "cpu" in places and "torch" in sys.modules


def counts(places: Collection[Place]) -> Counter[str]:
    """Read the allocators' totals, which costs next to nothing."""
    totals: Counter[str] = Counter()
    if _counts_cpu(places):
        totals["cpu"] = cpu_counter().bytes()
    for name, index in _settled_devices(places).items():
        totals[name] = devices.current.requested(index)
        totals[outside_allocator(name)] = _bytes_outside_allocator(index)
    if "devices" in places:
        totals.update(reported.bytes_by_backend())
    return totals


def _bytes_outside_allocator(index: int) -> int:
    """This counts other processes too, where the driver does not tell them apart."""
    device = devices.current
    own = device.own_bytes(index)
    return (device.taken_and_total(index)[0] if own is None else own) - device.reserved(index)


def caveat(places: Collection[Place] = EVERYWHERE) -> str | None:
    is_blind = "devices" in places and devices.in_use() and not devices.current.has_statistics()
    caveats = [_counts_cpu(places) and cpu_counter().caveat, is_blind and _NO_STATISTICS]
    return "; ".join(each for each in caveats if isinstance(each, str)) or None


def caveat_for_tests(places: Collection[Place] = EVERYWHERE) -> str | None:
    """A test's check, unlike a block's, is also of the memory outside tensors."""
    is_partial = "cpu" in places and not CAN_WEIGH_PROCESS
    return "; ".join(filter(None, [caveat(places), _ONLY_TENSORS * is_partial])) or None


def pause() -> None:
    if "torch" in sys.modules and isinstance(counter := cpu_counter(), EventCounter):
        counter.pause()  # The exact count disturbs nothing, and would lose count.


class Census:
    """Every live block. It holds no tensor, and the scan sees no frozen object."""

    def __init__(self, places: Collection[Place], known: Mapping[Address, Block] = {}) -> None:
        """`known` is an earlier scan, of objects that may be frozen and older than the count."""
        collect_garbage()
        self.blocks = {address: block for address, block in known.items() if block.is_alive}
        self.driver: Counter[str] = Counter()
        if _counts_cpu(places):
            self._add("cpu", cpu_counter().blocks())
        unlisted: Counter[str] = Counter()
        for name, index in _settled_devices(places).items():
            self.driver[outside_allocator(name)] = _bytes_outside_allocator(index)
            blocks = devices.current.blocks(index)
            if blocks is None:
                unlisted[name] = devices.current.requested(index)
            else:
                self._add(name, blocks)
        if "devices" in places:
            self.blocks |= {address: Block(size) for address, size in reported.blocks().items()}
        for address, block in scan(gc.get_objects(), places).items():
            # A storage may be part of a block, and the allocator's figure is the one to compare.
            self.blocks[address] = replace(block, size=self.blocks.get(address, block).size)
        for (device, _), block in self.blocks.items() if unlisted else ():
            unlisted[device] -= block.size
        self.unlisted = +unlisted
        """The bytes of an allocator that lists no blocks, beyond those that the scan found."""

    def _add(self, device: str, sizes: dict[int, int]) -> None:
        for address, size in sizes.items():
            self.blocks[device, address] = replace(
                self.blocks.get((device, address), Block(0)), size=size
            )

    def totals(self) -> Counter[str]:
        totals = self.driver.copy()
        totals.update(self.unlisted)
        for (device, _), block in self.blocks.items():
            totals[device] += block.size
        return totals

    def block_counts(self) -> Counter[str]:
        return Counter(device for device, _ in self.blocks)

    def survivors(self, blocks: dict[Address, Block]) -> dict[Address, Block]:
        """Return those of an earlier census's blocks that are still alive in this one."""
        return {
            address: block
            for address, block in blocks.items()
            if address in self.blocks
            and self.blocks[address].size == block.size
            and (block.storage is None or block.is_alive)  # Addresses are reused.
        }

    def newer_than(self, earlier: "Census") -> dict[Address, Block]:
        old = self.survivors(earlier.blocks)
        return {address: block for address, block in self.blocks.items() if address not in old}
