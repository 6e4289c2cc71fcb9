"""Hearing what Python code does outside its own memory: to files, programs and connections."""

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from types import FrameType
from typing import Any, NamedTuple

from torchrig._probes.installed import is_installed

# A hook, or a module's body, is called from one of these.
_CALLERS = frozenset({"importlib", "_pytest", "pluggy", "torchrig"})


class Act(Enum):
    """What is done. Each value goes before the subject in a sentence."""

    MAKES = "made"
    REMOVES = "removed"
    RUNS = "ran"
    CONNECTS = "connected to"
    SIGNALS = "signalled process"


# For each audit event, its act, and which argument is the subject.
_EVENTS = {
    "open": (Act.MAKES, 0),
    "os.mkdir": (Act.MAKES, 0),
    "os.link": (Act.MAKES, 1),
    "os.symlink": (Act.MAKES, 1),
    "_winapi.CopyFile2": (Act.MAKES, 1),
    "os.rename": (Act.MAKES, 1),
    "sqlite3.connect": (Act.MAKES, 0),
    "os.remove": (Act.REMOVES, 0),
    "os.rmdir": (Act.REMOVES, 0),
    "shutil.rmtree": (Act.REMOVES, 0),
    "subprocess.Popen": (Act.RUNS, 0),
    "os.system": (Act.RUNS, 0),
    "os.posix_spawn": (Act.RUNS, 0),
    "socket.connect": (Act.CONNECTS, 1),
    "os.kill": (Act.SIGNALS, 0),
    "os.killpg": (Act.SIGNALS, 0),
}


class Effect(NamedTuple):
    """One act that is about to be done."""

    act: Act
    subject: str
    """An absolute path, a program, an address or a process id."""
    package: str
    """That of the hook or the module's body that does it, however indirectly."""
    is_projects: bool
    has_random_name: bool
    """`tempfile` has chosen it, so no other process asks for the same."""


def _doer(frame: FrameType | None) -> FrameType | None:
    """Return the outermost frame that is inside the innermost hook or import."""
    found = None
    while frame is not None and _package_of(frame) not in _CALLERS:
        found = frame
        frame = frame.f_back
    return found


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _subject(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Return None for an event that changes nothing, or that is part of another."""
    act, position = _EVENTS[event]
    subject = arguments[position]
    if event == "open" and not arguments[2] & os.O_CREAT:
        return None
    if event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1):
        return None  # Its path is relative to a descriptor, as in the middle of rmtree.
    if act not in (Act.MAKES, Act.REMOVES):
        return os.fsdecode(subject) if isinstance(subject, bytes) else str(subject)
    if not isinstance(subject, str | bytes | os.PathLike):
        return None
    return os.path.abspath(os.fsdecode(subject))


@contextlib.contextmanager
def hearing(listener: Callable[[Effect], object]) -> Iterator[None]:
    """Call `listener` just before each effect."""
    pid = os.getpid()

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or os.getpid() != pid:
            return
        try:
            subject = _subject(event, arguments)
        except OSError:  # The working folder has gone.
            return
        doer = _doer(sys._getframe().f_back)
        if subject is None or doer is None:
            return
        file = doer.f_code.co_filename
        is_projects = not (file.startswith("<frozen") or is_installed(file))
        has_random_name = _package_of(sys._getframe(1)) == "tempfile"
        act = _EVENTS[event][0]
        listener(Effect(act, subject, _package_of(doer), is_projects, has_random_name))

    hook: Any = functools.partial(hear)
    sys.addaudithook(hook)
    try:
        yield
    finally:
        # An audit hook cannot be removed. This one now runs no Python code for Dynamo to trace.
        hook.__setstate__((operator.is_, (), {}, None))
