"""Naming the lock files that threads are waiting for. One that a killed process left never goes."""

import os
from collections.abc import Iterable, Iterator
from types import FrameType

# The attributes of torch's FileBaton and of filelock's locks.
_PATHS = ("lock_file_path", "lock_file")


def awaited(frames: Iterable[FrameType]) -> Iterator[str]:
    """Yield a sentence for each lock that one of these frames waits for."""
    for frame in frames:
        if frame.f_code.co_name not in ("wait", "acquire"):
            continue
        lock = frame.f_locals.get("self")
        for name in _PATHS:
            path = getattr(lock, name, None)
            if isinstance(path, str | os.PathLike):
                yield (
                    f"It was waiting for the lock file {os.fspath(path)}. If no build is under "
                    "way, a process that was killed has left that file; delete it."
                )
