"""Hearing when each line of the user's code begins, and of calls that no hook tells of."""

import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

import torchrig
from torchrig._probes import at_fork
from torchrig._probes.installed import is_installed
from torchrig._probes.profiling.clock import time_ns
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._records.inputs import is_a_tools

Mark = tuple[int, CodeType | None, int]
"""Unix nanoseconds, and the code and line that run from then on."""
_OURS = os.path.dirname(torchrig.__file__) + os.sep
_TYPED_IN = ("<stdin", "<string", "<ipython", "<python-input")
_OPTIMIZERS = os.path.join("torch", "optim", "optimizer.py")
_TOO_BRIEF_FOR_AN_OPERATOR_NS = 1_500


class Listener(Protocol):
    """A trace that is being recorded."""

    def saw_optimizer(self, optimizer: Any, *, is_stepping: bool) -> None: ...
    def begin_forward(self, frame: FrameType) -> Callable[[], None] | None: ...


@functools.cache
def _is_users(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(_TYPED_IN)
    return not (is_installed(file) or file.startswith(_OURS) or is_a_tools(file, os.getcwd()))


def _innermost_of_the_users(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


_marks: list[Mark] = []
_listeners: list[Listener] = []
_endings: dict[FrameType, list[Callable[[], None]]] = {}
_displaced: list[Any] = []


def _mark(frame: FrameType | None) -> None:
    now = time_ns()
    if _marks and now - _marks[-1][0] < _TOO_BRIEF_FOR_AN_OPERATOR_NS:
        now = _marks.pop()[0]  # Or a loop of plain Python would fill the memory.
    _marks.append((now, frame.f_code, frame.f_lineno) if frame else (now, None, 0))


def _hear_within(frame: FrameType, event: str, _: object) -> Any:
    if not _listeners:
        return None
    if event == "line":
        _mark(frame)
    elif event == "return":
        for end in _endings.pop(frame, ()):
            end()
        if frame.f_trace_lines:
            _mark(_innermost_of_the_users(frame.f_back))
    return _hear_within


def _hear_call(frame: FrameType, event: str, _: object) -> Any:
    code = frame.f_code
    is_users = _is_users(code.co_filename)
    name = code.co_name
    if name == "forward":
        endings = [end for each in _listeners if (end := each.begin_forward(frame))]
        if endings:
            _endings[frame] = endings
            frame.f_trace_lines = is_users
            return _hear_within
    elif name in ("wrapper", "__init__") and code.co_filename.endswith(_OPTIMIZERS):
        given = frame.f_locals.get("args") or [frame.f_locals.get("self")]
        for each in _listeners:
            each.saw_optimizer(given[0], is_stepping=name == "wrapper")
    return _hear_within if is_users else None


def start(listener: Listener) -> bool:
    """Say whether it could: a debugger or coverage may hold Python's one trace function."""
    present = sys.gettrace()
    if present is not _hear_call:
        if present is not None and not getattr(present, "__module__", "").startswith("torchrig."):
            return False
        _hide_once()
        _displaced[:] = [present]
        sys.settrace(_hear_call)
    _listeners.append(listener)
    frame = _innermost_of_the_users(sys._getframe())
    _mark(frame)
    while frame is not None:  # These are under way, and will have no call event.
        frame.f_trace = frame.f_trace or _hear_within
        frame = _innermost_of_the_users(frame.f_back)
    return True


def stop(listener: Listener) -> list[Mark] | None:
    """Return None if something else has taken the trace function meanwhile."""
    marks = list(_marks) if sys.gettrace() is _hear_call else None
    _listeners.remove(listener)
    if not _listeners:
        if marks is not None:
            sys.settrace(_displaced[0])
        _marks.clear()
        _endings.clear()
    return marks


def _leave_in_fork() -> None:
    if sys.gettrace() is _hear_call:
        sys.settrace(_displaced[0])


@functools.cache
def _hide_once() -> None:
    for each in (_hear_call, _hear_within):
        hide_from_dynamo(each, with_callees=True)
    at_fork.register(after_in_child=_leave_in_fork)
