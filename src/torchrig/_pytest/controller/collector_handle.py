"""Following the collector, and starting another for each file that ends one."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pytest

from torchrig._process import tasks
from torchrig._process.fork.preload import TorchImport
from torchrig._process.process import (
    CannotStartError,
    Process,
    time_between_imports,
    time_to_import,
)
from torchrig._process.serving import StopServing
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.messages import Candidates, Collected, Collecting, News, Retire
from torchrig._pytest.settings import Settings
from torchrig._records.ending import Ending
from torchrig._records.shards import steady
from torchrig._records.units import some_of
from torchrig._schedule.events import Address, Stop, Test
from torchrig._schedule.starting import Patience


class Listener(NamedTuple):
    """Who hears from a collector while it works. By default, no one does."""

    hear: Callable[[object], object] = lambda news: None
    select: Callable[[list[Test], list[str]], set[Address]] | None = None
    """Chooses among the collected tests and files, if the controller is to run only some."""


def _refuse_differences(ranks: Sequence[Collected]) -> None:
    first, *others = (Counter(steady(test.id) for test in each.tests) for each in ranks)
    for rank, ids in enumerate(others, start=1):
        extras = {0: first - ids, rank: ids - first}
        said = [f"only rank {n} has {some_of(list(each))}" for n, each in extras.items() if each]
        if said:
            raise pytest.UsageError(
                f"ranks 0 and {rank} collected different tests: {'; '.join(said)}"
            )


class CollectorHandle:
    """The controller's hold on one machine's collector, and on those that came before it."""

    def __init__(
        self,
        launcher: Launcher,
        settings: Settings,
        listener: Listener,
        respawn: Callable[[], list[Process]],
        on_torch: Callable[[TorchImport], object],
    ) -> None:
        self._launcher = launcher
        self._settings = settings
        self._listener = listener
        self._respawn = respawn
        self._on_torch = on_torch
        self._startup = time_to_import(settings.timeout)
        self._earlier: list[Process] = []
        self.processes = [launcher.first_collector]
        """Under `--ranks`, one for each."""
        self.faults: dict[str, Ending] = {}
        self.is_free = False
        """It has collected, and is neither a fork server nor a worker."""

    @property
    def process(self) -> Process:
        return self.processes[0]

    def replace(self) -> None:
        """The old one lives on for any workers that it has."""
        self._earlier += self.processes
        self.processes = self._respawn()

    async def collect(self, patience: Patience) -> Collected:
        """No file is blamed for a kill from outside, or if an earlier collector got through it."""
        while isinstance(outcome := await self._follow(), tuple):
            culprit, ending = outcome
            was_killed = ending.cause == "lost-parent" or (ending.was_killed and not culprit)
            if not ((was_killed or self._earlier) and patience.outlasts(ending)):
                if not culprit or culprit in self.faults:
                    raise CannotStartError(ending.in_full("collection, outside any file"), ending)
                self.faults[culprit] = ending
                self._launcher.launch.broken[culprit] = ending.in_full("collection")
            self.processes = self._respawn()
        self.is_free = self.process.ending is None
        return outcome

    async def _follow(self) -> Collected | tuple[str | None, Ending]:
        settings = self._settings
        processes = self.processes
        files: dict[Process, str | None] = {}
        accounts: dict[Process, Collected] = {}
        for process in processes:
            process.limit_time(self._startup, resumes=True, longest=settings.longest)
        while pending := [each for each in processes if each not in accounts]:
            process, message = await tasks.receive_any(pending)
            match message:
                case Collecting(file):
                    files[process] = file
                    seconds = time_between_imports(settings.timeout) if file else self._startup
                    resumes = bool(self._earlier or not file)
                    process.limit_time(seconds, resumes=resumes, longest=settings.longest)
                    process.limit_memory(settings.max_memory if file else 0)
                case Candidates(tests, imported) if self._listener.select is not None:
                    process.send(self._listener.select(tests, imported))
                case News(value):
                    self._listener.hear(value)
                case TorchImport() if process is self.process:
                    self._on_torch(message)
                case pytest.UsageError() | Stop():
                    await self._end([each for each in processes if each is not process])
                    process.limit_time(self._startup, resumes=True)
                    await tasks.ended(process)  # Its plugins have cleaning up to do.
                    if isinstance(message, Stop):
                        pytest.exit(message.reason, message.status)
                    raise message
                case Collected():
                    process.lift_limits()
                    accounts[process] = message
                    if processes[1:] and message.reports.failed_ids:
                        await self._end(processes)  # The others may be waiting for it in an import.
                        return message
                case Ending():
                    await self._end(processes)
                    return files.get(process), message
        if processes[1:]:
            _refuse_differences([accounts[each] for each in processes])
        return accounts[self.process]

    async def _end(self, processes: Sequence[Process]) -> None:
        for process in processes:
            process.end()
            await tasks.ended(process)

    async def finish(self) -> Iterator[str]:
        """Let them end their sessions, in which plugins save what they hold. Say what failed."""
        alive = [each for each in (*self._earlier, *self.processes) if each.ending is None]
        for process in alive:
            if process not in self.processes or not self.is_free:
                process.send(StopServing())
            process.send(Retire())
            process.limit_time(self._startup, resumes=True)
        endings = [await tasks.ended(process) for process in alive]
        return (each.in_full("the collector's session end") for each in endings if each.status != 0)
