"""One blocking wait over the messages, exits and deadlines of a set of processes."""

import contextlib
import math
import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from torchrig._process import interpreter, tree
from torchrig._process.channel import GarbledError, connected_pair
from torchrig._process.link import Link
from torchrig._process.process import TIME_TO_DUMP, Process, serials
from torchrig._process.serving import Exited, Fork, Started

_LONGEST_WAIT = 0.2 if sys.platform == "win32" else 3600.0
"""Selectors overflow on very long timeouts, and on Windows Ctrl-C does not end their wait."""
_TIME_TO_SWEEP = 5.0


class Hub:
    """Starts processes and watches them. Closing it ends them all, with their descendants."""

    def __init__(self, *, use_supervisors: bool = tree.LINUX and hasattr(os, "fork")) -> None:
        self.can_fork = use_supervisors
        self.keep_floods_in: Path | None = None
        self.live: list[Process] = []
        self.before_waiting: Callable[[], object] = bool
        self.spare_work: Iterator[object] = iter(())
        """Short steps that `wait` takes, one at a time, in place of blocking."""
        self._selector = selectors.DefaultSelector()
        self._interest: dict[Process, int] = {}
        self._woken, self._wake = connected_pair()
        self._wake.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._interrupted = False

    def spawn(
        self,
        job: Callable[[Link], object] | None,
        env: Mapping[str, str],
        *,
        role: str = "worker",
        cwd: Path | None = None,
        path: Sequence[str] | None = None,
        terminal: tuple[int, ...] = (),
        python: str | None = None,
        as_copy: bool = False,
    ) -> Process:
        """Call `job`, or else the first thing sent, in a fresh interpreter that then exits.

        One made `as_copy` starts with this process's modules and surroundings, and so at once.
        """
        process = Process("supervisor" if self.can_fork else role, None, self._flood_folder)
        descriptors = [*process.descriptors, *terminal]
        if as_copy and self.can_fork:
            process.popen = interpreter.copy(descriptors, closing=process.channel.socket)
        else:
            process.popen = interpreter.start(
                descriptors, env, cwd, path or sys.path, supervises=self.can_fork, python=python
            )
        process.started(process.popen.pid)
        self.live.append(process)
        if self.can_fork:
            process.is_supervisor = True
            process = self.fork(process, env if as_copy else {}, role=role)
        else:
            threading.Thread(target=self._await_exit, args=(process.popen,), daemon=True).start()
        if job is not None:
            process.send(job)
        return process

    def fork(
        self, parent: Process, env: Mapping[str, str] = {}, *, role: str = "worker"
    ) -> Process:
        """Ask a process that is in `serve` for a fork, which takes messages at once."""
        process = Process(role, parent, self._flood_folder)
        if parent.ending is not None:
            process.finish(None)
            return process
        serial = next(serials)
        parent.forks[serial] = process
        parent.send(Fork(serial, env), process.descriptors)
        self.live.append(process)
        return process

    def tie(self, group: Sequence[Process]) -> None:
        """Have these processes end together."""
        for process in group:
            process.group = group

    def interrupt(self) -> None:
        """Make `wait` raise KeyboardInterrupt. Safe in a signal handler."""
        self._interrupted = True
        self.wake_up()

    def wait(self, until: float = math.inf) -> None:
        """Block until something happens to a process, or the monotonic clock reads `until`."""
        self.before_waiting()
        now = monotonic()
        if next(self.spare_work, None) is not None:
            until = now
        for process in self.live:
            is_unheard = now < process.unheard_until and not process.channel.has_unsent
            if is_unheard:
                until = min(until, process.unheard_until)
            self._watch(process, is_unheard=is_unheard)
            until = min(until, process.next_check)
        for key, events in self._selector.select(min(until - monotonic(), _LONGEST_WAIT)):
            if key.data is None:
                self._on_wake_up()
            elif key.data.ending is None:
                self._on_ready(key.data, events)
        now = monotonic()
        for process in self.live:
            process.enforce(now)
        if self._interrupted:
            self._interrupted = False
            raise KeyboardInterrupt

    def receive(self, process: Process) -> Any:
        """Block for a process's next message or, after its last, its Ending."""
        while not process.has_news:
            self.wait()
        return process.next_news()

    def close(self) -> None:
        roots = [process for process in self.live if process.parent is None]
        for root in roots:
            if root.is_supervisor:
                self._dismiss(root)
            else:
                root.end()
        for root in roots:
            self._finish_root(root)
        for resource in (self._selector, self._woken, self._wake):
            resource.close()

    def _flood_folder(self) -> Path | None:
        return self.keep_floods_in

    def unwind_all(self) -> None:
        """Give each process that has no forks a moment to unwind. Safe in a signal handler."""
        working = [each for each in self.live if not (each.forks or each.is_supervisor)]
        handles = []
        for process in working:
            with contextlib.suppress(psutil.Error):
                handles += [psutil.Process(process.pid)] if process.pid else []
            process.unwind()
        psutil.wait_procs(handles, TIME_TO_DUMP)

    def _await_exit(self, popen: interpreter.Child) -> None:
        popen.wait()
        self.wake_up()

    def wake_up(self) -> None:
        """Make `wait` return. Safe on any thread."""
        with contextlib.suppress(OSError):
            self._wake.send(b".")

    def _on_wake_up(self) -> None:
        self._woken.recv(4096)
        for process in list(self.live):
            if getattr(process.popen, "returncode", None) is not None:
                self._finish_root(process)

    def _watch(self, process: Process, *, is_unheard: bool = False) -> None:
        channel = process.channel
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.has_unsent else 0)
        if channel.closed or is_unheard:
            wanted = 0
        current = self._interest.get(process, 0)
        if wanted != current:
            if current:
                self._selector.unregister(channel.socket)
                del self._interest[process]
            if wanted:
                self._selector.register(channel.socket, wanted, process)
                self._interest[process] = wanted

    def _on_ready(self, process: Process, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            with contextlib.suppress(OSError):
                process.channel.flush()
        self._read(process)
        if process.is_supervisor and process.channel.closed:
            self._finish_root(process)

    def _read(self, process: Process) -> bool:
        inbox = process.channel.inbox
        known = len(inbox)
        try:
            more = process.channel.read()
        except GarbledError as error:
            process.channel.closed = True
            process.end("broken-channel", str(error))
            return False
        if process.forks or process.verdict is not None:
            for message in reversed([inbox.pop() for _ in range(len(inbox) - known)]):
                if isinstance(message, Started):
                    process.forks[message.serial].started(message.pid)
                elif isinstance(message, Exited):
                    self._finish(process.forks.pop(message.serial), message.status)
                elif process.verdict is None:
                    inbox.append(message)
        return more

    def _dismiss(self, supervisor: Process) -> None:
        with contextlib.suppress(OSError):
            supervisor.channel.socket.shutdown(socket.SHUT_WR)

    def _finish_root(self, root: Process) -> None:
        assert root.popen is not None
        try:
            status = root.popen.wait(_TIME_TO_SWEEP)
        except (subprocess.TimeoutExpired, psutil.TimeoutExpired):
            root.end()
            status = root.popen.wait()
        self._finish(root, status)

    def _finish(self, process: Process, status: int | None) -> None:
        process.await_last_words()
        while not process.channel.closed and self._read(process):
            pass  # Its last words may still be in the socket.
        process.channel.closed = True
        self._watch(process)
        self.live.remove(process)
        process.finish(status)
        while process.forks:
            self._finish(process.forks.popitem()[1], None)
        if process.parent is not None and process.parent.is_supervisor:
            self._dismiss(process.parent)
