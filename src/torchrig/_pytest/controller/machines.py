"""Where each lane gets its workers: on this machine, or on the nodes of a Ray cluster."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from torchrig._probes import devices
from torchrig._process.process import CannotStartError, ClusterError, NodeLostError
from torchrig._pytest.compat import covering, private, xdist
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.controller.workers import Workers
from torchrig._pytest.messages import Shipment
from torchrig._pytest.options import Settings
from torchrig._records.files import replace_file
from torchrig._records.run import RunRecord
from torchrig._records.units import some_of

_MOST_LOSSES_OF_A_LANE = 10


class Local:
    """This machine, whose workers serve every lane."""

    slots: int | None = None

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self.seed, self.close = launcher, launcher.seed, launcher.close
        self.hub: Any = launcher.site.hub

    def prepare(self, settings: Settings, record: RunRecord) -> None:
        self._settings, self._record = settings, record
        self._workers = Workers(self._launcher, settings, record, devices.current.visible())

    def configure(self, config: pytest.Config, env: dict[str, str]) -> None:
        self.nodes = xdist.Nodes(config, self._settings.jobs)
        try:
            basetemp = private.basetemp(config)
        except OSError as error:
            raise pytest.UsageError(f"cannot make pytest's temporary folder: {error}") from None
        self._workers.configure(env, self.nodes, basetemp)

    async def collect(self) -> None:
        await self._workers.collect()

    async def choose_start_method(self) -> None:
        await self._workers.choose_start_method()

    async def ready(self, lane: int, unless: Callable[[], bool]) -> bool:
        return True

    def of(self, lane: int) -> Workers:
        return self._workers

    async def finish(self) -> None:
        self._record.notes += await self._workers.collector.finish()


class OnCluster:
    """A node for each lane, with an ordinary collector and workers there."""

    def __init__(
        self, config: pytest.Config, address: str, args: list[str], plugins: list[str], seed: int
    ) -> None:
        from torchrig._process.ray.cluster import Cluster

        here = config.invocation_params.dir
        root = config.rootpath if here.is_relative_to(config.rootpath) else here
        try:
            self.hub = cluster = Cluster(address, root)
        except ClusterError as error:
            raise pytest.UsageError(str(error)) from None
        self._config, self._args, self._plugins, self.seed = config, args, plugins, seed
        self.slots, self.close = max(1, cluster.total("GPU") or cluster.total("CPU")), cluster.close
        self._workers: dict[int, Workers] = {}
        self._losses: Counter[int] = Counter()

    def prepare(self, settings: Settings, record: RunRecord) -> None:
        self._settings, self._record = settings, record
        if left := self.hub.tests_left_behind:
            record.notes.append(f"Not shipped, since git ignores the folder: {some_of(left, 1)}")
        self._reserved = {0: self.hub.reserve(1, self._take_shipment)}

    def _take_shipment(self, their_root: str, message: object) -> bool:
        if isinstance(message, Shipment) and message.kind == "coverage":
            covering.add_remote(self._config, message, their_root, self.hub.project.root)
        elif isinstance(message, Shipment):
            replace_file(Path(str(self._settings.traces), message.name), message.data)
        return isinstance(message, Shipment)

    def configure(self, config: pytest.Config, env: dict[str, str]) -> None:
        self.nodes, self._added_env = xdist.Nodes(config, self._settings.jobs), env

    async def _collect_on(self, lane: int, unless: Callable[[], bool] = bool) -> bool:
        site = await self.hub.site_of(node := self._reserved[lane], unless)
        if site is None or node.greeting is None or unless():
            return False
        for other in set(range(self._settings.jobs)) - self._reserved.keys():
            self._reserved[other] = self.hub.reserve(1, self._take_shipment)
        root, scratch = node.greeting.root, node.greeting.scratch
        site = replace(site, env={**site.env, "COVERAGE_FILE": str(scratch / ".coverage")})
        args = [self.hub.project.moved(word, root) for word in self._args]
        launcher = Launcher(args, self._plugins, self.seed, site=site, lane=lane)
        workers = self._workers[lane] = Workers(launcher, self._settings, self._record, [])
        workers.configure(self._added_env, self.nodes, scratch)
        await workers.collect()
        return True

    async def collect(self) -> None:
        """The first lane's collection is the run's. The others collect later, for themselves."""
        while 0 not in self._workers:
            try:
                await self._collect_on(0)
            except NodeLostError as error:
                self.move(0, str(error))

    async def choose_start_method(self) -> None:
        try:
            await self._workers[0].choose_start_method()
        except NodeLostError as error:
            self.move(0, str(error))
            await self.collect()
            await self.choose_start_method()

    async def ready(self, lane: int, unless: Callable[[], bool]) -> bool:
        """Wait until a lane can have workers, `unless` there is no more need."""
        if lane not in self._workers and await self._collect_on(lane, unless):
            await self._workers[lane].choose_start_method()
        return lane in self._workers

    def of(self, lane: int) -> Workers:
        return self._workers[lane]

    def move(self, lane: int, why: str) -> None:
        self._record.notes.append(
            f"gw{lane} lost its node ({why}); its unfinished tests ran again."
        )
        self._workers.pop(lane, None)
        self._losses[lane] += 1
        if self._losses[lane] == _MOST_LOSSES_OF_A_LANE:
            raise CannotStartError(f"gw{lane} lost its node {_MOST_LOSSES_OF_A_LANE} times")
        self._reserved[lane] = self.hub.reserve(1, self._take_shipment)

    async def finish(self) -> None:
        for lane, workers in self._workers.items():
            with contextlib.suppress(NodeLostError):
                self._record.notes += await workers.collector.finish()
                if covering.is_measuring(self._config) and (node := self._reserved[lane]).greeting:
                    for name, data in node.files(".coverage.*").items():  # Those of subprocesses.
                        self._take_shipment(node.greeting.root, Shipment("coverage", name, data))
