"""A seat: one worker at a time, from its start through its tests to its orderly end."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import pytest

from torchrig._process import tasks
from torchrig._process.process import Process
from torchrig._pytest import wire
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.launcher import WATCHER
from torchrig._pytest.controller.machines import Sources
from torchrig._pytest.controller.replay import Replay
from torchrig._pytest.messages import (
    Confirm,
    Fatal,
    Finished,
    Retire,
    Run,
    Stop,
    Test,
    Unwind,
    Warned,
)
from torchrig._pytest.options import DEFAULT_TIMEOUT, Settings
from torchrig._records.ending import Ending
from torchrig._report import evidence
from torchrig._schedule.queue import Queue
from torchrig._schedule.resources import Reservations


@dataclass
class Shared:
    """What the lanes of a run have in common."""

    session: pytest.Session
    settings: Settings
    tests: list[Test]
    sources: Sources
    replay: Replay
    queue: Queue
    reservations: Reservations
    sends_early: bool
    """Whether a worker may start a test before its last one has been reported."""
    stops: list[Stop] = field(default_factory=list)
    workers: set[Process] = field(default_factory=set)
    running: dict[int, tuple[Test, float]] = field(default_factory=dict)
    """By lane: the test that is under way, and since when."""
    busy: set[int] = field(default_factory=set)
    """The lanes that hold tests, and would give them back if their node were lost."""
    losses: Counter[int] = field(default_factory=Counter)
    """By test: how often its node has been lost under it."""

    @property
    def stopping(self) -> bool:
        return bool(self.stops or self.session.shouldfail or self.session.shouldstop)


class Seat:
    def __init__(
        self,
        shared: Shared,
        lane: int,
        *,
        on_late_teardown: Callable[[Attempt], None] | None = None,
        follows_others: bool = False,
    ) -> None:
        """A seat that `follows_others` repeats their tests, and will need what they imported."""
        self._shared = shared
        self._lane = lane
        self._on_late_teardown = on_late_teardown
        self._follows_others = follows_others
        self._worker: Process | None = None
        self._kept_for: Test | None = None
        self.is_under_way = False
        """The worker has gone on to the order that was sent early."""
        self._unsaved = 0
        """The tests whose coverage only the present worker's memory holds."""
        self.last: Attempt | None = None
        """The latest attempt of the present worker."""

    async def occupy(self) -> Process:
        if self._worker is None:
            source = self._shared.sources.of(self._lane)
            self._worker = await source.worker(self._lane, eager=self._follows_others)
            self._shared.workers.add(self._worker)
        return self._worker

    async def attempt(
        self,
        test: Test,
        order: Run | Confirm,
        *,
        kept_for: Test | None,
        alone: bool = False,
        then: Run | None = None,
    ) -> Attempt:
        """Carry out an order, after which the worker keeps the wide fixtures of `kept_for`.

        `then` is sent at once, so that the worker need not wait for it.
        """
        shared = self._shared
        shared.reservations.ask(self._lane, test.gpus, alone=alone)
        await tasks.until(lambda: shared.reservations.granted(self._lane))
        is_new = self._worker is None
        worker = await self.occupy()
        self._kept_for = kept_for
        self.last = attempt = Attempt(test, shared.session.config, f"gw{self._lane}")
        for each in (None if self.is_under_way else order, then):
            if each is not None:
                worker.send(each)
        await self._follow(attempt, order)
        if is_new and (attempt.ending is None or attempt.ending.cause != "lost-parent"):
            worked = attempt.phase is not None or attempt.ending is None
            shared.sources.of(self._lane).note_start(worked=worked)
        self.is_under_way = bool(then and attempt.done and attempt.done.takes_early)
        shared.reservations.release(self._lane)
        return attempt

    async def _follow(self, attempt: Attempt, order: Run | Confirm | Unwind) -> None:
        worker, shared = self._worker, self._shared
        assert worker is not None
        worker.limit_time(attempt.test.timeout)
        worker.limit_memory(attempt.test.max_memory)
        shared.running[self._lane] = (attempt.test, monotonic())
        await attempt.follow(worker)
        del shared.running[self._lane]
        imported = attempt.done.imported if attempt.done else []
        if attempt.phase is not None:
            shared.sources.of(self._lane).note_progress(imported)
        if imported and (watcher := attempt.config.pluginmanager.get_plugin(WATCHER)):
            watcher.on_imported(imported)
        if not self._follows_others:
            self._unsaved += isinstance(order, Run) and not attempt.test.crashes
            if attempt.done.has_saved_coverage if attempt.done else attempt.gave_up:
                self._unsaved = 0
            elif attempt.ending is not None:
                self._lose_coverage()

    def _lose_coverage(self) -> None:
        self._shared.replay.note_lost_coverage(self._unsaved)
        self._unsaved = 0

    def vacate(self) -> None:
        """Forget a worker whose node has gone."""
        self._lose_coverage()
        self._shared.running.pop(self._lane, None)
        self._shared.reservations.release(self._lane)
        self._shared.workers.discard(self._worker)
        self._worker = self.last = self._kept_for = None

    async def unwind(self, upcoming: Test | None) -> bool:
        """Tear down what `upcoming` does not share, and say whether the worker is still fit."""
        last, kept_for = self.last, self._kept_for
        if last is None or last.done is None:
            return False
        if kept_for is None or (
            upcoming is not None and upcoming.placement.scope == kept_for.placement.scope
        ):
            return True
        self._kept_for = upcoming
        rest = Attempt(last.test, last.config, last.worker_name, phase="teardown")
        assert self._worker is not None
        self._worker.send(order := Unwind(None if upcoming is None else upcoming.address))
        await self._follow(rest, order)
        rest.judge()
        if self._on_late_teardown is not None:
            self._on_late_teardown(rest)
        return rest.done is not None and not rest.done.stale and not rest.done.pollution

    async def retire(self) -> None:
        worker = self._worker
        if worker is None:
            return
        if worker.ending is None:
            await self.unwind(None)
        if worker.ending is None:
            worker.send(Retire())
            worker.limit_time(
                max(self._shared.settings.timeout, DEFAULT_TIMEOUT / 10), resumes=True
            )
            if self._follows_others:
                await tasks.ended(worker)
            else:
                await self._hear_last_words(worker)
        self._shared.workers.discard(worker)
        self._worker = self.last = self._kept_for = None

    async def _hear_last_words(self, worker: Process) -> None:
        """What goes wrong after the last test belongs to no test, but still fails the run."""
        shared, trouble = self._shared, None
        while not isinstance(message := await tasks.receive(worker), Ending):
            if isinstance(message, Warned):
                wire.replay_warning(shared.session.config, message)
            elif isinstance(message, Fatal):
                trouble = message.traceback
            elif isinstance(message, Finished):
                self._unsaved = 0
                shared.sources.nodes.down(self._lane, message.workeroutput)
                if message.status:
                    trouble = f"pytest_sessionfinish set the exit status to {message.status}"
        self._lose_coverage()
        if message.status != 0:
            trouble = evidence.in_full(message, "its exit")
        if trouble is not None:
            after = "" if self.last is None else f", after {self.last.test.id}"
            shared.replay.note(f"A worker failed as it ended{after}: {trouble}")
            shared.session.testsfailed += 1
