"""The signals by which a controller reaches its processes, and by which it is asked to stop."""

import contextlib
import signal
import sys
from collections.abc import Callable

import psutil

DUMP: int
"""Makes a process write every thread's stack and die. The handler needs no GIL."""
UNWIND: int | None
"""Makes it write the stacks too, and then raise Unwinding in its main thread."""
STOPPING: tuple[int, ...]
"""Those that ask a run to stop and write its reports, apart from Ctrl-C."""

if sys.platform == "win32":
    from torchrig._process.windows import signals as events

    DUMP = signal.SIGABRT
    UNWIND = None  # A signal ends no wait for a lock there.
    STOPPING = (signal.SIGTERM, signal.SIGBREAK)
else:
    DUMP = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
    UNWIND = signal.SIGUSR1 if DUMP == signal.SIGUSR2 else DUMP - 1
    STOPPING = (signal.SIGTERM,)
    # Without supervisors, nothing else would end the workers when a terminal is closed.
    if sys.platform != "linux" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        STOPPING += (signal.SIGHUP,)


def listen() -> None:
    """Let `send` reach this process."""
    if sys.platform == "win32":
        for number in (DUMP, signal.SIGINT):
            events.listen(number)
        # It reaches all on the console, and is the controller's to act on.
        signal.signal(signal.SIGBREAK, lambda *_: None)


def send(process: psutil.Process, number: int) -> None:
    if sys.platform == "win32":
        events.send(process.pid, number)
    else:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _interrupt() -> None:
    raise KeyboardInterrupt


def stop_at_sigterm(stop: Callable[[], object] = _interrupt) -> None:
    """Only the first counts: GNU timeout sends two, and the reports must outlast the second."""

    def on_signal(number: int, frame: object) -> None:
        signal.signal(number, lambda *_: None)  # Children would inherit SIG_IGN.
        stop()

    for number in STOPPING:
        signal.signal(number, on_signal)
