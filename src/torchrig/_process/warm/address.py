"""Where a warm server listens, and how it is spoken to. It imports little, as the client must."""

import _socket
import marshal
import os
import stat
import sys
import zlib

from torchrig._process import linux_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

ROOT_MARKS = ("pyproject.toml", "pytest.ini", "setup.cfg", "setup.py", "tox.ini", ".git")
_NAMESPACES = ("mnt", "net", "pid", "user", "ipc", "uts")
_LONGEST_MESSAGE = 1 << 16
_MOST_DESCRIPTORS = 250
_INT = 4


class UnusableError(Exception):
    """No warm server can serve this run. The message says why."""


def project_of(folder: str) -> str:
    """Return the nearest folder that looks like a project's root, or else this one."""
    candidate = folder
    while not any(os.path.exists(os.path.join(candidate, name)) for name in ROOT_MARKS):
        if candidate == os.path.dirname(candidate):
            return folder
        candidate = os.path.dirname(candidate)
    return candidate


def users_folder() -> str:
    """Return the folder of this user's sockets, which no one else can enter."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    base = runtime if os.path.isabs(runtime) and os.access(runtime, os.W_OK) else "/tmp"
    folder = os.path.join(base, f"torchrig-warm-{os.geteuid()}")
    if not os.path.lexists(folder):
        os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise UnusableError(f"{folder} is not this user's alone")
    return folder


def identity(project: str) -> str:
    """Tell one server from all others. A sandbox of namespaces gets its own."""
    links = (f"/proc/self/ns/{name}" for name in _NAMESPACES)
    namespaces = [os.readlink(link) for link in links if os.path.lexists(link)]
    return ascii([sys.prefix, os.path.realpath(sys.executable), project, namespaces])


def socket_of(project: str) -> str:
    text = identity(project).encode()
    return os.path.join(users_folder(), f"{zlib.crc32(text):08x}{zlib.adler32(text):08x}")


def new_socket() -> _socket.socket:
    return _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def _numbers(data: bytes) -> list[int]:
    starts = range(0, len(data) - _INT + 1, _INT)
    return [int.from_bytes(data[start : start + _INT], sys.byteorder) for start in starts]


def peer_of(connection: _socket.socket) -> int:
    """Return the other end's process id, once it is shown to be this user's."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 3 * _INT)
    pid, user, _ = _numbers(credentials)
    if user != os.geteuid():
        raise UnusableError("the other end of the socket is another user's")
    return pid


def connect(path: str, seconds: float) -> _socket.socket | None:
    """Return None if nothing listens there."""
    connection = new_socket()
    connection.settimeout(seconds)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        return None
    peer_of(connection)
    return connection


def send(connection: _socket.socket, message: "Any", descriptors: "Sequence[int]" = ()) -> None:
    rights = b"".join(each.to_bytes(_INT, sys.byteorder) for each in descriptors)
    ancillary = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if rights else []
    connection.sendmsg([marshal.dumps(message)], ancillary, _socket.MSG_NOSIGNAL)


def receive(connection: _socket.socket) -> "tuple[Any, list[int]]":
    """Return a message with its descriptors. It is None if garbled, or if the sender has gone."""
    room = _socket.CMSG_SPACE(_MOST_DESCRIPTORS * _INT)
    try:
        data, ancillary, *_ = connection.recvmsg(_LONGEST_MESSAGE, room, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        return None, []
    descriptors = [number for *_, rights in ancillary for number in _numbers(rights)]
    try:
        message = marshal.loads(data)
    except (EOFError, ValueError, TypeError):
        message = None
    return message if type(message) is dict else None, descriptors


def in_a_file(value: "Any") -> int:
    """Return a file with no name, for what may be too long for a message."""
    descriptor = linux_calls.memfd_create("torchrig")
    with open(descriptor, "wb", closefd=False) as file:
        marshal.dump(value, file)
    return descriptor


def from_a_file(descriptor: int) -> "Any":
    return marshal.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
