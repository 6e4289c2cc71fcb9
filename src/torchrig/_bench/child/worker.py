"""What one fresh process does with one case: set it up, then time it or check it."""

import contextlib
import random
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec

from torchrig._baseline.loaded import loaded
from torchrig._bench.api import Model
from torchrig._bench.cases import Case, Test
from torchrig._bench.child import observing, outputs, sanitizing, timing, weighing, workloads
from torchrig._bench.child.inputs import Inputs
from torchrig._bench.child.outputs import Answer, WrongError
from torchrig._bench.child.timing import Stopwatch, waiter
from torchrig._bench.child.workloads import Prepared
from torchrig._bench.messages import Core, Order, Ready, Sample, Tried, Trying
from torchrig._bench.plan import BadInputError, Method
from torchrig._probes import cores, devices
from torchrig._probes.leaks import census, growth, holders
from torchrig._probes.profiling import compilers, tracing
from torchrig._probes.seeds import Seeds
from torchrig._process.fork.preload import preloadable
from torchrig._process.link import Link
from torchrig._records.bench import ProcessSamples, Status, Torch
from torchrig._records.leaks import EVERYWHERE, by_device, explanation, total_by_device

_SAMPLING_SECONDS = 0.025
_FEWEST_BLOCKS = 3
_CALLS_TO_LIST = 2
_NOT_APART = "it was not checked apart from what earlier variants wrote"
_UNSETTLED = "it was still getting quicker after {:.0f} s, so its time has not settled"
_NOT_HELD = "it waits for the device or leaves work on other streams, so its device time is rough"
_THROTTLED = "the GPU's clock was lowered while it was timed, and did not recover"
_NO_EAGER_ANSWER = "it was not checked against its eager run, which cannot be repeated exactly"
_RECOMPILED = "it recompiled while being timed; TORCH_LOGS=recompiles says why"


def _is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    is_cpus = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    return is_cpus or devices.is_out_of_memory(error)


def _compare_with_eager(case: Case, answer: Answer, eager: Answer) -> None:
    difference = answer.disagreement(eager, case.rtol, case.atol, is_loose=True)
    if difference is not None:
        raise WrongError(f"disagrees with its eager run: {difference}")


class Worker:
    """Runs every variant of one case, and blames each failure on the right one."""

    def __init__(
        self, case: Case | Test, order: Order, method: Method, seeds: Seeds, link: Link
    ) -> None:
        self._case = case
        self._order = order
        self._method = method
        self._link = link
        self._reseed = partial(
            seeds.start_test, case.info.id, case.info.location.rpartition(":")[0]
        )
        self._variants: list[str] = []
        self.mode = order.mode or "forward"
        self.also_trains = False
        self._set_up_s = 0.0
        self.samples: dict[str, Sample] = {}

    @contextlib.contextmanager
    def _blaming(self, *variants: str) -> Iterator[None]:
        guilty = variants[0] if len(variants) == 1 else None
        self._link.send(Trying(guilty, self._variants, self.mode))
        try:
            with sanitizing.checking() if self._method.sanitize else contextlib.nullcontext():
                yield
        except (Exception, SystemExit) as error:
            message = f"{type(error).__name__}: {error}"
            details = traceback.format_exc()
            status: Status = "out-of-memory" if _is_out_of_memory(error) else "failed"
            if isinstance(error, NotImplementedError):
                status = "skipped"
                message = str(error) or "not implemented"
                details = ""
            elif isinstance(error, WrongError | BadInputError):
                message = str(error)
                details = ""
            for variant in variants:
                if self.samples.get(variant, Sample()).status == "ok":
                    self.samples[variant] = Sample(status, message, details)

    def run(self) -> Tried:
        known = len(sys.modules)
        order = self._order
        build = None
        self._started = perf_counter()
        missing = devices.why_unavailable(self._case.info.device)
        if missing is not None:
            self.samples[""] = Sample("skipped", missing)
        elif isinstance(self._case, Test):
            self._run_test(self._case)
        elif self._method.check:
            self._check(self._case)
        elif order.weighs:
            self._weigh(self._case, weighing.Scales())
        else:
            timing.shift_heap()
            self._cores = cores.CoreChoice()
            self._time(self._first_calls(self._case))
        if order.first and (torch := sys.modules.get("torch")):
            facts = torch.version.git_version, torch.version.cuda, torch.get_num_threads()
            build = Torch(str(torch.__version__), *facts)
        imported = preloadable(list(sys.modules)[known:])
        names = {name: devices.current.name(index) for name, index in devices.in_use().items()}
        code = loaded() if order.first and order.paced else None
        used = devices.current.used()
        visible = devices.current.visible() if used else []
        gpus = [name for index, name in enumerate(visible) if index in used]
        rest = imported, build, names, code, gpus, self._set_up_s
        return Tried(self.also_trains, self.samples, *rest)

    def _run_test(self, test: Test) -> None:
        def measure(made: object) -> tuple[object, list[float]]:
            self._cores = cores.CoreChoice()
            results: list[object] = []
            case = Case(test.info, lambda _: made)
            if scales is not None:
                self._weigh(case, scales, results.append)
            elif self._method.check:
                self._first_calls(case, results.append)
            else:
                self._time(self._first_calls(case, results.append))
            if self.samples[""].status != "ok":
                raise WrongError(self.samples[""].message)
            self._link.send(Trying("", self._variants, self.mode))
            if scales is not None:
                weighed.update(self.samples)
                return results[0], [self.samples[""].first_call]
            return results[0], self.samples[""].timings.times_s

        timing.shift_heap()
        scales = weighing.Scales() if self._order.weighs else None
        weighed: dict[str, Sample] = {}
        with self._blaming(""):
            self._reseed()
            extra_info = test.run(measure)
            self.samples[""].extra_info = extra_info
        self.samples |= weighed  # What a test asserts of its times says nothing of its memory.

    def _set_up(self, case: Case) -> dict[str, Any]:
        with self._blaming(""):
            self._reseed()
            made = workloads.variants_of(case, case.set_up(self._order.mode))
            self._variants = list(made)
            if not self._order.mode and isinstance(first := made[self._variants[0]], Model):
                self.mode = "eval"
                self.also_trains = first.loss is not None
            return {name: each for name, each in made.items() if name not in self._order.left_out}
        return {}

    def _first_calls(
        self, case: Case, keep: Callable[[object], object] = id
    ) -> dict[str, Prepared]:
        """Run each variant once, and return those that work and agree with the first."""
        ready: dict[str, Prepared] = {}
        expected: Answer | None = None
        variants = self._set_up(case)
        compares = self._order.first and len(self._variants) > 1
        # Operator files feed operators anything, and a test checks its own result.
        inspects = self._method.check and case is self._case and case.info.operator_case is None
        has_an_eager_twin = inspects and case.info.compiler not in ("eager", "jit")
        inputs = Inputs(variants.values() if compares or has_an_eager_twin else ())
        for name, made in variants.items():
            with self._blaming(name):
                eager = self._eager_answer(case, made, inputs) if has_an_eager_twin else None
                inputs.restore()
                prepared, result = self._first_call(case, name, made)
                keep(result)
                answer = Answer.of(prepared, result) if compares or inspects else None
                warnings = self.samples[name].warnings
                if inspects and answer is not None:
                    self._inspect(prepared, result, answer)
                    if eager is not None:
                        _compare_with_eager(case, answer, eager)
                    elif has_an_eager_twin:
                        warnings.append(_NO_EAGER_ANSWER)
                if compares and name == self._variants[0]:
                    expected = answer
                elif compares and answer is not None:
                    self._compare(case, name, answer, expected)
                    if inputs.why_not is not None:
                        warnings.append(f"{_NOT_APART}, since {inputs.why_not}")
                ready[name] = prepared
        return ready

    def _prepare(self, case: Case, made: Any) -> Prepared:
        prepared = workloads.prepare(case, made, self.mode)
        if prepared.gradients is not None:
            prepared.gradients.are_wanted = self._method.check
        return prepared

    def _first_call(self, case: Case, name: str, made: Any) -> tuple[Prepared, object]:
        self._reseed()
        compilations = compilers.compilations()
        started = perf_counter()
        prepared = self._prepare(case, made)
        with prepared.round():
            workloads.refuse_unrun(result := prepared.call())
            waiter(case.info.device)()
        self.samples[name] = Sample(
            first_call=perf_counter() - started,
            compiled=compilers.compilations() > compilations,
            flops=prepared.flops,
            bytes=prepared.bytes,
        )
        return prepared, result

    def _inspect(self, prepared: Prepared, result: object, answer: Answer) -> None:
        device = self._case.info.device
        for output in (result, prepared.output):
            outputs.inspect(output, device)
        for name, gradient in answer.of_parameters.items():
            if gradient is not None:  # A model may keep some of its weights elsewhere.
                outputs.inspect(gradient, gradient.device.type, f"the gradient of {name}")

    def _eager_answer(self, case: Case, made: Any, inputs: Inputs) -> Answer | None:
        """Return None if two calls differ, since a compiler draws other random numbers."""
        eager = replace(case, info=msgspec.structs.replace(case.info, compiler="eager"))
        answers = []
        self._reseed()
        for _ in range(0 if inputs.why_not else 2):
            inputs.restore()
            prepared = self._prepare(eager, made)
            with prepared.round():
                answers.append(Answer.of(prepared, prepared.call()))
        if not answers or answers[1].disagreement(answers[0], None, None) is not None:
            return None
        return answers[0]

    def _compare(self, case: Case, name: str, answer: Answer, expected: Answer | None) -> None:
        baseline = self._variants[0]
        if expected is None:
            raise NotImplementedError(f"there is no result from {baseline!r} to check it against")
        if answer.output is None and expected.output is None:
            warning = f"not checked against {baseline!r}, since neither returns its result"
            self.samples[name].warnings.append(warning)
        elif (difference := answer.disagreement(expected, case.rtol, case.atol)) is not None:
            raise WrongError(f"disagrees with {baseline!r}: {difference}")

    def _check(self, case: Case) -> None:
        take_census = partial(census.Census, EVERYWHERE)
        before = take_census()
        passed = list(self._first_calls(case))
        if passed:
            with self._blaming(*passed):
                blocks = take_census().newer_than(before)
                found = holders.find(blocks, {}, may_unfreeze=True)
                found |= growth.held_by_torch(blocks, found, take_census)
                kept = [each for each in growth.group(blocks, found, {}) if each.keeper == "code"]
                if kept:
                    sizes = by_device(total_by_device(kept))
                    raise WrongError(f"{sizes} remained after it was deleted\n{explanation(kept)}")

    def _weigh(
        self, case: Case, scales: weighing.Scales, keep: Callable[[object], object] = id
    ) -> None:
        """Each variant holds all that the set-up made, and what its own calls keep.

        For one that leaks there is no end to that, so only its first call counts.
        """
        variants = self._set_up(case)
        shared = scales.reset()
        for name, made in variants.items():
            with self._blaming(name):
                prepared, result = self._first_call(case, name, made)
                keep(result)
                del result
                sample = self.samples[name]
                at_first = scales.gained()
                profiles = [observing.profile(prepared, 1) for _ in range(_CALLS_TO_LIST)]
                sample.profiles = list(filter(None, profiles)) if self._order.profiles else []
                at_most = weighing.weigh(prepared, scales, self._order.weighs, sample)
                own = at_first if sample.gain_bytes else max(at_first, at_most)
                sample.held_bytes = max(0, shared + own)
                del prepared
                scales.reset()

    def _time(self, ready: dict[str, Prepared]) -> None:
        watches: dict[str, Stopwatch] = {}
        self._set_up_s, known = perf_counter() - self._started, self._order.settling_s
        stay = partial(self._cores.take, None)
        for name, prepared in ready.items():
            with self._blaming(name):
                sample = self.samples[name]
                watch = Stopwatch(prepared, self._case.info.device, self._method, stay)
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
            sample = self.samples[name]
            if sample.status == "ok":
                with self._blaming(name):
                    self._time_on_devices(watch, sample, yardstick)
                    if self._order.first:
                        self._observe(ready[name], sample)
                        self._trace(ready[name], name)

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
                self.samples[turn.variant].profiles += [profile] if profile else []
            else:
                self._time_block(turn.variant, watch)
            self._link.send_and_pause(Core(cores.current()))

    def _time_block(self, name: str, watch: Stopwatch) -> None:
        sample = self.samples[name]
        compilations = compilers.compilations()
        seconds, held_up = watch.clear_block(self._waits)
        sample.timings.times_s.append(seconds)
        sample.held_up.append(held_up)
        if compilers.compilations() > compilations and _RECOMPILED not in sample.warnings:
            sample.warnings.append(_RECOMPILED)

    def _trace(self, prepared: Prepared, variant: str) -> None:
        folder = self._method.traces
        if folder is not None:
            info = self._case.info
            warnings = self.samples[variant].warnings
            label = " ".join([info.id, variant, info.device, self.mode, info.compiler])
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
        asked = self._case.info.compiler not in ("eager", "jit")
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
