"""The exact count of CPU tensor bytes, from a table inside c10 that has no public reader.

The symbols and offsets are private, so they are proved by allocating and freeing before they
are believed. Pointers are followed through the system, where a wrong one is an error and not
a crash.
"""

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torchrig import _patches
from torchrig._probes import libraries

if sys.platform == "win32":
    _REPORTER = "?profiledCPUMemoryReporter@c10@@YAAEAVProfiledCPUMemoryReporter@1@XZ"
    _SWITCH = "?FLAGS_caffe2_report_cpu_memory_usage@@3_NA"
    _LOG_LEVEL = "?FLAGS_caffe2_log_level@@3HA"
    # After an 80-byte mutex come Microsoft's hash table, of 64 bytes, and the total.
    LIST_OFFSET = 88
    _TOTAL_OFFSET = 144
    _NODE = struct.Struct("N8xNN")
else:
    _REPORTER = "_ZN3c1025profiledCPUMemoryReporterEv"
    _SWITCH = "FLAGS_caffe2_report_cpu_memory_usage"
    _LOG_LEVEL = "FLAGS_caffe2_log_level"
    # After a 40-byte mutex come libstdc++'s hash table, of 56 bytes, and the total.
    LIST_OFFSET = 56
    _TOTAL_OFFSET = 96
    _NODE = struct.Struct("NNN")
_WORD = struct.Struct("N")
_TRIES = 5
_Read = Callable[[int, int], bytes]
"""Takes a size and an address."""


@contextlib.contextmanager
def _own_memory() -> Iterator[_Read]:
    """Yield a reader that raises OSError for a wrong address."""
    if sys.platform == "win32":  # There ctypes turns an access violation into that.
        yield lambda size, address: ctypes.string_at(address, size)
    else:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            yield functools.partial(os.pread, memory.fileno())


class UnprovedError(Exception):
    """Tensor memory cannot be counted, for the reason given."""


class ExactCounter:
    """Counts, on every thread, the blocks allocated since it was made."""

    caveat = None

    def __init__(self, torch: Any) -> None:
        try:
            c10 = ctypes.CDLL(str(libraries.of_torch(torch.__file__, "c10")))
            switch = ctypes.c_bool.in_dll(c10, _SWITCH)
            log_level = ctypes.c_int.in_dll(c10, _LOG_LEVEL)
            reporter = c10[_REPORTER]
        except (OSError, ValueError, AttributeError) as error:
            raise UnprovedError("this torch does not export its allocator's count") from error
        if log_level.value <= 0:
            raise UnprovedError("at TORCH_CPP_LOG_LEVEL=INFO torch would log every allocation")
        reporter.restype = ctypes.c_void_p
        self._table: int = reporter()
        was_on = switch.value
        level = log_level.value
        older = torch.UntypedStorage(1, device="cpu")
        _patches.C10_FLAG.put(switch, value=True)
        # c10 warns at the first free of a block older than the count, then at each 1000th.
        _patches.C10_FLAG.put(log_level, value=2)
        del older
        _patches.C10_FLAG.put(log_level, value=level)
        if not any(self._prove(torch) for _ in range(_TRIES)):  # Other threads may allocate.
            _patches.C10_FLAG.put(switch, value=was_on)
            raise UnprovedError("this torch's allocator failed a test count")
        self._total = ctypes.c_size_t.from_address(self._table + _TOTAL_OFFSET)

    def _prove(self, torch: Any) -> bool:
        try:
            before = self._walk()
            storages = [torch.UntypedStorage(size, device="cpu") for size in (12_345, 7)]
            made = {storage.data_ptr(): storage.nbytes() for storage in storages}
            during = self._walk()
            storages.clear()
            return during == before | made and self._walk() == before
        except UnprovedError:
            return False

    def _walk(self) -> dict[int, int]:
        """List the table, which takes no lock, and check the list against the total."""
        blocks: dict[int, int] = {}
        try:
            with _own_memory() as read_bytes:

                def read(layout: struct.Struct, address: int) -> tuple[int, ...]:
                    return layout.unpack(read_bytes(layout.size, address))

                (node,) = read(_WORD, self._table + LIST_OFFSET)
                end = 0
                if sys.platform == "win32":  # Its list is a ring, through one empty node.
                    end = node
                    (node,) = read(_WORD, end)
                while node != end:
                    node, address, size = read(_NODE, node)
                    if address in blocks:
                        raise UnprovedError("the allocator's table loops")
                    blocks[address] = size
                (total,) = read(_WORD, self._table + _TOTAL_OFFSET)
        except (OSError, OverflowError, struct.error) as error:
            raise UnprovedError("the allocator's table cannot be read") from error
        if sum(blocks.values()) != total:
            raise UnprovedError("other threads keep changing the allocator's table")
        return blocks

    def bytes(self) -> int:
        return self._total.value

    def blocks(self) -> dict[int, int]:
        for _ in range(20 * _TRIES):
            try:
                return self._walk()
            except UnprovedError:
                continue
        return self._walk()


@functools.cache
def exact_counter() -> ExactCounter:
    return ExactCounter(sys.modules["torch"])
