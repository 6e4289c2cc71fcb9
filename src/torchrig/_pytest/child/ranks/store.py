"""The store at MASTER_PORT, which rank 0 holds for life, as torchrun's agent does."""

import functools
import os
import socket
import sys
from collections import Counter
from datetime import timedelta
from time import monotonic, sleep
from typing import Any

from torchrig import _patches
from torchrig._probes.imports import after_import

_RENDEZVOUS = "torch.distributed.rendezvous"
_SECONDS_BETWEEN_TRIES = 0.002


def await_rank_zero(address: tuple[str, int], seconds: float) -> None:
    """torch's own client would wait half a second before its second try."""
    latest = monotonic() + seconds
    while monotonic() < latest:
        with socket.socket() as probe:
            if not probe.connect_ex(address):
                return
        sleep(_SECONDS_BETWEEN_TRIES)


class _Store:
    """Serves each rendezvous at the group's own port, and leaves any other to torch."""

    def __init__(self) -> None:
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._is_first, self._pid = os.environ["RANK"] == "0", os.getpid()
        self._meetings: Counter[int] = Counter()

    def install(self) -> None:
        module = sys.modules[_RENDEZVOUS]
        self._kind, self._create = module.TCPStore, module._create_c10d_store
        _patches.RENDEZVOUS.put(module, _create_c10d_store=self._meet)

    @functools.cached_property
    def listener(self) -> Any:
        if not self._is_first:
            return None
        descriptor = socket.create_server(self._address, backlog=socket.SOMAXCONN).detach()
        options = {"master_listen_fd": descriptor, "wait_for_workers": False, "multi_tenant": True}
        return self._kind(*self._address, is_master=True, **options)

    def _meet(
        self, name: str, port: int, rank: int, size: int, timeout: timedelta, *more: Any
    ) -> Any:
        if port != self._address[1] or os.getpid() != self._pid:
            return self._create(name, port, rank, size, timeout, *more)
        if self.listener is None:
            await_rank_zero(self._address, timeout.total_seconds())
        self._meetings[size] += 1
        client = self._kind(*self._address, is_master=False, timeout=timeout)
        return sys.modules["torch"].distributed.PrefixStore(
            f"{size}-{self._meetings[size]}", client
        )


def serve(*, at_once: bool) -> None:
    """Unless it listens `at_once`, a test may take the port for something else."""
    store = _Store()

    def on_torch() -> None:
        if _RENDEZVOUS in sys.modules:
            store.install()
            if at_once:
                store.listener  # noqa: B018

    after_import("torch", on_torch)
