"""Making a process cheaper to fork."""

import ctypes
import re
from pathlib import Path

_MADV_COLLAPSE = 25
_HEAP_REGION = re.compile(
    rb"^(?P<start>\w+)-(?P<end>\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?\n"
    rb"(?:.*\n)*?Rss: *(?P<resident>\d+)",
    re.MULTILINE,
)


def use_huge_pages() -> None:
    """Move this process's heap to huge pages, where Linux 6.1 or later allows it.

    A fork then copies, and its exit undoes, one page-table entry where there were 512.
    """
    libc = ctypes.CDLL(None)
    for region in _HEAP_REGION.finditer(Path("/proc/self/smaps").read_bytes()):
        start, end = int(region["start"], 16), int(region["end"], 16)
        if int(region["resident"]) * 1024 * 2 >= end - start:  # Filling holes costs memory.
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
