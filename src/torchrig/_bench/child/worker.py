"""What one fresh process does with one case: set it up, then time it or check it."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import msgspec

from torchrig._baseline.loaded import loaded
from torchrig._bench.api import Model
from torchrig._bench.cases import Case, Test
from torchrig._bench.child import observing, outputs, sanitizing, timing, weighing, workloads
from torchrig._bench.child.inputs import Inputs
from torchrig._bench.child.outputs import Answer, WrongError
from torchrig._bench.child.sampling import Sampler
from torchrig._bench.child.timing import waiter
from torchrig._bench.child.workloads import Prepared
from torchrig._bench.messages import Order, Sample, Tried, Trying
from torchrig._bench.plan import BadInputError, Method
from torchrig._probes import devices
from torchrig._probes.leaks import census, growth, holders
from torchrig._probes.profiling import compilers
from torchrig._probes.seeds import Seeds
from torchrig._process.fork.preload import preloadable
from torchrig._process.link import Link
from torchrig._records.bench import Status, Torch
from torchrig._records.leaks import EVERYWHERE, by_device, explanation, total_by_device

_CALLS_TO_LIST = 2
_NOT_APART = "it was not checked apart from what earlier variants wrote"
_NO_EAGER_ANSWER = "it was not checked against its eager run, which cannot be repeated exactly"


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
            self._time(self._case)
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
            results: list[object] = []
            case = Case(test.info, lambda _: made)
            if scales is not None:
                self._weigh(case, scales, results.append)
            elif self._method.check:
                self._first_calls(case, results.append)
            else:
                self._time(case, results.append)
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

    def _time(self, case: Case, keep: Callable[[object], object] = id) -> None:
        sampler = Sampler(
            case.info, self._order, self._method, self._link, self.samples, self._blaming
        )
        ready = self._first_calls(case, keep)
        self._set_up_s = perf_counter() - self._started
        sampler.time(ready, self.mode)
