"""A process's descendants: keeping hold of them, weighing them and ending them."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Collection

import psutil

from torchrig._probes.machine import children as children
from torchrig._probes.peaks import proportional_size

LINUX = sys.platform == "linux"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None) if LINUX else None


def _prctl(option: int, value: int) -> None:
    if _libc is not None:
        _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Keep every descendant below this process, even one that daemonises."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before the request took hold.
        os._exit(1)


def family(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants."""
    members = []
    pending = [pid]
    while pending:
        member = pending.pop()
        with contextlib.suppress(psutil.Error):
            members.append(psutil.Process(member))
            pending += children(member)
    return members


def end_children(*, sparing: Collection[int]) -> None:
    """Kill and reap this process's children, then the orphans that this hands to it."""
    spared = set(sparing)
    while doomed := set(children(os.getpid())) - spared:
        for pid in doomed:
            try:
                os.kill(pid, signal.SIGKILL)
            except (PermissionError, ProcessLookupError):
                spared.add(pid)
        for pid in doomed - spared:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def resident_over(pids: Collection[int], cap: int) -> int | None:
    """Return what these process trees have resident if that exceeds `cap`."""
    members = [member for pid in pids for member in family(pid)]
    # Plain resident sizes cost microseconds and never undercount. Proportional sizes divide
    # each shared page among its users, but take a walk of the page tables.
    for proportional in (False, True):
        total = 0
        for member in members:
            with contextlib.suppress(psutil.Error):
                total += proportional_size(member) if proportional else member.memory_info().rss
        if total <= cap:
            return None
    return total
