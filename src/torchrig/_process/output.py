"""Output that outlives a crash: it goes to files, and reports get its head and tail."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

from torchrig._records.units import format_size

LIMIT = 128 * 1024


def open_log() -> IO[bytes]:
    """Return a file with no name, so that nothing is left however its users end."""
    log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    if sys.platform != "win32":
        import fcntl

        fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)  # A reader's seek must not move writers.
    return log


def excerpt(log: IO[bytes], keep_in: Path | None) -> str:
    """Return a log's text. A flood is cut to its two ends, and kept whole in `keep_in`."""
    size = log.seek(0, os.SEEK_END)
    log.seek(0)
    if size <= LIMIT:
        return log.read(size).decode(errors="replace") if size else ""
    head = log.read(LIMIT // 2)
    log.seek(size - LIMIT // 2)
    tail = log.read(LIMIT // 2)
    where = "" if keep_in is None else f"; {_keep(log, keep_in)}"
    gap = f"\n[... {format_size(size - LIMIT)} cut{where} ...]\n"
    return head.decode(errors="replace") + gap + tail.decode(errors="replace")


def take(log: IO[bytes], keep_in: Path | None) -> str:
    """Return a log's excerpt, and empty it."""
    text = excerpt(log, keep_in)
    if text:
        log.seek(0)
        log.truncate()
    return text


def _keep(log: IO[bytes], folder: Path) -> str:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as copy:
            log.seek(0)
            shutil.copyfileobj(log, copy, 1 << 20)
    except OSError as error:
        return f"it could not be kept: {error}"
    return f"all of it is in {copy.name}"
