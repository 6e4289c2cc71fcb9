"""Ctrl-C and SIGTERM in the controller."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torchrig._process.signals import stop_at_sigterm


class Interrupts:
    """Takes them only between reports, so that every reporter is left whole."""

    def __init__(self, interrupt: Callable[[], object]) -> None:
        self._interrupt = interrupt
        self.came = False
        self._sigterm: Any = None

    def _on_signal(self) -> None:
        self.came = True
        self._interrupt()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """SIGTERM stays ours afterwards, so that it cannot cut the reports short."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or (usual := signal.getsignal(signal.SIGINT)) is None:
            yield
            return

        def on_ctrl_c(number: int, frame: object) -> None:
            signal.signal(number, usual)  # A second one does not wait.
            self._on_signal()

        if self._sigterm is None:
            self._sigterm = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            stop_at_sigterm(self._on_signal)
        signal.signal(signal.SIGINT, on_ctrl_c)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def close(self) -> None:
        """After one, a second SIGTERM may yet be on its way."""
        if self._sigterm is not None and not self.came:
            signal.signal(signal.SIGTERM, self._sigterm)
