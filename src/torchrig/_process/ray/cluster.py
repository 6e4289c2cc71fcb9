"""Joining a Ray cluster, and shipping the project to it."""

import logging
import math
import os
import socket
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torchrig
from torchrig._process.process import ClusterError
from torchrig._process.ray.packing import Packing

_TIME_TO_ANSWER = 5
_FORWARDED = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
TIME_TO_PLACE = 120.0


def _is_answering(address: str) -> bool:
    """Ray's own client would retry for minutes."""
    try:
        where = urlsplit(address if "://" in address else f"//{address}")
        if where.hostname is None or where.port is None:
            return False
        with socket.create_connection((where.hostname, where.port), _TIME_TO_ANSWER) as connection:
            # A gRPC server speaks first, unless it waits for a TLS handshake.
            return os.environ.get("RAY_USE_TLS", "0") != "0" or bool(connection.recv(1))
    except (OSError, ValueError):
        return False


def _gist(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(dict.fromkeys([lines[0], lines[-1]]))


class Cluster:
    """`root` is the folder that every node gets a copy of."""

    def __init__(self, address: str, root: Path) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise ClusterError("--ray needs Ray: pip install 'torchrig[ray]'") from None
        if address != "auto" and not _is_answering(address):
            raise ClusterError(
                f"--ray: no cluster answers at {address!r}; give its head's HOST:PORT, or auto"
            )
        packing = Packing(root)
        self.tests_left_behind = packing.tests_left_behind
        if packing.follows_git:
            os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"
        shipped = {
            "working_dir": str(root),
            "excludes": packing.excludes,
            # Or Ray would kill a keeper before it had swept up.
            "env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"},
        }
        try:
            ray.init(address, runtime_env=shipped, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise ClusterError(f"--ray {address}: {_gist(error)}") from None
        self.ray: Any = ray
        self.root = str(root)
        self.nodes: list[dict[str, float]] = [n["Resources"] for n in ray.nodes() if n["Alive"]]
        self.project = Project(self.root)

    def total(self, resource: str) -> int:
        return sum(math.floor(node.get(resource, 0)) for node in self.nodes)

    def is_loss(self, error: BaseException) -> bool:
        """Tell a node or an actor that has died from a fault that would only happen again."""
        errors = self.ray.exceptions
        losses = (errors.RayActorError, errors.WorkerCrashedError, errors.NodeDiedError)
        lost = isinstance(error, (*losses, errors.ObjectLostError, errors.OutOfMemoryError))
        return lost and "creation task" not in str(error)

    def refusal(self, error: BaseException) -> ClusterError:
        said = str(error).strip().rpartition("\n")[2]
        if isinstance(error, OSError) and not isinstance(error, self.ray.exceptions.RayError):
            return ClusterError(f"--ray: a connection within the cluster broke: {said}")
        return ClusterError(f"--ray: a node cannot run torchrig {torchrig.__version__}: {said}")

    def close(self) -> None:
        self.ray.shutdown()


class Project:
    """What a node needs in order to stand in for this machine. It travels to the node."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._version = torchrig.__version__
        self._cwd = os.getcwd()
        prefix = os.path.join(sys.prefix, "")
        # An editable install must lead to the node's copy.
        self._path = [
            each
            for each in map(os.path.abspath, sys.path)
            if Path(each).is_relative_to(root) and not each.startswith(prefix)
        ]
        self._env = {name: os.environ[name] for name in _FORWARDED if name in os.environ}

    def moved(self, text: str, node_root: str) -> str:
        """Respell a path, or an option's value, that lies in the shipped folder."""
        option, equals, value = text.partition("=") if text.startswith("-") else ("", "", text)
        if Path(value).is_relative_to(self.root):
            return option + equals + node_root + value.removeprefix(self.root)
        return text

    def on_this_node(self) -> tuple[str, Path, list[str], dict[str, str]]:
        """Return the copy's folder, and the working folder, search path and variables to use."""
        if self._version != torchrig.__version__:
            raise ClusterError(f"it has torchrig {torchrig.__version__}")
        root = os.getcwd()
        path = [self.moved(each, root) for each in self._path]
        path += [each for each in sys.path if each and each != root]
        return root, Path(self.moved(self._cwd, root)), path, {**os.environ, **self._env}
