"""A warm run's first process, from the server's fork to its last word with the client."""

import contextlib
import fcntl
import os
import pkgutil
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from typing import Any, NoReturn

from torchrig import _patches
from torchrig._probes.hash_seeds import hash_seed, seed_in
from torchrig._probes.held.events import StaleError
from torchrig._probes.held.holder import Holder
from torchrig._probes.held.learning import Log
from torchrig._process.leaving import Leaving, shelter
from torchrig._process.warm import address, caller, current
from torchrig._process.warm.state import State


def _die_with(lifeline: int) -> None:
    """Have the kernel kill this process when the pipe's other end closes."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watch = select.poll()
    watch.register(lifeline)
    if watch.poll(0):
        os._exit(1)


def _status_of(error: BaseException) -> int:
    """Report an uncaught exception as Python would."""
    if isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error)
        return -signal.SIGINT
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return 1
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) & 0xFF
    print(error.code, file=sys.stderr)
    return 1


class Run:
    """Any of its processes may find that it is stale, and tells the client so itself."""

    def __init__(
        self, holder: Holder, state: State, connection: socket.socket, leaving: Leaving
    ) -> None:
        self._holder = holder
        self._state = state
        self._leaving = leaving
        self._pid = os.getpid()
        self._server = os.getppid()
        self._connection = socket.socket(fileno=shelter(connection.detach()))
        self._connection.setblocking(True)
        self._hash_seed = state.variables["PYTHONHASHSEED"]
        self._asked_seed: int | None = None

    def live(self, request: dict[str, Any], log: int, descriptors: list[int]) -> NoReturn:
        """`descriptors` are the request's file, the lifeline, and then the client's own."""
        current.runs.append(self)
        status = 1
        try:
            self._begin(request, log, descriptors)
            status = pkgutil.resolve_name(request["entry"])(request["arguments"])
        except BaseException as error:
            status = _status_of(error)
        finally:
            self._end(status)

    def _begin(self, request: dict[str, Any], log: int, descriptors: list[int]) -> None:
        os.close(descriptors[0])
        fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
        log, self._lifeline, *copies = map(shelter, [log, *descriptors[1:]])
        _die_with(self._lifeline)
        self._leaving.forget_the_parents()
        caller.take_on(request["caller"], dict(zip(request["descriptors"], copies, strict=True)))
        _patches.TEMPORARY_FOLDER.put(tempfile, tempdir=None)
        self._asked_seed = request["seed"]
        self._has_own_hash_seed = "PYTHONHASHSEED" in os.environ
        address.send(self._connection, {"pid": self._pid})
        # Or a client that has given up on this server would have its tests run twice.
        if address.receive(self._connection)[0] is None:
            os._exit(1)
        why = self._holder.refusals.get("torch")
        if why is not None:
            print(f"torchrig: the warm server does not hold torch, since {why}", file=sys.stderr)
        revealer = self._holder.revealer(Log(log), self._on_stale)
        current.revealers.append(revealer)
        revealer.install()

    def _end(self, status: int) -> NoReturn:
        try:
            if os.getpid() == self._pid:
                threading._shutdown()  # type: ignore[attr-defined]
                self._leaving.finish()
                os.closerange(0, 3)  # Whoever reads a pipe need not wait for this memory to go.
                fcntl.fcntl(self._lifeline, fcntl.F_SETFL, 0)  # Its server learns from a clean end.
                address.send(self._connection, {"status": status})
        finally:
            os._exit(max(status, 0))

    def _give_up(self, message: dict[str, Any]) -> NoReturn:
        """Tell the client, which kills the run, and do nothing more meanwhile."""
        with contextlib.suppress(OSError):
            address.send(self._connection, message | {"server": self._server})
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            self._connection.recv(1)
        os._exit(1)

    def _on_stale(self, error: StaleError) -> NoReturn:
        self._give_up({"stale": str(error), "fields": error.fields()})

    def go_cold(self, reason: str) -> NoReturn:
        self._give_up({"cold": reason})

    def first_seed(self, typed: int | None) -> int:
        """Return the seed to start the collector with, before the configuration has been read."""
        known = (typed, self._asked_seed, self._state.seed)
        self._seed = next((each for each in known if each is not None), None)
        self._is_drawn = self._seed is None
        if self._seed is None:
            self._seed = seed_in(self._state.family)
        return self._seed

    def confirm_seed(self, wanted: int | None) -> None:
        """Give up unless the first seed is the one that is `wanted`, and suits this server."""
        assert self._seed is not None
        is_right = self._is_drawn if wanted is None else wanted == self._seed
        if not (is_right and (self._has_own_hash_seed or hash_seed(self._seed) == self._hash_seed)):
            self._give_up({"stale": "its seed needs another hash seed", "seed": wanted})
