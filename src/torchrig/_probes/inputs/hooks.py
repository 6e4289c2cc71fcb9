"""Hearing of each of the project's functions that runs, and of the calls that read something."""

import contextlib
import os
import sys
import threading
from functools import partial, update_wrapper
from types import CodeType, FrameType, FunctionType
from typing import Any

from torchrig import _patches
from torchrig._probes.frames import module_of
from torchrig._probes.inputs.callers import Role, roles
from torchrig._probes.inputs.reads import Listener, Reads
from torchrig._probes.profiling.compilers import hide_from_dynamo

_TOOL_IDS = (3, 4)


class _Looking:
    """Stands in for a function of `os`. Like it, it can be pickled, and binds to no instance."""

    def __init__(self, name: str, reads: Reads) -> None:
        self._name, self._function, self._reads = name, getattr(os, name), reads
        update_wrapper(self, self._function)
        self.__module__ = "os"
        for ability in ("fd", "dir_fd", "follow_symlinks", "effective_ids"):
            if self._function in (able := getattr(os, f"supports_{ability}")):
                able.add(self)

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not kwargs.get("dir_fd"):
            self._reads.on_stat(sys._getframe(1), path)
        return self._function(path, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


class Hooks:
    """Where Python has no `sys.monitoring`, it takes the trace function or else the profile one."""

    def __init__(self, listener: Listener, *, leaves_trace: bool = False) -> None:
        self._listener = listener
        self._slot = "profile" if leaves_trace or sys.gettrace() else "trace"
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._reads = Reads(listener)
        self._handlers = self._reads.handlers
        if not self._monitor():
            self._monitoring = None
            self._handlers["sys.settrace"] = partial(self._on_displaced, "trace", "profile")
            self._handlers["sys.setprofile"] = partial(self._on_displaced, "profile", "trace")
            self._hear = self._make_tracer()
            getattr(threading, f"set{self._slot}")(self._hear)
        self.resume()
        self._audit()
        self._watch_stat()

    def resume(self) -> None:
        """Call this between tests, in case one has put its own function in the place of ours."""
        for slot in () if self._monitoring else ("trace", "profile"):
            if (getattr(sys, f"get{slot}")() is self._hear) != (slot == self._slot):
                getattr(sys, f"set{slot}")(self._hear if slot == self._slot else None)

    def _monitor(self) -> bool:
        watch, listener = self._monitoring, self._listener
        if not (free := [each for each in _TOOL_IDS if watch and watch.get_tool(each) is None]):
            return False

        def start(code: CodeType, _: int) -> object:
            if (role := roles[code.co_filename]) is not Role.OWN:
                return (
                    None
                    if role and self._reads.on_library(role, sys._getframe(1))
                    else watch.DISABLE
                )
            if code.co_name == "<module>":
                watch.set_local_events(free[0], code, watch.events.PY_RETURN)
                listener.begin_import(code.co_filename)
            listener.ran(code)
            return None

        def finish(code: CodeType, *_: object) -> None:
            listener.end_import(code.co_filename)

        watch.use_tool_id(free[0], "torchrig")
        for event, callback in ((watch.events.PY_START, start), (watch.events.PY_RETURN, finish)):
            hide_from_dynamo(callback, with_callees=True)
            watch.register_callback(free[0], event, callback)
        watch.set_events(free[0], watch.events.PY_START)
        return True

    def _make_tracer(self) -> Any:
        listener, own, ran = self._listener, Role.OWN, self._listener.ran

        def hear(frame: FrameType, event: str, _: object) -> Any:
            if event != "call":
                if event == "return" and (code := frame.f_code).co_name == "<module>":
                    listener.end_import(code.co_filename)
                return None
            if (role := roles[(code := frame.f_code).co_filename]) is None:
                return None
            if role is not own:
                self._reads.on_library(role, frame)
            elif code.co_name != "<module>":
                ran(code)
            else:
                listener.begin_import(code.co_filename)
                ran(code)
                frame.f_trace_lines = frame.f_trace_lines and self._slot == "profile"
                return hear
            return None

        hide_from_dynamo(hear, with_callees=True)
        return hear

    def _audit(self) -> None:
        handlers = self._handlers

        def hear(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers and (
                event != "object.__getattr__" or type(args[0]) is FunctionType
            ):
                with contextlib.suppress(Exception):
                    handlers[event](sys._getframe(1), *args)

        hide_from_dynamo(hear, with_callees=True)
        sys.addaudithook(hear)

    def _watch_stat(self) -> None:
        hide_from_dynamo(_Looking.__call__, with_callees=True)
        watched = {name: _Looking(name, self._reads) for name in _patches.STAT.names}
        _patches.STAT.put(os, **watched)

    def _on_displaced(self, slot: str, other: str, frame: FrameType) -> None:
        """doctest and some compilers take one of Python's two places, so move to the other."""
        if module_of(frame) == __name__ or getattr(sys, f"get{slot}")() is not self._hear:
            return
        if getattr(sys, f"get{other}")() in (None, self._hear):
            getattr(sys, f"set{other}")(self._hear)
        else:
            self._reads.unseen("it sets both a trace function and a profile function")
