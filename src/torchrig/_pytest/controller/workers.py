"""Where workers come from: the lead's collection, the choice of rung, and the templates."""

import itertools
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from torchrig._probes import devices
from torchrig._process import tasks
from torchrig._process.fork.preload import preload
from torchrig._process.process import TIME_TO_IMPORT, Process
from torchrig._process.serving import Perform, StopServing
from torchrig._pytest.compat import xdist
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.messages import (
    Collected,
    Collecting,
    Configure,
    Identity,
    ImportingTorch,
    Misused,
    Prepare,
    Ready,
    Retire,
    Serve,
    Stop,
    Work,
)
from torchrig._pytest.options import Settings
from torchrig._records.ending import Ending
from torchrig._records.run import Rung, RunRecord
from torchrig._report import evidence
from torchrig._report.terminal.summary import RUNGS
from torchrig._schedule.patience import Patience, was_killed
from torchrig._schedule.resources import rotated

_FALSE_STARTS_OF_A_SICK_TEMPLATE = 2
_MOST_SICK_TEMPLATES = 3


class CannotStartError(Exception):
    """A process of torchrig's own failed, through no test's or file's fault."""


class Source:
    """It serves every lane on one machine. Its launcher's lane may get the lead as its worker."""

    def __init__(
        self, launcher: Launcher, settings: Settings, record: RunRecord, visible: list[str]
    ) -> None:
        self._launcher = launcher
        self._hub = launcher.hub
        self._home = launcher.lane
        self._settings = settings
        self._record = record
        self._rung: Rung | None = None
        self._serials = itertools.count()
        self._devices = visible
        self.faults: dict[str, Ending] = {}
        self._template: Process | None = None
        self._early_template: Process | None = None
        self._old_leads: list[Process] = []
        self._importing: ImportingTorch | None = None
        self._busy = False
        self._false_starts = self._sick_templates = self._progress = 0
        self._imports: Counter[str] = Counter()
        self._preloaded: set[str] = set()
        self._preloads = True
        self._distrusted = False
        self._lead_is_free = False
        self._lead = launcher.first_lead
        self._prepare(self._lead, self._home)

    def _device_env(self, lane: int) -> dict[str, str]:
        return devices.current.environment(rotated(self._devices, lane)) if self._devices else {}

    def _prepare(self, process: Process, lane: int) -> None:
        count = {"PYTEST_XDIST_WORKER_COUNT": str(self._settings.jobs)}
        env = self._device_env(lane)
        if process is self._lead and env:  # Its conftests have yet to choose the devices.
            env = devices.current.environment([])
        process.send(Prepare(self._settings, count | env))

    def configure(self, env: dict[str, str], nodes: xdist.Nodes, basetemp: Path | None) -> None:
        """Let the lead go on, now that the controller's own hooks have run and added `env`."""
        self._added_env, self._nodes, self._basetemp = env, nodes, basetemp
        self._hub.keep_floods_in = basetemp and basetemp / "torchrig-output"
        self._configure(self._lead, self._home, self._identity(self._home))

    def _identity(self, lane: int) -> Identity:
        folder: Path | None = self._basetemp and self._basetemp / f"gw{lane}-{next(self._serials)}"
        env = self._nodes.environment(lane) | self._device_env(lane)
        return Identity(self._nodes.workerinput(lane), env, folder, self._hub.keep_floods_in)

    def _configure(self, process: Process, lane: int, identity: Identity) -> None:
        # Not the devices again: a conftest may have chosen its own since the process began.
        env = self._added_env | self._nodes.environment(lane)
        process.send(Configure(identity, env, self._nodes.varying()))

    async def collect(self) -> Collected:
        """Wait for the lead. Each collector that ends it is failed, and another lead goes on."""
        patience = Patience(lambda: self._progress)
        while isinstance(outcome := await self._follow_lead(), tuple):
            culprit, ending = outcome
            is_blameless = ending.cause == "lost-parent" or self._old_leads  # It has worked before.
            if (is_blameless or (not culprit and was_killed(ending))) and patience.outlasts(ending):
                pass
            elif not culprit or culprit in self.faults:
                raise CannotStartError(evidence.in_full(ending, "collection, outside any file"))
            else:
                self.faults[culprit] = ending
                self._launcher.broken[culprit] = evidence.in_full(ending, "collection")
            self._restart_lead()
        self._collected = outcome
        self._devices = outcome.devices
        self._lead_is_free = True
        return outcome

    def _restart_lead(self) -> None:
        self._lead = self._launcher.spawn_pytest("lead", lane=self._home)
        self._prepare(self._lead, self._home)
        self._configure(self._lead, self._home, self._identity(self._home))

    async def _follow_lead(self) -> Collected | tuple[str | None, Ending]:
        lead, settings = self._lead, self._settings
        collector: str | None = None
        self._limit_startup(lead)
        while True:
            match message := await tasks.receive(lead):
                case Collecting(collector):
                    if collector:
                        lead.limit_time(settings.timeout, resumes=bool(self._old_leads))
                    else:
                        self._limit_startup(lead)
                    lead.limit_memory(settings.max_memory if collector else 0)
                case ImportingTorch():
                    self._importing = message
                    if self._devices and self._may_fork and self._early_template is None:
                        self._early_template = self._spawn_torch_template()  # Likely needed.
                case Misused(lines):
                    await self._let_end(lead)
                    raise pytest.UsageError(*lines)
                case Stop(_, reason, status):
                    await self._let_end(lead)
                    pytest.exit(reason, status)
                case Collected():
                    lead.lift_limits()
                    return message
                case Ending():
                    return collector, message

    async def _let_end(self, lead: Process) -> None:
        """Its plugins have cleaning up to do."""
        self._limit_startup(lead)
        await tasks.ended(lead)

    def _limit_startup(self, process: Process) -> None:
        timeout = self._settings.timeout
        process.limit_time(timeout and max(timeout, TIME_TO_IMPORT), resumes=True)

    @property
    def _may_fork(self) -> bool:
        return self._hub.can_fork and self._settings.start != "spawn"

    async def choose_rung(self) -> None:
        collected = self._collected
        if not self._may_fork:
            asked = self._settings.start == "spawn"
            self._set_rung("spawn", "as asked" if asked else "this system cannot fork safely")
        elif collected.hazard is not None:
            spawn = collected.needs_spawn and self._settings.start == "auto"
            self._set_rung("spawn" if spawn else "torch-template", collected.hazard)
        elif (hazard := await self._make_lead_a_template()) is not None:
            self._set_rung("torch-template", hazard)
        else:
            self._set_rung("collected-template", "a trial fork was healthy")
        if self._rung != "torch-template" and self._early_template is not None:
            self._early_template.end()
            self._early_template = None

    def _set_rung(self, rung: Rung, reason: str) -> None:
        if self._rung is not None:
            self._record.notes.append(f"Later workers had to {RUNGS[rung]}: {reason}.")
            self._template = None
        self._rung = self._record.start = rung
        self._record.start_reason = reason

    async def _make_lead_a_template(self) -> str | None:
        self._lead.send(Serve())
        verdict = await tasks.trial_fork(self._hub, self._lead)
        if verdict is None:
            self._template, self._lead_is_free = self._lead, False
        else:
            self._lead.send(StopServing())
        return evidence.of_trial_fork(verdict)

    def _spawn_torch_template(self) -> Process:
        return self._launcher.spawn_torch_template(self._importing)

    def note_progress(self, imported: list[str]) -> None:
        self._imports.update(imported)
        self._progress += 1

    def note_start(self, *, worked: bool) -> None:
        """Forks inherit whatever ails their template, so give up one whose forks keep dying."""
        if worked:
            self._false_starts = self._sick_templates = 0
            return
        self._false_starts += 1
        is_sick = self._false_starts >= _FALSE_STARTS_OF_A_SICK_TEMPLATE
        if is_sick and self._template is not None and not self._busy:
            self._template, self._false_starts = None, 0
            self._sick_templates += 1
            if self._sick_templates == _MOST_SICK_TEMPLATES:
                self._set_rung("spawn", "forks kept dying before their first test")

    def distrust_torch_template(self, why: str) -> bool:
        """Fall back on spawning, and say whether some workers came from such a template."""
        if self._rung == "torch-template":
            self._set_rung("spawn", why)
            self._distrusted = True
        return self._distrusted

    async def worker(self, lane: int, *, eager: bool = False) -> Process:
        """Start a worker; if `eager`, one that has all the imports that others have needed."""
        if eager:
            self._imports.update(dict.fromkeys(self._imports, 3))
        self._record.workers_started += 1
        identity = self._identity(lane)
        is_free = self._lead_is_free and self._lead.ending is None and not self._busy
        if lane == self._home and is_free:
            self._lead_is_free = False
            process = self._lead
        else:
            process = await self._start_worker(lane, identity)
        process.send(Work(identity))
        return process

    async def _start_worker(self, lane: int, identity: Identity) -> Process:
        patience = Patience(lambda: self._progress)
        while True:
            template = await self._ready_template()
            if template is None:
                process = self._launcher.spawn_pytest("worker", lane)
            elif self._rung == "collected-template":
                return self._hub.fork(template)
            else:
                process = self._launcher.fork_pytest(template, lane)
            self._prepare(process, lane)
            self._configure(process, lane, identity)
            self._limit_startup(process)
            if isinstance(answer := await tasks.receive(process), Ready):
                process.lift_limits()
                return process
            if template is None:
                if not patience.outlasts(answer):
                    raise CannotStartError(evidence.in_full(answer, "a worker's start-up"))
            elif not was_killed(answer):
                self.distrust_torch_template("the suite would not load with torch already imported")
            elif not patience.outlasts(answer):
                self.distrust_torch_template("forks kept being killed")

    async def _ready_template(self) -> Process | None:
        await tasks.until(lambda: not self._busy)
        self._busy = True
        try:
            for _ in range(4):
                if self._rung == "spawn":
                    return None
                if self._template is None or self._template.ending is not None:
                    await self._replace_template()
                elif await self._preload(self._wanted_imports()):
                    return self._template
            if self._template is None or self._template.ending is not None:
                self._set_rung("spawn", "their template kept dying")
            return self._template
        finally:
            self._busy = False

    async def _replace_template(self) -> None:
        self._preloaded.clear()
        if self._rung == "collected-template":
            self._old_leads.append(self._lead)
            self._restart_lead()
            await self.collect()
            if hazard := self._collected.hazard or await self._make_lead_a_template():
                self._set_rung("torch-template", hazard)
            return
        self._template = self._early_template or self._spawn_torch_template()
        self._early_template = None
        await self._preload(self._collected.modules, always=True)

    def _wanted_imports(self) -> list[str]:
        """Wait for a pattern: each module makes every later fork a little slower."""
        enough = 2 if self._record.workers_started < 20 else 3
        wanted = [name for name, count in self._imports.items() if count >= enough]
        for name in wanted:
            del self._imports[name]
        return [name for name in wanted if name not in self._preloaded]

    async def _preload(self, names: list[str], *, always: bool = False) -> bool:
        """Have the template import modules, and say whether it is still fit to fork."""
        template = self._template
        assert template is not None
        names = names if self._preloads else []
        if not names and not always:
            return True
        self._preloaded.update(names)
        env = self._collected.env if self._rung == "torch-template" else None
        template.send(Perform(partial(preload, names, env)))
        self._limit_startup(template)
        hazard = await tasks.receive(template)
        template.lift_limits()
        if hazard is None:
            return True
        if not names and isinstance(hazard, str):
            self._set_rung("spawn", f"{hazard} by importing torch")
        # It lives on for the workers that it has, and the next template imports less.
        self._preloads, self._template = False, None
        return False

    async def finish(self) -> None:
        """Let the leads end their sessions, in which plugins save what they hold."""
        leads = [lead for lead in (*self._old_leads, self._lead) if lead.ending is None]
        for lead in leads:
            if lead is not self._lead or not self._lead_is_free:
                lead.send(StopServing())
            lead.send(Retire())
            self._limit_startup(lead)
        for lead in leads:
            ending = await tasks.ended(lead)
            if ending.status != 0:
                self._record.notes.append(evidence.in_full(ending, "the template's session end"))
