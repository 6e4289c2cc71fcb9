"""Telling cheaply whether files have changed."""

import contextlib
import os
import sys
from collections.abc import Iterable

Stamp = tuple[int, int]
"""When a file last changed, and its size."""


def changed_ns(status: os.stat_result) -> int:
    """Return when a file last changed. On Windows, `st_ctime` is when it was made."""
    if sys.platform == "win32":
        return max(status.st_mtime_ns, status.st_ctime_ns)
    return status.st_ctime_ns


def stamps(files: Iterable[str]) -> dict[str, Stamp]:
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            found[file] = changed_ns(status), status.st_size
    return found
