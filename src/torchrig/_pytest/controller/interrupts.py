"""Ctrl-C and SIGTERM in the controller."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torchrig._process.signals import STOPPING, stop_at_sigterm


class Interrupts:
    """Takes them only between reports, so that every reporter is left whole."""

    def __init__(self, interrupt: Callable[[], object]) -> None:
        self._interrupt = interrupt
        self.came = False
        self._earlier_handlers: dict[int, Any] = {}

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

        if not self._earlier_handlers:
            for number in STOPPING:
                self._earlier_handlers[number] = signal.getsignal(number) or signal.SIG_DFL
            stop_at_sigterm(self._on_signal)
        signal.signal(signal.SIGINT, on_ctrl_c)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def close(self) -> None:
        """After one, a second SIGTERM may yet be on its way."""
        if not self.came:
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler)
