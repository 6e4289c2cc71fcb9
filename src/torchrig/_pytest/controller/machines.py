"""Where each lane gets its workers: on this machine, or on the nodes of a Ray cluster."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from torchrig._probes import devices
from torchrig._process.fork.fork_server import Site
from torchrig._process.process import CannotStartError, NodeLostError
from torchrig._pytest.compat import covering, private, xdist
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.controller.unshipped import LocalCollection
from torchrig._pytest.controller.workers import Workers
from torchrig._pytest.messages import Shipment
from torchrig._pytest.options import Settings
from torchrig._records.files import replace_file
from torchrig._records.run import RunRecord

_MOST_LOSSES_OF_A_LANE = 10


class Local:
    """This machine, whose workers serve every lane."""

    slots: int | None = None

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.seed = launcher, launcher.seed
        self.hub: Any = launcher.site.hub

    def close(self) -> None:
        self.launcher.close()
        if hasattr(self, "_workers"):
            self._workers.close()

    def prepare(self, settings: Settings, record: RunRecord) -> None:
        self._settings, self._record = settings, record
        self._workers = Workers(self.launcher, settings, record, devices.current.visible())

    def prepare_again(self, settings: Settings) -> None:
        """The collector has sized its threads by the number of jobs, so another must collect."""
        self.launcher.start_again()
        self.prepare(settings, self._record)

    def configure(self, config: pytest.Config, env: dict[str, str]) -> None:
        nodes = xdist.Nodes(config, self._settings.jobs)
        try:
            basetemp = private.basetemp(config)
        except OSError as error:
            raise pytest.UsageError(f"cannot make pytest's temporary folder: {error}") from None
        self.configure_with(nodes, env, basetemp)

    def configure_with(
        self, nodes: xdist.Nodes, env: dict[str, str], basetemp: Path | None
    ) -> None:
        self.nodes, self.added_env, self.basetemp = nodes, env, basetemp
        self._workers.configure(env, nodes, basetemp)

    async def ready(self, lane: int, unless: Callable[[], bool], *, to_run: bool = True) -> bool:
        await self._workers.get_ready(to_run=to_run)
        return True

    def of(self, lane: int) -> Workers:
        return self._workers

    async def finish(self) -> None:
        self._record.faults += await self._workers.collector.finish()


class OnCluster:
    """A node for each lane, with an ordinary collector and workers there."""

    def __init__(
        self, config: pytest.Config, address: str, args: list[str], plugins: list[str], seed: int
    ) -> None:
        from torchrig._process.ray.cluster import Cluster

        here = config.invocation_params.dir
        root = config.rootpath if here.is_relative_to(config.rootpath) else here
        try:
            cluster = Cluster(address, root)
        except CannotStartError as error:
            raise pytest.UsageError(str(error)) from None
        self._config, self._args, self._plugins, self.seed = config, args, plugins, seed
        self.slots, self.close = max(1, cluster.total("GPU") or cluster.total("CPU")), cluster.close
        self._workers: dict[int, Workers] = {}
        self._losses: Counter[int] = Counter()
        self.hub: Any = cluster
        self._local = None
        if cluster.left_behind:
            launcher = Launcher(args, plugins, seed)
            config.add_cleanup(launcher.close)
            self._local = LocalCollection(launcher, cluster.left_behind)

    def prepare(self, settings: Settings, record: RunRecord) -> None:
        self._settings, self._record = settings, record
        self._reserved = {0: self.hub.reserve(1, self._take_shipment)}

    def prepare_again(self, settings: Settings) -> None:
        self._settings = settings

    def _take_shipment(self, their_root: str, message: object) -> bool:
        if isinstance(message, Shipment) and message.kind == "coverage":
            covering.add_remote(self._config, message, their_root, self.hub.project.root)
        elif isinstance(message, Shipment):
            replace_file(Path(str(self._settings.traces), message.name), message.data)
        return isinstance(message, Shipment)

    def configure(self, config: pytest.Config, env: dict[str, str]) -> None:
        self.nodes, self._added_env = xdist.Nodes(config, self._settings.jobs), env
        if self._local is not None:
            self._local.begin(self._settings, self._record, env, self.nodes)

    def look_for_missing_tests(self) -> None:
        if self._local is not None:
            self._local.compare(self.of(0).collected, self._record)

    async def ready(self, lane: int, unless: Callable[[], bool], *, to_run: bool = True) -> bool:
        """Wait until a lane's node has collected for itself, `unless` there is no more need."""
        while True:
            try:
                if lane not in self._workers:
                    if (site := await self.hub.site_of(self._reserved[lane], unless)) is None:
                        return False
                    self._launch(lane, site)
                await self._workers[lane].get_ready(to_run=to_run)
                return True
            except NodeLostError as error:
                self.move(lane, str(error))

    def _launch(self, lane: int, site: Site) -> None:
        for other in set(range(self._settings.jobs)) - self._reserved.keys():
            self._reserved[other] = self.hub.reserve(1, self._take_shipment)
        scratch = (node := self._reserved[lane]).greeting.scratch
        site = replace(site, env={**site.env, "COVERAGE_FILE": str(scratch / ".coverage")})
        args = [self.hub.project.moved(word, node.root) for word in self._args]
        launcher = Launcher(args, self._plugins, self.seed, site=site, lane=lane)
        self._workers[lane] = Workers(launcher, self._settings, self._record, [])
        self._workers[lane].configure(self._added_env, self.nodes, scratch)

    def of(self, lane: int) -> Workers:
        return self._workers[lane]

    def move(self, lane: int, why: str) -> None:
        self._record.notes.append(f"gw{lane} lost its node ({why}), so its tests ran elsewhere.")
        self._workers.pop(lane, None)
        self._losses[lane] += 1
        if self._losses[lane] == _MOST_LOSSES_OF_A_LANE:
            raise CannotStartError(f"gw{lane} lost its node {_MOST_LOSSES_OF_A_LANE} times")
        self._reserved[lane] = self.hub.reserve(1, self._take_shipment)

    async def finish(self) -> None:
        for lane, workers in self._workers.items():
            with contextlib.suppress(NodeLostError):
                self._record.faults += await workers.collector.finish()
                if covering.engine(self._config) and (node := self._reserved[lane]):
                    for name, data in node.files(".coverage.*").items():  # Those of subprocesses.
                        self._take_shipment(node.root, Shipment("coverage", name, data))
