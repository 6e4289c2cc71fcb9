"""Timing a call within one process: warm-up, block length and samples."""

import contextlib
import os
import random
import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

from torchrig._bench.child.device_timing import Clocks, ColdTimer, DeviceTimes
from torchrig._bench.child.workloads import Prepared
from torchrig._bench.plan import Method
from torchrig._bench.stats import settling
from torchrig._probes import cores, devices

_BLOCK_SECONDS = 0.001
_LEAST_WARMUP_SECONDS = 0.006
_MOST_WARMUP_SECONDS = 1.0
_STILL_IMPROVING = 0.95
_WINDOW = 3
_FIRST_WATCH_SECONDS = 0.1
_LONGEST_WATCH_SECONDS = 12.0
_NOTICEABLE_WARMUP_SECONDS = 0.03
_SECONDS_FOR_RETAKES = 0.02
_CLEAR = 0.02
_SHORTEST_SLICE = 0.008
_BLOCKS_IN_A_SLICE = 4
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

    def __init__(
        self, prepared: Prepared, device: str, method: Method, stay: Callable[[], object] = object
    ) -> None:
        """`stay` is called before each block, to keep the threads on their cores."""
        rounds = prepared.rounds
        if rounds is not None:
            method = replace(method, block_length=rounds.length, warmup_calls=0)
        self._prepared = prepared
        self._is_on_cpu = device == "cpu"
        self._stay = stay
        self._method = method
        self.length = method.block_length or 1
        self.per_call = _BLOCK_SECONDS
        self.has_settled = True
        self._history: list[tuple[float, float]] = []
        self.clocks = Clocks()
        wait = waiter(device)

        def settled_clock() -> float:
            wait()
            return perf_counter()

        self._timer = timeit.Timer(prepared.call, timer=settled_clock)

    def block(self) -> float:
        """Return the mean seconds of a call, over one block."""
        with self._prepared.round():
            return self._timer.timeit(self.length) / self.length

    def clear_block(self, waits: cores.Waits) -> tuple[float, float]:
        """Take a block again while its threads wait for a core, or its device is throttled.

        Return its time, and the share of that spent waiting.
        """
        tries = []
        end = perf_counter() + _SECONDS_FOR_RETAKES
        while True:
            self._stay()
            with self._prepared.round():
                before = waits.seconds()
                seconds = max(self._timer.timeit(self.length), 1e-12)
                share = min(max(waits.seconds() - before, 0) / seconds, 1)
            if self._prepared.rounds is None and self.clocks.wants_a_retake():
                self.wake()
                continue
            if share < _CLEAR:
                return seconds / self.length, share
            waits.ask_for_slices(
                max(_SHORTEST_SLICE, _BLOCKS_IN_A_SLICE * self.length * self.per_call)
            )
            tries.append((seconds / self.length, share))
            if perf_counter() >= end:
                return min(tries)

    def wake(self) -> None:
        """After a pause, wake the threads and refill the caches. A long call needs none."""
        if self.length > 1 and self._prepared.rounds is None:
            self._timer.timeit(max(1, self.length // 8))

    def warm_up(self, first_call: float, settling_s: float | None = 0.0) -> float:
        """Return how long the call took to settle. Unless told that, watch it for as long."""
        self.per_call = first_call
        self._started = perf_counter()
        for _ in range(rounds.warm_ups if (rounds := self._prepared.rounds) else 0):
            self.block()
        fixed_calls = self._method.warmup_calls
        if fixed_calls:
            self._timer.timeit(fixed_calls)
        if fixed_calls is None or not self._method.block_length:
            self._warm_briefly(first_call)
        if fixed_calls is not None or settling_s == 0:
            return 0.0
        self._warm_until(settling_s or _FIRST_WATCH_SECONDS)
        longest = min(_LONGEST_WATCH_SECONDS, self._method.timeout / 4 or _LONGEST_WATCH_SECONDS)
        while settling_s is None and self.has_settled and settling.is_falling(self._history):
            self.has_settled = (watched := self._history[-1][0]) < longest
            self._warm_until(min(2 * watched, longest))
        if not self.has_settled:
            return self._history[-1][0]
        needed = settling.seconds_to_settle(self._history)
        return (settling_s or needed) if needed > _NOTICEABLE_WARMUP_SECONDS else 0.0

    def _warm_until(self, seconds: float) -> None:
        while self._history[-1][0] < seconds:
            self._warm_block()

    def _warm_block(self) -> float:
        """It also fits the block's length to the call."""
        self._stay()
        time = self.block()
        self._history.append((perf_counter() - self._started, time))
        latest = min(each for _, each in self._history[-_WINDOW:])  # One may have been held up.
        self.per_call = max(latest, 1e-9)
        if not self._method.block_length:
            self.length = min(max(1, round(_BLOCK_SECONDS / self.per_call)), 10 * self.length)
        return time

    def _warm_briefly(self, first_call: float) -> None:
        """Run until one block is no quicker than the last few."""
        times = [first_call]
        quiet = 0
        while True:
            faults = _page_faults()
            times.append(self._warm_block())
            faults = _page_faults() - faults
            spent = perf_counter() - self._started
            if spent >= _MOST_WARMUP_SECONDS:
                return
            # A young heap takes fresh pages for a dozen calls, at a steady cost that then ends.
            quiet = 0 if faults > _FEW_FAULTS else quiet + 1
            if quiet < 2 and len(times) < _MOST_BLOCKS_FOR_HEAP and spent < _MOST_SECONDS_FOR_HEAP:
                continue
            if spent >= _LEAST_WARMUP_SECONDS and len(times) >= 2 * _WINDOW:
                earlier = times[-2 * _WINDOW : -_WINDOW]
                latest = times[-_WINDOW:]
                if statistics.median(latest) >= _STILL_IMPROVING * statistics.median(earlier):
                    return

    def device_times(self, seconds: float, per_call: float) -> DeviceTimes:
        """Time single calls on the accelerators in use, with cold caches; the busiest counts."""
        count = min(_MOST_COLD_CALLS, max(_WINDOW, round(seconds / per_call)))
        timers = []
        for index in self._devices() if self._prepared.rounds is None else ():
            with contextlib.suppress(sys.modules["torch"].OutOfMemoryError):
                timers.append(ColdTimer(index, self._prepared.call, self.clocks))
        found = (timer.times(count) for timer in timers)
        return max(found, key=lambda each: sum(each.seconds), default=DeviceTimes([], False))

    def _devices(self) -> list[int]:
        """A CPU case may have a context that its call has nothing to do with."""
        cuda = devices.current
        used = devices.current.used()
        if not (self._is_on_cpu and used and cuda.has_statistics()):
            return used
        for index in used:
            cuda.reset_peak(index)
        self._prepared.call()
        return list(filter(cuda.peak, used))
