"""The cores and memory that this process may really use, and its share of threads."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from torchrig import _patches

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
defaulted: dict[str, str] = {}
"""The variables that have been given a default here."""
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_COMPILE_PROCESSES = "TORCHINDUCTOR_COMPILE_THREADS"
_MOST_COMPILE_PROCESSES = 32


def _cgroup_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each cgroup from ours up that sets them."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                    texts = [(_CGROUPS / controllers / folder / name).read_text() for name in names]
                    yield [int(word) for word in " ".join(texts).split()]


def _cores_by_affinity() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def usable_cores() -> int:
    quotas = (
        *_cgroup_limits("", "cpu.max"),
        *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min(
        [
            _cores_by_affinity(),
            *(math.ceil(quota / period) for quota, period in quotas if quota > 0),
        ]
    )


def usable_memory() -> int:
    limits = (*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes"))
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def default_threads(count: int, variable: str) -> bool:
    """Set a thread count for libraries loaded from now on, unless the user has set one."""
    values = {name: os.environ.get(name) for name in (variable, *_THREAD_VARIABLES)}
    if any(value and value != defaulted.get(name) for name, value in values.items()):
        return False
    os.environ[variable] = defaulted[variable] = str(count)
    return True


def default_compile_processes(count: int) -> None:
    """Set how many processes Inductor compiles with, unless the user has chosen that."""
    earlier = os.environ.get(_COMPILE_PROCESSES)
    if earlier != defaulted.get(_COMPILE_PROCESSES):
        return
    count = min(count, _MOST_COMPILE_PROCESSES)
    os.environ[_COMPILE_PROCESSES] = defaulted[_COMPILE_PROCESSES] = str(count)
    config: Any = sys.modules.get("torch._inductor.config")
    inductors_own = min(_MOST_COMPILE_PROCESSES, _cores_by_affinity())
    if config is not None and config.compile_threads == int(earlier or inductors_own):
        _patches.INDUCTOR.put(config, compile_threads=count)


_LISTS_CHILDREN = sys.platform == "linux" and os.path.exists("/proc/thread-self/children")


def children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError, psutil.Error):
        if not _LISTS_CHILDREN:  # psutil reads every process on the machine.
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/children"
            with contextlib.suppress(OSError), open(path, "rb") as listing:
                found += map(int, listing.read().split())
    return found


def multiprocessing_count() -> str:
    """Return a text that changes with each child of multiprocessing's, however it is started."""
    return str(getattr(sys.modules.get("multiprocessing.process"), "_process_counter", "count(1)"))


def thread_clock(native_id: int) -> int:
    """Return the id of the clock on which Linux keeps one thread's time on a core."""
    return ~native_id << 3 | 6
