"""The controller's handle on one process: its messages, its limits and its end."""

import contextlib
import itertools
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import psutil

from torchrig._probes import locks
from torchrig._process import debug_log, idling, signals, tree
from torchrig._process.channel import IS_TCP, Channel, connected_pair
from torchrig._process.link import CAN_PAUSE, CHANNEL_LOST
from torchrig._process.output import excerpt, open_log
from torchrig._records.ending import Cause, Ending
from torchrig._records.units import format_size

TIME_TO_IMPORT = 300.0
_LEAST_TIME_BETWEEN_IMPORTS = 12.0
_WEIGHING_INTERVAL = 0.05
_ROUSING_INTERVAL = 0.5
TIME_TO_DUMP = 1.0
"""Also the time that a process gets to unwind its stack."""
_TIME_FOR_PARENT = 30.0
_TIME_TO_FOLLOW = 5.0
_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
serials = itertools.count()


class CannotStartError(Exception):
    """A process of torchrig's own, or a cluster, failed through no test's or file's fault."""

    def __init__(self, message: str, ending: Ending | None = None) -> None:
        super().__init__(message)
        self.ending = ending


class NoResourcesError(OSError):
    """The system has no room for another process's channel and logs."""


class NodeLostError(Exception):
    """The machine that a process ran on has gone, and nothing more is known of the process."""


def time_to_import(timeout: float) -> float:
    """Start-up and imports get long enough, however short the limit on the work."""
    return timeout and max(timeout, TIME_TO_IMPORT)


def time_between_imports(timeout: float) -> float:
    """An import has hung if it goes this long without starting another."""
    return timeout and max(timeout, _LEAST_TIME_BETWEEN_IMPORTS)


def over_cap(resident: int, cap: int) -> str:
    return f"{format_size(resident)} resident, over the cap of {format_size(cap)}"


def _readable(stacks: str, cause: Cause) -> str:
    """Prepare what a process wrote of its stacks for a report."""
    if not stacks:
        return ""
    if sys.platform == "win32":
        from torchrig._process.windows.signals import last_dump

        return last_dump(stacks, was_asked_for=cause in ("timeout", "out-of-memory"))
    from torchrig._process import native_frames

    return (native_frames.without if cause == "killed" else native_frames.named)(stacks)


class Process:
    """Made by a Hub, whose `wait` fills `channel.inbox`, enforces limits and sets `ending`."""

    def __init__(
        self, role: str, parent: "Process | None", flood_folder: Callable[[], Path | None]
    ) -> None:
        self.name = f"{role}-{next(serials)}"
        try:
            ours, self._theirs = connected_pair()
            self._logs = [open_log() for _ in ("stdout", "stderr", "stacks")]
        except OSError as error:
            raise NoResourcesError(f"cannot open a process's channel and logs: {error}") from None
        ours.setblocking(False)
        self.channel = Channel(ours)
        self.parent = parent
        self.forks: dict[int, Process] = {}
        self.popen: subprocess.Popen[bytes] | psutil.Process | None = None
        self.is_supervisor = False
        self.group: Sequence[Process] = ()
        """The processes that end with it."""
        self.colleagues: Sequence[Process] = ()
        """The processes whose work counts as its own, since it may be waiting for them."""
        self.pid: int | None = None
        self.ending: Ending | None = None
        self.verdict: tuple[Cause, str] | None = None
        """Why torchrig is ending it. From then on, nothing that it says counts."""
        self._handle: psutil.Process | None = None
        self._seconds = 0.0
        self._allowance: idling.Allowance | None = None
        self._output: tuple[str, str] | None = None
        self._locks: dict[Path, int] = {}
        self._flood_folder = flood_folder
        self._cap = 0
        self._weighed: list[Process] = []
        self._deadline = self._next_weighing = self._kill_at = self._killed_at = math.inf
        self._next_rousing = monotonic() + _ROUSING_INTERVAL
        self._resumes = False
        self._follow_at = math.inf
        self.unheard_until = 0.0

    @property
    def descriptors(self) -> list[int]:
        """What the process takes as its Link."""
        return [self._theirs.fileno(), *(log.fileno() for log in self._logs)]

    @property
    def has_news(self) -> bool:
        return bool(self.channel.inbox) or self.ending is not None

    @property
    def next_check(self) -> float:
        rousing = self._next_rousing if self._resumes or self._needs_parent else math.inf
        return min(self._deadline, self._next_weighing, self._kill_at, self._follow_at, rousing)

    @property
    def _needs_parent(self) -> bool:
        """Only the parent can start it, or report its exit."""
        return self.pid is None or self.channel.closed

    def next_news(self) -> Any:
        """Take its next message or, after its last, its Ending."""
        if not self.channel.inbox:
            return self.ending
        debug_log.note(self.name, "reply", self.channel.inbox[0])
        return self.channel.inbox.popleft()

    def note_start(self) -> None:
        how = "spawned" if self.parent is None else f"forked from {self.parent.name}"
        if self.pid is not None:
            debug_log.note(self.name, "start", f"pid {self.pid}, {how}")

    def started(self, pid: int) -> None:
        self.pid = pid
        self.note_start()
        if not IS_TCP:  # There its death would reset the connection, and lose its last words.
            self._theirs.close()
        with contextlib.suppress(psutil.Error):
            self._handle = psutil.Process(pid)  # It refuses to signal a reused pid.

    def await_last_words(self) -> None:
        """Once it has died, make reads wait for what is on its way, and then find the end."""
        if IS_TCP:
            with contextlib.suppress(OSError):
                self._theirs.shutdown(socket.SHUT_WR)
                self.channel.socket.setblocking(True)

    def post(self, message: object) -> None:
        """It goes with the next that is sent."""
        debug_log.note(self.name, "order", message)
        self.channel.post(message)

    def listen_after(self, seconds: float) -> None:
        """Let its messages gather meanwhile."""
        self.unheard_until = monotonic() + seconds

    def send(self, message: object, descriptors: list[int] | None = None) -> None:
        debug_log.note(self.name, "order", message)
        try:  # noqa: SIM105 (on the path of every call)
            self.channel.send(message, descriptors or ())
        except OSError:
            pass  # Its ending will say why.

    def limit_time(
        self, seconds: float, *, grace: float = 0, resumes: bool = False, longest: float = 0
    ) -> None:
        """Allow `seconds` from now; 0 is no limit. It `resumes` if something stops it meanwhile.

        Given a `longest`, the seconds count from its last sign of work, until that has passed.
        """
        if self.verdict is not None:
            return
        self._seconds = seconds
        self._resumes = resumes
        if 0 < seconds < longest:
            self._allowance = idling.Allowance(monotonic(), seconds, longest)
            self._deadline = self._allowance.next_look
        else:
            self._allowance = None
            self._deadline = monotonic() + seconds + grace if seconds else math.inf

    def limit_memory(self, cap: int, together_with: Sequence["Process"] = ()) -> None:
        """Cap the resident bytes of the process and its descendants; 0 is no cap.

        Of several that pass it together, the largest is ended.
        """
        if self.verdict is None:
            self._cap, self._weighed = cap, [self, *together_with]
            soon = min(self._next_weighing, monotonic() + _WEIGHING_INTERVAL)
            self._next_weighing = soon if cap else math.inf

    def lift_limits(self) -> None:
        self._deadline = self._next_weighing = math.inf
        self._resumes = False

    def enforce(self, now: float) -> None:
        if now >= self._next_rousing:
            self._next_rousing = now + _ROUSING_INTERVAL
            if self._resumes:
                self._rouse()
            if self._needs_parent and self.parent is not None:
                self.parent._rouse()
        if now >= self._follow_at:
            self._follow_at = math.inf
            self.end("killed", "another worker of its group ended")
        if now >= self._kill_at:
            self._kill(now)
        elif self.channel.inbox:
            return  # It may have finished in time while the controller was held up.
        elif now >= self._deadline:
            self._on_deadline(now)
        elif now >= self._next_weighing:
            alive = {each.pid: each for each in self._weighed if each.pid and not each.ending}
            resident = tree.resident_over(alive, self._cap)
            if resident is not None:
                self._next_weighing = math.inf
                largest = max(alive, key=lambda pid: tree.resident_over([pid], 0) or 0)
                alive[largest].end("out-of-memory", over_cap(resident, self._cap), dump=True)
            else:
                spent = monotonic() - now
                self._next_weighing = now + max(_WEIGHING_INTERVAL, 4 * spent)

    def _on_deadline(self, now: float) -> None:
        allowance = self._allowance
        if allowance is None:
            self.end("timeout", f"{self._seconds:g} s", dump=True)
            return
        pids = [each.pid for each in self.colleagues or [self] if each.pid and not each.ending]
        allowance.look(now, idling.work_of(pids))
        self._deadline = allowance.next_look
        if now >= allowance.deadline:
            self.end("timeout", allowance.why_over(), dump=True)

    def end(self, cause: Cause = "killed", detail: str = "", *, dump: bool = False) -> None:
        """Start to end the process and its descendants; `ending` is set once they are gone."""
        if self.ending is not None or self.verdict is not None:
            return
        self.verdict = (cause, detail)
        debug_log.note(self.name, "decision", "end it:", cause, detail)
        self.lift_limits()
        if not dump:
            self._kill(monotonic())
            return
        if cause == "out-of-memory":  # It must not go on growing.
            self._signal(signals.DUMP)
        else:
            self._output = self._read_output()  # pytest would empty the logs.
            self.unwind()
        self._continue()  # A stopped process runs no handler.
        self._kill_at = monotonic() + TIME_TO_DUMP

    def unwind(self) -> None:
        """Have it write its stacks, run its `finally` blocks where it can, and exit."""
        if self.pid is not None:
            self._locks = locks.of_builds(tree.family(self.pid))
        self._signal(signals.UNWIND or signals.DUMP)

    def _read_output(self) -> tuple[str, str]:
        stdout, stderr, _ = self._logs
        return excerpt(stdout, self._flood_folder()), excerpt(stderr, self._flood_folder())

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def await_pause(self) -> None:
        """Wait until a process that is in `Link.send_and_pause` has stopped."""
        with contextlib.suppress(psutil.Error):
            while CAN_PAUSE and self._handle is not None and self._handle.status() not in _STILL:
                sleep(20e-6)

    def resume(self) -> None:
        if CAN_PAUSE and self.pid is not None and self.ending is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGCONT)

    def _continue(self) -> None:
        if self._handle is not None:
            with contextlib.suppress(psutil.Error):
                self._handle.resume()

    def _rouse(self) -> None:
        with contextlib.suppress(psutil.Error):
            if self._handle is not None and self._handle.status() == psutil.STATUS_STOPPED:
                self._handle.resume()

    def _signal(self, number: int) -> None:
        if self._handle is not None:
            signals.send(self._handle, number)

    def _kill(self, now: float) -> None:
        if self.parent is not None:
            self._signal(signal.SIGKILL)
            self.parent._rouse()
            self._killed_at = min(self._killed_at, now)
            if now - self._killed_at > _TIME_FOR_PARENT:
                self.parent.end("killed", "it stopped answering")
        elif self.pid is not None:
            for member in tree.family(self.pid):
                with contextlib.suppress(psutil.Error):
                    member.kill()
        self._kill_at = now + TIME_TO_DUMP  # Again, in case its pid is not known yet.

    def finish(self, status: int | None) -> None:
        """Note the end, with the evidence. `status` is None if the parent died first."""
        cause, detail = self.verdict or ("exit" if status is not None else "lost-parent", "")
        if cause == "exit" and status == CHANNEL_LOST:
            cause = "broken-channel"
            detail = "its descriptor was closed"
        root = self
        while root.parent is not None:
            root = root.parent
        swept = root is not self and root.ending is None
        if not swept and self.pid is not None:
            # Its group is all that can still be found, and keeps the id from being reused.
            tree.kill_group(self.pid)
        locks.remove_left(self._locks)
        stdout, stderr = self._output or self._read_output()
        stacks = _readable(excerpt(self._logs[2], self._flood_folder()), cause)
        if self.parent is not None and self.parent.is_supervisor and self.parent.ending is not None:
            stderr += self.parent.ending.stderr  # Why the interpreter did not start, perhaps.
        self.ending = Ending(cause, status, detail, stacks, stdout, stderr)
        debug_log.note(self.name, "exit", self.ending)
        for peer in self.group:  # After a clean exit, they may be on their own way out.
            peer._follow_at = min(peer._follow_at, monotonic() + _TIME_TO_FOLLOW * (status == 0))
        for log in self._logs:
            log.close()
        self._theirs.close()
        self.channel.socket.close()
