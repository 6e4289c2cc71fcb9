"""Saying which tensor a guarded block is, where it was made, and what broke its guard."""

import contextlib
import gc
import math
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchrig._probes.frames import module_of
from torchrig._probes.leaks import census, sites
from torchrig._probes.native.guards import Damage, Guards
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._records.overruns import Allocation, Overrun

_INNERMOST_LINES = 3
_RUNNERS = ("_pytest.", "pluggy.")
_IMPORT = ("importlib._bootstrap", "_find_and_load")
_OPERATOR_CALL = ("torch._ops", "__call__")


def _live_tensor(address: int) -> tuple[str, census.Block] | None:
    """Find the largest tensor on a block, with its device. Nothing stays frozen after this."""
    gc.unfreeze()
    kinds = census.tensor_types()
    with census.unobserved():
        found = [
            (device, block)
            for each in gc.get_objects()
            if type(each) in kinds
            for (device, start), block in census.memory_of(each)
            if start == address and block.shape is not None
        ]
    return max(found, key=lambda each: math.prod(each[1].shape or ()), default=None)


def _spelled(block: census.Block | None) -> str | None:
    return None if block is None or block.shape is None else f"{block.dtype}{list(block.shape)}"


def _device_of(damage: Damage) -> str:
    return "cpu" if damage.device < 0 else f"cuda:{damage.device}"


class Origins:
    """The line that made each block, of those that were made while it listened."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._made: dict[int, tuple[int, int, str | None]] = {}

    def _note(self, serial: int, address: int, size: int) -> None:
        line = sites.users_line(sys._getframe())
        self._made[serial] = address, size, line and sys.intern(line)

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """This takes the interpreter's lock at each allocation, and so slows a test down."""
        return self._guards.hearing(self._note)

    def allocation(self, serial: int) -> Allocation | None:
        if serial not in self._made:
            return None
        address, size, line = self._made[serial]
        is_latest = all(each[0] != address for later, each in self._made.items() if later > serial)
        device, block = (is_latest and _live_tensor(address)) or ("", None)
        return Allocation(size, device, _spelled(block), line)

    def overrun(self, damage: Damage, block: census.Block | None = None) -> Overrun:
        """`block` is the damaged one, if the caller has seen it as a tensor."""
        if block is None and not damage.is_freed:
            _, block = _live_tensor(damage.address) or ("", None)
        *_, line = self._made.get(damage.serial, (None,))
        allocation = Allocation(damage.size, _device_of(damage), _spelled(block), line)
        # Some of an element's bytes may be what the guard held already.
        dtype = getattr(sys.modules["torch"], (block and block.dtype) or "uint8")
        gap = damage.nearest // dtype.itemsize * dtype.itemsize
        end = (damage.furthest // dtype.itemsize + 1) * dtype.itemsize
        is_past_the_end = bool(damage.is_past_the_end)
        return Overrun(allocation, is_past_the_end, end - gap, gap, bool(damage.reaches_the_edge))


def _lines_down_to(frame: FrameType | None) -> str | None:
    """Name the innermost of the user's lines, and the test's own."""
    own = []
    while frame is not None and not module_of(frame).startswith(_RUNNERS):
        if sites.is_users(frame):
            own.append(frame)
        frame = frame.f_back
    shown = dict.fromkeys(own[:_INNERMOST_LINES] + own[-1:])
    return ", called from ".join(map(sites.line_of, shown)) or None


def _function_of(frame: FrameType) -> tuple[str, str]:
    return module_of(frame), frame.f_code.co_name


def _is_users_call_of_an_operator(frame: FrameType) -> bool:
    """Say whether this frame is a call through `torch.ops` in the user's own code."""
    caller = frame.f_back
    return _function_of(frame) == _OPERATOR_CALL and caller is not None and sites.is_users(caller)


class Vigil:
    """Checks the blocks of one size after each line and each operator, until one is damaged.

    An import counts as one line: to step through torch's lazy ones would take minutes.
    """

    def __init__(
        self,
        guards: Guards,
        origins: Origins,
        size: int,
        on_damage: Callable[[list[Overrun]], object],
    ) -> None:
        """With a size of 0, it checks them all. `on_damage` is called at once, before any crash."""
        self._on_damage = on_damage
        self._guards = guards
        self._origins = origins
        self._size = size
        self._line: str | None = None
        self._sites: dict[census.Address, sites.Site] = {}
        self._is_busy = False
        self._importing_threads: set[int] = set()
        self.overruns: list[Overrun] = []

    def _look(self, operator: str | None = None) -> None:
        if self.overruns or self._is_busy:
            return
        self._is_busy = True
        try:
            culprit = " at ".join(filter(None, [operator, self._line])) or None
            for damage in self._guards.take_damage(self._size):
                site = self._sites.get((_device_of(damage), damage.address))
                block = site.block if site and site.block.size == damage.size else None
                overrun = self._origins.overrun(damage, block)
                self.overruns.append(overrun._replace(broken_by=culprit))
            if self.overruns:
                self._on_damage(self.overruns)
        finally:
            self._is_busy = False

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if self.overruns or threading.get_ident() in self._importing_threads:
            return None
        if _function_of(frame) == _IMPORT:
            self._importing_threads.add(threading.get_ident())
            return self._trace_import
        if _is_users_call_of_an_operator(frame):
            self._look()
            return self._trace_operator
        if not sites.is_users(frame):
            return None
        self._look()
        self._line = _lines_down_to(frame.f_back if event == "return" else frame)
        return self._trace

    def _trace_import(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            self._importing_threads.discard(threading.get_ident())
        return self._trace_import

    def _trace_operator(self, frame: FrameType, event: str, _: object) -> Any:
        """Name an operator with one kernel for all devices, which no dispatch mode sees."""
        if event == "return":
            self._look(str(frame.f_locals.get("self")))
        return self._trace_operator

    @contextlib.contextmanager
    def _around_operator(self, name: str) -> Iterator[None]:
        self._look()
        yield
        self._look(name)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for tracer in (Vigil._trace, Vigil._trace_import, Vigil._trace_operator):
            hide_from_dynamo(tracer, with_callees=True)
        self._guards.leave_room()
        before = sys.gettrace()
        with self._origins.listening(), contextlib.ExitStack() as stack:
            if "torch" in sys.modules:
                self._sites = stack.enter_context(sites.recording(self._around_operator))
            threading.settrace(self._trace)
            sys.settrace(self._trace)
            try:
                yield
            finally:
                sys.settrace(before)
                threading.settrace(before)
        self._line = None
        self._look()
