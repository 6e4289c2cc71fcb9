"""Having the ranks meet in a file, wherever they ask for the store at MASTER_PORT.

torch's TCPStore listens on every interface, and asks a name service who 127.0.0.1 is, which can
take five seconds.
"""

import os
import sys
from collections import Counter
from datetime import timedelta
from typing import Any

from torchrig import _patches
from torchrig._probes.imports import after_import
from torchrig._pytest.messages import STORE_VARIABLE


def serve() -> None:
    own_port = int(os.environ["MASTER_PORT"])
    file = os.environ[STORE_VARIABLE]
    pid = os.getpid()
    meetings: Counter[int] = Counter()

    def install() -> None:
        module = sys.modules.get("torch.distributed.rendezvous")
        if module is None:
            return
        create = module._create_c10d_store
        dist = sys.modules["torch"].distributed

        def meet(name: str, port: int, rank: int, size: int, timeout: timedelta, *more: Any) -> Any:
            if port != own_port or os.getpid() != pid:
                return create(name, port, rank, size, timeout, *more)
            meetings[size] += 1  # Or a group would read the addresses of the last one.
            store = dist.FileStore(file)
            store.set_timeout(timeout)
            return dist.PrefixStore(f"{size}-{meetings[size]}", store)

        _patches.RENDEZVOUS.put(module, _create_c10d_store=meet)

    after_import("torch", install)
