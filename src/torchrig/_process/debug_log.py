"""`--debug-log`: a line for each start, order, reply, exit and decision in this process."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterator
from datetime import datetime
from enum import Enum
from pathlib import Path
from typing import IO, Any, Literal

import torchrig
from torchrig._records import credentials
from torchrig._records.files import writing_to

_LONGEST_TEXT = 300
_file: IO[bytes] | None = None


@contextlib.contextmanager
def writing(path: Path | None, arguments: list[str]) -> Iterator[None]:
    global _file
    if path is not None:
        with writing_to(path):
            _file = path.open("wb", buffering=0)  # A run that is killed loses no line.
        versions = f"torchrig {torchrig.__version__}, Python {sys.version}, {platform.platform()}"
        arguments = credentials.masked(arguments)
        note("controller", "start", f"pid {os.getpid()}, {versions}, arguments {arguments!a}")
    with _file or contextlib.nullcontext():
        try:
            yield
        finally:
            _file = None


def _describe(value: Any) -> str:
    """Give only the size of a container, since the environment's variables may hold secrets."""
    names = getattr(value, "_fields", getattr(value, "__dataclass_fields__", None))
    if names is not None:
        parts = (f"{name}={_describe(getattr(value, name))}" for name in names)
        return f"{type(value).__name__}({', '.join(parts)})"
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str | Path):
        return ascii(credentials.masked_text(str(value)[:_LONGEST_TEXT]))
    if isinstance(value, int | float | None):
        return ascii(value)
    if isinstance(value, dict | list | tuple | frozenset | set | bytes):
        return f"<{len(value)}>"
    return getattr(value, "__name__", type(value).__name__)


def note(
    process: str, kind: Literal["start", "order", "reply", "exit", "decision"], *parts: object
) -> None:
    if _file is not None:
        text = " ".join(part if isinstance(part, str) else _describe(part) for part in parts)
        line = f"{datetime.now():%H:%M:%S.%f} {process:<16} {kind:<8} {' '.join(text.split())}\n"
        with contextlib.suppress(OSError):  # A full disk must not end the run.
            _file.write(line.encode(errors="backslashreplace"))
