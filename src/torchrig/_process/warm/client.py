"""Handing a run over to the warm server, and standing in for it until it ends.

Whatever this imports, every warm run waits for.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`.
import os
import select
import sys
import time

from torchrig._process import linux_calls
from torchrig._process.warm import address

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any

_MOST_SERVERS = 3
_SECONDS_TO_ANSWER = 2.0
_MOST_SECONDS_TO_WAIT = 60.0
"""For a server that is importing, which a cold run would have to do too."""
_INTERNAL_ERROR = 3
_FORWARDED = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "WINCH", "CONT")
_LOST = "the warm run was killed, or its server was. It has no result; run it again"
has_been_tried = False


def _say(text: str) -> None:
    print(f"torchrig: {text}", file=sys.stderr, flush=True)


def say_why_cold(reason: str) -> None:
    _say(f"this run is cold, because {reason}")


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2][:1] in b"Tt"
    except OSError:
        return False


def _first_answer(connection: "socket") -> "dict[str, Any] | None":
    """Return None if the server is dead, stopped or stuck."""
    deadline = time.monotonic() + _MOST_SECONDS_TO_WAIT
    while not select.select([connection], [], [], 0.2)[0]:
        if _is_stopped(address.peer_of(connection)) or time.monotonic() > deadline:
            return None
    answer: dict[str, Any] | None = address.receive(connection)[0]
    return answer


def _forward_signals(process: int) -> "dict[int, Any]":
    """Return the handlers that were replaced."""

    def forward(number: int, frame: object) -> None:
        try:
            linux_calls.pidfd_send_signal(
                process, _signal.SIGSTOP if number == _signal.SIGTSTP else number
            )
        except ProcessLookupError:
            return
        if number == _signal.SIGTSTP:
            os.kill(os.getpid(), _signal.SIGSTOP)

    numbers = [_signal.SIGTSTP, *(getattr(_signal, f"SIG{name}") for name in _FORWARDED)]
    heeded = [each for each in numbers if _signal.getsignal(each) not in (_signal.SIG_IGN, None)]
    try:
        return {number: _signal.signal(number, forward) for number in heeded}
    except ValueError:  # pytest has been called on a thread, which hears no signal.
        return {}


def _last_answer(connection: "socket", process: int) -> "dict[str, Any]":
    """Follow a run that has started, until it ends or finds itself stale."""
    handlers = _forward_signals(process)
    try:
        ready = select.select([connection.fileno(), process], [], [])[0]
        # If a signal has ended it, only its server can say which.
        seconds = 0 if connection.fileno() in ready else _SECONDS_TO_ANSWER
        has_spoken = select.select([connection], [], [], seconds)[0]
        answer = address.receive(connection)[0] if has_spoken else None
        return answer or {"status": _INTERNAL_ERROR, "error": _LOST}
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)


class _Handover:
    """One run, which may have to be offered to a second server."""

    def __init__(self, entry: str, arguments: list[str], seed: int | None) -> None:
        from torchrig._process.warm import caller  # It needs what only Linux is sure to have.

        self._project = address.project_of(os.getcwd())
        self._path = address.socket_of(self._project)
        self._request: dict[str, Any] = {
            "identity": address.identity(self._project),
            "fixed": caller.fixed_at_start(),
            "caller": caller.describe(),
            "descriptors": caller.inherited_descriptors(),
            "entry": entry,
            "arguments": arguments,
            "seed": seed,
        }

    def _offer(self, connection: "socket") -> "dict[str, Any] | None":
        """Return how the run ended or why it did not, or None if the server gave no answer."""
        request = address.in_a_file(self._request)
        # The kernel kills the run when this end closes, however this process ends.
        lifeline, own_end = os.pipe()
        process = None
        try:
            # Streams that lay unread in a stuck server's socket would keep their readers waiting.
            address.send(connection, {"ask": "ready"})
            if _first_answer(connection) != {"ready": True}:
                return None
            descriptors = [request, lifeline, *self._request["descriptors"]]
            address.send(connection, {"ask": "run"}, descriptors)
            answer = _first_answer(connection)
            if answer is None or "pid" not in answer:
                return answer
            process = linux_calls.pidfd_open(answer["pid"])
            address.send(connection, {"ask": "go"})
            return _last_answer(connection, process)
        except (ConnectionError, ProcessLookupError):
            return None
        finally:
            for descriptor in (request, lifeline, own_end):
                os.close(descriptor)
            if process is not None:
                os.close(process)
            connection.close()

    def _replace_server(self, stale: "dict[str, Any] | None") -> "socket":
        from torchrig._process.warm import starting

        return starting.replace_server(self._path, self._project, self._request, stale)

    def run(self) -> int | None:
        connection = address.connect(self._path, _SECONDS_TO_ANSWER)
        has_said = connection is None
        if connection is None:
            say_why_cold("no warm server was running; one is starting")
            connection = self._replace_server(None)
        for _ in range(_MOST_SERVERS):
            answer = self._offer(connection) or {"stale": "the warm server gave no answer"}
            if "status" in answer:
                if "error" in answer:
                    _say(answer["error"])
                return int(answer["status"])
            if "cold" in answer:
                raise address.UnusableError(answer["cold"])
            if not has_said:
                say_why_cold(f"{answer.get('stale')}; a new warm server is starting")
            has_said = True
            self._request["seed"] = answer.get("seed", self._request["seed"])
            connection = self._replace_server(answer)
        connection.close()
        raise address.UnusableError(answer.get("stale"))


def _why_never() -> str | None:
    if sys.platform != "linux" or not hasattr(os, "fork"):
        return "a warm server needs Linux"
    if not linux_calls.has_pidfds():
        return "a warm server needs Linux 5.3 or later, and a sandbox that allows pidfd_open"
    if None in (sys.__stdin__, sys.__stdout__, sys.__stderr__):
        return "a standard stream is closed"
    if sys.gettrace() is not None or {"coverage.cmdline", "pydevd", "debugpy"} & sys.modules.keys():
        return "a debugger or coverage.py has started this process"
    if os.environ.get("PYTHONHASHSEED") == "random":
        return "PYTHONHASHSEED is random"
    return None


def hand_over(entry: str, arguments: list[str], seed: int | None = None) -> int | None:
    """Have the server call `entry`, and return its status, or None if the run must be cold."""
    global has_been_tried
    has_been_tried = True
    reason = _why_never()
    try:
        status = None if reason else _Handover(entry, arguments, seed).run()
    except (address.UnusableError, OSError) as error:
        reason = str(error)
        status = None
    if status is None:
        say_why_cold(str(reason))
    elif status < 0:  # End as the run did.
        if -status != _signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status
