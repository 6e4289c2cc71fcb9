"""Learning which files a watched run has imported, and which it has written."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from torchrig._probes.appending import append
from torchrig._probes.installed import is_installed

VARIABLE = "PYTEST_TORCHRIG_FILE_LOG"
_EVENTS = frozenset({"exec", "import", "open", "os.rename", "os.remove"})
_WRITES = os.O_WRONLY | os.O_RDWR


@functools.cache
def note_files() -> None:
    """Follow this process and its forks. A write is logged before it happens."""
    log = os.environ[VARIABLE]
    seen: set[tuple[bytes, str]] = set()
    absolute = os.path.abspath

    def note(kind: bytes, file: object) -> None:
        if (
            isinstance(file, str | bytes | os.PathLike)
            and (path := absolute(os.fsdecode(file))) != log
        ):
            is_wanted = not (is_installed(path) or path.endswith(">") or "__pycache__" in path)
            if is_wanted and (kind, path) not in seen:
                seen.add((kind, path))
                append(log, kind + os.fsencode(path) + b"\0")

    def hear(event: str, args: Any) -> None:
        if event in _EVENTS:
            with contextlib.suppress(Exception):
                if event == "exec":
                    note(b"r", args[0].co_filename)
                elif event == "import":
                    note(b"r", args[1])  # An extension's file.
                elif event == "os.rename":
                    note(b"w", args[0])
                    note(b"w", args[1])
                elif event != "open" or args[2] & _WRITES:
                    note(b"w", args[0])

    sys.addaudithook(hear)


class FileLog:
    """The watch's end of the log."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        self.imported: set[Path] = set()
        self.written: set[Path] = set()
        path.touch()

    def begin_run(self) -> None:
        self.catch_up()
        self.written.clear()

    def catch_up(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._position)
            *entries, _ = file.read().split(b"\0")
        for entry in entries:
            self._position += len(entry) + 1
            path = Path(os.fsdecode(entry[1:]))
            if entry.startswith(b"w"):
                self.written |= {path, path.resolve()}
            else:
                self.imported.add(path)
