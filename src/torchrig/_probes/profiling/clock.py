"""The time of day in nanoseconds, as fine as the profiler's, whose events it is set beside."""

import ctypes
import sys
import time
from collections.abc import Callable

time_ns: Callable[[], int] = time.time_ns

if sys.platform == "win32" and sys.version_info < (3, 13):  # Its own moves in steps of 16 ms.
    _TICKS_FROM_1601_TO_1970 = 116_444_736_000_000_000
    _NANOSECONDS_IN_A_TICK = 100
    _read = ctypes.PyDLL("kernel32").GetSystemTimePreciseAsFileTime

    def _precise_time_ns() -> int:
        ticks = ctypes.c_uint64()
        _read(ctypes.byref(ticks))
        return (ticks.value - _TICKS_FROM_1601_TO_1970) * _NANOSECONDS_IN_A_TICK

    time_ns = _precise_time_ns
