"""Lanes on a Ray cluster. Each has an actor, which holds an ordinary lead and its workers."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

import pytest

from torchrig._process import tasks
from torchrig._process.process import ClusterError, NodeLostError
from torchrig._process.ray.actor import Greeting
from torchrig._process.ray.cluster import TIME_TO_PLACE, Cluster
from torchrig._process.ray.node import RemoteHub, Switchboard
from torchrig._pytest.compat import covering, peers, xdist
from torchrig._pytest.controller.launcher import Launcher, Site
from torchrig._pytest.controller.workers import CannotStartError, Source
from torchrig._pytest.messages import Collected, Shipment
from torchrig._pytest.options import Settings
from torchrig._records.ending import Ending
from torchrig._records.files import replace_file
from torchrig._records.run import RunRecord
from torchrig._records.units import some_of

_MOST_LOSSES_OF_A_LANE = 10


class Fleet:
    def __init__(
        self, config: pytest.Config, address: str, args: list[str], plugins: list[str], seed: int
    ) -> None:
        here = config.invocation_params.dir
        root = config.rootpath if here.is_relative_to(config.rootpath) else here
        try:
            self._cluster = cluster = Cluster(address, root)
        except ClusterError as error:
            raise pytest.UsageError(str(error)) from None
        self._config, self._args, self._plugins, self.seed = config, args, plugins, seed
        self._resources = {"num_cpus": 1.0, "num_gpus": float(cluster.total("GPU") > 0)}
        self.slots: int | None = max(1, cluster.total("GPU") or cluster.total("CPU"))
        self.hub: Any = Switchboard(cluster)
        self.faults: dict[str, Ending] = {}
        self._hubs: dict[int, RemoteHub] = {}
        self._sources: dict[int, Source] = {}
        self._losses: dict[int, int] = {}

    def prepare(self, settings: Settings, record: RunRecord) -> None:
        self._settings, self._record = settings, record
        if left := self._cluster.tests_left_behind:
            record.notes.append(f"Not shipped, since git ignores the folder: {some_of(left, 1)}")
        self._place(0)

    def _place(self, lane: int) -> None:
        self._hubs[lane] = RemoteHub(self._cluster, self._resources, self._take_shipment)
        self.hub.hubs.append(self._hubs[lane])

    def _take_shipment(self, sender: Greeting, message: object) -> bool:
        if isinstance(message, Shipment) and message.kind == "coverage":
            covering.add_remote(self._config, message, sender.root, self._cluster.root)
        elif isinstance(message, Shipment):
            replace_file(Path(str(self._settings.traces), message.name), message.data)
        return isinstance(message, Shipment)

    def configure(self, config: pytest.Config, env: dict[str, str]) -> None:
        self.nodes = xdist.Nodes(config, self._settings.jobs, peers.workerinput(config))
        self._added_env = env

    async def _await_place(self, lane: int, unless: Callable[[], bool]) -> Greeting | None:
        hub = self._hubs[lane]
        while not (hub.greeting or hub.lost or unless()):
            latest = monotonic() + TIME_TO_PLACE
            await tasks.until(lambda: hub.greeting or hub.lost or unless(), latest)
            if monotonic() >= latest and not any(each.greeting for each in self.hub.hubs):
                raise CannotStartError(f"the cluster has had no room for {TIME_TO_PLACE:g} s")
        if hub.lost is not None:
            raise NodeLostError(hub.lost)
        return hub.greeting

    def _launch(self, lane: int, greeting: Greeting) -> Source:
        project, hub = self._cluster.project, self._hubs[lane]
        env = greeting.env | {"COVERAGE_FILE": str(greeting.scratch / ".coverage")}
        site = Site(hub, env, greeting.cwd, greeting.path, ())  # type: ignore[arg-type]
        args = [project.moved(word, greeting.root) for word in self._args]
        launcher = Launcher(args, self._plugins, self.seed, site=site, lane=lane)
        source = Source(launcher, self._settings, self._record, [])
        source.configure(self._added_env, self.nodes, greeting.scratch)
        return source

    async def collect(self) -> Collected:
        """The first lane's collection is the run's. The others collect later, for themselves."""
        while True:
            try:
                greeting = await self._await_place(0, lambda: False)
                assert greeting is not None
                source = self._sources[0] = self._launch(0, greeting)
                for lane in set(range(self._settings.jobs)) - self._hubs.keys():
                    self._place(lane)
                self.faults = source.faults
                return await source.collect()
            except NodeLostError as error:
                self.replace(0, str(error))

    async def choose_rung(self) -> None:
        while True:
            try:
                return await self._sources[0].choose_rung()
            except NodeLostError as error:
                self.replace(0, str(error))
                await self.collect()

    async def ready(self, lane: int, unless: Callable[[], bool]) -> bool:
        if lane not in self._sources:
            if (greeting := await self._await_place(lane, unless)) is None or unless():
                return False
            source = self._launch(lane, greeting)
            await source.collect()
            await source.choose_rung()
            self._sources[lane] = source
        return True

    def of(self, lane: int) -> Source:
        return self._sources[lane]

    def replace(self, lane: int, why: str) -> None:
        self._record.notes.append(
            f"gw{lane} lost its node ({why}); its unfinished tests ran again."
        )
        self._sources.pop(lane, None)
        self._losses[lane] = self._losses.get(lane, 0) + 1
        if self._losses[lane] == _MOST_LOSSES_OF_A_LANE:
            raise CannotStartError(f"gw{lane} lost its node {_MOST_LOSSES_OF_A_LANE} times")
        self._place(lane)

    async def finish(self) -> None:
        for lane, source in self._sources.items():
            with contextlib.suppress(NodeLostError):
                await source.finish()
                hub = self._hubs[lane]
                if covering.is_measuring(self._config) and hub.greeting is not None:
                    for name, data in hub.files(".coverage.*").items():  # Those of subprocesses.
                        self._take_shipment(hub.greeting, Shipment("coverage", name, data))

    def close(self) -> None:
        self.hub.close()
        self._cluster.close()
