"""Framed, pickled messages of any size over a stream socket.

multiprocessing's Connection blocks until a message is whole, so a peer that stops in
mid-message would freeze the controller. Here a read takes only what has arrived.
"""

import os
import select
import socket
import struct
import sys
from collections import deque
from collections.abc import Sequence
from pickle import HIGHEST_PROTOCOL, PickleBuffer, dumps, loads  # Bound now: tests mock modules.
from time import perf_counter
from typing import Any

_HEADER = struct.Struct("<4sQ")
_MESSAGE = b"rigM"
_BUFFER = b"rigB"
_NOTHING = memoryview(b"")
_CHUNK = 1 << 16
_MOST_AT_ONCE = 1 << 30
"""macOS refuses a call for more than 2 GiB."""
_SPIN_SECONDS = 100e-6
_ROOM_FOR_DESCRIPTORS = 256

IS_TCP = sys.platform == "win32"
"""Windows makes a pair of sockets over loopback, and their numbers are no descriptors."""


def connected_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends if IS_TCP else ():
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


class GarbledError(Exception):
    """Something other than the peer's channel wrote to the socket."""


def _is_one_message(data: bytes) -> bool:
    return len(data) > _HEADER.size and data.startswith(
        _HEADER.pack(_MESSAGE, len(data) - _HEADER.size)
    )


class Channel:
    """One end of a connection. It blocks exactly when its socket does."""

    def __init__(self, sock: socket.socket, *, takes_descriptors: bool = False) -> None:
        self.takes_descriptors = takes_descriptors and hasattr(socket, "recv_fds")
        self.socket = sock
        self.inbox: deque[Any] = deque()
        self.descriptors: deque[int] = deque()
        self.closed = False
        self._outbox: deque[tuple[bytearray | memoryview, Sequence[int]]] = deque()
        self._posted = bytearray()
        self._partial = bytearray()
        self._buffers: list[bytearray] = []
        self._unfilled = _NOTHING
        self._poll = select.poll() if hasattr(select, "poll") else None
        if self._poll is not None:
            self._poll.register(sock, select.POLLIN)

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def post(self, message: object) -> None:
        """Queue a message to travel with the next `send`, which saves the peer a wake-up."""
        buffers: list[PickleBuffer] = []
        body = dumps(message, HIGHEST_PROTOCOL, buffer_callback=buffers.append)
        for buffer in buffers:  # Straight from their owners' memory, with no copy.
            raw = buffer.raw()
            self._outbox.append((self._posted + _HEADER.pack(_BUFFER, len(raw)), ()))
            self._outbox.append((raw, ()))
            self._posted.clear()
        self._posted += _HEADER.pack(_MESSAGE, len(body)) + body

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send a message. The caller keeps `descriptors` open until the peer has them."""
        self.post(message)
        self._outbox.append((self._posted, descriptors))
        self._posted = bytearray()
        self.flush()

    def flush(self) -> None:
        while self._outbox:
            data, descriptors = self._outbox.popleft()
            try:
                if descriptors:
                    sent = socket.send_fds(self.socket, [data], descriptors)
                elif len(data) > _MOST_AT_ONCE:
                    sent = self.socket.send(memoryview(data)[:_MOST_AT_ONCE])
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

    def is_readable_soon(self) -> bool:
        """Spin for a moment. Waking a sleeping core takes longer than a quick call does."""
        if self._poll is None:
            return False
        latest = perf_counter() + _SPIN_SECONDS
        while not self._poll.poll(0):
            if perf_counter() > latest:
                return False
            os.sched_yield()  # The peer may need this very core.
        return True

    def read(self) -> bool:
        """Move what has arrived towards `inbox`, and say whether there was anything."""
        data = b""
        try:
            if self._unfilled:
                count = self.socket.recv_into(self._unfilled[:_MOST_AT_ONCE])
                self._unfilled = self._unfilled[count:]
            elif self.takes_descriptors:
                data, ancillary, _, _ = self.socket.recvmsg(_CHUNK, _ROOM_FOR_DESCRIPTORS)
                for _, _, numbers in ancillary:
                    self.descriptors += memoryview(numbers).cast("i")
                count = len(data)
            else:
                count = len(data := self.socket.recv(_CHUNK))
        except BlockingIOError:
            return False
        except ConnectionError:
            count = 0
        if not count:
            self.closed = True
            return False
        try:
            if data and not self._partial and not self._buffers and _is_one_message(data):
                self.inbox.append(loads(data[_HEADER.size :]))
            else:
                self._partial += data
                self._unframe()
        except Exception as error:
            raise GarbledError("stray bytes were written to it") from error
        return True

    def _unframe(self) -> None:
        partial = self._partial
        while len(partial) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(partial)
            end = _HEADER.size + size
            if kind == _BUFFER:
                arrived = partial[_HEADER.size : end]
                self._buffers.append(buffer := bytearray(size))
                buffer[: len(arrived)] = arrived
                self._unfilled = memoryview(buffer)[len(arrived) :]
            elif kind != _MESSAGE:
                raise ValueError(kind)
            elif len(partial) < end:
                return
            else:
                buffers = self._buffers
                self._buffers = []
                self._unfilled = _NOTHING
                with memoryview(partial)[_HEADER.size : end] as body:
                    self.inbox.append(loads(body, buffers=buffers))
            del partial[:end]
