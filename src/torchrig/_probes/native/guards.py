"""Filling fresh tensors with NaN, and finding writes into the guard bytes on either side."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchrig import _patches
from torchrig._probes import devices, libraries
from torchrig._probes.imports import after_import
from torchrig._probes.native import building
from torchrig._probes.native.building import UnavailableError
from torchrig._probes.profiling.compilers import hide_from_dynamo

ALL_REGIONS = (1 << 63) - 1
_MOST_DAMAGE = 16
_CPU_FUNCTIONS = {"alloc_cpu": "_ZN3c109alloc_cpuEm", "free_cpu": "_ZN3c108free_cpuEPv"}
_CUDA_FUNCTIONS = (
    "cudaMalloc",
    "cudaFree",
    "cudaGetDevice",
    "cudaSetDevice",
    "cudaGetLastError",
    "cudaDeviceSynchronize",
    "cudaStreamCreateWithFlags",
    "cudaStreamSynchronize",
    "cudaMemsetAsync",
    "cudaMemcpyAsync",
)
_COUNTS = (
    "is_on",
    "is_on_for_devices",
    "blocks_made",
    "first_new_block",
    "old_regions_filled",
    "new_regions_filled",
    "clean_is_zero",
    "leaves_room",
    "damage_count",
)
_POOLS = ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool")
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_void_p, ctypes.c_size_t)


class Damage(NamedTuple):
    """A guard that has been written to. Its distances are in bytes, from the block's edge."""

    serial: int
    address: int
    size: int
    device: int
    """-1 for the CPU."""
    is_past_the_end: int
    nearest: int
    furthest: int
    reaches_the_edge: int
    is_freed: int


class _State(ctypes.Structure):
    """`rig` in guards.c."""

    _fields_ = (
        *((name, ctypes.c_long) for name in _COUNTS),
        ("damage", ctypes.c_long * len(Damage._fields) * _MOST_DAMAGE),
        *((name, ctypes.c_void_p) for name in ("on_allocation", *_CPU_FUNCTIONS, *_CUDA_FUNCTIONS)),
    )


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


class Guards:
    """This process's allocators, once torch has been imported. Make it with `guards`."""

    def __init__(self) -> None:
        self._path = str(building.library("guards"))
        try:
            self._library = ctypes.CDLL(self._path)
        except OSError as error:
            raise UnavailableError(f"its library cannot be loaded: {error}") from None
        self._state = _State.in_dll(self._library, "rig")
        self._has_cuda = False
        self._pools_in_use = 0
        self._callbacks: list[Any] = []
        """A thread may still be inside one that has been taken away."""
        self.trouble: str | None = None
        """Why tensors are not guarded, though they should be."""
        after_import("torch", self._attach)

    def _attach(self) -> None:
        torch = sys.modules["torch"]
        try:
            c10 = libraries.if_loaded("libc10.so")
            for field, symbol in _CPU_FUNCTIONS.items():
                setattr(self._state, field, _address_of(c10[symbol]))
            if torch.version.cuda:
                self._attach_cuda(torch)
        except (OSError, AttributeError) as error:
            self.trouble = f"this torch's allocator cannot be reached: {error}"
            return
        ctypes.CDLL(self._path, mode=ctypes.RTLD_GLOBAL)
        self._library.torchrig_redirect()
        was_on = bool(self._state.is_on)
        self._state.is_on = True
        made = self.blocks_made
        torch.UntypedStorage(1, device="cpu")
        if self.blocks_made == made:
            self.trouble = "this torch does not allocate through c10's exported functions"
        self.switch(is_on=was_on)

    def _attach_cuda(self, torch: Any) -> None:
        everywhere = ctypes.CDLL(None)
        c10 = libraries.if_loaded("libc10_cuda.so")
        for name in _CUDA_FUNCTIONS:  # In the loader's own order.
            setattr(self._state, name, _address_of(getattr(everywhere, name, None) or c10[name]))
        self._has_cuda = True
        graph = torch.cuda.CUDAGraph
        _patches.CAPTURE_OF_A_GRAPH.put(
            graph,
            capture_begin=self._entering_a_pool(graph.capture_begin),
            capture_end=self._leaving_a_pool(graph.capture_end),
        )
        enter, leave = (getattr(torch._C, name) for name in _POOLS)
        wrapped = self._entering_a_pool(enter), self._leaving_a_pool(leave)
        for owner in (torch._C, torch.cuda.memory):
            _patches.MEMORY_POOL.put(owner, **dict(zip(_POOLS, wrapped, strict=True)))

    def _count_pools(self, change: int) -> None:
        self._pools_in_use = max(0, self._pools_in_use + change)
        self.switch(is_on=bool(self._state.is_on))

    def _entering_a_pool(self, function: Any) -> Any:
        """A graph or a pool needs torch's cache, and so its tensors go unguarded."""

        @functools.wraps(function)
        def enter(*args: object, **kwargs: object) -> object:
            self._count_pools(1)
            try:
                return function(*args, **kwargs)
            except BaseException:
                self._count_pools(-1)
                raise

        return enter

    def _leaving_a_pool(self, function: Any) -> Any:
        @functools.wraps(function)
        def leave(*args: object, **kwargs: object) -> object:
            try:
                return function(*args, **kwargs)
            finally:
                self._count_pools(-1)

        return leave

    def switch(self, *, is_on: bool) -> None:
        """Say whether the blocks that are made from now on are filled and guarded."""
        self._state.is_on = is_on
        on_devices = is_on and self._has_cuda and not self._pools_in_use
        if on_devices != self._state.is_on_for_devices:
            self._state.is_on_for_devices = False  # The cache's own segments get no guards.
            can_be_guarded = devices.current.set_caching(is_on=not on_devices)
            self._state.is_on_for_devices = on_devices and can_be_guarded

    @property
    def why_devices_are_unguarded(self) -> str | None:
        """Speak only if some have been used."""
        if not (self._state.is_on and devices.current.used()) or self._pools_in_use:
            return None
        if self._state.is_on_for_devices and devices.current.has_its_usual_allocator():
            return None
        return "GPU tensors are guarded only under CUDA, with torch's native allocator"

    @property
    def blocks_made(self) -> int:
        return int(self._state.blocks_made)

    def fill_only(self, old_regions: int, new_regions: int, *, zeroes_the_rest: bool) -> None:
        """Fill the first so many regions of the blocks that exist, and of those to come.

        Each block has two regions: its body, and then its guards.
        """
        state = self._state
        state.first_new_block = state.blocks_made
        state.old_regions_filled = old_regions
        state.new_regions_filled = new_regions
        state.clean_is_zero = zeroes_the_rest
        self._library.torchrig_clean_old_blocks()

    def leave_room(self) -> None:
        """From now on, a CPU block can be overrun by its own size without harm to the heap."""
        self._state.leaves_room = True

    def take_damage(self, size: int = 0, *, waits_for_devices: bool = True) -> list[Damage]:
        """Check the live blocks of a size, or all. Return what they and the freed ones show."""
        state = self._state
        on_devices = self._has_cuda and waits_for_devices and not self._pools_in_use
        self._library.torchrig_check(ctypes.c_size_t(size), on_devices)
        found = [Damage(*each) for each in state.damage[: state.damage_count]]
        state.damage_count = 0
        return found

    @contextlib.contextmanager
    def hearing(self, on_allocation: Callable[[int, int, int], None]) -> Iterator[None]:
        """Tell of each block's serial number, address and size, on the thread that makes it."""
        hide_from_dynamo(on_allocation, with_callees=True)
        self._callbacks.append(callback := _Callback(on_allocation))
        before = self._state.on_allocation
        self._state.on_allocation = _address_of(callback)
        try:
            yield
        finally:
            self._state.on_allocation = before


guards = functools.cache(Guards)
