"""Being asked to stop."""

import signal
from collections.abc import Callable


def _interrupt() -> None:
    raise KeyboardInterrupt


def stop_at_sigterm(stop: Callable[[], object] = _interrupt) -> None:
    """Only the first counts: GNU timeout sends two, and the reports must outlast the second."""

    def on_signal(number: int, frame: object) -> None:
        signal.signal(number, lambda *_: None)  # Children would inherit SIG_IGN.
        stop()

    signal.signal(signal.SIGTERM, on_signal)
