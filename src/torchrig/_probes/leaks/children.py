"""Noticing that a test has had other processes work, whose tensors no check here can see."""

import contextlib
import os
import sys
from pathlib import Path

import psutil

from torchrig._probes import at_fork, machine
from torchrig._probes.frames import LAUNCHES, describes_the_machine
from torchrig._probes.profiling.compilers import hide_from_dynamo

_LEAST_SECONDS_TO_LOAD_TORCH = 0.2


def _may_have_loaded_torch(pid: int) -> bool:
    if sys.platform != "linux":
        return True
    try:
        return b"libtorch" in Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False


def _switches_of_descendants(pid: int) -> dict[int, int]:
    """Count how often each has been given a processor, which an idle one is not."""
    counts = {}
    for child in machine.children(pid):
        with contextlib.suppress(psutil.Error):
            counts[child] = sum(psutil.Process(child).num_ctx_switches())
        counts |= _switches_of_descendants(child)
    return counts


class ChildWatch:
    """Tells whether any child that could hold tensors has worked since `begin`."""

    def __init__(self) -> None:
        self._forks_and_launches = 0
        at_fork.register(before=self._count_fork)
        if sys.platform == "win32":  # It does not tell how long ended children have worked.
            hide_from_dynamo(ChildWatch._count_launch, with_callees=True)
            sys.addaudithook(self._count_launch)

    def _count_launch(self, event: str, arguments: object) -> None:
        if event in LAUNCHES and not describes_the_machine(sys._getframe()):
            self._forks_and_launches += 1

    def _count_fork(self) -> None:
        self._forks_and_launches += 1

    def _starts(self) -> object:
        return self._forks_and_launches, machine.multiprocessing_count()

    def _seconds_of_the_ended(self) -> float:
        times = os.times()
        return times.children_user + times.children_system

    def begin(self) -> None:
        self._started = self._starts()
        self._seconds = self._seconds_of_the_ended()
        self._switches = _switches_of_descendants(os.getpid())

    def have_worked(self) -> bool:
        if self._starts() != self._started:
            return True
        if self._seconds_of_the_ended() - self._seconds > _LEAST_SECONDS_TO_LOAD_TORCH:
            return True
        switches = _switches_of_descendants(os.getpid())
        awake = (pid for pid, count in switches.items() if count != self._switches.get(pid))
        return any(map(_may_have_loaded_torch, awake))
