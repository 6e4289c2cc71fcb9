"""This process's resident memory, and its peak since the last reset."""

import contextlib
import re
from os import O_RDONLY, O_WRONLY, close, read, write  # Bound now, since tests mock modules.
from os import open as open_descriptor
from typing import NamedTuple

_SIZES = re.compile(rb"VmHWM:\s*(\d+) kB\s*VmRSS:\s*(\d+) kB\s*RssAnon:\s*(\d+) kB")


class Resident(NamedTuple):
    peak: int
    now: int
    anonymous: int
    """What is not mapped from files, such as libraries."""


def reset_peak() -> bool:
    """Start a new peak, and say whether the system allows that. Linux does."""
    with contextlib.suppress(OSError):
        descriptor = open_descriptor("/proc/self/clear_refs", O_WRONLY)
        try:
            return write(descriptor, b"5") == 1
        finally:
            close(descriptor)
    return False


def sizes() -> Resident | None:
    with contextlib.suppress(OSError):
        descriptor = open_descriptor("/proc/self/status", O_RDONLY)
        try:
            if match := _SIZES.search(read(descriptor, 16384)):
                return Resident(*(int(kibibytes) * 1024 for kibibytes in match.groups()))
        finally:
            close(descriptor)
    return None
