"""Starting a `Worker` warm, where an earlier one has shown that it would import torch anyway."""

import os
import re
import sys
import threading
import weakref
from collections.abc import Hashable, Mapping
from pathlib import Path

from torchrig._process.fork.fork_server import ForkServer, Site
from torchrig._process.fork.preload import TorchImport
from torchrig._process.fork.starter import Starter
from torchrig._process.hub import Hub
from torchrig._process.tree import LINUX
from torchrig._records.status import StartMethod

_lock = threading.RLock()
_idle: list["Lease"] = []


def surroundings(env: Mapping[str, str]) -> Hashable:
    """Return all that a process inherits, and that a fork would get from its fork server."""
    own = "".join(Path("/proc/self", name).read_text() for name in ("limits", "status") * LINUX)
    inherited = re.findall(r"(?m)^(?:Max|Umask|Uid|Gid|Cpus_allowed).*", own)
    folder = os.stat(".")  # Not its path, which a new folder may have taken.
    return frozenset(env.items()), folder.st_dev, folder.st_ino, os.getpid(), *sys.path, *inherited


def _close(hub: Hub, owner: int) -> None:
    if os.getpid() == owner:  # A fork of the caller must leave the worker alone.
        hub.close()


class Lease:
    """A hub with its starter, for one `Worker` at a time. Closing it ends all their processes."""

    def __init__(self, env: Mapping[str, str], importing: TorchImport | None) -> None:
        async def with_torch() -> ForkServer:
            return ForkServer.spawn(site, importing, ["torchrig._worker.remote"])

        site = Site(Hub(), env)
        self.hub = site.hub
        self._key = importing and surroundings(env)
        self.starter = Starter(site, {StartMethod.AFTER_TORCH: with_torch} if importing else {})
        self.close = weakref.finalize(self, _close, self.hub, os.getpid())

    @classmethod
    def take(cls, env: Mapping[str, str], importing: TorchImport | None) -> "Lease":
        with _lock:
            if importing and _idle and _idle[0]._key == surroundings(env):
                return _idle.pop()
        return cls(env, importing)

    def give_back(self) -> None:
        """Its worker has ended. Keep its fork server, in the place of any other that is idle."""
        if self.starter.choice.method is StartMethod.SPAWN:
            self.close()
            return
        with _lock:
            while _idle:
                _idle.pop().close()
            _idle.append(self)
