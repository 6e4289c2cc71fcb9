"""What dynamo, Inductor and NNC have compiled and run. All use of their private API is here.

The totals only ever rise, from the moment of `watch`, and nothing is imported to read them.
"""

import contextlib
import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torchrig import _patches
from torchrig._probes.imports import after_import

_KERNELS = {
    "cpp": re.compile(r"async_compile\.cpp(_pybinding)?\(|\bcpp_fused"),
    "triton": re.compile(r"async_compile\.triton\(|@triton\.jit"),
}
UNSEEN_BY_NNC = "calls of scripted methods other than forward"
_FUSION_GROUP = "= prim::TensorExprGroup"
_totals: Counter[str] = Counter()
_latest: dict[str, tuple[Any, Counter[str]]] = {}
_metrics_seen: list[Any] = []
reasons: list[str] = []
"""Why each graph broke or each frame recompiled, oldest first."""
lacking: dict[str, str] = {}
"""For the start of a counter's name, why this torch cannot give it."""


def hide_from_dynamo(function: Callable[..., Any], *, with_callees: bool) -> None:
    """Or, called from compiled code, it would be compiled too."""

    def hide() -> None:
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        usual = frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else usual)
        frames.set_code_exec_strategy(function.__code__, strategy)

    after_import("torch", hide)


@contextlib.contextmanager
def _source_of(*prefixes: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        lacking.update(dict.fromkeys(prefixes, f"{type(error).__name__}: {error}"))


def _dynamos(group: str) -> Counter[str]:
    utils = sys.modules.get("torch._dynamo.utils")
    return Counter() if utils is None else utils.counters[group]


def _growth(group: str) -> Counter[str]:
    """Tests clear dynamo's counters, which leaves the old group behind with its last figures."""
    now = _dynamos(group)
    held, before = _latest.get(group, (now, Counter(now)))
    _latest[group] = now, Counter(now)
    growth: Counter[str] = held - before
    return growth if held is now else growth + now


def _catch_up() -> None:
    with _source_of("compile.graph_breaks"):
        for reason, count in _growth("graph_break").items():
            _totals["compile.graph_breaks"] += count
            reasons.append(f"graph break: {_gist(reason)}")
        # One that cannot be resumed from, as in a loop, is filed here, and leaves its frame eager.
        for reason in _growth("unimplemented"):
            if "recompile" not in reason.lower():
                _totals["compile.graph_breaks"] += 1
                reasons.append(f"graph break, and its frame runs eagerly: {_gist(reason)}")
    with _source_of("inductor.cache_hits"):
        _totals["inductor.cache_hits"] += _growth("inductor")["fxgraph_cache_hit"]
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is not None:
        with _source_of("compile.recompiles"):
            seen = set(map(id, _metrics_seen))
            metrics = utils.get_compilation_metrics()
            _metrics_seen[:] = metrics
            for each in metrics:
                if id(each) not in seen and each.recompile_reason:
                    kind = "recompile" if each.fail_type is None else "no recompile, eager instead"
                    _totals["compile.recompiles"] += each.fail_type is None
                    reasons.append(f"{kind}: {each.co_name}: {_gist(each.recompile_reason)}")


def _gist(reason: str) -> str:
    lines = [line.strip() for line in str(reason).splitlines()]
    context = [line.partition(": ")[2] for line in lines if line.startswith("Developer debug")]
    parts = [lines[0].partition("  #")[0], *(f"({each})" for each in context if each)]
    return " ".join(parts)[:300]


def _watch_dynamo() -> None:
    def on_frame(code: object, compiled: object) -> None:
        _totals["compile.frames"] += 1
        _catch_up()  # Only the last 64 compilations' metrics are kept.

    with _source_of("compile.frames"):  # Dynamo's own count leaves out fullgraph=True.
        sys.modules["torch._dynamo.convert_frame"].register_bytecode_hook(on_frame)


def _count_graph(graph: Any, what: str) -> None:
    kinds = vars(graph).get("_torchrig_kinds")
    if kinds is None:
        source = graph.source_code
        kinds = graph._torchrig_kinds = [k for k, sign in _KERNELS.items() if sign.search(source)]
    _totals.update([f"inductor.{what}", *(f"inductor.{kind}.{what}" for kind in kinds)])


def _watch_inductor() -> None:
    with _source_of("inductor."):
        graph_type = sys.modules["torch._inductor.output_code"].CompiledFxGraph
        make = graph_type.__init__
        run = graph_type.__call__
        graph_type.__annotations__["source_code"]

        @functools.wraps(make)
        def made(graph: Any, *args: object, **kwargs: object) -> None:
            make(graph, *args, **kwargs)  # A cache hit is unpickled, and never comes this way.
            _count_graph(graph, "created")

        @functools.wraps(run)
        def ran(graph: Any, *args: object) -> object:
            _count_graph(graph, "executed")
            return run(graph, *args)

        hide_from_dynamo(ran, with_callees=True)
        _patches.INDUCTOR_GRAPH.put(graph_type, __init__=made, __call__=ran)


def _fusion_groups(state: Any) -> int:
    count = 0
    for plan in state.execution_plans.values():
        count += str(plan.graph).count(_FUSION_GROUP)
        for inner in plan.code.differentiable_op_executor_states():
            count += _fusion_groups(inner)
    return count


def _kernels_of(script: Any) -> int:
    is_method = hasattr(script, "owner")
    if is_method and script.name != "forward":
        _totals[UNSEEN_BY_NNC] += 1
        return 0
    with contextlib.suppress(RuntimeError):  # It has not been optimised yet.
        return _fusion_groups((script.owner if is_method else script).get_debug_state())
    return 0


@contextlib.contextmanager
def watching_nnc() -> Iterator[None]:
    """NNC compiles a function's kernels when, after a few calls, the function is optimised."""
    core = sys.modules["torch"]._C

    def counting(call: Any) -> Any:
        def counted(script: Any, *args: object, **kwargs: object) -> object:
            before = _kernels_of(script)
            try:
                return call(script, *args, **kwargs)
            finally:
                _totals["nnc.created"] += max(0, _kernels_of(script) - before)

        hide_from_dynamo(counted, with_callees=True)
        return counted

    with contextlib.ExitStack() as stack:
        for kind in (core.ScriptFunction, core.ScriptMethod):
            call = vars(kind)["__call__"]
            if not isinstance(call, FunctionType):  # Or it is watched.
                stack.enter_context(_patches.SCRIPT.during(kind, __call__=counting(call)))
        yield


@functools.cache
def watch() -> None:
    after_import("torch._dynamo.convert_frame", _watch_dynamo)
    after_import("torch._inductor.output_code", _watch_inductor)


def totals() -> Counter[str]:
    _catch_up()
    return _totals.copy()


def compilations() -> int:
    """Count the graphs and the frames that dynamo has made in this process, however early."""
    return _dynamos("frames")["total"] + graphs()


def script_functions() -> int:
    """Count the functions that TorchScript has traced or compiled and still keeps."""
    unit = getattr(sys.modules.get("torch.jit._state"), "_python_cu", None)
    return 0 if unit is None else len(unit.get_functions())


def graphs() -> int:
    """A frame can be compiled and hold none."""
    return _dynamos("stats")["unique_graphs"]


def recompile_limit_hits() -> int:
    return sum(n for text, n in _dynamos("unimplemented").items() if "recompile" in text.lower())
