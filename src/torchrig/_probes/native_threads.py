"""Threads that libraries start outside Python. A fork lacks them, and would wait for ever."""

import contextlib
import os
import re
import sys
import warnings
from pathlib import Path
from time import monotonic, sleep

from torchrig._probes.imports import after_import, before_import

_TASKS = Path("/proc/self/task")
_NEEDLESS = (b"jemalloc_bg_thd",)
_CODE = re.compile(rb"^(\w+)-(\w+) r-xp \S+ \S+ \S+ +(/.*)$", re.MULTILINE)
# These start no thread for themselves. MKL works on OpenMP's, and leaves addresses on their stacks.
_RUNTIMES = ("libc.", "libc-", "libpthread", "libstdc++", "libc++", "ld-", "libmkl")
# Each fork makes these pools again for itself: torch's own, and LLVM's or Intel's OpenMP.
_MADE_AGAIN = ("libtorch_cpu.so", "libomp", "libiomp")
_STACK_BYTES = 512
_TIME_TO_SETTLE = 0.3
_excused: set[str] = set()


def others() -> set[str]:
    found = set()
    for name in _TASKS.glob("*/comm"):
        with contextlib.suppress(OSError):
            if not name.read_bytes().startswith(_NEEDLESS):
                found.add(name.parent.name)
    return found - _excused - {str(os.getpid())}


def excuse_torchs() -> None:
    """torch is made to be forked, whatever threads its import starts."""
    earlier: set[str] = set()
    if sys.platform == "linux" and "torch" not in sys.modules:
        before_import("torch", lambda: earlier.update(others()))
        after_import("torch", lambda: _excused.update(others() - earlier))


def _library_of(thread: str) -> str | None:
    """Name the library in which a thread is waiting, by the return addresses on its stack."""
    with contextlib.suppress(OSError, IndexError), open("/proc/self/mem", "rb", 0) as memory:
        memory.seek(int((_TASKS / thread / "syscall").read_text().split()[-2], 16))
        mapped = _CODE.findall(Path("/proc/self/maps").read_bytes())
        for word in memoryview(memory.read(_STACK_BYTES)).cast("P"):
            for start, end, path in mapped:
                name = os.path.basename(os.fsdecode(path))
                if int(start, 16) <= word < int(end, 16) and not name.startswith(_RUNTIMES):
                    return name
    return None


def hazard() -> str | None:
    """Say whose thread outlasts a fork. Libraries such as OpenBLAS end theirs in a fork handler."""
    if not others():
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pid = os.fork()
        if not pid:
            os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    deadline = monotonic() + _TIME_TO_SETTLE  # One may be ending, or spinning before it waits.
    while None in (libraries := set(map(_library_of, others()))) and monotonic() < deadline:
        sleep(0.002)
    for library in libraries:
        if not (library or "").startswith(_MADE_AGAIN):
            return f"a native thread was started by {library or 'a library'}"
    return None
