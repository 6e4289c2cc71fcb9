"""Following the collector, and starting another for each file that ends one."""

from collections.abc import Callable, Iterator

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
from torchrig._pytest.messages import Collected, Collecting, Retire
from torchrig._pytest.options import Settings
from torchrig._records.ending import Ending
from torchrig._schedule.events import Stop
from torchrig._schedule.starting import Patience


class CollectorHandle:
    """The controller's hold on one machine's collector, and on those that came before it."""

    def __init__(
        self,
        launcher: Launcher,
        settings: Settings,
        respawn: Callable[[], Process],
        on_torch: Callable[[TorchImport], object],
    ) -> None:
        self._launcher, self._settings = launcher, settings
        self._respawn, self._on_torch = respawn, on_torch
        self._startup = time_to_import(settings.timeout)
        self._earlier: list[Process] = []
        self.process = launcher.first_collector
        self.faults: dict[str, Ending] = {}
        self.is_free = False
        """It has collected, and is neither a fork server nor a worker."""

    def replace(self) -> None:
        """The old one lives on for any workers that it has."""
        self._earlier.append(self.process)
        self.process = self._respawn()

    async def collect(self, patience: Patience) -> Collected:
        """No file is blamed for a kill from outside, or if an earlier collector got through it."""
        while isinstance(outcome := await self._follow(), tuple):
            culprit, ending = outcome
            was_killed = ending.cause == "lost-parent" or (ending.was_killed and not culprit)
            if not ((was_killed or self._earlier) and patience.outlasts(ending)):
                if not culprit or culprit in self.faults:
                    raise CannotStartError(ending.in_full("collection, outside any file"))
                self.faults[culprit] = ending
                self._launcher.launch.broken[culprit] = ending.in_full("collection")
            self.process = self._respawn()
        self.is_free = True
        return outcome

    async def _follow(self) -> Collected | tuple[str | None, Ending]:
        process, settings = self.process, self._settings
        file: str | None = None
        process.limit_time(self._startup, resumes=True)
        while True:
            match message := await tasks.receive(process):
                case Collecting(file):
                    seconds = time_between_imports(settings.timeout) if file else self._startup
                    process.limit_time(seconds, resumes=bool(self._earlier or not file))
                    process.limit_memory(settings.max_memory if file else 0)
                case TorchImport():
                    self._on_torch(message)
                case pytest.UsageError() | Stop():
                    process.limit_time(self._startup, resumes=True)
                    await tasks.ended(process)  # Its plugins have cleaning up to do.
                    if isinstance(message, Stop):
                        pytest.exit(message.reason, message.status)
                    raise message
                case Collected():
                    process.lift_limits()
                    return message
                case Ending():
                    return file, message

    async def finish(self) -> Iterator[str]:
        """Let them end their sessions, in which plugins save what they hold. Say what failed."""
        alive = [each for each in (*self._earlier, self.process) if each.ending is None]
        for process in alive:
            if process is not self.process or not self.is_free:
                process.send(StopServing())
            process.send(Retire())
            process.limit_time(self._startup, resumes=True)
        endings = [await tasks.ended(process) for process in alive]
        return (each.in_full("the collector's session end") for each in endings if each.status != 0)
