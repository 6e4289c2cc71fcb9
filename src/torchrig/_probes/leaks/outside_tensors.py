"""The memory that a process keeps outside tensors: from `malloc`, `mmap` or Python's objects."""

import contextlib
import ctypes
import functools
import gc
import mmap
import sys
import tracemalloc
from collections.abc import Callable
from os import O_RDONLY, close, read  # Bound now, since tests mock modules.
from os import open as open_descriptor
from time import monotonic
from typing import Any

from torchrig._probes import devices, libraries
from torchrig._probes.installed import is_installed, short_path
from torchrig._probes.leaks.census import CAN_WEIGH_PROCESS, Census
from torchrig._probes.leaks.growth import FEWEST_RUNS, MOST_RUNS
from torchrig._records.leaks import OUTSIDE_TENSORS, Kept

LEAST_BYTES = 950_000
"""A megabyte, less what else may have been freed meanwhile."""
_SECONDS_FOR_EXTRA_RUNS = 10.0
_SECONDS_TO_OUTLAST_A_CACHE = 2.0
_BYTES_TO_OUTLAST_A_CACHE = 256 << 20
_FRAMES = 8
_MOST_BYTES = 1 << 30
_NATIVE = "native code: it allocates with malloc, new or mmap, and does not free"
_PYTHONS = "Python objects or NumPy arrays that are still referred to"


class _MallocInfo(ctypes.Structure):
    _fields_ = (("other", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("top", ctypes.c_size_t))


@functools.cache
def _malloc_info() -> Any:
    """Return None without glibc 2.33, where freed memory that malloc keeps counts as held."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        function = ctypes.CDLL(None).mallinfo2
        function.restype = _MallocInfo
        return function
    return None


@functools.cache
def _mkl_release(torch_file: str) -> Any:
    """Return None if this torch has no MKL."""
    with contextlib.suppress(OSError, AttributeError):
        library = libraries.if_loaded(libraries.of_torch(torch_file, "torch_cpu"))
        return library.mkl_serv_thread_free_buffers
    return None


def _release_idle_buffers() -> None:
    """Free the work buffers that MKL keeps for this thread, which would look like growth."""
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    release = _mkl_release(torch_file) if isinstance(torch_file, str) else None
    if release is not None:
        release()


def held_beside(tensor_bytes: int) -> int:
    """Return the writable memory that is this process's own and in use, less its tensors'.

    Unlike the resident size, it counts what has not been touched, and not what has been freed.
    Where it cannot be read it is always 0, and `census.caveat_for_tests` says so.
    """
    if not CAN_WEIGH_PROCESS:
        return 0
    _release_idle_buffers()
    try:
        descriptor = open_descriptor("/proc/self/statm", O_RDONLY)
    except OSError:  # The test has used up the descriptors.
        return 0
    pages = int(read(descriptor, 256).split()[5])
    close(descriptor)
    info = _malloc_info()
    freed = int(info().free) if info else 0
    return pages * mmap.PAGESIZE - freed - tensor_bytes


class Growth:
    """Follows a step's repeats through the censuses that are taken of its tensors anyway."""

    def __init__(self, take_census: Callable[[], Census], count_runs: Callable[[], int]) -> None:
        self._take_census = take_census
        self._count_runs = count_runs
        self._after_runs: dict[int, int] = {}

    def take_census(self) -> Census:
        census = self._take_census()
        elsewhere = {*census.driver, *devices.in_use()}
        tensors = sum(size for place, size in census.totals().items() if place not in elsewhere)
        self._after_runs[self._count_runs()] = held_beside(tensors)
        return census

    def _rise(self, step: Callable[[], object]) -> int:
        self.take_census()
        before = self._after_runs[self._count_runs()]
        step()
        self.take_census()
        return self._after_runs[self._count_runs()] - before

    def of_each_run(self, step: Callable[[], object]) -> Kept | None:
        """Repeat a step whose second run has kept a megabyte, and say what it keeps without end."""
        if self._after_runs[2] - self._after_runs[1] < LEAST_BYTES:
            return None
        started = monotonic()
        rises: list[int] = []
        while self._goes_on(rises, monotonic() - started):
            rises.append(self._rise(step))
            if rises[-1] < LEAST_BYTES:
                return None
        return _explained(sorted(rises)[len(rises) // 2], step)

    @staticmethod
    def _goes_on(rises: list[int], seconds: float) -> bool:
        if len(rises) < FEWEST_RUNS:
            return len(rises) < 2 or sum(rises) < _MOST_BYTES
        if len(rises) < MOST_RUNS:
            return seconds < _SECONDS_FOR_EXTRA_RUNS and sum(rises) < _MOST_BYTES
        return seconds < _SECONDS_TO_OUTLAST_A_CACHE and sum(rises) < _BYTES_TO_OUTLAST_A_CACHE


def _explained(size: int, step: Callable[[], object]) -> Kept:
    """Run the step once more, to see whether the memory is Python's, and from which line."""
    tracemalloc.stop()
    tracemalloc.start(_FRAMES)
    step()
    gc.collect()
    lines = tracemalloc.take_snapshot().statistics("traceback") if tracemalloc.is_tracing() else []
    tracemalloc.stop()
    if sum(each.size for each in lines) < size / 2:
        return Kept(OUTSIDE_TENSORS, size, 1, _NATIVE)
    frames = list(reversed(lines[0].traceback))
    frame = next((each for each in frames if not is_installed(each.filename)), frames[0])
    line = f"{short_path(frame.filename)}:{frame.lineno}"
    return Kept(OUTSIDE_TENSORS, size, 1, _PYTHONS, line=line)
