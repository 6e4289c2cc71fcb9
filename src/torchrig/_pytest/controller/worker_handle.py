"""A lane's worker, from its start through its tests to its orderly end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

import pytest

from torchrig._process import tasks
from torchrig._process.fork.starter import Worker
from torchrig._process.process import Process
from torchrig._pytest import wire
from torchrig._pytest.compat import covering
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.machines import Local, OnCluster
from torchrig._pytest.controller.replay import Replay
from torchrig._pytest.messages import Confirm, Fatal, Finished, Retire, Unwind, Warned
from torchrig._pytest.options import DEFAULT_TIMEOUT, WATCHER, Settings
from torchrig._records.ending import Ending
from torchrig._records.status import StartMethod
from torchrig._schedule import starting
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.events import Address, Run, Stop, Test
from torchrig._schedule.resources import Reservations


@dataclass
class Shared:
    """What the lanes of a run have in common."""

    session: pytest.Session
    settings: Settings
    machines: Local | OnCluster
    replay: Replay
    dispatcher: Dispatcher
    reservations: Reservations
    stops: list[Stop] = field(default_factory=list)
    workers: set[Process] = field(default_factory=set)
    running: dict[int, tuple[Test, float]] = field(default_factory=dict)
    """By lane: the test that is under way, and since when."""

    def is_stopping(self) -> bool:
        """Also tell the dispatcher, since a reporting hook may stop the run."""
        self.dispatcher.is_stopping |= bool(self.session.shouldfail or self.session.shouldstop)
        return self.dispatcher.is_stopping


class WorkerHandle:
    """One worker, which starts with its first attempt."""

    last: Attempt

    def __init__(self, shared: Shared, lane: int, *, repeats: bool = False) -> None:
        """One that `repeats` other workers' tests reports nothing, and needs their imports."""
        self._shared, self._lane, self._repeats = shared, lane, repeats
        self._worker: Worker | None = None
        self._after = ""
        self._unsaved = 0
        """The tests whose coverage only this worker's memory holds."""

    async def start(self) -> Worker:
        if self._worker is None:
            workers = self._shared.machines.of(self._lane)
            if self._repeats:
                workers.starter.hurry_imports()
            self._worker = await workers.start(self._lane)
            self._shared.workers.add(self._worker.process)
        return self._worker

    async def attempt(
        self, test: Test, orders: Sequence[Run | Confirm], *, alone: bool = False
    ) -> Attempt:
        """Send `orders`, and follow `test`, whose own order may have gone early."""
        shared, is_new = self._shared, self._worker is None
        shared.reservations.ask(self._lane, test.gpus, alone=alone)
        await tasks.until(lambda: shared.reservations.granted(self._lane))
        choice, starter = (await self.start()).choice, shared.machines.of(self._lane).starter
        self.last = attempt = Attempt(test, shared.session.config, f"gw{self._lane}", choice.method)
        self._after = f", after {test.id}"
        self._unsaved += not (self._repeats or test.crashes)
        await self._follow(attempt, orders)
        if is_new and (attempt.ending is None or attempt.ending.cause != "lost-parent"):
            worked = attempt.phase is not None or attempt.ending is None
            starter.tell(starting.Started(worked, choice.generation))
        if attempt.missing is not None and choice.method is StartMethod.AFTER_TORCH:
            why = f"{test.placement.file} could not be collected without the other files"
            starter.tell(starting.Unsafe((choice.method,), why))
        shared.reservations.release(self._lane)
        return attempt

    async def tear_down(self, upcoming: Address | None) -> Attempt:
        rest = Attempt(self.last.test, self.last.config, self.last.worker_name, phase="teardown")
        await self._follow(rest, [Unwind(upcoming)])
        return rest

    async def _follow(self, attempt: Attempt, orders: Sequence[object]) -> None:
        shared, process = self._shared, (await self.start()).process
        for order in orders:
            process.send(order)
        process.limit_time(attempt.test.timeout)
        process.limit_memory(attempt.test.max_memory)
        shared.running[self._lane] = (attempt.test, monotonic())
        await attempt.follow(process)
        del shared.running[self._lane]
        imported = attempt.done.imported if attempt.done else []
        if attempt.phase is not None:
            shared.machines.of(self._lane).starter.note_imports(imported)
        if imported and (watcher := attempt.config.pluginmanager.get_plugin(WATCHER)):
            watcher.on_imported(imported)
        if attempt.done.has_saved_coverage if attempt.done else attempt.gave_up:
            self._unsaved = 0

    def forget(self) -> None:
        """It has ended, or its node has gone."""
        if covering.engine(self._shared.session.config):
            self._shared.replay.record.coverage_lost += self._unsaved
        self._shared.workers.discard(self._worker.process if self._worker else None)

    async def retire(self) -> None:
        if (process := (await self.start()).process).ending is None:
            process.send(Retire())
            seconds = max(self._shared.settings.timeout, DEFAULT_TIMEOUT / 10)
            process.limit_time(seconds, resumes=True)
            await (tasks.ended(process) if self._repeats else self._hear_last_words(process))
        self.forget()

    async def _hear_last_words(self, process: Process) -> None:
        """What goes wrong after the last test belongs to no test, but still fails the run."""
        shared, trouble = self._shared, None
        while not isinstance(message := await tasks.receive(process), Ending):
            if isinstance(message, Warned):
                wire.replay_warning(shared.session.config, message)
            elif isinstance(message, Fatal):
                trouble = message.traceback
            elif isinstance(message, Finished):
                self._unsaved = 0
                shared.machines.nodes.down(self._lane, message.workeroutput)
                if message.status:
                    trouble = f"pytest_sessionfinish set the exit status to {message.status}"
        if message.status != 0:
            trouble = message.in_full("its exit")
        if trouble is not None:
            shared.replay.note(f"A worker failed as it ended{self._after}: {trouble}")
            shared.session.testsfailed += 1
