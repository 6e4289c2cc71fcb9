"""Timing a call within one process: warm-up, block length and samples."""

import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from time import perf_counter

from torchrig._bench.plan import Method
from torchrig._probes import devices

_BLOCK_SECONDS = 0.002
_LEAST_WARMUP_SECONDS = 0.012
_MOST_WARMUP_SECONDS = 1.0
_STILL_IMPROVING = 0.95
_WINDOW = 3
_MOST_COLD_CALLS = 200


def waiter(device: str) -> Callable[[], None]:
    """Return a function that waits for each accelerator in use, whatever the case is called."""
    kind = device.partition(":")[0]
    known = kind in ("cpu", "meta", devices.current.kind)
    other = None if known else getattr(sys.modules.get("torch"), kind, None)
    waits = [partial(devices.current.synchronize, index) for index in devices.current.used()]
    if other is not None and hasattr(other, "synchronize"):
        waits.append(other.synchronize)

    def wait() -> None:
        for each in waits:
            each()

    return wait


class Stopwatch:
    """Make one after the call has run once, when the devices that it uses are known."""

    def __init__(self, call: Callable[[], object], device: str, method: Method) -> None:
        self._call = call
        self._method = method
        self.length = method.block_length or 1
        wait = waiter(device)

        def settled_clock() -> float:
            wait()
            return perf_counter()

        self._timer = timeit.Timer(call, timer=settled_clock)

    def block(self) -> float:
        """Return the mean seconds of a call, over one block."""
        return self._timer.timeit(self.length) / self.length

    def warm_up(self, first_call: float) -> None:
        """Run until blocks stop getting quicker, and fit their length to the call as it does."""
        fixed_calls, times, started = self._method.warmup_calls, [first_call], perf_counter()
        if fixed_calls:
            self._timer.timeit(fixed_calls)
        if fixed_calls is not None and self._method.block_length:
            return
        while True:
            times.append(self.block())
            fitting = max(1, round(_BLOCK_SECONDS / max(times[-1], 1e-9)))
            if not self._method.block_length:
                self.length = min(fitting, 10 * self.length)
            spent = perf_counter() - started
            if spent >= _MOST_WARMUP_SECONDS:
                return
            if spent >= _LEAST_WARMUP_SECONDS and len(times) >= 2 * _WINDOW:
                earlier, latest = times[-2 * _WINDOW : -_WINDOW], times[-_WINDOW:]
                if statistics.median(latest) >= _STILL_IMPROVING * statistics.median(earlier):
                    return

    def device_times(self, seconds: float, per_call: float) -> list[float]:
        """Time single calls on the accelerators in use, with cold caches; the busiest counts."""
        count = min(_MOST_COLD_CALLS, max(_WINDOW, round(seconds / per_call)))
        timers = map(devices.current.cold_timer, devices.current.used())
        return max((time_calls(self._call, count) for time_calls in timers), key=sum, default=[])
