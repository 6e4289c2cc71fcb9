"""Starting pytest processes as this one was started.

It imports no pytest, so that the command can start the collector before its own pytest loads.
"""

import os
import random
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchrig._probes.hash_seeds import hash_seed
from torchrig._process.fork.fork_server import Site
from torchrig._process.hub import Hub
from torchrig._process.interpreter import ByName
from torchrig._process.process import Process
from torchrig._pytest.messages import WORKER_VARIABLE, Launch, Role
from torchrig._pytest.plugin_names import HEAD_START

if TYPE_CHECKING:
    from torchrig._baseline.imports import CodePaths

SESSION = "torchrig._pytest.child.session"


def _copy_of(descriptor: int) -> int:
    try:
        return os.dup(descriptor)
    except OSError:
        return os.open(os.devnull, os.O_RDWR)


def draw_seed(seed: int | None) -> int:
    return random.SystemRandom().randrange(10**6) if seed is None else seed


def here(hub: Hub) -> Site:
    terminal = tuple(map(_copy_of, range(3)))
    return Site(hub, dict(os.environ), Path.cwd(), list(sys.path), terminal=terminal)


def seeded(site: Site, seed: int) -> Site:
    """One hash seed, so that parameters from sets come in one order everywhere."""
    return replace(site, env={"PYTHONHASHSEED": hash_seed(seed), **site.env})


def job_for(launch: Launch, role: Role) -> ByName:
    return ByName(f"{SESSION}:run_pytest", launch._replace(role=role))


class Launcher:
    """Starts the first collector. Make it before pytest captures output, or loads a conftest."""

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
        as_copy: bool = False,
        code: "CodePaths | None" = None,
    ) -> None:
        """In a warm process, the first collector is started `as_copy` of this one.

        `code` is a baseline's.
        """
        self.seed = draw_seed(seed)
        self.lane = lane
        self.site = seeded(site or here(Hub()), self.seed)
        args = list(args)  # pytest adds its configuration's options to the list that it is given.
        argv = list(sys.argv)
        role = Role.COLLECTOR
        self.launch = Launch(args, argv, plugins, self.seed, {}, role, watched, code=code)
        self.late_variables: dict[str, str] = {}
        """Those that were added after the first collector had started."""
        self._own_descriptors = list(self.site.terminal)
        self.first_collector = self.spawn_collector(as_copy=as_copy)

    def close(self) -> None:
        self.site.hub.close()
        while self._own_descriptors:
            os.close(self._own_descriptors.pop())

    def add_variables(self, variables: dict[str, str]) -> None:
        self.late_variables |= variables
        self.site = replace(self.site, env={**self.site.env, **variables})

    def start_again(self) -> None:
        self.first_collector.end()
        self.first_collector = self.spawn_collector()

    def spawn_collector(self, *, as_copy: bool = False) -> Process:
        process = self.site.spawn("collector", {WORKER_VARIABLE: f"gw{self.lane}"}, as_copy=as_copy)
        process.send(job_for(self.launch, Role.COLLECTOR))
        return process
