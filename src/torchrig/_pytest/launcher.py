"""Starting pytest processes as this one was started.

It imports no pytest, so that the command can start the lead before its own pytest loads.
"""

import os
import secrets
import sys
from functools import partial
from pathlib import Path

from torchrig._probes.seeds import derive
from torchrig._process.hub import Hub
from torchrig._process.interpreter import by_name
from torchrig._process.process import Process
from torchrig._pytest.messages import ImportingTorch, Launch, Role

HEAD_START = "torchrig-head-start"
WORKER_VARIABLE = "PYTEST_XDIST_WORKER"
_CHILD = "torchrig._pytest.child"


def _copy_of(descriptor: int) -> int:
    try:
        return os.dup(descriptor)
    except OSError:
        return os.open(os.devnull, os.O_RDWR)


class Launcher:
    """Make it before pytest captures the standard streams, or a conftest changes anything."""

    __name__ = HEAD_START

    def __init__(self, args: list[str], plugins: list[str], seed: int | None) -> None:
        self.seed = secrets.randbelow(10**6) if seed is None else seed
        self.broken: dict[str, str] = {}
        self._launch = partial(Launch, args, list(sys.argv), plugins, self.seed, self.broken)
        # One hash seed, so that parameters from sets come in one order everywhere.
        self._env = {"PYTHONHASHSEED": str(derive(self.seed, "hash")), **os.environ}
        self._cwd = Path.cwd()
        self._path = list(sys.path)
        self._terminal = tuple(map(_copy_of, range(3)))
        self.hub = Hub()
        self.first_lead = self.spawn_pytest("lead", lane=0)

    def close(self) -> None:
        self.hub.close()
        terminal, self._terminal = self._terminal, ()
        for descriptor in terminal:
            os.close(descriptor)

    def spawn_pytest(self, role: Role, lane: int) -> Process:
        return self._spawn(self._pytest_job(role, lane))

    def fork_pytest(self, template: Process, lane: int) -> Process:
        process = self.hub.fork(template)
        process.send(self._pytest_job("lazy worker", lane))
        return process

    def spawn_torch_template(self, importing: ImportingTorch | None) -> Process:
        return self._spawn(partial(by_name, _CHILD, "serve_with_torch", importing))

    def _pytest_job(self, role: Role, lane: int) -> partial[None]:
        launch = self._launch(role, {WORKER_VARIABLE: f"gw{lane}"})
        return partial(by_name, _CHILD, "run_pytest", launch)

    def _spawn(self, job: partial[None]) -> Process:
        return self.hub.spawn(
            job, self._env, cwd=self._cwd, path=self._path, terminal=self._terminal
        )
