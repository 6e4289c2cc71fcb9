"""Learning which of certain functions have run, in any thread, at no cost to the others."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from operator import itemgetter
from types import CodeType, FrameType
from typing import Any, NoReturn, Protocol

from torchrig import _patches
from torchrig._probes.profiling.compilers import hide_from_dynamo

address_of: Callable[[object], int] = object.__hash__
"""As good as `id`, each call of which is an audit event."""
_TOOL_IDS = (3, 4)
_CODES_IN_A_BATCH = 128


class CannotFollowError(Exception):
    """This Python will not say which functions run, for the reason given."""


class Calls(Protocol):
    """One way of following them."""

    def watch(self, code: CodeType) -> None: ...

    def take(self) -> list[CodeType]:
        """Return those that have run since the last call."""

    def report_at_once(self, hear: Callable[[CodeType], object]) -> None:
        """For a process that may end without warning, and so cannot wait to be asked."""


class _Monitor:
    """On Python 3.12 and later, `sys.monitoring` reports each function's first call."""

    def __init__(self, monitoring: Any) -> None:
        free = [each for each in _TOOL_IDS if monitoring.get_tool(each) is None]
        if not free:
            raise CannotFollowError("other tools have taken every place in sys.monitoring")
        self._monitoring = monitoring
        self._tool = free[0]
        self._ran: list[CodeType] = []
        self._hear: Callable[[CodeType], object] = self._ran.append
        starts = monitoring.events.PY_START, monitoring.events.PY_RESUME
        self._events = sum(starts)

        def on_start(code: CodeType, offset: int) -> object:
            self._hear(code)
            return monitoring.DISABLE

        hide_from_dynamo(on_start, with_callees=True)
        monitoring.use_tool_id(self._tool, "torchrig")
        for event in starts:
            monitoring.register_callback(self._tool, event, on_start)

    def watch(self, code: CodeType) -> None:
        self._monitoring.set_local_events(self._tool, code, self._events)

    def take(self) -> list[CodeType]:
        ran = self._ran[:]
        del self._ran[: len(ran)]  # Another thread may have added more.
        for code in ran:
            self._monitoring.set_local_events(self._tool, code, 0)
            self.watch(code)
        return ran

    def report_at_once(self, hear: Callable[[CodeType], object]) -> None:
        self.take()
        self._hear = hear


class _Batch:
    """Some counters that are read at one go."""

    def __init__(self) -> None:
        self.codes: list[CodeType] = []
        self.positions: list[int] = []
        self.read: Any = None
        self.idle: tuple[int, ...] = ()


class _Counters:
    """Before 3.12, Python counts each function's first calls, to choose which to optimise.

    A trace function would slow every library, and miss the threads that native code starts.
    So this sets each of those counts far from its limit, and later looks whether it has moved.
    """

    def __init__(self) -> None:
        # 3.11 counts up to 0 in 16 bits, which wrap round. 3.10 counts up to 1,024 in 32 bits.
        is_older = sys.version_info < (3, 11)
        self._idle, self._limit = (-(2**31), 1024) if is_older else (1, 0)
        everything = (ctypes.c_char * (sys.maxsize - 7)).from_address(0)
        self._memory = memoryview(everything).cast("B").cast("i" if is_older else "h")
        self._offset = self._find_counter()
        self._batches = [_Batch()]
        self._watched: set[int] = set()

    def _find_counter(self) -> int:
        """Find its place in a code object by trying one, so that nothing else is written to."""
        function = eval("lambda: None")
        start = id(function.__code__) // self._memory.itemsize
        length = CodeType.__basicsize__ // self._memory.itemsize
        readings = []
        for _ in range(3):
            function()
            readings.append(self._memory[start : start + length].tolist())
        columns = enumerate(zip(*readings, strict=True))
        rising = [n for n, (first, *later) in columns if later == [first + 1, first + 2]]
        if len(rising) != 1:
            raise CannotFollowError("this Python does not count its functions' calls")
        return rising[0]

    def watch(self, code: CodeType) -> None:
        position = id(code) // self._memory.itemsize + self._offset
        if position in self._watched:
            return
        self._watched.add(position)
        if len(self._batches[-1].codes) == _CODES_IN_A_BATCH:
            self._batches.append(_Batch())
        batch = self._batches[-1]
        batch.codes.append(code)
        batch.positions.append(position)
        batch.read = None
        self._reset(position)

    def _reset(self, position: int) -> None:
        """One that has reached its limit counts no more, and is taken to run from then on."""
        if self._memory[position] != self._limit:
            self._memory[position] = self._idle

    def take(self) -> list[CodeType]:
        ran = []
        for batch in self._batches:
            if batch.read is None and batch.codes:
                # With one position alone, itemgetter would give no tuple.
                batch.read = itemgetter(*batch.positions, batch.positions[0])
                batch.idle = (self._idle,) * (len(batch.positions) + 1)
            if batch.codes and (counts := batch.read(self._memory)) != batch.idle:
                for code, position, count in zip(
                    batch.codes, batch.positions, counts, strict=False
                ):
                    if count != self._idle:
                        ran.append(code)
                        self._reset(position)
        return ran

    def report_at_once(self, hear: Callable[[CodeType], object]) -> None:
        """Trace what can be traced, and read the counters too if the process ends in good order."""
        leave = os._exit

        def trace(frame: FrameType, event: str, _: object) -> None:
            if event == "call":
                hear(frame.f_code)

        def report() -> None:
            for code in self.take():
                hear(code)

        def report_and_leave(status: int) -> NoReturn:
            report()
            leave(status)

        self.take()
        hide_from_dynamo(trace, with_callees=True)
        kind = "profile" if sys.gettrace() else "trace"
        for module in (threading, sys):
            getattr(module, f"set{kind}")(trace)
        atexit.register(report)
        _patches.EXIT.put(os, _exit=report_and_leave)


def follow_calls() -> Calls:
    monitoring = getattr(sys, "monitoring", None)
    return _Counters() if monitoring is None else _Monitor(monitoring)


def functions_in(code: CodeType) -> list[CodeType]:
    """List the code of all that a module or a function defines, at any depth."""
    found = [code]
    for each in found:
        found += (inner for inner in each.co_consts if type(inner) is CodeType)
    return found[1:]
