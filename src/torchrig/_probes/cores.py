"""Choosing the cores that timed work runs on. Off Linux, nothing here has any effect."""

import contextlib
import ctypes
import math
import os
import platform
import struct
import sys
import threading
from io import FileIO
from pathlib import Path

from torchrig._probes import forking

_MOST_THREADS_WATCHED = 256
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_ATTRIBUTES = struct.Struct("IIQiIQQQ")
_sched_getcpu = ctypes.CDLL(None).sched_getcpu if sys.platform == "linux" else None


def current() -> int | None:
    return int(_sched_getcpu()) if _sched_getcpu else None


def _openmp_helpers(size: int) -> set[int]:
    """Start OpenMP's team, and have each member give its thread id."""
    members: set[int] = set()
    sign = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: members.add(threading.get_native_id()))
    for runtime in forking.openmp_runtimes(len(sys.modules)):
        with contextlib.suppress(AttributeError):
            runtime.GOMP_parallel(sign, None, size, 0)
    return members - {threading.get_native_id()}


class Waits:
    """How long the threads that exist now have been ready to run, and kept off the cores."""

    def __init__(self, *, is_team: bool = True) -> None:
        self._files: list[FileIO] = []
        # Longer turns help threads that wait for each other, and only make a lone one noisier.
        self._slice_s = 0.0 if is_team else math.inf
        threads = Path("/proc/self/task").glob("*/schedstat") if sys.platform == "linux" else ()
        for path in sorted(threads)[:_MOST_THREADS_WATCHED]:
            with contextlib.suppress(OSError):
                self._files.append(FileIO(path))

    def seconds(self) -> float:
        total = 0
        for file in self._files:
            with contextlib.suppress(OSError, IndexError):  # The thread has ended.
                total += int(os.pread(file.fileno(), 100, 0).split()[1])
        return total * 1e-9

    def ask_for_slices(self, seconds: float) -> None:
        """From Linux 6.12 a thread may have fewer and longer turns, though no larger a share."""
        number = _SCHED_SETATTR.get(platform.machine())
        for file in self._files if number and seconds > self._slice_s else ():
            thread = int(Path(str(file.name)).parent.name)
            with contextlib.suppress(OSError):
                if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                    nice = os.getpriority(os.PRIO_PROCESS, thread)
                    asked = _ATTRIBUTES.pack(
                        _ATTRIBUTES.size, 0, 0, nice, 0, int(seconds * 1e9), 0, 0
                    )
                    ctypes.CDLL(None).syscall(number, thread, asked, 0)
        self._slice_s = max(self._slice_s, seconds)

    def close(self) -> None:
        for file in self._files:
            file.close()


class CoreChoice:
    """Keeps OpenMP's helpers off the calling thread's core.

    On a busy machine the system may put two of them on one core, where each spins through its
    time slice waiting for the other, and a call of microseconds takes 15 ms.
    """

    def __init__(self) -> None:
        self._allowed = os.sched_getaffinity(0) if _sched_getcpu else set()
        self._helpers: set[int] = set()
        self._kept_off: int | None = None
        torch = sys.modules.get("torch")
        if torch is not None and 1 < (size := torch.get_num_threads()) <= len(self._allowed):
            self._helpers = _openmp_helpers(size)
        self.take(None)

    @property
    def is_team(self) -> bool:
        return bool(self._helpers)

    def take(self, core: int | None) -> None:
        """Move to a core, or stay. Not pinned, or any thread started from here would be too."""
        if core not in self._allowed:
            core = current()
        if core is None:
            return
        with contextlib.suppress(OSError):
            if core != self._kept_off:
                self._kept_off = core
                for helper in self._helpers:
                    os.sched_setaffinity(helper, self._allowed - {core})
            if core != current():
                allowed = os.sched_getaffinity(0)
                os.sched_setaffinity(0, {core})
                os.sched_setaffinity(0, allowed)
