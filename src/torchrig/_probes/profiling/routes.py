"""Counting, in what the profiler recorded, the operators and the routes that they took."""

import re
import sys
from collections import Counter

from torchrig._probes.profiling.profiler import Call, Stretch
from torchrig._records.traces import trace_file

_SDPA = "aten::_scaled_dot_product_"
_OPERATORS_OF = {
    "sdpa.flash": [f"{_SDPA}flash_attention", f"{_SDPA}flash_attention_for_cpu"],
    "sdpa.efficient": [f"{_SDPA}efficient_attention"],
    "sdpa.cudnn": [f"{_SDPA}cudnn_attention"],
    "sdpa.math": [f"{_SDPA}attention_math", f"{_SDPA}attention_math_for_mps"],
    "conv.mkldnn": [
        *("aten::mkldnn_convolution", "aten::mkldnn_convolution_transpose"),
        *("mkldnn::_convolution_pointwise", "mkldnn::_convolution_pointwise_"),
        "mkldnn::_convolution_transpose_pointwise",
    ],
    "conv.cudnn": [
        f"aten::cudnn_convolution{form}" for form in ("", "_transpose", "_relu", "_add_relu")
    ],
    "conv.native": [
        *("aten::_slow_conv2d_forward", "aten::slow_conv3d_forward"),
        *(f"aten::slow_conv_{kind}{n}d" for kind in ("dilated", "transpose") for n in (2, 3)),
        *("aten::_conv_depthwise2d", "aten::conv_depthwise3d"),
    ],
}
_ROUTE_OF = {operator: route for route, each in _OPERATORS_OF.items() for operator in each} | {
    "fallback_function": "nnc.fallbacks"
}
_SYNCS = ("cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize")
NAMES = (
    *("compile.executed", "compile.fallbacks", "nnc.executed", "nnc.fallbacks"),
    *(*_OPERATORS_OF, "cuda.kernels", "cuda.syncs", "cuda.copies"),
)
LAUNCHES = "cuda launches"
UNSEEN_BY_CUPTI = "stretches that CUPTI missed"
DROPPED_BY_CUPTI = "stretches that CUPTI cut short"
_LAUNCHING = ("cudaLaunchKernel", "cuLaunchKernel")
_COMPILING = "(dynamo_timed)"
_LOOKUP = "TorchDynamo Cache Lookup"
_REGION = "Torch-Compiled Region"
_UNROUTED = "a convolution that has yet to call a kernel"
_A_KERNEL = (0, -1)  # A label has another scope, and an autograd.Function a number.


def known_operators() -> set[str]:
    return {name.partition(".")[0] for name in sys.modules["torch"]._C._dispatch_get_all_op_names()}


def _tells_fallbacks() -> bool:
    return bool(sys.modules["torch"].__version__ >= (2, 13))


def why_lacking(route: str) -> str | None:
    if route == "compile.fallbacks" and not _tells_fallbacks():
        return "before torch 2.13, frames that dynamo skips look the same"
    if route in _OPERATORS_OF and known_operators().isdisjoint(_OPERATORS_OF[route]):
        return f"it has no operator {_OPERATORS_OF[route][0]}"
    return None


def is_runtime_call(name: str) -> bool:
    return re.match(r"cu(da)?[A-Z]", name) is not None


def _count_on_cuda(stretch: Stretch, on_cpu: object) -> Counter[str]:
    """A kernel runs some time after its launch, and so is matched to that by its number."""
    counts: Counter[str] = Counter()
    by_compilers = set()
    compiling_until = 0
    runtime_calls = []
    for call in stretch.calls:
        start, end, name, event = call
        if name.endswith(_COMPILING) and event.device_type() == on_cpu:
            compiling_until = max(compiling_until, end)
        elif is_runtime_call(name) and event.device_type() == on_cpu:
            runtime_calls.append(call)
            if start < compiling_until:
                by_compilers.add(event.correlation_id())
            elif start < stretch.ended:
                counts["cuda.syncs"] += name in _SYNCS
                counts[LAUNCHES] += name.startswith(_LAUNCHING)
    done = set()
    for _, _, name, event in stretch.calls:
        is_work = event.device_type() != on_cpu and not name.startswith(("[memory]", "Memset"))
        if is_work and not event.is_user_annotation():
            done.add(event.correlation_id())
            if event.correlation_id() not in by_compilers:
                counts["cuda.copies" if name.startswith("Memcpy") else "cuda.kernels"] += 1
    counts[UNSEEN_BY_CUPTI] = int(not runtime_calls)
    counts[DROPPED_BY_CUPTI] = int(bool(runtime_calls) and _has_dropped(runtime_calls, done))
    return +counts


def _has_dropped(runtime_calls: list[Call], done: set[int]) -> bool:
    """Say whether CUPTI's buffers filled up, after which it drops its records without a word.

    Every stretch ends with a wait for the device, so that wait and each launch's kernel must show.
    """
    names = [call.name for call in runtime_calls]
    work = (name for name in reversed(names) if name.startswith(("cudaDeviceSync", *_LAUNCHING)))
    if not next(work, "").startswith("cudaDeviceSync"):
        return True
    if any("BeginCapture" in name for name in names):  # Those launches run no kernel.
        return False
    launches = (call for call in runtime_calls if call.name.startswith(_LAUNCHING))
    return any(call.event.correlation_id() not in done for call in launches)


def count(stretch: Stretch) -> Counter[str]:
    """Leave out what a compiler runs while it traces, and a call inside one of its own name."""
    on_cpu = sys.modules["torch"].autograd.DeviceType.CPU
    counts = _count_on_cuda(stretch, on_cpu) if stretch.waited_for_cuda else Counter[str]()
    open_until: dict[tuple[int, str], int] = {}
    looked_up: dict[int, bool] = {}
    may_have_backends = False
    for start, end, name, event in stretch.calls:
        if event.device_type() != on_cpu:
            continue
        thread = event.start_thread_id()
        if start >= stretch.ended or start < open_until.get((thread, _COMPILING), 0):
            continue
        if not event.correlation_id() and name != "[memory]" and not name.startswith("cu"):
            may_have_backends = True
        elif name.endswith(_COMPILING):
            open_until[thread, _COMPILING] = end
        elif name == _LOOKUP:
            counts["compile.fallbacks"] += 1
            looked_up[thread] = True
        elif name.startswith(_REGION):
            counts["compile.executed"] += 1
            counts["compile.fallbacks"] -= looked_up.pop(thread, False)
        elif start >= open_until.get((thread, name), 0) and name != "[memory]":
            open_until[thread, name] = end
            if "::" in name:
                counts[name] += 1
            # oneDNN's transposed convolution is called directly. This call is its only trace.
            if name == "aten::as_strided_" and start < open_until.get((thread, _UNROUTED), 0):
                counts["conv.mkldnn"] += 1
                del open_until[thread, _UNROUTED]
            elif name == "aten::_convolution":
                open_until[thread, _UNROUTED] = end
            elif "conv" in name:
                open_until.pop((thread, _UNROUTED), None)
            if name in _ROUTE_OF:
                counts[_ROUTE_OF[name]] += 1
            elif name.startswith("fused_") and (event.scope(), event.sequence_nr()) == _A_KERNEL:
                counts["nnc.executed"] += 1
    if not _tells_fallbacks():
        del counts["compile.fallbacks"]
    if may_have_backends:  # Only the exported trace has their names.
        events = trace_file.decode(stretch.export["traceEvents"])
        counts.update(f"{e.args.backend}::{e.name}" for e in events if e.args and e.args.backend)
    return counts
