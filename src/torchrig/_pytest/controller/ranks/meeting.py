"""Where a group's ranks meet, and the variables that tell them so."""

import os
import socket
import sys
import tempfile
import uuid

from torchrig._pytest.messages import STORE_VARIABLE

_LOOPBACK = "127.0.0.1"
_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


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
        self._store = tempfile.NamedTemporaryFile(prefix="torchrig-store-")  # noqa: SIM115

    def close(self) -> None:
        self._socket.close()
        self._store.close()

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
            STORE_VARIABLE: self._store.name,
            "TORCHELASTIC_RUN_ID": self._id,
            **{f"{name}_SOCKET_IFNAME": _INTERFACE for name in ("GLOO", "NCCL", "TP")},
            "TORCH_FR_BUFFER_SIZE": os.environ.get("TORCH_FR_BUFFER_SIZE", "2000"),
        }
