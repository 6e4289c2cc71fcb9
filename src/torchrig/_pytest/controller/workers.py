"""One machine's test workers: what each start method takes, and who each worker is."""

import itertools
import sys
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torchrig._probes import devices
from torchrig._process.fork.fork_server import ForkServer
from torchrig._process.fork.preload import TorchImport
from torchrig._process.fork.starter import Job, Needs, Starter
from torchrig._process.process import Process, time_to_import
from torchrig._process.serving import StopServing
from torchrig._pytest import registry
from torchrig._pytest.compat import xdist
from torchrig._pytest.controller.collector_handle import CollectorHandle, Listener
from torchrig._pytest.controller.launcher import SESSION, Launcher, job_for
from torchrig._pytest.controller.ranks.meeting import Meeting
from torchrig._pytest.controller.settings import threads_for
from torchrig._pytest.messages import (
    Collected,
    Configure,
    Identity,
    Launch,
    Prepare,
    Rank,
    Role,
    Serve,
)
from torchrig._pytest.options import Need
from torchrig._pytest.settings import Settings
from torchrig._records.run import RunRecord
from torchrig._records.status import FORKS, StartMethod
from torchrig._report.terminal.summary import START_METHODS
from torchrig._schedule.events import Circumstances, Ranks, Test
from torchrig._schedule.starting import Choice, Patience, Unsafe

_FOR_BASELINES = (
    "torchrig._baseline.imports",
    "torchrig._baseline.loaded",
    "torchrig._pytest.child.causes",
)


class Started(NamedTuple):
    """A worker, or the ranks that stand in for one."""

    processes: list[Process]
    choice: Choice
    meeting: Meeting | None


class Baseline(NamedTuple):
    """How pytest starts on another commit, to import one file there."""

    launch: Launch
    basetemp: Path | None
    starter: Starter | None = None


class Workers:
    """It serves every lane on one machine. Its launcher's lane may get the collector itself."""

    def __init__(
        self,
        launcher: Launcher,
        settings: Settings,
        record: RunRecord,
        visible: list[str],
        listener: Listener,
    ) -> None:
        self.settings = settings
        self._launcher = launcher
        self._record = record
        self._controller_selects = listener.select is not None
        self._needs_single_files = registry.is_needed(Need.SINGLE_FILE_WORKERS, settings)
        self._imports_every_file = False
        self._has_devices = bool(visible)
        self.launch = launcher.launch
        self.baselines: list[Baseline] = []
        self.collected = Collected()
        self.cleared_up: str | None = None
        """What a hook did as a worker's session ended. That may have undone the start."""
        self.fork_inquiries: dict[tuple[StartMethod, str | None], bool] = {}
        """For each start method and symptom that has been looked into, whether that is over."""
        self.harmful_forks: set[StartMethod] = set()
        self._has_collected = self._has_chosen = False
        self._serials = itertools.count()
        self._importing: TorchImport | None = None
        self._spare: ForkServer | None = None
        warm_ups = dict(zip(FORKS, (self._after_collection, self._after_torch), strict=True))
        self.starter = Starter(launcher.site, warm_ups, time_to_import(settings.timeout))
        if settings.start == "spawn":
            self.starter.tell(Unsafe(FORKS, "--start asks for it"))
        self.collector = CollectorHandle(
            launcher, settings, listener, self._respawn, self._on_torch
        )
        self._meetings: weakref.WeakSet[Meeting] = weakref.WeakSet()
        self.collector.processes = self._prepare(launcher.first_collector)

    def _prepare(self, first: Process) -> list[Process]:
        """Return a collector, or under `--ranks` a whole group of them."""
        env = devices.current.environment([]) if self.settings.ray is None else {}
        env |= self._launcher.late_variables
        env["PYTEST_XDIST_WORKER_COUNT"] = str(self.settings.jobs)
        ranks = self.settings.ranks
        collectors = [first, *(self._launcher.spawn_collector() for _ in range(1, ranks))]
        self._meeting = meeting = self._new_meeting(ranks) if ranks else None
        for rank, each in enumerate(collectors):
            each.send(Prepare(self.settings, env | (meeting.variables(rank) if meeting else {})))
        return collectors

    def close(self) -> None:
        for meeting in self._meetings:
            meeting.close()

    def _new_meeting(self, size: int) -> Meeting:
        self._meetings.add(meeting := Meeting(size))
        return meeting

    def configure(self, env: dict[str, str], nodes: xdist.Nodes, basetemp: Path | None) -> None:
        """Let the collector go on, now that the controller's own hooks have run and added `env`."""
        self._added_env = env
        self._nodes = nodes
        self._basetemp = basetemp
        hub = self.starter.site.hub
        hub.keep_floods_in = hub.keep_floods_in or (basetemp and basetemp / "torchrig-output")
        for collector in self.collector.processes:
            collector.send(self._configuration(self._launcher.lane))

    def _respawn(self) -> list[Process]:
        for collector in (collectors := self._prepare(self._launcher.spawn_collector())):
            collector.send(self._configuration(self._launcher.lane))
        return collectors

    def _needs(self, name: int, order: Sequence[str]) -> Needs:
        env = devices.current.environment([]) if self.settings.ray is None else {}
        return Needs(env | self._nodes.environment(name), order)

    def _configuration(self, name: int, order: Sequence[str] = ()) -> Configure:
        folder: Path | None = self._basetemp and self._basetemp / f"gw{name}-{next(self._serials)}"
        env = self._nodes.environment(name)
        collected = self.collected
        is_spread_by_default = bool(order) and self.settings.devices is None
        identity = Identity(
            workerinput=self._nodes.workerinput(name),
            env=env,
            basetemp=folder,
            keep_floods_in=self.starter.site.hub.keep_floods_in,
            settings=self.settings,
            rooms=collected.devices.rooms,
            unspread=list(collected.devices.names) if is_spread_by_default else [],
        )
        return Configure(
            identity=identity,
            env={**self._added_env, **env},
            varying=self._nodes.varying(),
            left_out=collected.left_out,
            controller_selects=self._controller_selects,
        )

    async def get_ready(self, *, to_run: bool) -> None:
        if not self._has_collected:
            await self._collect()
        if to_run and not self._has_chosen:
            await self._choose_start_method()
        self._has_collected = True
        self._has_chosen |= to_run

    def import_every_file(self) -> None:
        """Have each later worker import all the test files, whatever its start method."""
        self._imports_every_file = True

    async def _collect(self) -> None:
        self.collected = await self.collector.collect(Patience(lambda: self.starter.progress))
        self._has_devices = bool(self.collected.devices.names)

    def _on_torch(self, importing: TorchImport) -> None:
        """Prepare the next start method meanwhile, where a wait for it is likely or costly.

        With devices, forking after collection is seldom safe. Where tests are repeated, even the
        lane that the collector serves would wait, at its first repeat.
        """
        self._importing = importing
        has_idle_core = self.settings.jobs > 1 and "torch" not in sys.modules
        is_needed = self._has_devices or self._needs_single_files
        is_needed |= has_idle_core and registry.is_needed(Need.REPEATS, self.settings)
        if is_needed and self.starter.choice.method in FORKS and self._spare is None:
            holding = [SESSION, *(_FOR_BASELINES if self._needs_single_files else ())]
            self._spare = ForkServer.spawn(self.starter.site, importing, holding)

    async def _choose_start_method(self) -> None:
        starter = self.starter
        forking = self.collected.forking
        if forking.hazard and forking.needs_spawn and self.settings.start == "auto":
            starter.tell(Unsafe(FORKS, forking.hazard))
        if starter.choice.method is StartMethod.AFTER_COLLECTION:
            await starter.warm_up()
        is_needed = starter.choice.method is StartMethod.AFTER_TORCH or self._needs_single_files
        if not is_needed and self._spare is not None:
            self._spare.process.end()
            self._spare = None
        self._record_start(starter.choice)
        starter.on_fall_back = self._note_fall_back

    def _record_start(self, choice: Choice) -> None:
        self._record.start = choice.method
        self._record.start_reason = choice.reason

    def _note_fall_back(self, choice: Choice) -> None:
        self._record_start(choice)
        how = START_METHODS[choice.method]
        self._record.notes.append(f"Later workers had to {how}, because {choice.reason}.")

    async def _after_collection(self) -> ForkServer | str:
        if not self.collector.is_free:
            self.collector.replace()
            await self._collect()
        if self.collected.forking.hazard is not None:
            return self.collected.forking.hazard
        process = self.collector.process
        process.send(Serve())
        made = await ForkServer(self.starter.site.hub, process).tried()
        self.collector.is_free = isinstance(made, str)
        if self.collector.is_free:
            process.send(StopServing())
        return made

    async def _after_torch(self) -> ForkServer:
        made = self._spare or ForkServer.spawn(self.starter.site, self._importing, [SESSION])
        made.first_imports = list(self.collected.forking.modules)
        made.import_env = dict(self.collected.forking.env)
        self._spare = None
        return made

    def _job(
        self,
        configuration: Configure,
        method: StartMethod,
        rerun: Circumstances | None,
        *,
        lazily: bool,
    ) -> Job:
        identity = configuration.identity._replace(seed=rerun and rerun.seed)
        if method is StartMethod.AFTER_COLLECTION:
            return Job([identity])
        # A hook at the end should see all the items, unless each test would pay for that.
        is_whole = self.collected.end_hooks.may_read_items and self.settings.isolate == "worker"
        is_whole |= self.collected.needs_every_file or self._imports_every_file
        is_whole |= bool(self.settings.ranks)  # Any import may be a collective.
        lazily |= method is StartMethod.AFTER_TORCH and not is_whole
        launch = self._launcher.launch
        if rerun is not None and rerun.baseline is not None:
            launch, basetemp, _ = self.baselines[rerun.baseline]
            own_folder = basetemp and identity.basetemp and basetemp / identity.basetemp.name
            identity = identity._replace(basetemp=own_folder)
            configuration = Configure(identity, identity.env, configuration.varying)
        if rerun is not None:
            launch = launch._replace(seed=rerun.seed)
        job = job_for(launch, Role.LAZY_WORKER if lazily else Role.WORKER)
        orders = (
            job,
            Prepare(self.settings, {}),
            configuration._replace(identity=identity),
            identity,
        )
        # Another commit may not load at all, and that is no fault of the start method.
        return Job(orders, confirms=not (rerun and rerun.imports_again))

    def _starter_for(self, rerun: Circumstances | None, *, lazily: bool) -> Starter:
        if rerun and rerun.baseline is not None and (own := self.baselines[rerun.baseline].starter):
            return own
        is_lazy_already = rerun and self.starter.choice.method is StartMethod.AFTER_TORCH
        return self._lazy_starter if lazily and not is_lazy_already else self.starter

    @cached_property
    def _lazy_starter(self) -> Starter:
        """For workers that must not find the suite imported, whatever the run's start method."""
        starter = Starter(self.starter.site, {StartMethod.AFTER_TORCH: self._after_torch})
        if self.starter.choice.method is StartMethod.SPAWN:
            starter.tell(Unsafe(FORKS, self.starter.choice.reason))
        return starter

    def _of_ranks(
        self, name: int, order: Sequence[str], ranks: Ranks, meeting: Meeting
    ) -> list[Configure]:
        threads = threads_for(max(ranks.size, self.settings.jobs))
        settings = self.settings if self.settings.ranks else replace(self.settings, threads=threads)
        configurations: list[Configure] = []
        for number in range(ranks.size):
            own = self._configuration(name, order)
            first = configurations[0] if configurations and ranks.is_marked else own
            identity = own.identity._replace(
                env=own.identity.env | meeting.variables(number),
                basetemp=first.identity.basetemp,
                settings=settings,
                unspread=[],
                rank=Rank(number, ranks),
            )
            configurations.append(own._replace(identity=identity))
        return configurations

    def _can_collector_work(self, lane: int, name: int, *, has_ranks: bool) -> bool:
        """Say whether the collector itself can be this worker, having been no fork server."""
        collector = self.collector
        if not collector.is_free or self.starter.is_warming or self.cleared_up is not None:
            return False
        if any(process.ending for process in collector.processes):
            return False
        return lane == name == self._launcher.lane and has_ranks == bool(self.settings.ranks)

    async def start(
        self,
        lane: int,
        name: int,
        order: Sequence[str],
        test: Test | None,
        *,
        lazily: bool,
        is_spawned: bool,
    ) -> Started:
        """Start what `test` needs. `order` is that of its devices, if it is to have its own."""
        if self.cleared_up is not None and self.collected.end_hooks.may_undo_the_start:
            why = f"a hook {self.cleared_up} as a session ended, so each needs its own start"
            self.starter.tell(Unsafe((StartMethod.AFTER_COLLECTION,), why))
        ranks = test.ranks if test else None
        rerun = test.rerun if test else None
        lazily |= bool(rerun and rerun.imports_again)
        collector = self.collector
        needs = self._needs(name, order)
        size = ranks.size if ranks else 1
        self._record.workers_started += size
        is_ordinary = not (lazily or rerun or order or is_spawned)
        is_free = is_ordinary and self._can_collector_work(lane, name, has_ranks=bool(ranks))
        meeting = ranks and (self._meeting if is_free else self._new_meeting(size))
        if ranks and meeting:
            configurations = self._of_ranks(name, order, ranks, meeting)
        else:
            configurations = [self._configuration(name, order)]
        if is_free:
            collector.is_free = False
            for process, configuration in zip(collector.processes, configurations, strict=True):
                process.send(configuration.identity)
            return Started(
                collector.processes, Choice((StartMethod.SPAWN,), generation=-1), meeting
            )

        def job(method: StartMethod, rank: int) -> Job:
            method = StartMethod.AFTER_TORCH if lazily else method
            return self._job(configurations[rank], method, rerun, lazily=lazily)

        # Under the marker, a conftest is imported with no such variables, however workers start.
        lasting = meeting if self.settings.ranks else None
        each = [
            needs._replace(env={**needs.env, **(lasting.variables(n) if lasting else {})})
            for n in range(size)
        ]
        starter = self._starter_for(rerun, lazily=lazily)
        if is_spawned:
            starter = Starter(starter.site, {}, time_to_import(self.settings.timeout))
        group = await starter.start_group(job, each)
        for worker in group if ranks else ():
            worker.process.group = ()  # From here on they are ended only once they have been heard.
        return Started([worker.process for worker in group], group[0].choice, meeting)
