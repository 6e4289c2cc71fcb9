"""This process's peak memory over a stretch of work: resident, and on each accelerator."""

import contextlib
import re
import sys
from mmap import PAGESIZE
from os import O_RDONLY, O_WRONLY, close, read, write  # Bound now, since tests mock modules.
from os import open as open_descriptor
from typing import NamedTuple

import psutil

from torchrig._probes import devices

_SIZES = re.compile(rb"VmHWM:\s*(\d+) kB\s*VmRSS:\s*(\d+) kB\s*RssAnon:\s*(\d+) kB")


class _Resident(NamedTuple):
    peak: int
    now: int
    anonymous: int
    """What is not mapped from files, such as libraries."""


def _reset_resident_peak() -> bool:
    with contextlib.suppress(OSError):
        descriptor = open_descriptor("/proc/self/clear_refs", O_WRONLY)
        try:
            return write(descriptor, b"5") == 1
        finally:
            close(descriptor)
    return False


def _resident() -> _Resident | None:
    with contextlib.suppress(OSError):
        descriptor = open_descriptor("/proc/self/status", O_RDONLY)
        try:
            match = _SIZES.search(read(descriptor, 16384))
            if match:
                return _Resident(*(int(kibibytes) * 1024 for kibibytes in match.groups()))
        finally:
            close(descriptor)
    return None


def _resident_now() -> int | None:
    """This file takes a fraction of the other's time to read."""
    with contextlib.suppress(OSError):
        descriptor = open_descriptor("/proc/self/statm", O_RDONLY)
        try:
            return int(read(descriptor, 256).split()[1]) * PAGESIZE
        finally:
            close(descriptor)
    return None


def proportional_size(process: psutil.Process) -> int:
    """Return resident bytes, with each shared page divided among its users."""
    with contextlib.suppress(psutil.AccessDenied, OSError):
        sizes = process.memory_full_info()
        return int(getattr(sizes, "pss", sizes.uss))
    return process.memory_info().rss


class Meter:
    """Resident peaks need Linux; elsewhere they are left out, never given as zero."""

    def __init__(self) -> None:
        self._first = _resident() if sys.platform == "linux" else None
        self.before: int | None = None

    def reset(self) -> None:
        is_reset = self._first is not None and _reset_resident_peak()
        self.before = _resident_now() if is_reset else None
        for index in devices.current.used():
            devices.current.reset_peak(index)

    def read(self) -> tuple[dict[str, int], int | None, int]:
        """Return the peaks since the reset, the size at it, and the bytes gained in all."""
        sizes = self._first and _resident()
        peaks = {name: devices.current.peak(index) for name, index in devices.in_use().items()}
        if sizes is None or self._first is None:
            return peaks, self.before, 0
        if self.before is not None:
            peaks = {"resident": sizes.peak, **peaks}
        return peaks, self.before, sizes.anonymous - self._first.anonymous

    def unshared_peak_over(self, cap: int) -> int | None:
        sizes = None if self.before is None else _resident()
        if sizes is None or sizes.peak <= cap:
            return None
        peak = sizes.peak - (sizes.now - proportional_size(psutil.Process()))
        return peak if peak > cap else None
