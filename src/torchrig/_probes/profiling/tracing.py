"""`torchrig.trace()` and `--traces`: the profiler's trace, with modules, backends and memory."""

import contextlib
import functools
import gc
import gzip
import hashlib
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import psutil

from torchrig._probes import allocator, machine
from torchrig._probes.imports import after_import
from torchrig._probes.installed import short_path
from torchrig._probes.profiling import held_blocks, late_start, module_spans, reported
from torchrig._probes.profiling.clock import time_ns
from torchrig._probes.profiling.held_blocks import Held
from torchrig._probes.profiling.kinds import Block
from torchrig._probes.profiling.other_threads import OtherThreads
from torchrig._probes.profiling.profiler import Listener, ProfilerError
from torchrig._records.files import output_file, printable, replace_file
from torchrig._records.traces import trace_file, trace_memory
from torchrig._records.traces.trace_file import Args, Event
from torchrig._records.traces.trace_memory import Allocation, Pool
from torchrig._records.traces.trace_spans import Module, Spans
from torchrig._records.units import some_of

Json = dict[str, Any]

_TIME = attrgetter("ts")
_LONGEST_STEM = 120
_LEAST_CHILDRENS_SECONDS = 0.02


def _seconds_of_children() -> float:
    """The processor time of all descendants, ended or not."""
    times = os.times()
    seconds = times.children_user + times.children_system
    pending = machine.children(os.getpid())
    while pending:
        with contextlib.suppress(psutil.Error):
            seconds += sum(psutil.Process(pid := pending.pop()).cpu_times()[:4])
            pending += machine.children(pid)
    return seconds


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading a trace makes many objects and no cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _memory_event(change: Held, at: float, total: int) -> Json:
    args = {
        "Total Allocated": total,
        "Bytes": change.size,
        "Addr": change.address,
        "Device Id": change.device_id,
        "Device Type": change.device_type,
    }
    where = {"pid": os.getpid(), "tid": threading.get_native_id(), "ts": at}
    kind = {"ph": "i", "s": "t", "cat": "cpu_instant_event", "name": trace_file.MEMORY}
    return {**kind, **where, "args": args}


class _Modules(dict[str, Module]):
    """The modules that ran, by path."""

    root: str | None = None

    def __missing__(self, name: str) -> Module:
        if name == "" and self.root is not None:  # As named_modules() calls it.
            return self[self.root]
        raise KeyError(f"no module {name!r} ran; these did: {some_of(list(self), 20)}")


class Trace:
    """Made by `torchrig.trace()`. Its results are there once the block has ended."""

    def __init__(self, path: Path | None, model: Any, *, yields: bool = False) -> None:
        self._path = path
        self._model = model
        self._yields = yields
        self._outcome: tuple[Spans, list[Pool]] | None = None
        self._signal: tuple[int, str] | None = None
        self._earlier: list[Block] | None = None
        """The known tensors of a run that is under way, if its memory is to count."""
        self._data = b""

    def __enter__(self) -> "Trace":
        import torch  # noqa: F401

        # Or blocks freed after the trace would stay in torch's table, and spoil its totals.
        with contextlib.suppress(allocator.UnprovedError):
            allocator.exact_counter()
        self._outcome = None
        self._reports: list[reported.Ran | reported.Moved] = []
        self._recorder = module_spans.Recorder(self._model)
        self._model = None
        self._listener = Listener(memory=True, devices=True, yields=self._yields)
        self._listener.start()
        self._began = time_ns()
        self._found_alive = [] if self._earlier is None else list(held_blocks.now(self._earlier))
        self._children_s = _seconds_of_children()
        self._stack = contextlib.ExitStack()
        self._stack.callback(self._listener.stop)
        self._threads = OtherThreads()
        self._stack.callback(self._threads.stop)
        self._recorder.start()
        self._stack.callback(self._recorder.stop)
        self._stack.enter_context(reported.listening(self._reports.append))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        self._ended = time_ns()
        self._alive_at_end = held_blocks.addresses() if self._threads.names() else {}
        stretches = self._listener.take()
        if self._listener.lost is None:
            with _collector_paused():
                self._finish([dict(each.export) for each in stretches])
        elif kind is None:
            raise ProfilerError(f"the trace was lost: {self._listener.lost}")

    def _write_to(self, path: Path) -> Path:
        """Name another file, and write it at once if the trace has ended."""
        self._path = path
        if self._data:
            self._write(path)
        return path

    def _write(self, path: Path) -> None:
        replace_file(path, gzip.compress(self._data, 3) if path.suffix == ".gz" else self._data)

    def _count_what_is_alive(self, known: list[Block]) -> None:
        """Have it begin with all the memory that is held by then."""
        self._earlier = known

    def _mark_signal(self, name: str) -> None:
        self._signal = time_ns(), name

    def _finish(self, parts: list[dict[str, msgspec.Raw]]) -> None:
        base = int(bytes(parts[0]["baseTimeNanoseconds"]))
        arrays = [part.pop("traceEvents") for part in parts]
        arrays.append(msgspec.Raw(msgspec.json.encode(self._own_events(base))))
        if self._alive_at_end:
            frees = self._frees_on_other_threads(arrays, base)
            arrays.append(msgspec.Raw(msgspec.json.encode(list(frees))))
        events = (event for array in arrays for event in trace_file.decode(array))
        spans = Spans(itertools.chain(events, self._line_marks(base)))
        self._outcome = spans, (pools := trace_memory.replay(spans))
        if self._path is not None:
            for event, context in spans.mishaps:
                spans.line_of(event.ts, context)  # So that its mark is kept.
            more = [*_used_lines(spans), *_derived_events(spans, pools)]
            arrays.append(msgspec.Raw(msgspec.json.encode(more)))
            whole: Json = {"torchrigVersion": trace_file.VERSION, **parts[0]}
            whole["traceName"] = printable(self._path.name)
            self._data = _with_events(whole, arrays)
            self._write(self._path)
            if self._earlier is None:  # Or a script that goes on may yet write over the file.
                self._data = b""

    def _frees_on_other_threads(self, arrays: list[msgspec.Raw], base: int) -> Iterator[Json]:
        """Yield a free, at the end, for each block that its allocator no longer has."""
        events = (event for array in arrays for event in trace_file.decode(array))
        moves = sorted((each for each in events if each.name == trace_file.MEMORY), key=_TIME)
        latest = {(e.args.device_type, e.args.device_id, e.args.address): e.args for e in moves}
        for (device_type, device_id, address), args in latest.items():
            alive = self._alive_at_end.get((device_type, device_id))
            is_mapped = device_type == trace_file.DEVICE_TYPES["cpu"] and args.reserved
            if alive is None or address in alive or args.backend or is_mapped or args.bytes <= 0:
                continue
            freed = Held(device_type, device_id, address, -args.bytes)
            yield _memory_event(freed, (self._ended - base) / 1000, 0)

    def _line_marks(self, base: int) -> Iterator[Event]:
        """Only those that an allocation needs are written."""

        @functools.cache
        def args(file: str | None, number: int) -> Args:
            return Args(line=file and printable(f"{short_path(file)}:{number}"))

        where = os.getpid(), threading.get_native_id()
        for time, code, number in self._recorder.lines or ():
            at = (time - base) / 1000
            file = code and code.co_filename
            yield Event("i", "torchrig", trace_file.LINE, *where, at, 0.0, args(file, number))

    def _own_events(self, base: int) -> list[Json]:
        process = os.getpid()

        def event(kind: str, name: str, thread: int, start: int, end: int, args: Json) -> Json:
            where = {"pid": process, "tid": thread, "ts": (start - base) / 1000}
            shape = {"ph": "X", "dur": (end - start) / 1000} if end else {"ph": "i", "s": "t"}
            return {**shape, "cat": kind, "name": printable(name), **where, "args": args}

        events = [
            event(
                trace_file.MODULE, name, thread, start, end, {"Root module": root} if root else {}
            )
            for name, root, thread, start, end in self._recorder.spans
        ]
        seconds = _seconds_of_children() - self._children_s
        if seconds >= _LEAST_CHILDRENS_SECONDS:
            used = {"CPU milliseconds": round(seconds * 1000)}
            events.append(event("torchrig", trace_file.CHILDREN, process, time_ns(), 0, used))
        if self._recorder.lines is None:
            events.append(event("torchrig", trace_file.NO_LINES, process, time_ns(), 0, {}))
        thread = threading.get_native_id()
        if self._threads.names():
            names = {"Threads": list(map(printable, dict.fromkeys(self._threads.names())))}
            events.append(event("torchrig", trace_file.THREADS, thread, self._ended, 0, names))
        if self._signal is not None:
            time, name = self._signal
            events.append(event("torchrig", trace_file.SIGNAL, thread, time, 0, {"Signal": name}))
        for held in self._found_alive:
            events.append(_memory_event(held, (self._began - base) / 1000, held.size))
        earlier = [(self._began + 1000, self._earlier)] if self._earlier else []
        for time, blocks in (*earlier, *self._recorder.kinds.taken):
            marks = {"Blocks": [each[:3] for each in blocks], "Sizes": [e.size for e in blocks]}
            events.append(event("torchrig", trace_file.KINDS, thread, time, 0, marks))
        for report in self._reports:
            if isinstance(report, reported.Ran):
                backend, operator, thread, start, end = report
                events.append(event("cpu_op", operator, thread, start, end, {"Backend": backend}))
                continue
            args = {
                "Total Reserved": report.reserved,
                "Total Allocated": report.allocated,
                "Bytes": report.bytes,
                "Addr": report.address,
                "Device Id": report.backend._device_id,
                "Device Type": report.backend._device_type,
                "Backend": report.backend.name,
            }
            events.append(
                event("cpu_instant_event", trace_file.MEMORY, report.thread, report.time, 0, args)
            )
        return events

    @property
    def _found(self) -> tuple[Spans, list[Pool]]:
        if self._outcome is None:
            raise RuntimeError("a trace has results only once its block has ended")
        return self._outcome

    @property
    def peak_bytes(self) -> dict[str, int]:
        """By device or backend: the most of what the block allocated that was alive at once."""
        return {"cpu": 0} | {pool.name: pool.peak for pool in self._found[1]}

    @property
    def alive_at_peak(self) -> dict[str, list[Allocation]]:
        return {"cpu": []} | {pool.name: pool.alive_at_peak() for pool in self._found[1]}

    @property
    def never_freed(self) -> list[Allocation]:
        pools = self._found[1]
        return trace_memory.largest_first([each for pool in pools for each in pool.live.values()])

    @property
    def modules(self) -> dict[str, Module]:
        modules = _Modules((spans := self._found[0]).modules)
        modules.root = spans.root
        return modules


def _with_events(whole: Json, arrays: list[Any]) -> bytes:
    """The profiler's events are most of the file, and are copied once and not encoded again."""
    pieces: list[bytes | memoryview] = []
    for array in arrays:
        if re.match(rb"\[\s*\{", view := memoryview(array)):
            pieces += [b",\n", view[1:-1]]
    head = msgspec.json.encode(whole).removesuffix(b"}")
    return b"".join([head, b',"traceEvents":[\n', *pieces[1:], b"\n]}\n"])


def _used_lines(spans: Spans) -> Iterator[Json]:
    for each in spans.used_lines.values():
        where = {key: getattr(each, key) for key in ("ph", "cat", "name", "pid", "tid", "ts")}
        yield {**where, "s": "t", "args": {"Line": each.args and each.args.line}}


def _derived_events(spans: Spans, pools: list[Pool]) -> list[Json]:
    """These are for viewers alone; reading a trace works them out again."""
    events: list[Json] = [
        {
            "ph": "X",
            "cat": "module_backward" if is_backward else "module_backend",
            "name": module,
            "pid": event.pid,
            "tid": event.tid,
            "ts": event.ts,
            "dur": event.dur,
        }
        for event, module, is_backward in spans.lent
    ]
    for pool in pools:
        level = 0
        track = {"ph": "C", "name": f"memory on {pool.name}", "pid": pool.process}
        for time, change, _ in pool.steps:
            level += change
            events.append({**track, "ts": time, "args": {"bytes": level}})
    return events


def trace(path: str | os.PathLike[str] | None = None, *, model: Any = None) -> Trace:
    """Record a block's operators, modules and memory, and write them for Perfetto if given a path.

    Modules are named by their path in `model`.
    """
    if model is not None and not hasattr(model, "named_modules"):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    return Trace(None if path is None else output_file(os.fspath(path)), model)


def file_name(label: str, distinction: object = "") -> str:
    """Labels that differ, if only in case or in what is left out here, get different names."""
    stem = re.sub(r"[^A-Za-z0-9_=,]+", "-", label).strip("-")[-_LONGEST_STEM:].lstrip("-")
    digest = hashlib.sha256(ascii((label, distinction)).encode()).hexdigest()
    return f"{stem or 'trace'}-{digest[:10]}.json"


@contextlib.contextmanager
def quietly(
    path: Path, dropped: Callable[[str], object], *, yields: bool = True, waits: bool = False
) -> Iterator[Trace]:
    """Trace code that did not ask for it, once it has torch. `dropped` hears why it failed.

    It `waits` for code that may yet choose a GPU.
    """
    trace = Trace(path, None, yields=yields)
    thread = threading.get_ident()
    trouble: str | None = "torch was not imported on its thread"
    is_over = has_begun = False
    late: late_start.LateStart | None = None

    def begin() -> None:
        nonlocal trouble, has_begun
        if not has_begun:
            has_begun = True
            late_start.warn_of_a_later_choice()
            try:
                trace.__enter__()
                trouble = None
            except RuntimeError as error:
                trouble = str(error)

    def on_torch() -> None:
        nonlocal late
        if is_over or thread != threading.get_ident():
            return
        if (waits or lacked_torch) and late_start.is_needed():
            late = late_start.LateStart(begin)
        else:
            begin()

    lacked_torch = "torch" not in sys.modules
    after_import("torch", on_torch)
    try:
        yield trace
    finally:
        is_over = True
        if late is not None:
            late.now()
        try:
            if trouble is None:
                trace.__exit__(None)
        except Exception as error:
            trouble = trace._listener.lost or str(error)
        if trouble is not None:
            dropped(trouble if "torch" in sys.modules else "torch was not imported")
