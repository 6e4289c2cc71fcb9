"""The loop of a fork server or a supervisor: it forks on request and clears up after each fork.

A fork adopts its own orphans while it lives, so any stranger among this process's children
is the orphan of a fork that died. That makes the sweep exact: all that the fork left, and
nothing of its siblings'.
"""

import contextlib
import os
import selectors
import signal
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torchrig._probes.forking import keeping_thread_count, prepare_to_fork, use_huge_pages
from torchrig._process import linux_calls, tree
from torchrig._process.leaving import flush_streams
from torchrig._process.link import Link

DESCRIPTORS_PER_FORK = 4
_FORKS_BEFORE_HUGE_PAGES = 16  # The move costs about as much as this many forks.


class Fork(NamedTuple):
    serial: int
    env: Mapping[str, str]


class Started(NamedTuple):
    serial: int
    pid: int


class Exited(NamedTuple):
    """A fork and all its descendants are gone."""

    serial: int
    status: int


class Perform(NamedTuple):
    """Call a function in the serving process, and send back what it returns."""

    function: Callable[[], object]


class StopServing(NamedTuple):
    """End any forks that are left, and return from `serve`."""


def fork() -> int:
    """Fork into a session of its own. Returns the pid, and 0 in the fork."""
    flush_streams()
    prepare_to_fork()
    with warnings.catch_warnings(), keeping_thread_count():
        warnings.simplefilter("ignore")  # About native threads; a throwaway fork judges those.
        pid = os.fork()
    if not pid:
        os.setsid()
    return pid


def serve(link: Link, *, controller: int | None = None) -> bool:
    """Serve until told to stop. Returns True in each fork, whose `link` is then its own."""
    with contextlib.closing(_Loop(link, controller)) as loop:
        return loop.run()


class _Loop:
    """One spell of serving, with the signal handler and descriptors that it needs."""

    def __init__(self, link: Link, controller: int | None) -> None:
        self._link = link
        self._pid = os.getpid()
        self._forks: dict[int, int] = {}
        self._forks_made = 0
        self._helpers = set(tree.children(self._pid))
        tree.adopt_orphans()
        # poll keeps no state in the kernel for forks to share, as epoll would.
        self._selector = selectors.PollSelector()
        self._selector.register(link.channel.socket, selectors.EVENT_READ)
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._old_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._old_wakeup = signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        # The channel alone would stay open in any fork that the controller has made.
        self._controller = None
        if controller is not None:
            with contextlib.suppress(OSError):
                self._controller = linux_calls.pidfd_open(controller)
                self._selector.register(self._controller, selectors.EVENT_READ)

    def run(self) -> bool:
        channel = self._link.channel
        self._link.freeze()
        while not channel.closed:
            while channel.inbox:
                match channel.inbox.popleft():
                    case Fork(serial, env):
                        if self._fork(serial):
                            os.environ.update(env)
                            return True
                    case Perform(function):
                        self._tell(function())
                        self._forks_made = 0
                        self._link.freeze()
                    case StopServing():
                        return False
            for key, _ in self._selector.select():
                if key.fd == self._controller:
                    return False
                if key.fd == self._woken:
                    os.read(self._woken, 4096)
                    self._reap()
                else:
                    channel.read()
        return False

    def _tell(self, message: object) -> None:
        # Not Link.send: with the controller gone, there is still a sweep to do.
        with contextlib.suppress(OSError):
            self._link.channel.send(message)

    def _fork(self, serial: int) -> bool:
        received = self._link.channel.descriptors
        descriptors = [received.popleft() for _ in range(DESCRIPTORS_PER_FORK)]
        self._forks_made += 1
        if self._forks_made == _FORKS_BEFORE_HUGE_PAGES:
            use_huge_pages()
        pid = fork()
        if not pid:
            tree.die_with(self._pid)
            tree.adopt_orphans()
            self._link.renew(descriptors)
            return True
        for descriptor in descriptors:
            os.close(descriptor)
        self._forks[pid] = serial
        self._tell(Started(serial, pid))
        return False

    def _reap(self) -> None:
        for pid in list(self._forks):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                serial = self._forks.pop(pid)
                tree.end_children(sparing={*self._forks, *self._helpers})
                self._tell(Exited(serial, os.waitstatus_to_exitcode(status)))

    def close(self) -> None:
        if os.getpid() == self._pid:
            tree.end_children(sparing=self._helpers)
        signal.set_wakeup_fd(self._old_wakeup)
        signal.signal(signal.SIGCHLD, self._old_handler or signal.SIG_DFL)
        for descriptor in (self._woken, self._wake, self._controller):
            if descriptor is not None:
                os.close(descriptor)
