"""Timing a call within one process: warm-up, block length and samples."""

import os
import random
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from time import perf_counter

from torchrig._bench.plan import Method
from torchrig._probes import devices

_BLOCK_SECONDS = 0.001
_LEAST_WARMUP_SECONDS = 0.006
_MOST_WARMUP_SECONDS = 1.0
_STILL_IMPROVING = 0.95
_WINDOW = 3
_SPELL_SECONDS = 0.01
_BLOCKS_IN_A_SPELL = 4
_FEW_FAULTS = 16
_MOST_BLOCKS_FOR_HEAP = 16
_MOST_SECONDS_FOR_HEAP = 0.1
_MOST_COLD_CALLS = 200
_ballast: list[object] = []


def shift_heap() -> None:
    """Where objects happen to lie changes a small operator's speed, so make that random."""
    draw = random.Random(os.urandom(8))
    for size in range(16, 1024, 16):  # Each size has a pool of its own.
        _ballast.extend(bytes(size) for _ in range(draw.randrange(8)))
    _ballast.append(bytes(draw.randrange(1024, 65536)))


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


def _page_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def yardstick() -> float:
    """Time a fixed piece of work, which shows how quick the machine is just now."""
    return statistics.median(timeit.repeat("for n in range(4000): n * n", number=1, repeat=5))


class Stopwatch:
    """Times one call. Make it after the call has run once, when its devices are known."""

    def __init__(self, call: Callable[[], object], device: str, method: Method) -> None:
        self._call, self._is_on_cpu = call, device == "cpu"
        self._method = method
        self.length = method.block_length or 1
        self.per_call = _BLOCK_SECONDS
        wait = waiter(device)

        def settled_clock() -> float:
            wait()
            return perf_counter()

        self._timer = timeit.Timer(call, timer=settled_clock)

    def block(self) -> float:
        """Return the mean seconds of a call, over one block."""
        return self._timer.timeit(self.length) / self.length

    def clear_spell(self, before_block: Callable[[], object]) -> float:
        """Time short blocks over several time slices, to catch some with every thread running."""
        calls, times, end = max(1, self.length // 3), list[float](), perf_counter() + _SPELL_SECONDS
        while len(times) < _BLOCKS_IN_A_SPELL or perf_counter() < end:
            before_block()
            times.append(self._timer.timeit(calls) / calls)
        return sorted(times)[len(times) // 8]

    def wake(self) -> None:
        """After a pause, wake the threads and refill the caches. A long call needs none."""
        if self.length > 1:
            self._timer.timeit(max(1, self.length // 8))

    def warm_up(self, first_call: float, before_block: Callable[[], object] = object) -> None:
        """Run until blocks stop getting quicker, and fit their length to the call as it does."""
        fixed_calls, times, started = self._method.warmup_calls, [first_call], perf_counter()
        self.per_call = first_call
        if fixed_calls:
            self._timer.timeit(fixed_calls)
        if fixed_calls is not None and self._method.block_length:
            return
        quiet = 0
        while True:
            before_block()
            faults = _page_faults()
            times.append(self.block())
            faults = _page_faults() - faults
            self.per_call = max(min(times[-_WINDOW:]), 1e-9)  # One block may have been held up.
            fitting = max(1, round(_BLOCK_SECONDS / self.per_call))
            if not self._method.block_length:
                self.length = min(fitting, 10 * self.length)
            spent = perf_counter() - started
            if spent >= _MOST_WARMUP_SECONDS:
                return
            # A young heap takes fresh pages for a dozen calls, at a steady cost that then ends.
            quiet = 0 if faults > _FEW_FAULTS else quiet + 1
            if quiet < 2 and len(times) < _MOST_BLOCKS_FOR_HEAP and spent < _MOST_SECONDS_FOR_HEAP:
                continue
            if spent >= _LEAST_WARMUP_SECONDS and len(times) >= 2 * _WINDOW:
                earlier, latest = times[-2 * _WINDOW : -_WINDOW], times[-_WINDOW:]
                if statistics.median(latest) >= _STILL_IMPROVING * statistics.median(earlier):
                    return

    def device_times(self, seconds: float, per_call: float) -> list[float]:
        """Time single calls on the accelerators in use, with cold caches; the busiest counts."""
        count = min(_MOST_COLD_CALLS, max(_WINDOW, round(seconds / per_call)))
        timers = filter(None, map(devices.current.cold_timer, self._devices()))
        return max((time_calls(self._call, count) for time_calls in timers), key=sum, default=[])

    def _devices(self) -> list[int]:
        """A CPU case may have a context that its call has nothing to do with."""
        cuda, used = devices.current, devices.current.used()
        if not (self._is_on_cpu and used and cuda.has_statistics()):
            return used
        for index in used:
            cuda.reset_peak(index)
        self._call()
        return list(filter(cuda.peak, used))
