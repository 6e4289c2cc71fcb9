"""Starting a warm server in the place of one that is stale, dead or absent."""

import contextlib
import errno
import fcntl
import os
import random
import select
import subprocess
import sys
import time
import zlib
from _socket import socket
from collections.abc import Iterator, Mapping
from typing import Any

from torchrig._probes.hash_seeds import FAMILIES, hash_seed, seed_in
from torchrig._process import linux_calls
from torchrig._process.warm import address
from torchrig._process.warm.state import State

_SECONDS_TO_ANSWER = 2.0


def command(descriptors: tuple[int, int], search_path: list[str]) -> list[str]:
    """Return what starts a server with a listening socket, and with a file of its first state."""
    program = (
        f"import sys; sys.path[:] = {search_path!a}; "
        f"from torchrig._process.warm.server import main; main(*{descriptors})"
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", program]


@contextlib.contextmanager
def turn(path: str) -> Iterator[None]:
    """Let one process at a time make or remove a socket."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    try:
        while time.monotonic() < deadline:  # Whoever has it for longer has been stopped.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.005)
        yield
    finally:
        os.close(folder)


def ask(path: str, question: Mapping[str, Any], seconds: float = _SECONDS_TO_ANSWER) -> Any:
    """Return a server's answer, or None if it gives none in time."""
    connection = address.connect(path, seconds)
    if connection is None:
        return None
    with contextlib.closing(connection), contextlib.suppress(OSError):
        address.send(connection, dict(question))
        return address.receive(connection)[0]
    return None


def remove_if_dead(path: str) -> bool:
    """Remove a socket that nothing listens on, and say whether it was one."""
    with turn(path), contextlib.closing(address.new_socket()) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT):
            return False
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        return True


def await_exit(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        process = linux_calls.pidfd_open(pid)
        select.select([process], [], [], _SECONDS_TO_ANSWER)
        os.close(process)


def file_at(path: str) -> tuple[int, int] | None:
    """Tell one socket from another that has taken its place."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns
    return None


def _first_state(path: str, project: str, request: dict[str, Any], inherited: Any) -> State:
    family = random.SystemRandom().randrange(FAMILIES)
    seed = request["seed"]
    own_hash_seed = hash_seed(seed_in(family) if seed is None else seed)
    return State(
        project=project,
        identity=request["identity"],
        fixed=request["fixed"],
        variables={"PYTHONHASHSEED": own_hash_seed, **os.environ},
        search_path=request["caller"]["path"],
        family=family,
        seed=seed,
        started_ns=time.time_ns(),
        refusals=(inherited or {}).get("refusals", {}),
        suspect=(inherited or {}).get("suspect"),
        imports=[],
        socket_file=file_at(path),
    )


def _start(listener: socket, state: State) -> None:
    descriptors = listener.fileno(), address.in_a_file(tuple(state))
    server = subprocess.Popen(
        command(descriptors, state.search_path),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=state.variables,
        pass_fds=descriptors,
        start_new_session=True,
    )
    server.returncode = 0  # It is meant to outlive this process.
    os.close(descriptors[1])


def replace_server(
    path: str, project: str, request: dict[str, Any], stale: dict[str, Any] | None
) -> socket:
    """Return a connection to a new server, or to one that another run has just started."""
    inherited = None
    if stale is not None and "server" in stale:
        variables = request["caller"]["variables"]
        inherited = ask(path, {**stale, "ask": "retire", "variables": fingerprint(variables)})
    with turn(path), contextlib.closing(address.new_socket()) as listener:
        is_answering = stale is None or "server" in stale
        connection = address.connect(path, _SECONDS_TO_ANSWER) if is_answering else None
        if connection is not None:
            return connection
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        listener.bind(path)
        os.chmod(path, 0o600)
        listener.listen()
        connection = address.connect(path, _SECONDS_TO_ANSWER)
        if connection is None:
            raise address.UnusableError(f"{path} takes no connection")
        _start(listener, _first_state(path, project, request, inherited))
        return connection


def fingerprint(variables: dict[bytes, bytes]) -> int:
    return zlib.crc32(ascii(sorted(variables.items())).encode())
