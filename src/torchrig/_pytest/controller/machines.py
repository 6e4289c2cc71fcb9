"""Where each lane gets its workers: on this machine, or on a cluster."""

from collections.abc import Callable
from typing import Protocol

import pytest

from torchrig._probes import devices
from torchrig._process.hub import Hub
from torchrig._pytest.compat import peers, private, xdist
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.controller.workers import Source
from torchrig._pytest.messages import Collected
from torchrig._pytest.options import Settings
from torchrig._records.ending import Ending
from torchrig._records.run import RunRecord


class Sources(Protocol):
    """The controller calls these in the order that they stand in."""

    hub: Hub
    seed: int
    slots: int | None
    nodes: xdist.Nodes
    faults: dict[str, Ending]

    def prepare(self, settings: Settings, record: RunRecord) -> None: ...

    def configure(self, config: pytest.Config, env: dict[str, str]) -> None: ...

    async def collect(self) -> Collected: ...

    async def choose_rung(self) -> None: ...

    async def ready(self, lane: int, unless: Callable[[], bool]) -> bool:
        """Wait until a lane can have workers, `unless` there is no more need."""

    def of(self, lane: int) -> Source: ...

    def replace(self, lane: int, why: str) -> None:
        """Find another place for a lane whose node was lost."""

    async def finish(self) -> None: ...

    def close(self) -> None: ...


class Local:
    slots: int | None = None

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.hub, self.seed = launcher.hub, launcher.seed

    def prepare(self, settings: Settings, record: RunRecord) -> None:
        self._jobs = settings.jobs
        self._source = Source(self._launcher, settings, record, devices.current.visible())
        self.faults = self._source.faults

    def configure(self, config: pytest.Config, env: dict[str, str]) -> None:
        self.nodes = xdist.Nodes(config, self._jobs, peers.workerinput(config))
        try:
            basetemp = private.basetemp(config)
        except OSError as error:
            raise pytest.UsageError(f"cannot make pytest's temporary folder: {error}") from None
        self._source.configure(env, self.nodes, basetemp)

    async def collect(self) -> Collected:
        return await self._source.collect()

    async def choose_rung(self) -> None:
        await self._source.choose_rung()

    async def ready(self, lane: int, unless: Callable[[], bool]) -> bool:
        return True

    def of(self, lane: int) -> Source:
        return self._source

    def replace(self, lane: int, why: str) -> None:
        raise AssertionError("only a cluster loses nodes")

    async def finish(self) -> None:
        await self._source.finish()

    def close(self) -> None:
        self._launcher.close()
