"""Which other Python threads have run, since the profiler does not see what they do.

torch can record every thread's operators, but then it records no memory, and it can hang as it
stops while one of them is at work.
"""

import contextlib
import sys
import threading
import time

from torchrig._probes import thread_starts
from torchrig._probes.machine import thread_clock
from torchrig._probes.state import is_a_librarys

_SECONDS_TO_WAKE = 20e-6


def _seconds_of(thread: threading.Thread) -> float:
    """Return its time on a core. Only Linux tells that, so elsewhere it may have run all along."""
    if sys.platform == "linux" and thread.native_id:
        with contextlib.suppress(OSError):  # It has just ended.
            return time.clock_gettime(thread_clock(thread.native_id))
    return time.perf_counter()


class OtherThreads:
    """Notes which have run from its making until `stop`. Libraries' own helpers are left out."""

    def __init__(self) -> None:
        own = threading.current_thread()
        others = (each for each in threading.enumerate() if each is not own)
        self._seconds = {each: _seconds_of(each) for each in others if not is_a_librarys(each)}
        self._names: list[str] = []
        # A thread that begins and ends within a block is never among those that are listed.
        self._stop_listening = thread_starts.listen(self._note)

    def _note(self, thread: threading.Thread) -> None:
        if not is_a_librarys(thread):
            self._names.append(thread.name)

    def names(self) -> list[str]:
        for thread, before in list(self._seconds.items()):
            if not thread.is_alive() or _seconds_of(thread) > before + _SECONDS_TO_WAKE:
                self._names.append(thread.name)
                del self._seconds[thread]
        return self._names

    def stop(self) -> None:
        self.names()
        self._seconds.clear()
        self._stop_listening()
