"""Where each lane gets its workers: on this machine, or on the nodes of a Ray cluster."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from torchrig._probes import devices
from torchrig._process.fork.fork_server import Site
from torchrig._process.process import CannotStartError, NodeLostError
from torchrig._pytest.compat import private, xdist
from torchrig._pytest.controller.collector_handle import Listener
from torchrig._pytest.controller.launcher import Launcher, draw_seed
from torchrig._pytest.controller.unshipped import LocalCollection
from torchrig._pytest.controller.workers import Workers
from torchrig._pytest.hooks import ControllerPart
from torchrig._pytest.messages import Shipment
from torchrig._pytest.plugin_names import HEAD_START
from torchrig._pytest.settings import Settings
from torchrig._records.run import RunRecord

_MOST_LOSSES_OF_A_LANE = 10
_NO_ONE = Listener()


class Local:
    """This machine, whose workers serve every lane."""

    slots: int | None = None

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.seed = launcher.seed
        self.hub: Any = launcher.site.hub

    def close(self) -> None:
        self.launcher.close()
        if hasattr(self, "_workers"):
            self._workers.close()

    def prepare(
        self,
        settings: Settings,
        record: RunRecord,
        listener: Listener = _NO_ONE,
        parts: Sequence[ControllerPart] = (),
    ) -> None:
        """Let the collector import the conftests."""
        self._settings = settings
        self._record = record
        self._listener = listener
        visible = devices.current.visible()
        self._workers = Workers(self.launcher, settings, record, visible, listener)

    def prepare_again(self, settings: Settings) -> None:
        """The collector has sized its threads by the number of jobs, so another must collect."""
        self.launcher.start_again()
        self.prepare(settings, self._record, self._listener)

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
        self.nodes = nodes
        self.added_env = env
        self.basetemp = basetemp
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
        self._args = args
        self._plugins = plugins
        self.seed = seed
        self.slots = max(1, cluster.total("GPU") or cluster.total("CPU"))
        self.close = cluster.close
        self._workers: dict[int, Workers] = {}
        self._losses: Counter[int] = Counter()
        self.hub: Any = cluster
        self._local = None
        if cluster.left_behind:
            launcher = Launcher(args, plugins, seed)
            config.add_cleanup(launcher.close)
            self._local = LocalCollection(launcher, cluster.left_behind)

    def prepare(
        self,
        settings: Settings,
        record: RunRecord,
        listener: Listener,
        parts: Sequence[ControllerPart],
    ) -> None:
        """Ask for the first lane's node."""
        self._settings = settings
        self._record = record
        self._listener = listener
        self._parts = parts
        self._reserved = {0: self.hub.reserve(1, self._take_shipment)}

    def prepare_again(self, settings: Settings) -> None:
        self._settings = settings

    def _take_shipment(self, their_root: str, message: object) -> bool:
        if not isinstance(message, Shipment):
            return False
        for part in self._parts:
            part.rig_shipment(message, their_root)
        return True

    def configure(self, config: pytest.Config, env: dict[str, str]) -> None:
        self.nodes = xdist.Nodes(config, self._settings.jobs)
        self._added_env = env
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
                    site = await self.hub.site_of(self._reserved[lane], unless)
                    if site is None:
                        return False
                    self._launch(lane, site)
                await self._workers[lane].get_ready(to_run=to_run)
                return True
            except NodeLostError as error:
                self.move(lane, str(error))

    def _launch(self, lane: int, site: Site) -> None:
        for other in set(range(self._settings.jobs)) - self._reserved.keys():
            self._reserved[other] = self.hub.reserve(1, self._take_shipment)
        node = self._reserved[lane]
        scratch = node.greeting.scratch
        site = replace(site, env={**site.env, "COVERAGE_FILE": str(scratch / ".coverage")})
        args = [self.hub.project.moved(word, node.root) for word in self._args]
        launcher = Launcher(args, self._plugins, self.seed, site=site, lane=lane)
        self._workers[lane] = Workers(launcher, self._settings, self._record, [], self._listener)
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
                for part in self._parts:
                    part.rig_leave_node(self._reserved[lane])


def choose_machines(config: pytest.Config, given: dict[str, Any]) -> Local | OnCluster:
    """Return where the tests will run, keeping the collector that the command began if it fits."""
    early = config.pluginmanager.get_plugin(HEAD_START)
    seed = given.get("seed")
    if isinstance(early, Launcher):
        if seed in (None, early.seed) and "ray" not in given:
            for process in early.site.hub.live:  # These began before the log did.
                process.note_start()
            return Local(early)
        early.close()
    invocation = config.invocation_params
    args = list(map(str, invocation.args))
    named = [plugin for plugin in invocation.plugins or () if isinstance(plugin, str)]
    if "ray" in given:
        return OnCluster(config, given["ray"], args, named, draw_seed(seed))
    return Local(Launcher(args, named, seed))
