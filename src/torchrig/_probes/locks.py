"""Lock files that a killed process would leave for ever: removing them, and naming the rest."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType

import psutil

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


def release_batons(frames: Iterable[FrameType]) -> None:
    """Release torch's locks that these frames hold, in threads that no exception can reach."""
    for frame in frames:
        for value in list(frame.f_locals.values()):
            if type(value).__name__ == "FileBaton" and value.fd is not None:
                with contextlib.suppress(OSError):
                    if os.path.samestat(os.fstat(value.fd), os.stat(value.lock_file_path)):
                        os.remove(value.lock_file_path)


def of_builds(processes: Iterable[psutil.Process]) -> dict[Path, int]:
    """Find the locks of torch's extension builder that these hold open, and when each was made."""
    held = {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            for path in (Path(each.path) for each in process.open_files()):
                if path.name == "lock" and path.with_name("build.ninja").exists():
                    held[path] = path.stat().st_ctime_ns
    return held


def remove_left(held: Mapping[Path, int]) -> None:
    """Remove those that are still the very same, now that their holders have gone."""
    for path, made in held.items():
        with contextlib.suppress(OSError):
            if path.stat().st_ctime_ns == made:
                path.unlink()
