"""Calls that Linux has, and that a Python built for old systems lacks, as conda's does.

It imports little, as a warm client must.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`.
import os

_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_CLOSE_ON_EXEC = 1


def _from_libc(function: str, *arguments: int | bytes) -> int:
    import ctypes

    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = ctypes.CDLL(None, use_errno=True)[function](*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def pidfd_open(pid: int) -> int:
    """Return a descriptor that becomes readable when this process ends."""
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _from_libc("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(process: int, number: int) -> None:
    if hasattr(_signal, "pidfd_send_signal"):
        _signal.pidfd_send_signal(process, number)
    else:
        _from_libc("syscall", _PIDFD_SEND_SIGNAL, process, number, 0, 0)


def has_pidfds() -> bool:
    """Ask this on Linux alone."""
    try:
        os.close(pidfd_open(os.getpid()))
    except OSError:
        return False
    return True


def memfd_create(name: str) -> int:
    """Return a descriptor for a file that is only in memory."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _from_libc("memfd_create", name.encode(), _CLOSE_ON_EXEC)
