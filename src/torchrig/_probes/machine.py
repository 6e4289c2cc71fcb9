"""The cores and memory that this process may really use, and its share of threads."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
defaulted: dict[str, str] = {}
"""The variables that `default_threads` has set."""
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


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


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (
        *_cgroup_limits("", "cpu.max"),
        *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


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


_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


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
