"""Taking one process's samples of a case's variants, alone or in turns with another version."""

import contextlib
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

from torchrig._bench.child import observing, timing
from torchrig._bench.child.timing import Stopwatch
from torchrig._bench.child.workloads import Prepared
from torchrig._bench.messages import Core, Order, Ready, Sample
from torchrig._bench.plan import Method
from torchrig._probes import cores
from torchrig._probes.profiling import compilers, tracing
from torchrig._process.link import Link
from torchrig._records.bench import CaseInfo, ProcessSamples

_SAMPLING_SECONDS = 0.025
_FEWEST_BLOCKS = 3
_UNSETTLED = "it was still getting quicker after {:.0f} s, so its time has not settled"
_NOT_HELD = "it waits for the device or leaves work on other streams, so its device time is rough"
_THROTTLED = "the GPU's clock was lowered while it was timed, and did not recover"
_RECOMPILED = "it recompiled while being timed; TORCH_LOGS=recompiles says why"

Blaming = Callable[..., contextlib.AbstractContextManager[None]]
"""Takes variants' names, and makes any error in its block their failure."""


class Sampler:
    """Adds timings to the variants' samples. Make it before the case is set up."""

    def __init__(
        self,
        info: CaseInfo,
        order: Order,
        method: Method,
        link: Link,
        samples: dict[str, Sample],
        blaming: Blaming,
    ) -> None:
        self._info = info
        self._order = order
        self._method = method
        self._link = link
        self._samples = samples
        self._blaming = blaming
        self._cores = cores.CoreChoice()

    def time(self, ready: dict[str, Prepared], mode: str) -> None:
        """Warm these variants up and time them. The first process also looks at what they do."""
        watches: dict[str, Stopwatch] = {}
        known = self._order.settling_s
        stay = partial(self._cores.take, None)
        for name, prepared in ready.items():
            with self._blaming(name):
                sample = self._samples[name]
                watch = Stopwatch(prepared, self._info.device, self._method, stay)
                settling_s = None if known is None else known.get(name, 0.0)
                sample.settling_s = watch.warm_up(sample.first_call, settling_s)
                if not watch.has_settled:
                    sample.warnings.append(_UNSETTLED.format(sample.settling_s))
                watches[name] = watch
        if not watches:
            return
        self._waits = cores.Waits(is_team=self._cores.is_team)
        with self._blaming(*watches), contextlib.closing(self._waits):
            if self._order.paced:
                self._take_turns(watches, ready)
            else:
                self._sample(watches)
        if self._order.profiles:
            return
        yardstick = timing.yardstick()
        for name, watch in watches.items():
            sample = self._samples[name]
            if sample.status == "ok":
                with self._blaming(name):
                    self._time_on_devices(watch, sample, yardstick)
                    if self._order.first:
                        self._observe(ready[name], sample)
                        self._trace(ready[name], name, mode)

    def _time_on_devices(self, watch: Stopwatch, sample: Sample, yardstick: float) -> None:
        times = sample.timings.times_s
        cold = watch.device_times(_SAMPLING_SECONDS, statistics.median(times))
        sample.timings = ProcessSamples(watch.length, times, cold.seconds, yardstick)
        if cold.seconds:
            sample.timings.device_is_held = cold.is_held
        if cold.seconds and not cold.is_held:
            sample.warnings.append(_NOT_HELD)
        if watch.clocks.has_stayed_slow:
            sample.warnings.append(_THROTTLED)

    def _sample(self, watches: dict[str, Stopwatch]) -> None:
        """Alternate the variants' blocks in random order, so that drift falls on all alike."""
        names = list(watches)
        shuffle = random.SystemRandom().shuffle
        seconds = max(
            _SAMPLING_SECONDS, self._method.least_measured / self._method.fewest_processes
        )
        end = perf_counter() + seconds * len(names)
        rounds = 0
        while rounds < _FEWEST_BLOCKS or perf_counter() < end:
            rounds += 1
            shuffle(names)
            for name in names:
                self._time_block(name, watches[name])

    def _take_turns(self, watches: dict[str, Stopwatch], ready: dict[str, Prepared]) -> None:
        blocks = {name: (watch.length, watch.per_call) for name, watch in watches.items()}
        self._link.send_and_pause(Ready(blocks, Core(cores.current())))
        while (turn := self._link.receive()) is not None:
            self._cores.take(turn.core.number)
            watch = watches[turn.variant]
            watch.length = turn.length
            watch.wake()
            if self._order.profiles:
                profile = observing.profile(ready[turn.variant], turn.length)
                self._samples[turn.variant].profiles += [profile] if profile else []
            else:
                self._time_block(turn.variant, watch)
            self._link.send_and_pause(Core(cores.current()))

    def _time_block(self, name: str, watch: Stopwatch) -> None:
        sample = self._samples[name]
        compilations = compilers.compilations()
        seconds, held_up = watch.clear_block(self._waits)
        sample.timings.times_s.append(seconds)
        sample.held_up.append(held_up)
        if compilers.compilations() > compilations and _RECOMPILED not in sample.warnings:
            sample.warnings.append(_RECOMPILED)

    def _trace(self, prepared: Prepared, variant: str, mode: str) -> None:
        folder = self._method.traces
        if folder is not None:
            info = self._info
            warnings = self._samples[variant].warnings
            label = " ".join([info.id, variant, info.device, mode, info.compiler])
            file = Path(folder, tracing.file_name(label, info.location.rpartition(":")[0]))
            traced = tracing.quietly(file, lambda why: warnings.append(f"it has no trace: {why}"))
            with prepared.round(), traced:
                prepared.call()

    def _observe(self, prepared: Prepared, sample: Sample) -> None:
        with prepared.round():
            missed = observing.observe(prepared.call, sample)
        if missed is not None:
            sample.warnings.append(f"its path and its CPU memory were not seen: {missed}")
            return
        asked = self._info.compiler not in ("eager", "jit")
        # A compiled backward runs in no region, so there only its graph can be seen.
        ran = compilers.graphs() and (prepared.leaves or "compile.executed" in sample.path)
        if compilers.recompile_limit_hits() and (asked or sample.compiled):
            sample.warnings.append(
                "it fell back to eager after too many recompiles; TORCH_LOGS=recompiles says why"
            )
        elif asked and not ran:
            sample.warnings.append(
                "it fell back to eager: no compiled code ran; TORCH_LOGS=graph_breaks says why"
            )
