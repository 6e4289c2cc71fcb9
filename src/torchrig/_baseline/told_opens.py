"""What a baseline opens, as Python itself tells it, where the kernel will not.

That is the whole story only for Python source, and only while no other program is started.
"""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from torchrig._probes.frames import LAUNCHES, describes_the_machine
from torchrig._probes.installed import short_path

_SOURCE = (".py", ".pyc")
_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = frozenset({"open", "_winapi.CopyFile2", *_LISTINGS, *LAUNCHES})
_A_PROGRAM = b"*"
_ONLY_LINUX = "only Linux says which files are opened outside Python"


@functools.cache
def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="torchrig-opens-", ignore_cleanup_errors=True)


def folder() -> str | None:
    """Return where this controller's baselines are to keep their logs, or None on Linux."""
    return None if sys.platform == "linux" else _temporary_folder().name


def _entry(event: str, subject: object, frame: FrameType) -> bytes | None:
    if event in LAUNCHES:
        return None if describes_the_machine(frame) else _A_PROGRAM
    if isinstance(subject, int):
        return None
    path = os.fsdecode(subject or os.curdir)  # type: ignore[arg-type]
    if event in _LISTINGS or path.endswith(_SOURCE):
        return os.fsencode(os.path.abspath(path))
    return None


@functools.cache
def tell(logs: str | None) -> None:
    """Have this process log what it opens. Today's version has no `logs`, but pays the same."""
    from torchrig._probes.profiling.compilers import hide_from_dynamo

    open_descriptor = os.open
    write = os.write
    close = os.close
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        with contextlib.suppress(OSError, ValueError):
            entry = _entry(event, arguments[0], sys._getframe())
            if entry is not None:
                log = os.path.join(logs, str(os.getpid())) if logs else os.devnull
                descriptor = open_descriptor(log, flags)
                write(descriptor, entry + b"\0")
                close(descriptor)

    hide_from_dynamo(hear, with_callees=True)
    sys.addaudithook(hear)


def _identity(path: bytes | Path) -> tuple[int, int] | None:
    """Paths alone would not do: they may differ in case, or go through links."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class ToldOpens:
    """Reads the logs, and answers as an `OpenWatch` does."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._logs = Path(_temporary_folder().name)
        self._read_so_far = {log: log.stat().st_size for log in self._logs.iterdir()}
        self._paths = {_identity(path): path for path in paths if path.exists()}
        self.why_partial = ""
        """Why it may have missed an opening, if it may."""
        for path in sorted(self._paths.values()):
            if path.is_file() and path.suffix not in _SOURCE:
                self.why_partial = f"{short_path(str(path))} differs, and {_ONLY_LINUX}"
                break

    def _new_entries(self) -> Iterator[bytes]:
        for log in self._logs.iterdir():
            with log.open("rb") as file:
                file.seek(self._read_so_far.get(log, 0))
                *entries, unfinished = file.read().split(b"\0")
                self._read_so_far[log] = file.tell() - len(unfinished)
            yield from entries

    def take(self) -> set[Path]:
        """Return those opened since the last call."""
        entries = set(self._new_entries())
        if _A_PROGRAM in entries and self._paths:
            self.why_partial = f"it started another program, and {_ONLY_LINUX}"
        identities = set(map(_identity, entries - {_A_PROGRAM}))
        return {self._paths[each] for each in identities & self._paths.keys()}

    def close(self) -> None:
        """The logs last as long as the controller."""
