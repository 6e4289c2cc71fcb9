"""Joining a Ray cluster, shipping the project to it, and reserving room on its nodes."""

import logging
import math
import os
import re
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any, cast
from urllib.parse import urlsplit

from torchrig._process import tasks
from torchrig._process.fork.fork_server import Site
from torchrig._process.process import CannotStartError, NodeLostError
from torchrig._process.ray.node import Node
from torchrig._process.ray.project import Packing, Project

_OLDEST_RAY = (2, 61)
_TIME_TO_ANSWER = 5
_TIME_TO_PLACE = 120.0
_TIME_TO_CLOSE = 10.0
_LONGEST_WAIT = 0.2  # Ray's wait cannot be woken, and Ctrl-C must be heard.


def _is_answering(address: str) -> bool:
    """Ray's own client would retry for minutes."""
    try:
        where = urlsplit(address if "://" in address else f"//{address}")
        if where.hostname is None or where.port is None:
            return False
        with socket.create_connection((where.hostname, where.port), _TIME_TO_ANSWER) as connection:
            # A cluster's head speaks first, unless it waits for a TLS handshake.
            return os.environ.get("RAY_USE_TLS", "0") != "0" or bool(connection.recv(1))
    except (OSError, ValueError):
        return False


def _refuse_an_old_ray(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_RAY:
        wanted = ".".join(map(str, _OLDEST_RAY))
        raise CannotStartError(
            f"--ray needs Ray {wanted} or later, to outlive a lost node, and this is {version}"
        )


def _gist(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(dict.fromkeys([lines[0], lines[-1]]))


class Cluster:
    """A connection to a cluster, each of whose nodes gets a copy of the folder `root`."""

    def __init__(self, address: str, root: Path) -> None:
        if sys.platform == "win32":
            raise CannotStartError("--ray does not work on Windows")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise CannotStartError("--ray needs Ray: pip install 'torchrig[ray]'") from None
        _refuse_an_old_ray(ray.__version__)
        if address != "auto" and not _is_answering(address):
            raise CannotStartError(
                f"--ray: no cluster answers at {address!r}; give its head's ADDRESS:PORT, or auto"
            )
        packing = Packing(root)
        self.left_behind = packing.left_behind
        if packing.follows_git:
            os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"
        shipped = {
            "working_dir": str(root),
            "excludes": packing.excludes,
            # Or Ray would kill a supervisor before it had swept up.
            "env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"},
        }
        try:
            ray.init(address, runtime_env=shipped, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise CannotStartError(f"--ray {address}: {_gist(error)}") from None
        self.ray: Any = ray
        self.nodes: list[dict[str, float]] = [n["Resources"] for n in ray.nodes() if n["Alive"]]
        self.project = Project(str(root))
        self._reserved: list[Node] = []
        self._interrupted = False
        self._had_room = monotonic()

    def total(self, resource: str) -> int:
        return sum(math.floor(node.get(resource, 0)) for node in self.nodes)

    def reserve(self, cpus: float, intercept: Callable[..., bool] = lambda *_: False) -> Node:
        """Ask for room on a node: so many cores and, if the cluster has any, a GPU."""
        resources = {"num_cpus": cpus, "num_gpus": int(self.total("GPU") > 0)}
        self._reserved.append(node := Node(self.ray, resources, self.project, intercept))
        return node

    async def site_of(self, node: Node, unless: Callable[[], bool] = bool) -> Site | None:
        """Wait for the room that was reserved, `unless` there is no more need of it."""
        self._had_room = monotonic()
        while not (node.greeting or node.lost or unless()):
            if monotonic() >= (latest := self._had_room + _TIME_TO_PLACE):
                raise CannotStartError(
                    f"--ray: the cluster has had no room for {_TIME_TO_PLACE:g} s"
                )
            await tasks.until(lambda: node.greeting or node.lost or unless(), latest)
        if node.lost is not None:
            raise NodeLostError(node.lost)
        if node.greeting is None or unless():
            return None
        return Site(cast(Any, node), node.greeting.env, node.greeting.cwd, node.greeting.path)

    def interrupt(self) -> None:
        self._interrupted = True

    def wait(self, until: float = math.inf) -> None:
        """Wait on every node at once, as a Hub does on its processes."""
        self._reserved = [node for node in self._reserved if node.lost is None]
        awaited = {node.flush(): node for node in self._reserved}
        seconds = max(0.0, min(until - monotonic(), _LONGEST_WAIT))
        if awaited and self.ray.wait(list(awaited), timeout=seconds)[0]:
            for ready in self.ray.wait(list(awaited), num_returns=len(awaited), timeout=0)[0]:
                awaited[ready].take_answer()
        if any(node.greeting for node in self._reserved):
            self._had_room = monotonic()
        if self._interrupted:
            self._interrupted = False
            raise KeyboardInterrupt

    def release(self, *nodes: Node) -> None:
        """End the processes on these nodes, and give their room back."""
        self._reserved = [node for node in self._reserved if node not in nodes]
        closing = [node.ask_to_close() for node in nodes if node.greeting and not node.lost]
        if closing:
            self.ray.wait(closing, num_returns=len(closing), timeout=_TIME_TO_CLOSE)
        for node in nodes:
            self.ray.kill(node.actor)

    def close(self) -> None:
        self.release(*self._reserved)
        self.ray.shutdown()
