"""What one fresh process does with one case: set it up, then time it or check it."""

import contextlib
import copy
import random
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from torchrig._bench import workloads
from torchrig._bench.api import Model
from torchrig._bench.cases import Case
from torchrig._bench.plan import BadInputError, Method
from torchrig._bench.timing import Stopwatch, waiter
from torchrig._bench.workloads import Prepared, tensors_in
from torchrig._probes import census, devices, holders, leaks, profile
from torchrig._probes.seeds import Seeds
from torchrig._records.bench import Status
from torchrig._records.leaks import by_device, explanation, total_by_device

_SAMPLING_SECONDS = 0.025
_FEWEST_BLOCKS = 3


@dataclass(frozen=True)
class Order:
    mode: str
    first: bool
    """The first process also compares the variants, and measures memory."""
    left_out: frozenset[str]


@dataclass(frozen=True)
class Trying:
    """Sent before a variant's own work, so that a crash is put down to it alone."""

    variant: str | None
    variants: list[str]
    mode: str


@dataclass
class Sample:
    status: Status = "ok"
    message: str = ""
    details: str = ""
    times: list[float] = field(default_factory=list)
    device_times: list[float] = field(default_factory=list)
    block_length: int = 0
    first_call: float = 0.0
    compiled: bool = False
    peak_bytes: dict[str, int] = field(default_factory=dict)
    flops: float | None = None
    bytes: float | None = None
    warnings: list[str] = field(default_factory=list)


class _WrongError(Exception):
    """It ran, but did not give what it should."""


def _is_out_of_memory(error: BaseException) -> bool:
    torchs = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torchs) or "DefaultCPUAllocator" in str(error)


def _copy(value: Any) -> Any:
    """Keep an output as it is now, since the next variant may write to the same buffer."""
    if not tensors_in(value):
        return copy.copy(value)
    return [each.detach().clone() for each in tensors_in(value)]


class Trial:
    def __init__(
        self, case: Case, order: Order, method: Method, seeds: Seeds, tell: Callable[[Trying], None]
    ) -> None:
        self._case = case
        self._order = order
        self._method = method
        self._tell = tell
        self._reseed = partial(
            seeds.start_test, case.info.id, case.info.location.rpartition(":")[0]
        )
        self._variants: list[str] = []
        self.mode = order.mode or "forward"
        self.also_trains = False
        self.samples: dict[str, Sample] = {}

    @contextlib.contextmanager
    def _blaming(self, *variants: str) -> Iterator[None]:
        self._tell(Trying(variants[0] if len(variants) == 1 else None, self._variants, self.mode))
        try:
            yield
        except (Exception, SystemExit) as error:
            message, details = f"{type(error).__name__}: {error}", traceback.format_exc()
            status: Status = "out-of-memory" if _is_out_of_memory(error) else "failed"
            if isinstance(error, NotImplementedError):
                status, message, details = "skipped", str(error) or "not implemented", ""
            elif isinstance(error, _WrongError | BadInputError):
                message, details = str(error), ""
            for variant in variants:
                self.samples[variant] = Sample(status, message, details)

    def run(self) -> None:
        if (missing := workloads.why_unavailable(self._case.info.device)) is not None:
            self.samples[""] = Sample("skipped", missing)
        elif self._method.check:
            self._check()
        else:
            self._time(self._first_calls())

    def _set_up(self) -> dict[str, Any]:
        with self._blaming(""):
            self._reseed()
            made = workloads.variants_of(self._case, self._case.set_up(self._order.mode))
            self._variants = list(made)
            if not self._order.mode and isinstance(first := made[self._variants[0]], Model):
                self.mode, self.also_trains = "eval", first.loss is not None
            return {name: each for name, each in made.items() if name not in self._order.left_out}
        return {}

    def _first_calls(self) -> dict[str, Prepared]:
        """Run each variant once, and return those that work and agree with the first."""
        ready: dict[str, Prepared] = {}
        expected: tuple[Prepared, Any] | None = None
        for name, made in self._set_up().items():
            with self._blaming(name):
                self._reseed()
                compilations, started = profile.compilations(), perf_counter()
                prepared = workloads.prepare(self._case, made, self.mode)
                result = prepared.call()
                waiter(self._case.info.device)()
                self.samples[name] = Sample(
                    first_call=perf_counter() - started,
                    compiled=profile.compilations() > compilations,
                    flops=prepared.flops,
                    bytes=prepared.bytes,
                )
                if self._method.check:
                    self._inspect([result, prepared.output])
                if self._order.first and len(self._variants) > 1:
                    if name == self._variants[0]:
                        expected = (prepared, _copy(result))
                    else:
                        self._compare(prepared, _copy(result), expected)
                ready[name] = prepared
        return ready

    def _compare(self, ours: Prepared, result: Any, expected: tuple[Prepared, Any] | None) -> None:
        baseline = self._variants[0]
        if expected is None:
            raise NotImplementedError(f"there is no result from {baseline!r} to check it against")
        theirs, wanted = expected
        if ours.leaves:  # Compare the outputs, and the gradients of the inputs that they share.
            positions = {id(leaf): position for position, leaf in enumerate(theirs.leaves)}
            shared = [
                (i, positions[id(leaf)])
                for i, leaf in enumerate(ours.leaves)
                if id(leaf) in positions
            ]
            if len(result) != len(ours.leaves) or len(wanted) != len(theirs.leaves):
                shared = []  # Some input has no gradient, so positions mean nothing.
            result = [*_copy(ours.output), *(result[mine] for mine, _ in shared)]
            wanted = [*_copy(theirs.output), *(wanted[other] for _, other in shared)]
        if result is None and wanted is None:
            raise _WrongError("variants must return their results, so that they can be compared")
        from torch.testing import assert_close

        rtol, atol = self._case.rtol, self._case.atol
        if (rtol is None) != (atol is None):
            rtol, atol = rtol or 0.0, atol or 0.0
        try:
            if tensors_in(wanted) or not isinstance(wanted, str):
                assert_close(result, wanted, rtol=rtol, atol=atol, equal_nan=True)
            elif result != wanted:
                raise AssertionError(f"{result!r} is not {wanted!r}")
        except (AssertionError, TypeError, ValueError) as error:
            raise _WrongError(f"disagrees with {baseline!r}: {error}") from None

    def _inspect(self, outputs: object) -> None:
        info = self._case.info
        kind, _, index = info.device.partition(":")
        for tensor in tensors_in(outputs):
            device = tensor.device
            # Operator files move tensors between devices, and feed operators anything, on purpose.
            if info.operator_case is not None:
                continue
            if device.type != kind or (index and device.index != int(index)):
                raise _WrongError(f"an output is on {device}, not {info.device}")
            if (tensor.is_floating_point() or tensor.is_complex()) and kind != "meta":
                values = tensor.values() if tensor.is_nested else tensor.to_dense()
                if not (values.float() if values.itemsize == 1 else values).isfinite().all():
                    raise _WrongError(f"an output of shape {list(values.shape)} is not finite")
        if isinstance(outputs, list) and isinstance(outputs[0], float) and outputs[0] - outputs[0]:
            raise _WrongError(f"the output is {outputs[0]}, which is not finite")

    def _check(self) -> None:
        take_census = partial(census.Census, census.EVERYWHERE)
        before = take_census()
        passed = list(self._first_calls())
        if passed and len(passed) == len(self.samples):  # A failure's frames may hold tensors.
            with self._blaming(*passed):
                blocks = take_census().newer_than(before)
                found = holders.find(blocks, {}, may_unfreeze=True)
                found |= leaks.held_by_torch(blocks, found, take_census)
                if kept := [
                    each for each in leaks.group(blocks, found, {}) if each.keeper == "code"
                ]:
                    sizes = by_device(total_by_device(kept))
                    raise _WrongError(f"{sizes} remained after it was deleted\n{explanation(kept)}")

    def _time(self, ready: dict[str, Prepared]) -> None:
        watches: dict[str, Stopwatch] = {}
        for name, prepared in ready.items():
            with self._blaming(name):
                watch = Stopwatch(prepared.call, self._case.info.device, self._method)
                watch.warm_up(self.samples[name].first_call)
                watches[name] = watch
        if not watches:
            return
        with self._blaming(*watches):
            self._sample(watches)
        for name, watch in watches.items():
            if (sample := self.samples[name]).status == "ok":
                with self._blaming(name):
                    per_call = statistics.median(sample.times)
                    sample.device_times = watch.device_times(_SAMPLING_SECONDS, per_call)
                    sample.block_length = watch.length
                    if self._order.first:
                        self._observe(ready[name], sample)

    def _sample(self, watches: dict[str, Stopwatch]) -> None:
        """Alternate the variants' blocks in random order, so that drift falls on all alike."""
        names, shuffle = list(watches), random.SystemRandom().shuffle
        seconds = max(
            _SAMPLING_SECONDS, self._method.least_measured / self._method.fewest_processes
        )
        end, rounds, recompiled = perf_counter() + seconds * len(names), 0, set()
        while rounds < _FEWEST_BLOCKS or perf_counter() < end:
            rounds += 1
            shuffle(names)
            for name in names:
                compilations = profile.compilations()
                self.samples[name].times.append(watches[name].block())
                if profile.compilations() > compilations:
                    recompiled.add(name)
        for name in recompiled:
            self.samples[name].warnings.append(
                "it recompiled while being timed; TORCH_LOGS=recompiles says why"
            )

    def _observe(self, prepared: Prepared, sample: Sample) -> None:
        observed = profile.observe(prepared.call)
        sample.peak_bytes = observed.peak_bytes
        asked = self._case.info.compiler not in ("eager", "jit")
        # A compiled backward runs in no region, so there only its graph can be seen.
        ran = profile.graphs() and (prepared.leaves or observed.compiled_regions)
        if profile.recompile_limit_hits() and (asked or sample.compiled):
            sample.warnings.append(
                "it fell back to eager after too many recompiles; TORCH_LOGS=recompiles says why"
            )
        elif asked and not ran:
            sample.warnings.append(
                "it fell back to eager: no compiled code ran; TORCH_LOGS=graph_breaks says why"
            )


def device_names() -> dict[str, str]:
    accelerator = devices.current
    return {f"{accelerator.kind}:{each}": accelerator.name(each) for each in accelerator.used()}
