"""Timing single calls by a device's own clock, without the time that the host takes to launch."""

import sys
from collections.abc import Callable
from time import perf_counter, sleep
from typing import NamedTuple

from torchrig._probes import devices

_CYCLES_TO_CALIBRATE = 1_000_000
_LEAST_HOLD_SECONDS = 50e-6
_HOLD_OVER_HOST = 1.5
_MORE_SECONDS_TO_TRY = (0.0, 0.002, 0.02)
_LONGEST_CALL_TRIED_AGAIN = 0.05
_LEAST_SECONDS_ON_OTHER_STREAMS = 100e-6
_FULL_SPEED = 0.85
_SECONDS_TO_COOL = 0.05
_MOST_COOLINGS = 10


class Clocks:
    """Tells when a device in use runs slower than it can."""

    def __init__(self) -> None:
        self._highest = dict.fromkeys(devices.current.used(), 0)
        self._coolings_left = _MOST_COOLINGS
        self.has_stayed_slow = False
        """A sample has had to be kept although the clock was low."""

    def _is_low(self) -> bool:
        is_low = False
        for index, highest in self._highest.items():
            megahertz, is_throttled = devices.current.clock(index)
            self._highest[index] = max(highest, megahertz)
            is_low |= is_throttled or 0 < megahertz < _FULL_SPEED * highest
        return is_low

    def wants_a_retake(self) -> bool:
        """Call this after a sample. It lets the device cool first, for as long as that may help."""
        if not self._is_low():
            return False
        if not self._coolings_left:
            self.has_stayed_slow = True
            return False
        self._coolings_left -= 1
        sleep(_SECONDS_TO_COOL)
        return True


class DeviceTimes(NamedTuple):
    seconds: list[float]
    is_held: bool
    """The device began each call only once all of it was queued, and ended it on one stream."""


class _Sample(NamedTuple):
    seconds: float
    on_host_s: float
    is_held: bool


class ColdTimer:
    """Times calls on one device's current stream, each with the caches emptied.

    A kernel that spins for a set time holds the stream while the call is queued. Since that kernel
    ends by itself, a call that waits for the device cannot hang behind it.
    """

    def __init__(self, index: int, call: Callable[[], object], clocks: Clocks) -> None:
        """Raises torch's OutOfMemoryError if the device is too full for what empties the caches."""
        torch = sys.modules["torch"]
        self._cuda = torch.cuda
        self._index = index
        self._call = call
        self._clocks = clocks
        self._cycles_per_s = 0.0
        # Twice the L2 cache, whose replacement policy is not exactly least-recently-used.
        size = 2 * self._cuda.get_device_properties(index).L2_cache_size
        self._ballast = torch.empty(size, dtype=torch.int8, device=f"cuda:{index}")
        self._start = self._cuda.Event(enable_timing=True)
        self._end = self._cuda.Event(enable_timing=True)

    def _spin(self, cycles: float) -> None:
        with self._cuda.device(self._index):
            self._cuda._sleep(round(cycles))

    def _sample(self, call: Callable[[], object], cycles: float) -> _Sample:
        stream = self._cuda.current_stream(self._index)
        began = perf_counter()
        if cycles:
            self._spin(cycles)
        self._ballast.zero_()
        self._start.record(stream)
        call()
        self._end.record(stream)
        is_held = not self._start.query()
        on_host_s = perf_counter() - began
        devices.current.synchronize(self._index)
        return _Sample(self._start.elapsed_time(self._end) / 1000, on_host_s, is_held)

    def _calibrate(self) -> None:
        spins = [self._sample(lambda: self._spin(_CYCLES_TO_CALIBRATE), 0) for _ in range(2)]
        self._cycles_per_s = _CYCLES_TO_CALIBRATE / max(min(each.seconds for each in spins), 1e-6)

    def _held_sample(self, on_host_s: float) -> _Sample:
        """The host may be slow for a moment. If it outlasts every hold, it waits for the device."""
        hold_s = _HOLD_OVER_HOST * on_host_s + _LEAST_HOLD_SECONDS
        for more_s in _MORE_SECONDS_TO_TRY:
            sample = self._sample(self._call, self._cycles_per_s * (hold_s + more_s))
            if sample.is_held or on_host_s > _LONGEST_CALL_TRIED_AGAIN:
                break
        return sample

    def _outlasts_its_stream(self) -> bool:
        """Say whether the device is still at work, on other streams, once this one has ended."""
        self._call()
        self._cuda.current_stream(self._index).synchronize()
        began = perf_counter()
        devices.current.synchronize(self._index)
        return perf_counter() - began > _LEAST_SECONDS_ON_OTHER_STREAMS

    def times(self, count: int) -> DeviceTimes:
        self._calibrate()
        on_host_s = self._sample(self._call, 0).on_host_s
        # Several times, since the host may have been held up.
        uses_other_streams = all(self._outlasts_its_stream() for _ in range(3))
        is_held = not uses_other_streams and self._held_sample(on_host_s).is_held
        seconds: list[float] = []
        failed_holds = 0
        while len(seconds) < count:
            sample = self._held_sample(on_host_s) if is_held else self._sample(self._call, 0)
            if is_held and not sample.is_held:  # It waits for the device in some calls only.
                failed_holds += 1
                is_held = failed_holds <= count
            elif not self._clocks.wants_a_retake():
                seconds.append(sample.seconds)
        return DeviceTimes(seconds, is_held)
