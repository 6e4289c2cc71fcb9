"""A script that starts the CUDA runtime that torch would, so that no process of the run has to.

It takes the path of a library of torch's and one word, and prints JSON. For `trouble`, that is why
CUDA will not start. For `rooms`, it is each device's `Room`, or null if the device is unusable.
"""

import ctypes
import json
import subprocess
import sys
from collections.abc import Callable


def _trouble(runtime: ctypes.CDLL) -> str:
    error = runtime.cudaGetDeviceCount(ctypes.byref(ctypes.c_int()))
    if not error:
        return ""
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    return str(runtime.cudaGetErrorString(error).decode())


def _sizes(runtime: ctypes.CDLL, index: int) -> tuple[int, int] | None:
    """Make a context on a device, and return its bytes in all and those that are taken."""
    free = ctypes.c_size_t()
    total = ctypes.c_size_t()
    if runtime.cudaSetDevice(index) or runtime.cudaMemGetInfo(*map(ctypes.byref, (free, total))):
        return None
    return total.value, total.value - free.value


def _rooms(runtime: ctypes.CDLL) -> list[tuple[int, int, int] | None]:
    runtime.cudaGetDeviceCount(ctypes.byref(count := ctypes.c_int()))
    sizes = [_sizes(runtime, index) for index in range(count.value)]
    # A context's size is what a second one adds.
    before = _sizes(runtime, 0)
    twin = [sys.executable, "-I", "-S", __file__, sys.argv[1], "sizes"]
    after = json.loads(subprocess.check_output(twin))
    context = max(0, after[1] - before[1]) if before and after else 0
    return [each and (each[0], max(0, each[1] - context), context) for each in sizes]


def main() -> None:
    ctypes.CDLL(sys.argv[1], mode=ctypes.RTLD_GLOBAL)
    questions: dict[str, Callable[[ctypes.CDLL], object]]
    questions = {"trouble": _trouble, "rooms": _rooms, "sizes": lambda runtime: _sizes(runtime, 0)}
    print(json.dumps(questions[sys.argv[2]](ctypes.CDLL(None))))


if __name__ == "__main__":
    main()
