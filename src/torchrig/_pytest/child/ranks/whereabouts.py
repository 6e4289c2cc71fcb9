"""A thread that keeps telling the controller where this rank is, and whether it can move."""

import _thread
import contextlib
import ctypes
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from io import FileIO
from os import getpid, listdir  # Bound now, since tests mock modules.
from time import clock_gettime_ns, monotonic, sleep
from types import FrameType
from typing import Any

from torchrig._probes.devices import cuda_graphs
from torchrig._probes.frames import module_of, stack_from
from torchrig._probes.installed import is_installed, short_path
from torchrig._probes.machine import thread_clock
from torchrig._probes.state import is_service
from torchrig._process.link import Link
from torchrig._pytest.child.ranks import nccl_calls, recorder
from torchrig._pytest.child.ranks.nccl_calls import C10D
from torchrig._schedule.deadlocks import Collective, State, Whereabouts

_SECONDS_BETWEEN_LOOKS = 0.15
_BUSY_SHARE = 0.1
_LONGEST_MEANT_TIMEOUT = 30.0
"""A test may count on a shorter one running out."""
_WAIT_FOR_COLLECTIVES = tuple(
    f"torch.{name}" for name in ("distributed.", "nn.parallel.", "autograd", "futures", "_ops")
)
_POLL_THE_STORE = ("_new_process_group_helper", "_store_based_barrier")
_BARE_WAIT = re.compile(r"(?<!\bos)\.wait\(\)")
_PEERS = {"send": ("to", "dst"), "recv": ("from", "src")}
_Handler = ctypes.CFUNCTYPE(None)


def _line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()


def _native_threads() -> dict[int, tuple[int, bool]]:
    """Give each one's nanoseconds on a core, and whether it wants one now or waits for a disk."""
    found = {}
    for thread in {*map(int, listdir("/proc/self/task"))} - {_thread.get_native_id()}:
        with contextlib.suppress(OSError), FileIO(f"/proc/self/task/{thread}/stat") as status:
            is_awake = status.readall().rpartition(b") ")[2][:1] != b"S"
            found[thread] = clock_gettime_ns(thread_clock(thread)), is_awake
    return found


def _is_the_users(file: str) -> bool:
    return not is_installed(file) and os.path.isfile(file)


def _place(file: str, line: int, function: str) -> tuple[str, str]:
    return f"{short_path(file)}:{line} in {function}", linecache.getline(file, line).strip()


def _at_its_first_launch(where: Whereabouts) -> Whereabouts:
    """Place a rank that has left its test at the line that queued what it waits for."""
    for caller in recorder.callers_of_queued_work():
        if _is_the_users(caller[0]):
            place, line = _place(*caller)
            return where._replace(place=place, line=line)
    return where


def _describe(stack: list[FrameType]) -> tuple[str, str, str, bool]:
    """Give the user's innermost line, and the function of torch.distributed below it."""
    call = ""
    has_peer = False
    for frame in stack:
        code = frame.f_code
        module = module_of(frame)
        if module == C10D and code.co_name in _PEERS:
            word, name = _PEERS[code.co_name]
            peer = frame.f_locals.get(name)
            call = f"{code.co_name} {word} {'any rank' if peer is None else f'rank {peer}'}"
            has_peer = True
        elif module == C10D and not has_peer:
            call = code.co_name
        elif not module.startswith("torchrig.") and _is_the_users(code.co_filename):
            return *_place(code.co_filename, frame.f_lineno or 0, code.co_name), call, has_peer
        elif module.startswith("_pytest."):
            break
    return "", "", call, has_peer


def _may_time_out(stack: list[FrameType]) -> bool:
    given = [each.f_locals.get("timeout") for each in stack if module_of(each) == C10D]
    seconds = [each.total_seconds() for each in given if isinstance(each, timedelta)]
    return min([recorder.shortest_timeout(), *seconds]) <= _LONGEST_MEANT_TIMEOUT


def _waits_for_ranks(frame: FrameType, collectives: Sequence[Collective]) -> bool:
    """It is asleep, so say whether that is in a call which only other ranks can end."""
    module = module_of(frame)
    line = _line(frame)
    has_pending = any(each.is_pending and each.launch is None for each in collectives)
    if module == C10D or (has_pending and module.startswith(_WAIT_FOR_COLLECTIVES)):
        return "sleep(" not in line
    is_library = is_installed(frame.f_code.co_filename) and "distributed" not in module
    return recorder.count_groups() > 0 and bool(_BARE_WAIT.search(line)) and not is_library


def _while_still(
    where: Whereabouts, stack: list[FrameType], *, is_busy: bool, has_moved: bool
) -> Whereabouts:
    """Give its state to a rank that has stayed at one instruction."""
    frame = stack[0]
    has_launches = any(each.is_pending and each.launch for each in where.collectives)
    group = nccl_calls.group_of_call(frame)
    if group is not None and recorder.can_read_nccl():
        joining = nccl_calls.communicator_of_call(frame, group, where.collectives)
        if joining is not None:
            return where._replace(state=State.JOINING, joining=joining)
    if has_launches and nccl_calls.is_synchronising(frame):
        if module_of(frame).startswith("torchrig.") and not where.place:
            return _at_its_first_launch(where._replace(state=State.FINISHING))
        return where._replace(state=State.SYNCHRONISING)
    polls = any(module_of(f) == C10D and f.f_code.co_name in _POLL_THE_STORE for f in stack[:2])
    is_asleep = (polls or not has_moved) and not is_busy
    is_in_nccl = group is not None or nccl_calls.may_be_busy_in_nccl(frame)
    if is_asleep and not is_in_nccl and _waits_for_ranks(frame, where.collectives):
        return where._replace(state=State.WAITING)
    return where._replace(state=State.QUEUED if has_launches and has_moved else State.RUNNING)


class Watch:
    """Its thread is hidden from `threading`, where a test may count the threads."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._pid = getpid()
        self._main = _thread.get_ident()
        self._native_main = _thread.get_native_id()
        self._threads: dict[int, tuple[int, bool]] = {}
        self._signature: object = None
        self._last = Whereabouts(State.RUNNING, 0, 0)
        self.unreported: Callable[[], list[BaseException]] = list
        """Gives the errors that pytest holds back until the test's clean-up has ended."""
        self._before_terminating()
        _thread.start_new_thread(self._run, ())

    def _before_terminating(self) -> None:
        """gloo ends the process when shapes differ, and the recorder would be lost with it."""

        def last_words() -> None:
            try:
                if getpid() == self._pid:
                    self.tell_collectives()
            finally:
                usual()

        with contextlib.suppress(OSError, AttributeError):
            set_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
            set_terminate.restype = _Handler
            self._handler = _Handler(last_words)
            usual: Any = set_terminate(self._handler)

    def tell_collectives(self, frame: FrameType | None = None) -> None:
        stack = list(stack_from(frame or sys._current_frames()[self._main]))
        now = monotonic()
        self._link.send(Whereabouts(State.FAILING, now, now, *_describe(stack), *recorder.read()))

    def _run(self) -> None:
        while True:
            sleep(_SECONDS_BETWEEN_LOOKS)
            with contextlib.suppress(Exception):  # With no word, the timeout still holds.
                self._link.send(self._look())

    def _look(self) -> Whereabouts:
        now = monotonic()
        last = self._last
        is_busy, has_moved = self._measure_threads(now - last.at)
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        stack = list(stack_from(frames.pop(self._main)))
        self._last = Whereabouts(State.RUNNING, now, now, *_describe(stack))
        self._last = self._last._replace(error=self._error_in_hand())
        # With the count, a loop that makes groups does not look still.
        signature = [recorder.count_groups(), *((each.f_code, each.f_lasti) for each in stack)]
        is_still = signature == self._signature
        self._signature = signature
        is_idle = any(each.f_code is Link.receive.__code__ for each in stack[:2])
        services = {each.ident for each in threading.enumerate() if is_service(each)}
        if not (frames.keys() <= services and (is_idle or is_still)):
            return self._last
        cuda_graphs.leave_captures_alone()
        where = self._last._replace(**recorder.read()._asdict())
        if is_idle:
            where = where._replace(state=State.RUNNING if is_busy else State.RETURNED)
        elif not _may_time_out(stack):
            where = _while_still(where, stack, is_busy=is_busy, has_moved=has_moved)
        if where._replace(since=last.since, at=last.at) == last:
            where = where._replace(since=last.since)
        self._last = where
        return where

    def _error_in_hand(self) -> str:
        """Describe what the test has raised, since its clean-up may wait for other ranks."""
        handled: Any = sys._current_exceptions().get(self._main)
        error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before 3.12.
        error = error or next(iter(self.unreported()), None)
        if error is None:
            return ""
        texts = (each for each in error.args if isinstance(each, str))  # Others may be tensors.
        message = next(texts, "").partition("\n")[0]
        return f"{type(error).__name__}: {message}".removesuffix(": ")

    def _measure_threads(self, seconds: float) -> tuple[bool, bool]:
        """Say whether any is at work or kept from it, and whether the main one has run at all."""
        before = self._threads
        self._threads = _native_threads()
        gains = {n: ns - before.get(n, (-1,))[0] for n, (ns, _) in self._threads.items()}
        is_starved = any(is_awake and not gains[n] for n, (_, is_awake) in self._threads.items())
        is_busy = is_starved or sum(gains.values()) > _BUSY_SHARE * seconds * 1e9
        return is_busy, gains[self._native_main] > 0
