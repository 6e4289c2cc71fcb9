"""NVIDIA's management library, which unlike the CUDA driver leaves a process free to fork."""

import contextlib
import ctypes
import functools
import os
import sys

_NAME = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_MOST_PROCESSES = 1024
_NOT_AVAILABLE = 2**64 - 1


class _Process(ctypes.Structure):
    """`nvmlProcessInfo_t`."""

    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_uint64), ("mig", ctypes.c_uint * 2))


def count() -> int:
    found = ctypes.c_uint(0)
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL(_NAME)
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlDeviceGetCount_v2(ctypes.byref(found))
            nvml.nvmlShutdown()
    return found.value


def names() -> list[str]:
    """Each device's product name, where NVML gives it."""
    found = [""] * count()
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL(_NAME)
        handle = ctypes.c_void_p()
        name = ctypes.create_string_buffer(96)
        nvml.nvmlInit_v2()
        for index in range(len(found)):
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            nvml.nvmlDeviceGetName(handle, name, len(name))
            found[index] = name.value.decode()
        nvml.nvmlShutdown()
    return found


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
