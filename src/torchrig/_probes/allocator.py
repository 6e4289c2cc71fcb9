"""The exact count of CPU tensor bytes, from a table inside c10 that has no public reader.

The symbols and offsets are private, so they are proved by allocating and freeing before they
are believed. Pointers are followed through /proc/self/mem, where a wrong one is an error
and not a crash.
"""

import ctypes
import functools
import os
import struct
import sys
from pathlib import Path
from typing import Any

from torchrig import _patches

_REPORTER = "_ZN3c1025profiledCPUMemoryReporterEv"
_SWITCH = "FLAGS_caffe2_report_cpu_memory_usage"
_LOG_LEVEL = "FLAGS_caffe2_log_level"
# After a 40-byte mutex come libstdc++'s hash table, of 56 bytes, and the total.
FIRST_NODE_OFFSET = 56
TOTAL_OFFSET = 96
_WORD = struct.Struct("N")
_NODE = struct.Struct("NNN")
_TRIES = 5


class UnprovedError(Exception):
    """Tensor memory cannot be counted, for the reason given."""


class ExactCounter:
    """Counts, on every thread, the blocks allocated since it was made."""

    caveat = None

    def __init__(self, torch: Any) -> None:
        try:
            c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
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
        self._total = ctypes.c_size_t.from_address(self._table + TOTAL_OFFSET)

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
            with open("/proc/self/mem", "rb", buffering=0) as memory:

                def read(layout: struct.Struct, address: int) -> tuple[int, ...]:
                    return layout.unpack(os.pread(memory.fileno(), layout.size, address))

                (node,) = read(_WORD, self._table + FIRST_NODE_OFFSET)
                while node:
                    node, address, size = read(_NODE, node)
                    if address in blocks:
                        raise UnprovedError("the allocator's table loops")
                    blocks[address] = size
                (total,) = read(_WORD, self._table + TOTAL_OFFSET)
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
