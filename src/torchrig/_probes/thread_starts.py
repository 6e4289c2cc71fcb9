"""Hearing of each Python thread just before it starts, on the thread that starts it."""

import functools
import threading
from collections.abc import Callable

from torchrig import _patches

Listener = Callable[[threading.Thread], None]
_listeners: list[Listener] = []


@functools.cache
def _patch() -> None:
    """It stays, since listeners need not leave in the order in which they came."""
    start = threading.Thread.start

    @functools.wraps(start)
    def announced(thread: threading.Thread) -> None:
        for listener in list(_listeners):
            listener(thread)
        start(thread)

    _patches.THREAD.put(threading.Thread, start=announced)


def listen(listener: Listener) -> Callable[[], None]:
    """Return what ends the listening."""
    _patch()
    _listeners.append(listener)
    return functools.partial(_listeners.remove, listener)
