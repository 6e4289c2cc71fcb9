"""A call's memory, code path and operators, seen outside any timed loop."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from time import perf_counter
from typing import Any

from torchrig._bench.child.workloads import Prepared
from torchrig._bench.messages import Profile, Sample
from torchrig._probes import devices
from torchrig._probes.profiling import reported, routes
from torchrig._probes.profiling.counting import Counts
from torchrig._probes.profiling.profiler import Listener, Stretch
from torchrig._records.bench import OperatorUse

_MOST_PROFILED_CALLS = 20
_NAMESPACE = re.compile(r"(\w+|\(anonymous namespace\))::")
_LONGEST_KERNEL_NAME = 100
_LONGEST_LIST = 4
_OTHER_THREADS = (
    "other threads ran, whose operators and CPU tensors are not in its path or its peak"
)
_BACKWARD = "autograd::engine::evaluate_function: "
_NOT_A_PATH = ("cuda.", "compile.frames", "compile.graph_breaks", "inductor.cache_hits")


def _is_path(name: str) -> bool:
    """ATen's own operators are too many, and change with every edit."""
    if "::" in name:
        return not name.startswith(("aten::", "prim::", "autograd::", "torch::", "profiler::"))
    return not name.startswith(_NOT_A_PATH) and not name.endswith(".created")


def observe(call: Callable[[], object], sample: Sample) -> str | None:
    """Fill in the sample's peaks and path, and say why if those of the CPU were not seen."""
    accelerator = devices.current
    before = {index: accelerator.allocated(index) for index in accelerator.used()}
    for index in before:
        accelerator.reset_peak(index)
    peaks = {"cpu": 0}
    path = {}
    missed = None
    if "torch" not in sys.modules:
        totals = reported.totals()
        call()
        path = {name: n - totals.get(name, 0) for name, n in reported.totals().items()}
    else:
        memory = Listener(memory=True, yields=True)
        with Counts(yields=True) as ran:
            memory.start()
            call()
            memory.stop()
        changes = [size for stretch in memory.take() for _, size in stretch.cpu_memory]
        peaks = {} if (missed := memory.lost) else {"cpu": max(accumulate(changes, initial=0))}
        counts = {} if missed else ran._on_this_thread()
        path = {name: counts[name] for name in sorted(filter(_is_path, counts))}
        if ran._threads.names():
            sample.warnings.append(_OTHER_THREADS)
    for index, size in before.items() if before and accelerator.has_statistics() else ():
        peaks[f"{accelerator.kind}:{index}"] = accelerator.peak(index) - size
    sample.peak_bytes = peaks
    sample.path = {name: n for name, n in path.items() if n}
    return missed


def _outermost(stretch: Stretch) -> Iterator[tuple[str, str, float]]:
    """Yield the name, shapes and seconds of each such operator, and of each kernel.

    An operator only launches its kernels, so its own time is the host's.
    """
    busy_until: dict[int, int] = defaultdict(int)
    for start, end, name, event in stretch.calls:
        if event.is_user_annotation() or name == "[memory]":
            continue
        if event.device_type().name != "CPU":
            yield f"kernel {_short(name)}", "", (end - start) * 1e-9
        elif start >= stretch.ended or routes.is_runtime_call(name):
            continue
        elif start >= busy_until[thread := event.start_thread_id()]:
            busy_until[thread] = end
            yield name.removeprefix(_BACKWARD), _inputs(event), (end - start) * 1e-9


def _inputs(event: Any) -> str:
    """Describe an operator's tensors, as `[8,3] double[3] [[2],[4]]`. float32 goes unsaid."""
    # Only a newer torch gives the shapes in a list of tensors.
    shapes = getattr(event, "structured_input_shapes", event.shapes)()
    words = []
    for shape, dtype in zip(shapes, event.dtypes(), strict=False):
        if dtype == "TensorList" and len(shape) > _LONGEST_LIST:
            words.append(f"[{len(shape)}-tensors,{sum(map(math.prod, shape))}-elements]")
        elif shape:
            prefix = "" if dtype in ("float", "TensorList") else dtype.removeprefix("c10::")
            words.append(f"{prefix}{shape}".replace(" ", ""))
    return " ".join(words)


def _short(kernel: str) -> str:
    """Cut a C++ signature down. What tells torch's kernels apart is in their templates."""
    name = _NAMESPACE.sub("", kernel.removeprefix("void "))
    return name[:_LONGEST_KERNEL_NAME]


def profile(prepared: Prepared, length: int) -> Profile | None:
    """Return None if the case has a profiler of its own."""
    calls = min(length, _MOST_PROFILED_CALLS)
    listener = Listener(shapes=True, devices=bool(devices.current.used()), yields=True)
    with prepared.round():
        if "torch" in sys.modules:
            listener.start()
        started = perf_counter()
        for _ in range(calls):
            prepared.call()
        seconds = perf_counter() - started
        listener.stop()
    uses: dict[str, OperatorUse] = defaultdict(OperatorUse)
    for name, shapes, taken in (each for part in listener.take() for each in _outermost(part)):
        use = uses[name]
        use.calls, use.seconds = use.calls + 1, use.seconds + taken / calls
        if shapes and shapes not in use.shapes:
            use.shapes.append(shapes)
    for use in uses.values():
        use.calls /= calls
    outside = seconds / calls - sum(each.seconds for each in uses.values())
    return (
        None if listener.lost else Profile(dict(uses), None if devices.current.used() else outside)
    )
