"""NVIDIA's management library, which unlike the CUDA driver leaves a process free to fork."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

_NAME = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_MOST_PROCESSES = 1024
_NOT_AVAILABLE = 2**64 - 1
_EXCLUSIVE_PROCESS = 3
_SHARE_IN_USE_WHEN_EMPTY = 0.05
_CLOCK_OF_PROCESSORS = 1
_FOR_HEAT_OR_A_BRAKE = 0x8 | 0x20 | 0x40 | 0x80
"""Among the reasons for a lower clock. A cap on power is how a busy card always runs."""
_Answer = TypeVar("_Answer")


class _Process(ctypes.Structure):
    """`nvmlProcessInfo_t`."""

    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_uint64), ("mig", ctypes.c_uint * 2))


@contextlib.contextmanager
def _started() -> Iterator[ctypes.CDLL | None]:
    """Yield NVML, or None where it is missing or finds no driver."""
    try:
        nvml = ctypes.CDLL(_NAME)
    except OSError:
        nvml = None
    if nvml is None or nvml.nvmlInit_v2():
        yield None
        return
    try:
        yield nvml
    finally:
        nvml.nvmlShutdown()


def _count_in(nvml: ctypes.CDLL) -> int:
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(found := ctypes.c_uint(0)))
    return found.value


def _of_each_card(
    ask: Callable[[ctypes.CDLL, ctypes.c_void_p], _Answer], otherwise: _Answer
) -> list[_Answer]:
    """Ask one question of every card. `otherwise` stands for what this NVML cannot be asked."""
    with _started() as nvml:
        if nvml is None:
            return []
        answers = [otherwise] * _count_in(nvml)
        with contextlib.suppress(AttributeError):
            for index in range(len(answers)):
                handle = ctypes.c_void_p()
                if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
                    answers[index] = ask(nvml, handle)
        return answers


def count() -> int:
    with _started() as nvml:
        return 0 if nvml is None else _count_in(nvml)


def names() -> list[str]:
    """Return each card's product name, where NVML gives it."""

    def name_of(nvml: ctypes.CDLL, handle: ctypes.c_void_p) -> str:
        name = ctypes.create_string_buffer(96)
        nvml.nvmlDeviceGetName(handle, name, len(name))
        return name.value.decode()

    return _of_each_card(name_of, "")


def any_is_exclusive() -> bool:
    """Say whether some card takes one process only, or may since NVML does not tell."""

    def is_exclusive(nvml: ctypes.CDLL, handle: ctypes.c_void_p) -> bool:
        nvml.nvmlDeviceGetComputeMode(handle, ctypes.byref(mode := ctypes.c_int()))
        return mode.value == _EXCLUSIVE_PROCESS

    return any(_of_each_card(is_exclusive, True))


def are_all_nearly_empty() -> bool:
    def is_nearly_empty(nvml: ctypes.CDLL, handle: ctypes.c_void_p) -> bool:
        sizes = (ctypes.c_uint64 * 3)()
        nvml.nvmlDeviceGetMemoryInfo(handle, sizes)
        total, _, used = sizes
        return bool(used < _SHARE_IN_USE_WHEN_EMPTY * total)

    return all(_of_each_card(is_nearly_empty, False) or [False])


@functools.cache
def _open(bus_id: str) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    nvml = ctypes.CDLL(_NAME)
    handle = ctypes.c_void_p()
    nvml.nvmlInit_v2()
    nvml.nvmlDeviceGetHandleByPciBusId_v2(bus_id.encode(), ctypes.byref(handle))
    return nvml, handle


def own_bytes(bus_id: str) -> int | None:
    """Return all that this process holds on a device. In a container, NVML seldom knows its id."""
    processes = (_Process * _MOST_PROCESSES)()
    found = ctypes.c_uint(_MOST_PROCESSES)
    with contextlib.suppress(OSError, AttributeError):
        nvml, handle = _open(bus_id)
        if not nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(found), processes):
            for each in processes[: found.value]:
                if each.pid == os.getpid() and each.bytes != _NOT_AVAILABLE:
                    return int(each.bytes)
    return None


def clock(bus_id: str) -> tuple[int, bool]:
    """Return a device's MHz, or 0 if that is not known, and whether heat or a brake lowers it."""
    megahertz = ctypes.c_uint(0)
    reasons = ctypes.c_uint64(0)
    with contextlib.suppress(OSError, AttributeError):
        nvml, handle = _open(bus_id)
        nvml.nvmlDeviceGetClockInfo(handle, _CLOCK_OF_PROCESSORS, ctypes.byref(megahertz))
        nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle, ctypes.byref(reasons))
    return megahertz.value, bool(reasons.value & _FOR_HEAT_OR_A_BRAKE)
