"""Giving a fresh interpreter its channel and its logs.

Files are inherited. A socket cannot be relied on to be, so it is shared through standard input.
"""

import contextlib
import functools
import itertools
import msvcrt
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

assert sys.platform == "win32"

_FIRST_SHELTERED = 2048


@functools.cache
def behind_launcher(python: str) -> str:
    """Return the interpreter that a venv's `python.exe` would start as another process."""
    if python == sys.executable:
        return str(sys._base_executable)  # type: ignore[attr-defined]
    program = "import os, sys; os.write(1, os.fsencode(sys._base_executable))"
    return os.fsdecode(subprocess.check_output([python, "-c", program], stdin=subprocess.DEVNULL))


@contextlib.contextmanager
def inheritable(files: Sequence[int]) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Yield the files' handles, and the options with which Popen passes those alone."""
    handles = [msvcrt.get_osfhandle(file) for file in files]
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    try:
        start_up = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        yield handles, {"startupinfo": start_up, "stdin": subprocess.PIPE}
    finally:
        for handle in handles:
            os.set_handle_inheritable(handle, False)


def give_channel(channel: int, process: subprocess.Popen[bytes]) -> None:
    """Share a socket with a process that will call `take`."""
    assert process.stdin is not None
    end = socket.socket(fileno=channel)
    try:
        # If the process has died already, its ending will say why.
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(end.share(process.pid))
    finally:
        end.detach()


def take(handles: Sequence[int]) -> list[int]:
    """Return the channel's number, and then a descriptor for each inherited file."""
    channel = socket.fromshare(sys.stdin.buffer.read())
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    files = [msvcrt.open_osfhandle(each, os.O_APPEND) for each in handles]
    if any(map(os.isatty, files)):  # A console takes any letter, and this stream's code page not.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return [channel.detach(), *files]


def _is_open(descriptor: int) -> bool:
    try:
        msvcrt.get_osfhandle(descriptor)
    except OSError:
        return False
    return True


def high_copy(descriptor: int) -> int:
    """Copy a descriptor to a high number that is free."""
    free = next(itertools.filterfalse(_is_open, itertools.count(_FIRST_SHELTERED)))
    return os.dup2(descriptor, free, inheritable=False)
