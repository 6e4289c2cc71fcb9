"""The warm server: it forks for each run, and between runs imports what they had to."""

import atexit
import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import psutil

from torchrig._probes import forking, native_threads
from torchrig._probes.held import holder, learning, modules
from torchrig._probes.held.events import StaleError
from torchrig._probes.held.holder import Holder, Refusals
from torchrig._probes.held.learning import Conditions, Import, Lessons
from torchrig._process import linux_calls, serving
from torchrig._process.leaving import Leaving
from torchrig._process.warm import address, run, starting
from torchrig._process.warm.state import State

MOST_IDLE_SECONDS = 15 * 60
_SECONDS_BETWEEN_LOOKS = 2.0
_SECONDS_TO_ASK = 2.0
_MOST_SECONDS_TO_IMPORT = 600


class _Run(NamedTuple):
    pid: int
    connection: socket.socket
    log: int
    was_warm: bool


def _difference(now: dict[str, object], then: dict[str, object]) -> str | None:
    differing = (name for name in (*now, *then) if now.get(name) != then.get(name))
    return next((f"{name} has changed" for name in differing), None)


class Server:
    """Serves one user's runs of one project in one environment."""

    def __init__(self, listener: socket.socket, state: State) -> None:
        self._listener = listener
        self._state = state
        self._path = listener.getsockname()
        self._runs: dict[int, _Run] = {}
        """By the descriptor that tells of each one's end."""
        self._runs_served = state.runs_served
        self._has_served_warm = False
        self._is_retired = False
        self._may_import = state.fresh_starts < holder.MOST_FRESH_STARTS and self._has_its_socket()
        self._last_used = time.monotonic()
        self._leaving = Leaving()
        self._holder = Holder(state.refusals, self._start_again, state.started_ns)
        imports = [Import(name, flag, Conditions(*rest)) for name, flag, rest in state.imports]
        self._holder.learn(Lessons(imports, set()))

    def _has_its_socket(self) -> bool:
        return starting.file_at(self._path) == self._state.socket_file

    def _start_again(self, refusals: Refusals, imports: list[Import]) -> NoReturn:
        """Become a fresh interpreter, with the same socket, that will not repeat an import."""
        plain = [(*each[:-1], tuple(each.conditions)) for each in imports]
        state = self._state._replace(
            refusals=refusals,
            imports=plain,
            runs_served=self._runs_served,
            fresh_starts=self._state.fresh_starts + 1,
            started_ns=time.time_ns(),
        )
        descriptors = self._listener.fileno(), address.in_a_file(tuple(state))
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        nothing = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(nothing, descriptor)
        os.execve(sys.executable, starting.command(descriptors, state.search_path), state.variables)

    def _is_wanted(self) -> bool:
        is_idle = time.monotonic() - self._last_used > MOST_IDLE_SECONDS
        is_there = os.path.isdir(self._state.project) and os.path.exists(sys.executable)
        return is_there and not is_idle and self._has_its_socket()

    def _retire(self) -> None:
        """Take no more runs. Those under way go on."""
        if not self._is_retired:
            self._is_retired = True
            with contextlib.suppress(OSError), starting.turn(self._path):
                if self._has_its_socket():
                    os.unlink(self._path)
            self._listener.close()

    def _catch_up(self) -> None:
        signal.alarm(_MOST_SECONDS_TO_IMPORT)
        self._holder.catch_up()
        signal.alarm(0)
        gc.collect()
        self._leaving.freeze()
        forking.use_huge_pages()

    def serve(self) -> None:
        while self._runs or not self._is_retired:
            is_free = not (self._runs or self._is_retired)
            if is_free and self._may_import and self._holder.has_work():
                self._catch_up()
            waiting = [*self._runs, *([] if self._is_retired else [self._listener.fileno()])]
            ready = select.select(waiting, [], [], _SECONDS_BETWEEN_LOOKS)[0]
            ended = [each for each in ready if each in self._runs]
            for descriptor in ended:
                self._end_run(descriptor)
            if ready and not ended:
                self._accept()
            elif not (ready or self._runs or self._is_wanted()):
                self._retire()

    def _end_run(self, descriptor: int) -> None:
        ended = self._runs.pop(descriptor)
        status = os.waitstatus_to_exitcode(os.waitpid(ended.pid, 0)[1])
        with contextlib.suppress(OSError):
            address.send(ended.connection, {"status": status})
        if status >= 0:  # A stale one has been killed.
            self._has_served_warm |= ended.was_warm
            self._holder.learn(learning.read(ended.log))
        ended.connection.close()
        os.close(ended.log)
        os.close(descriptor)
        self._last_used = time.monotonic()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        connection.settimeout(_SECONDS_TO_ASK)
        descriptors: list[int] = []
        try:
            address.peer_of(connection)
            question, descriptors = address.receive(connection)
            if question["ask"] == "ready":
                address.send(connection, {"ready": True})
                question, more = address.receive(connection)
                descriptors += more
            answer = self._answer(question, connection, descriptors)
            if answer is not None:
                address.send(connection, answer | {"server": os.getpid()})
        except (OSError, address.UnusableError, LookupError, TypeError, ValueError, EOFError):
            pass  # It has gone, or is no client of this torchrig's. It sees the socket close.
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
            if not any(each.connection is connection for each in self._runs.values()):
                connection.close()

    def _answer(
        self, question: Any, connection: socket.socket, descriptors: list[int]
    ) -> dict[str, Any] | None:
        match question["ask"]:
            case "run":
                return self._start_run(connection, descriptors)
            case "retire" if question["server"] == os.getpid():
                self._retire()
                return self._for_a_successor(question)
            case "stop":
                self._retire()
        return self._status()

    def _status(self) -> dict[str, Any]:
        return {
            "project": self._state.project,
            "python": sys.executable,
            "bytes": psutil.Process().memory_info().rss,
            "runs": self._runs_served,
            "running": len(self._runs),
            "idle_s": 0.0 if self._runs else time.monotonic() - self._last_used,
            "packages": self._holder.holdings.packages(),
            "not_held": self._holder.refusals,
        }

    def _for_a_successor(self, stale: dict[str, Any]) -> dict[str, Any]:
        """Return what the next server should know. With a change of files, it starts afresh."""
        if "fields" not in stale:
            return {}
        error = StaleError(*stale["fields"])
        suspect = error.module, stale["variables"]
        is_repeated = suspect == self._state.suspect and not self._has_served_warm
        refusals = holder.for_a_successor(self._holder.refusals, error, is_repeated=is_repeated)
        return {"refusals": refusals, "suspect": suspect}

    def _why_stale(self, request: dict[str, Any]) -> Iterator[str | None]:
        if request["identity"] != self._state.identity:
            yield "the warm server is another project's"
        yield _difference(request["fixed"], self._state.fixed)
        yield self._holder.first_change()

    def _start_run(
        self, connection: socket.socket, descriptors: list[int]
    ) -> dict[str, Any] | None:
        """Return None once a fork has taken the connection over."""
        request = address.from_a_file(descriptors[0])
        reason = next(filter(None, self._why_stale(request)), None)
        if reason is not None:
            return {"stale": reason}
        for file in self._holder.own_files:
            if not modules.is_holdable(file):
                self._retire()
                return {"cold": f"Python starts with the project's {file}"}
        log = linux_calls.memfd_create("torchrig-imports")
        pid = serving.fork()
        if not pid:
            self._leave_for_a_run()
            begun = run.Run(self._holder, self._state, connection, self._leaving)
            begun.live(request, log, descriptors)
        was_warm = bool(self._holder.holdings.by_name)
        self._runs[linux_calls.pidfd_open(pid)] = _Run(pid, connection, log, was_warm)
        self._runs_served += 1
        return None

    def _leave_for_a_run(self) -> None:
        self._listener.close()
        for descriptor, other in self._runs.items():
            other.connection.close()
            os.close(other.log)
            os.close(descriptor)


def main(listener: int, state_file: int) -> None:
    state = State(*address.from_a_file(state_file))
    os.close(state_file)
    os.chdir("/")
    signal.alarm(0)
    for stream in (sys.stdout, sys.stderr):  # A held module's logger goes on writing to these.
        stream.reconfigure(line_buffering=True, write_through=True)  # type: ignore[union-attr]
    native_threads.excuse_torchs()
    listening = socket.socket(fileno=listener)
    listening.set_inheritable(False)
    listening.listen()  # Clients are told the id of whichever process did this last.
    Server(listening, state).serve()
    atexit._run_exitfuncs()
    os._exit(0)
