"""A script that starts the runtime that torch would, so that no process of the run has to.

It takes the path of a library of torch's and one word, and prints JSON. For `count`, that is the
number of devices, why there are none, and whether any takes one process only. For `rooms`, it is
each device's `Room`, or null if no context can be made there.
"""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

_UNAVAILABLE = 46
_EXCLUSIVE_PROCESS = 3


class _Sizes(NamedTuple):
    error: int
    total: int
    taken: int


def _available_on_host() -> int:
    if sys.platform != "linux":
        return 0
    found = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    return 1024 * int(found[1]) if found else 0


def _functions_behind(library: Path) -> ctypes.CDLL:
    """Load the runtime that this library of torch's links to."""
    if sys.platform == "win32":  # A DLL does not offer the functions of those that it needs.
        return ctypes.CDLL(str(next(library.parent.glob("cudart64_*.dll"))))
    ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(None)


class _Runtime:
    """CUDA's or HIP's, whose functions differ only in their prefix."""

    def __init__(self, library: str) -> None:
        self._functions = _functions_behind(Path(library))
        is_hip = "c10_hip" in Path(library).name
        self._prefix = "hip" if is_hip else "cuda"
        self._integrated = 16 if is_hip else 18
        self._compute_mode = 6 if is_hip else 20

    def _function(self, name: str) -> Any:
        return getattr(self._functions, self._prefix + name)

    def _attribute(self, which: int, index: int) -> int:
        value = ctypes.c_int()
        self._function("DeviceGetAttribute")(ctypes.byref(value), which, index)
        return value.value

    def count(self) -> tuple[int, str, bool]:
        count = ctypes.c_int()
        error = self._function("GetDeviceCount")(ctypes.byref(count))
        if error:
            in_words = self._function("GetErrorString")
            in_words.restype = ctypes.c_char_p
            return 0, in_words(error).decode(), False
        modes = [self._attribute(self._compute_mode, index) for index in range(count.value)]
        return count.value, "", _EXCLUSIVE_PROCESS in modes

    def _sizes(self, index: int) -> _Sizes:
        """Make a context on a device, and measure that."""
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        error = self._function("SetDevice")(index)
        error = error or self._function("MemGetInfo")(ctypes.byref(free), ctypes.byref(total))
        unused = free.value
        if self._attribute(self._integrated, index):  # The driver counts the page cache as taken.
            unused = min(max(unused, _available_on_host()), total.value)
        return _Sizes(error, total.value, total.value - unused)

    def sizes(self) -> list[_Sizes]:
        return list(map(self._sizes, range(self.count()[0])))

    def rooms(self) -> list[tuple[int, int, int, bool, bool] | None]:
        """A second process shows what a context costs, and whether a device admits two."""
        alone = self.sizes()
        twin = [sys.executable, "-I", "-S", __file__, sys.argv[1], "sizes"]
        together = [_Sizes(*each) for each in json.loads(subprocess.check_output(twin))]
        pairs = list(zip(alone, together, strict=True))
        rises = [two.taken - one.taken for one, two in pairs if not (one.error or two.error)]
        context = max(0, min(rises, default=0))
        rooms: list[tuple[int, int, int, bool, bool] | None] = []
        for index, (one, two) in enumerate(pairs):
            is_exclusive = two.error == _UNAVAILABLE
            others = 0 if is_exclusive else max(0, one.taken - context)
            is_unified = bool(self._attribute(self._integrated, index))
            rooms.append(
                None if one.error else (one.total, others, context, is_exclusive, is_unified)
            )
        return rooms


if __name__ == "__main__":
    print(json.dumps(getattr(_Runtime(sys.argv[1]), sys.argv[2])()))
