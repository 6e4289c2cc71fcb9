"""The one owner of torch's profiler, for counters, traces and leak checks alike.

Profilers do not nest, and their events can be read only once they stop. So the owner stops it
whenever a listener comes, goes or asks, gives that stretch to every listener, and starts it again.
"""

import contextlib
import functools
import gc
import os
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from torchrig import _patches
from torchrig._probes import devices
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._records.traces import trace_file

_QUIET = "KINETO_LOG_LEVEL"  # Without it, each start and stop prints a line.
_USERS = "another profiler {}, and torch's profilers do not nest"
_INSIDE = (
    "torch's profiler had to stop inside an operator or compiled code, where it "
    "cannot start again; begin, read and end nested blocks outside those"
)


class ProfilerError(RuntimeError):
    """torch's profiler could not record all that was asked for."""


class Call(NamedTuple):
    start: int
    end: int
    name: str
    event: Any


class Stretch:
    """What was recorded between one start and one stop."""

    def __init__(self, result: Any, ended: int, *, waited_for_cuda: bool) -> None:
        self._result = result
        self.waited_for_cuda = waited_for_cuda
        """It ended with a call of CUDA's runtime, which a working CUPTI has recorded."""
        self.ended = ended
        """Unix nanoseconds. Later events are the profiler's own doing."""

    @functools.cached_property
    def calls(self) -> list[Call]:
        events = ((each.start_ns(), each) for each in self._result.events())
        calls = [Call(at, at + each.duration_ns(), each.name(), each) for at, each in events]
        return sorted(calls, key=lambda call: call.start)

    @functools.cached_property
    def cpu_memory(self) -> list[tuple[int, int]]:
        """Each address and its change in bytes, in order."""
        changes = []
        pending = list(self._result.experimental_event_tree())
        while pending:
            event = pending.pop()
            pending += event.children
            fields = event.extra_fields if event.name == "[memory]" else None
            if fields is not None and fields.device.type == "cpu":
                changes.append((event.start_time_ns, fields.alloc_size, fields.ptr))
        return [(address, size) for _, size, address in sorted(changes)]

    def unfinished(self) -> set[str]:
        """Name the spans that were open at the stop. Older torches give those no end."""
        names = set()
        pending = list(self._result.experimental_event_tree())
        while pending:
            event = pending.pop()
            start = event.start_time_ns
            end = event.end_time_ns
            was_open = start < self.ended and not start <= end <= self.ended
            if was_open and event.tag.name == "TorchOp":
                names.add(event.name)
                pending += event.children
        return names

    @functools.cached_property
    def export(self) -> dict[str, msgspec.Raw]:
        """The top level of its Chrome trace."""
        with tempfile.TemporaryDirectory(prefix="torchrig-") as folder:
            self._result.save(str(path := Path(folder, "trace.json")))
            data = path.read_bytes()
        return dict(trace_file.decode(data, dict[str, msgspec.Raw]))


class Listener:
    """One user of the profiler, which gets every stretch from its start to its stop."""

    def __init__(
        self,
        *,
        memory: bool = False,
        devices: bool = False,
        shapes: bool = False,
        yields: bool = False,
    ) -> None:
        """One that `yields` makes way for the user's own profiler; others make that an error."""
        self.memory = memory
        self.devices = devices
        self.shapes = shapes
        self.yields = yields
        self.lost: str | None = None
        """Why it has missed events, if it has."""
        self._stretches: list[Stretch] = []

    def start(self) -> None:
        _owner.add(self)

    def take(self) -> list[Stretch]:
        """Return what has been recorded since the last time."""
        if self in _owner.listeners:
            _owner.turn_over(_owner.listeners)
        taken = self._stretches
        self._stretches = []
        return taken

    def stop(self) -> None:
        if self in _owner.listeners:
            _owner.turn_over([each for each in _owner.listeners if each is not self])


class _Owner:
    """Runs the profiler for as long as anything listens."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._profile: Any = None
        self._patched = contextlib.ExitStack()
        self._thread = self._backward_pass = 0

    def _current_backward_pass(self) -> int:
        return int(sys.modules["torch"]._C._current_graph_task_id())

    def add(self, listener: Listener) -> None:
        autograd = sys.modules["torch"].autograd
        is_on = autograd._profiler_enabled() or autograd.profiler._is_profiler_enabled
        if self._profile is None and (is_on or _is_warming_up(autograd.profiler)):
            raise ProfilerError(_USERS.format("is running"))
        self.turn_over([*self.listeners, listener])

    def turn_over(self, listeners: list[Listener]) -> None:
        if self._profile is not None:
            if self._thread != threading.get_ident():
                raise ProfilerError(
                    "torch's profiler is counting or tracing for another thread, and serves one"
                )
            if self._backward_pass != self._current_backward_pass():
                # Autograd would put the stopped profiler back as the pass ends.
                raise ProfilerError(
                    "while a count or a trace is open, none can begin, be read or end "
                    "inside a backward pass"
                )
            stretch = self._stop()
            for each in self.listeners:
                each._stretches.append(stretch)
            if listeners and not self._end_open_spans(stretch):
                self._lose(listeners, _INSIDE)
                return
        self.listeners = []
        if listeners:
            self._start(listeners)

    def _lose(self, listeners: list[Listener], why: str) -> None:
        self.listeners = []
        for each in listeners:
            each.lost = why

    def _start(self, listeners: list[Listener]) -> None:
        module = sys.modules["torch"].autograd.profiler
        on_devices = any(each.devices for each in listeners) and watches_cuda()
        profile = module.profile(
            use_kineto=True,
            profile_memory=any(each.memory for each in listeners),
            record_shapes=any(each.shapes for each in listeners),
            use_device="cuda" if on_devices else None,
        )
        is_ours = _QUIET not in os.environ
        os.environ.setdefault(_QUIET, "6")
        try:
            profile.__enter__()
        finally:
            if is_ours:
                del os.environ[_QUIET]
        _patches.PROFILE.put(profile, use_device=None)
        self._profile = profile
        self._thread = threading.get_ident()
        self.listeners = listeners
        self._backward_pass = self._current_backward_pass()
        self._patched.enter_context(_showing_python_operators(sys.modules["torch"]))
        guards = {
            name: functools.partial(self._on_users_profiler, getattr(module, name))
            for name in _patches.PROFILER.names
        }
        self._patched.enter_context(_patches.PROFILER.during(module, **guards))

    def _stop(self) -> Stretch:
        profile = self._profile
        self._profile = None
        ended = time.time_ns()
        self._patched.close()
        devices.lost_context(waits=devices.current.comes_to_rest())  # For its wait alone.
        profile.__exit__(None, None, None)
        return Stretch(profile.kineto_results, ended, waited_for_cuda=bool(devices.current.used()))

    def _on_users_profiler(self, original: Any, *args: object, **kwargs: object) -> object:
        if not all(each.yields for each in self.listeners):
            raise ProfilerError(_USERS.format("was started inside torchrig.count() or trace()"))
        listeners = self.listeners
        self.turn_over([])
        self._lose(listeners, _USERS.format("was started"))
        return original(*args, **kwargs)

    def _end_open_spans(self, stretch: Stretch) -> bool:
        """A span that began under one profiler and ends under the next writes to freed memory."""
        unfinished = stretch.unfinished()
        if unfinished:
            torch = sys.modules["torch"]
            label = torch.autograd.profiler.record_function
            end = torch.ops.profiler
            for each in gc.get_objects():
                if type(each) is label and each.name in unfinished and each.record is not None:
                    end._record_function_exit._RecordFunction(each.record)
                    _patches.LABEL.put(each, run_callbacks_on_exit=False)
            unfinished -= {each.name for each in gc.get_objects() if type(each) is label}
        return not unfinished


def _showing_python_operators(torch: Any) -> contextlib.AbstractContextManager[None]:
    kind = torch._ops.OpOverload
    if not hasattr(kind, "_enable_pyobj_dispatch"):
        return contextlib.nullcontext()
    call = kind.__call__
    span = torch._C._profiler._RecordFunctionFast

    def recorded(op: Any, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if op._pyobj_dispatcher is None:
            return call(op, *args, **kwargs)
        with span(op._schema.name):
            return call(op, *args, **kwargs)

    hide_from_dynamo(recorded, with_callees=False)
    return _patches.OPERATOR.during(kind, __call__=recorded)


@functools.cache
def _profiles(module: Any) -> "weakref.WeakSet[Any]":
    """Find the profiles that exist, once, and hear of each that is prepared from then on."""
    kind = module.profile
    prepare = module.profile._prepare_trace
    any_was_made = bool(getattr(module.KinetoStepTracker, "_step_dict", True))
    known = weakref.WeakSet(
        each for each in (gc.get_referrers(kind) if any_was_made else ()) if type(each) is kind
    )

    @functools.wraps(prepare)
    def noted(profile: Any) -> object:
        known.add(profile)
        return prepare(profile)

    _patches.PROFILE.put(kind, _prepare_trace=noted)
    return known


def _is_warming_up(module: Any) -> bool:
    """A scheduled profiler is prepared a step before it is enabled. Ours would make it crash."""
    return any(
        each._stats.profiler_prepare_call_duration_us and each.kineto_results is None
        for each in _profiles(module)
    )


@functools.cache
def watches_cuda() -> bool:
    return devices.current.kind == "cuda" and bool(devices.current.visible())


_owner = _Owner()
