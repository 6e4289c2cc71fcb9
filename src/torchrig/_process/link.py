"""A started process's own view: its channel to the controller, and its logs."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from os import _exit, getpid  # Bound now, since tests mock modules.
from socket import socket
from typing import Any, NoReturn

from torchrig._probes import locks
from torchrig._probes.native import stacks
from torchrig._process import signals
from torchrig._process.channel import IS_TCP, Channel
from torchrig._process.leaving import Leaving, shelter

CHANNEL_LOST = 86
"""The exit status of a process that can no longer reach its controller."""

CAN_PAUSE = hasattr(signal, "SIGSTOP")


class Unwinding(KeyboardInterrupt):
    """The process is about to be killed. Its `finally` blocks may release their locks first."""


class Link:
    """Only the process that took the link may speak through it: any fork that tries, ends."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self.terminal = [shelter(descriptor) for descriptor in descriptors[4:]]
        """The controller's standard streams, where it shares them."""
        self.before_unwinding: Callable[[], object] = bool
        self._leaving = Leaving()
        self._take(descriptors[:4])

    def renew(self, descriptors: Sequence[int]) -> None:
        """In a fork, trade the parent's channel and logs for its own."""
        self.channel.socket.close()
        for descriptor in (*self.channel.descriptors, self.stdout, self.stderr, self._stacks):
            os.close(descriptor)
        self._take(descriptors)
        self._leaving.forget_the_parents()

    def _take(self, descriptors: Sequence[int]) -> None:
        channel = descriptors[0] if IS_TCP else shelter(descriptors[0])
        self.stdout, self.stderr, self._stacks = map(shelter, descriptors[1:])
        self.channel = Channel(socket(fileno=channel), takes_descriptors=True)
        self.channel.socket.setblocking(True)
        self._pid = getpid()
        self._is_unwinding = False
        self._lock = threading.RLock()
        os.dup2(self.stdout, 1)
        os.dup2(self.stderr, 2)
        self.arm_stack_dumps()

    def arm_stack_dumps(self) -> None:
        """Each signal writes the Python stacks, then the native frames, and then has its effect."""
        if signals.UNWIND is None:  # faulthandler takes the other for an abort.
            faulthandler.enable(self._stacks)
            return
        faulthandler.disable()
        for number in (signals.DUMP, signals.UNWIND):
            faulthandler.unregister(number)
        signal.signal(signals.UNWIND, self._unwind)
        stacks.arm(self._stacks, signals.DUMP, signals.UNWIND)
        faulthandler.enable(self._stacks)
        for number in (signals.DUMP, signals.UNWIND):
            faulthandler.register(number, self._stacks, chain=True)
        stacks.widen_signal_stack()

    def _unwind(self, number: int, frame: object) -> None:
        self._check_pid()
        self._is_unwinding = True
        tops = sys._current_frames().values()
        frames = [each for top in tops for each, _ in traceback.walk_stack(top)]
        with contextlib.suppress(Exception):
            for sentence in locks.awaited(frames):
                os.write(self._stacks, f"\n{sentence}\n".encode(errors="backslashreplace"))
        with contextlib.suppress(Exception):
            main = threading.main_thread().ident
            others = (top for thread, top in sys._current_frames().items() if thread != main)
            locks.release_batons(each for top in others for each, _ in traceback.walk_stack(top))
        self.before_unwinding()
        raise Unwinding

    def post(self, message: object) -> None:
        self._check_pid()
        with self._lock:
            self.channel.post(message)

    def send(self, message: object) -> None:
        self._check_pid()
        try:
            with self._lock:
                self.channel.send(message)
        except OSError:
            _exit(CHANNEL_LOST)

    def send_and_pause(self, message: object) -> None:
        """Then stop every thread and child until resumed. A signal from outside would come late."""
        self.send(message)
        if CAN_PAUSE:
            os.killpg(self._pid, signal.SIGSTOP)

    def receive(self) -> Any:
        self._check_pid()
        if self._is_unwinding:  # Something has caught the exception, and no order will come.
            _exit(1)
        while not self.channel.inbox:
            if not self.channel.read():
                _exit(CHANNEL_LOST)
        return self.channel.inbox.popleft()

    def _check_pid(self) -> None:
        if getpid() != self._pid:
            _exit(1)

    def freeze(self) -> None:
        """Hide all objects from gc, or a fork's first collection would copy them."""
        self._leaving.freeze()

    def leave(self, status: int = 0) -> NoReturn:
        """Exit without tearing the interpreter down, which is slow and waits for threads."""
        try:
            self._check_pid()
            self._leaving.finish()
        finally:
            _exit(status)
