"""Framed, pickled messages of any size over a stream socket.

multiprocessing's Connection blocks until a message is whole, so a peer that stops in
mid-message would freeze the controller. Here a read takes only what has arrived.
"""

import socket
import struct
from collections import deque
from collections.abc import Sequence
from pickle import HIGHEST_PROTOCOL, dumps, loads  # Bound now, since tests mock modules.
from typing import Any

_HEADER = struct.Struct("<4sQ")
_MAGIC = b"rig1"
_CHUNK = 1 << 16
_MOST_DESCRIPTORS = 64


class GarbledError(Exception):
    """Something other than the peer's channel wrote to the socket."""


class Channel:
    """One end of a connection. It blocks exactly when its socket does."""

    def __init__(self, sock: socket.socket, *, takes_descriptors: bool = False) -> None:
        self._takes_descriptors = takes_descriptors and hasattr(socket, "recv_fds")
        self.socket = sock
        self.inbox: deque[Any] = deque()
        self.descriptors: deque[int] = deque()
        self.closed = False
        self._outbox: deque[tuple[bytes | memoryview, Sequence[int]]] = deque()
        self._posted: list[bytes] = []
        self._partial = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def post(self, message: object) -> None:
        """Queue a message to travel with the next `send`, which saves the peer a wake-up."""
        body = dumps(message, HIGHEST_PROTOCOL)
        self._posted += (_HEADER.pack(_MAGIC, len(body)), body)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send a message. The caller keeps `descriptors` open until the peer has them."""
        self.post(message)
        posted, self._posted = self._posted, []
        self._outbox.append((b"".join(posted), descriptors))
        self.flush()

    def flush(self) -> None:
        while self._outbox:
            data, descriptors = self._outbox.popleft()
            try:
                if descriptors:
                    sent = socket.send_fds(self.socket, [data], descriptors)
                else:
                    sent = self.socket.send(data)
            except BlockingIOError:
                self._outbox.appendleft((data, descriptors))
                return
            except OSError:
                self._outbox.clear()
                raise
            if sent < len(data):
                self._outbox.appendleft((memoryview(data)[sent:], ()))

    def read(self) -> bool:
        """Move what has arrived towards `inbox`, and say whether there was anything."""
        try:
            if self._takes_descriptors:
                data, descriptors, _, _ = socket.recv_fds(self.socket, _CHUNK, _MOST_DESCRIPTORS)
                self.descriptors += descriptors
            else:
                data = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self.closed = True
            return False
        self._partial += data
        self._unframe()
        return True

    def _unframe(self) -> None:
        partial = self._partial
        while len(partial) >= _HEADER.size:
            magic, size = _HEADER.unpack_from(partial)
            if magic != _MAGIC:
                raise GarbledError("stray bytes were written to it")
            end = _HEADER.size + size
            if len(partial) < end:
                return
            try:
                with memoryview(partial)[_HEADER.size : end] as body:
                    self.inbox.append(loads(body))
            except Exception as error:
                raise GarbledError(f"a message could not be read: {error!r}") from error
            del partial[:end]
