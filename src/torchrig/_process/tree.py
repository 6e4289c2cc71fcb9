"""A process's descendants: keeping hold of them, weighing them and ending them."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Collection
from typing import Any

import psutil

from torchrig._probes.machine import children as children
from torchrig._probes.peaks import proportional_size

if sys.platform == "win32":
    from torchrig._process.windows import jobs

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


def start_group(command: str | list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process that `kill_group` can end with all that it starts, and Ctrl-C cannot."""
    if sys.platform == "win32":
        return jobs.start(command, **options)
    return subprocess.Popen(command, start_new_session=True, **options)


def ask_group_to_end(process: subprocess.Popen[bytes], seconds: float) -> None:
    """Give it time to end by itself, where a signal can ask for that."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(seconds)


def kill_group(pid: int) -> None:
    """End all that is left of the group that this process began, even after its own death."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            jobs.end(pid)
        else:
            os.killpg(pid, signal.SIGKILL)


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
