"""Where a group's ranks meet, and the variables that tell them so."""

import functools
import os
import socket
import sys
import tempfile
import uuid

import psutil

from torchrig._pytest.messages import STORE_VARIABLE

_LOOPBACK = "127.0.0.1"


@functools.cache
def _loopback_interface() -> str:
    """Its name differs by system, and on Windows by language."""
    if sys.platform == "linux":
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == _LOOPBACK for each in addresses):
            return name
    return ""


class Meeting:
    """Holds a store's file, and a port that the ranks can take and the system gives to no other."""

    def __init__(self, size: int) -> None:
        self._size = str(size)
        self._id = str(uuid.uuid4())
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind((_LOOPBACK, 0))
        self._port = str(self._socket.getsockname()[1])
        if sys.platform != "linux":  # Elsewhere two sockets cannot hold one address.
            self._socket.close()
        self._folder = tempfile.TemporaryDirectory(
            prefix="torchrig-store-", ignore_cleanup_errors=True
        )

    def close(self) -> None:
        self._socket.close()
        self._folder.cleanup()

    def variables(self, rank: int) -> dict[str, str]:
        """Those of `torchrun --nproc-per-node`, and what keeps the backends on loopback."""
        return {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), self._size),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "default",
            "MASTER_ADDR": _LOOPBACK,
            "MASTER_PORT": self._port,
            **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
            STORE_VARIABLE: os.path.join(self._folder.name, "store"),
            "TORCHELASTIC_RUN_ID": self._id,
            **{f"{name}_SOCKET_IFNAME": _loopback_interface() for name in ("GLOO", "NCCL", "TP")},
            "TORCH_FR_BUFFER_SIZE": os.environ.get("TORCH_FR_BUFFER_SIZE", "2000"),
        }
