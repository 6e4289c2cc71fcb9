"""The controller's hold on where processes start, and on a warm one that forks on request."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torchrig._process import tasks
from torchrig._process.fork import preload
from torchrig._process.fork.preload import TorchImport
from torchrig._process.hub import Hub
from torchrig._process.process import Process
from torchrig._process.serving import Perform
from torchrig._records.ending import Ending

_TIME_TO_TRY = 5.0


@dataclass(frozen=True)
class Site:
    """Where fresh interpreters start, here or on a Ray node, and with what."""

    hub: Hub
    env: Mapping[str, str]
    cwd: Path | None = None
    path: list[str] | None = None
    python: str | None = None
    terminal: tuple[int, ...] = ()

    def spawn(self, role: str, env: Mapping[str, str] = {}, *, as_copy: bool = False) -> Process:
        """The process calls the first thing that it is sent."""
        where: Any = {name: vars(self)[name] for name in ("cwd", "path", "python", "terminal")}
        return self.hub.spawn(None, {**self.env, **env}, role=role, as_copy=as_copy, **where)


@dataclass
class ForkServer:
    """A process that is in `serve`, or on its way there."""

    hub: Hub
    process: Process
    is_checked: bool = False
    """It has been found fit to fork."""
    first_imports: list[str] = field(default_factory=list)
    import_env: Mapping[str, str] | None = None
    """The variables to import under, if not its own."""
    imported: set[str] = field(default_factory=set)

    @classmethod
    def spawn(
        cls, site: Site, importing: TorchImport | None, holding: Iterable[str] = ()
    ) -> "ForkServer":
        """Start one that imports the modules in `holding`, and torch if it is told how."""
        process = site.spawn("fork-server")
        process.send(partial(preload.be_warm, holding, importing))
        return cls(site.hub, process)

    async def perform(self, function: Callable[[], object], seconds: float) -> Any:
        """Return what a function returns there, or else the process's Ending."""
        self.process.send(Perform(function))
        return await tasks.answer(self.process, seconds)

    async def preload(self, names: list[str], seconds: float) -> str | Ending | None:
        """Import modules, and say what has made it unfit to fork, if anything has."""
        self.imported.update(names)
        function = partial(preload.preload, names, self.import_env)
        hazard: str | Ending | None = await self.perform(function, seconds)
        self.is_checked = hazard is None
        return hazard

    async def tried(self) -> "ForkServer | str":
        """Try in a throwaway fork what forking can break. Return this, or why it will not do."""
        fork = self.hub.fork(self.process, role="throwaway")
        fork.send(preload.try_as_fork)
        fork.limit_time(_TIME_TO_TRY)
        hazard = await tasks.receive(fork)
        if hazard is None:
            self.is_checked = True
            return self
        await tasks.ended(fork)
        return hazard.headline("a throwaway fork") if isinstance(hazard, Ending) else str(hazard)
