"""Telling cheaply whether files have changed."""

import contextlib
import os
from collections.abc import Iterable

Stamp = tuple[int, int]
"""When a file last changed, and its size."""


def stamps(files: Iterable[str]) -> dict[str, Stamp]:
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            found[file] = status.st_ctime_ns, status.st_size
    return found
