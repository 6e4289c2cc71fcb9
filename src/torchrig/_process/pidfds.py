"""Linux's descriptors for processes. It imports little, as a warm client must.

A Python built for old kernels, as conda's is, lacks these functions though the kernel has them.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`.
import os

_SEND_SIGNAL = 424
_OPEN = 434


def _system_call(*arguments: int) -> int:
    import ctypes

    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def of(pid: int) -> int:
    """Return a descriptor that becomes readable when this process ends."""
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _system_call(_OPEN, pid, 0)


def send_signal(process: int, number: int) -> None:
    if hasattr(_signal, "pidfd_send_signal"):
        _signal.pidfd_send_signal(process, number)
    else:
        _system_call(_SEND_SIGNAL, process, number, 0, 0)


def are_available() -> bool:
    """Ask this on Linux alone."""
    try:
        os.close(of(os.getpid()))
    except OSError:
        return False
    return True
