"""Signals between processes, which Windows lacks, made of named events.

When an event is set, a thread of the system's calls the C runtime's `raise`. No Python code runs
on the way, so a process answers even while a hung thread holds the GIL.
"""

import contextlib
import ctypes
import os
import re
import sys
from ctypes.wintypes import HANDLE

from torchrig._process.windows import kernel

assert sys.platform == "win32"

_FOR_EVER = 0xFFFFFFFF
_ON_THE_WAITING_THREAD = 0x4
_RIGHT_TO_SET = 0x2
_HEADING = re.compile(r"^(?:Windows fatal exception|Fatal Python error): .*\n", re.MULTILINE)


def _event_name(pid: int, number: int) -> str:
    return f"Local\\torchrig-{pid}-signal-{number}"


def listen(number: int) -> None:
    """Let other processes `send` this signal here."""
    event = kernel.create_event(None, False, False, _event_name(os.getpid(), number))
    raise_signal = ctypes.CDLL("ucrtbase")["raise"]
    registration = ctypes.byref(HANDLE())
    kernel.call_on_event(
        registration, event, raise_signal, int(number), _FOR_EVER, _ON_THE_WAITING_THREAD
    )


def send(pid: int, number: int) -> None:
    """Raise a signal in a process. One that does not listen yet, or has gone, is left alone."""
    with contextlib.suppress(OSError):
        event = kernel.open_event(_RIGHT_TO_SET, False, _event_name(pid, number))
        try:
            kernel.set_event(event)
        finally:
            kernel.close_handle(event)


def last_dump(stacks: str, *, was_asked_for: bool) -> str:
    """Return the last of faulthandler's dumps. It also writes one for a fault that is then handled.

    One that `was_asked_for` loses its heading, which would speak of an abort.
    """
    stacks = stacks.replace("\r\n", "\n")
    headings = list(_HEADING.finditer(stacks))
    if not headings:
        return stacks
    return stacks[headings[-1].end() if was_asked_for else headings[-1].start() :]
