"""Starting pytest processes as this one was started.

It imports no pytest, so that the command can start the lead before its own pytest loads.
"""

import contextlib
import os
import random
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torchrig._probes.seeds import derive
from torchrig._process.hub import Hub
from torchrig._process.interpreter import by_name
from torchrig._process.process import Process
from torchrig._pytest.messages import ImportingTorch, Launch, Role

HEAD_START = "torchrig-head-start"
WATCHER = "torchrig-watcher"
WORKER_VARIABLE = "PYTEST_XDIST_WORKER"
_CHILD = "torchrig._pytest.child.session"


def _copy_of(descriptor: int) -> int:
    try:
        return os.dup(descriptor)
    except OSError:
        return os.open(os.devnull, os.O_RDWR)


def terminal() -> tuple[int, ...]:
    return tuple(map(_copy_of, range(3)))


def draw_seed(seed: int | None) -> int:
    return random.SystemRandom().randrange(10**6) if seed is None else seed


def hash_seed(seed: int) -> dict[str, str]:
    """One hash seed, so that parameters from sets come in one order everywhere."""
    return {"PYTHONHASHSEED": str(derive(seed, "hash"))}


@dataclass(frozen=True)
class Site:
    """Where processes start, and with what."""

    hub: Hub
    env: dict[str, str]
    cwd: Path
    path: list[str]
    terminal: tuple[int, ...]


class Launcher:
    """Make it before pytest captures the standard streams, or a conftest changes anything."""

    __name__ = HEAD_START

    def __init__(
        self,
        args: list[str],
        plugins: list[str],
        seed: int | None,
        *,
        site: Site | None = None,
        lane: int = 0,
        watched: bool = False,
    ) -> None:
        """A `watched` run is made in a warm process, of which its first lead is a copy."""
        self.seed = draw_seed(seed)
        self.broken: dict[str, str] = {}
        self.lane = lane
        self._launch = partial(
            Launch, args, list(sys.argv), plugins, self.seed, self.broken, watched=watched
        )
        self._site = site or Site(Hub(), dict(os.environ), Path.cwd(), list(sys.path), terminal())
        self._own_descriptors = () if site else self._site.terminal
        self.hub = self._site.hub
        self.first_lead = self._spawn(self._pytest_job("lead", lane), as_copy=watched)

    def close(self) -> None:
        self.hub.close()
        descriptors, self._own_descriptors = self._own_descriptors, ()
        for descriptor in descriptors:
            os.close(descriptor)

    def spawn_pytest(self, role: Role, lane: int) -> Process:
        return self._spawn(self._pytest_job(role, lane))

    def fork_pytest(self, template: Process, lane: int) -> Process:
        process = self.hub.fork(template)
        process.send(self._pytest_job("lazy worker", lane))
        return process

    def spawn_torch_template(self, importing: ImportingTorch | None) -> Process:
        return self._spawn(partial(by_name, _CHILD, "serve_with_torch", importing))

    def _pytest_job(self, role: Role, lane: int) -> partial[object]:
        launch = self._launch(role, {WORKER_VARIABLE: f"gw{lane}"})
        return partial(by_name, _CHILD, "run_pytest", launch)

    def _spawn(self, job: partial[object], *, as_copy: bool = False) -> Process:
        site, env = self._site, hash_seed(self.seed) | self._site.env
        return self.hub.spawn(
            job, env, cwd=site.cwd, path=site.path, terminal=site.terminal, as_copy=as_copy
        )


def run_controller(args: list[str], early: Launcher | None, *plugins: object) -> int:
    with contextlib.closing(early) if early else contextlib.nullcontext():
        import pytest

        # Loaded first, so that pytest does not rewrite their assertions.
        import torchrig._pytest.controller.controller
        import torchrig._pytest.plugin  # noqa: F401
        from torchrig._pytest.controller import typos

        status = pytest.main(args, plugins=[*filter(None, [early]), typos, *plugins])
    sys.stdout.flush()
    return int(status)
