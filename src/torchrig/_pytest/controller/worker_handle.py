"""A lane's worker, from its start through its tests to its orderly end."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from time import monotonic

import pytest

from torchrig._process import tasks
from torchrig._process.process import Process
from torchrig._pytest import wire
from torchrig._pytest.compat import covering
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.ending.farewell import Farewell
from torchrig._pytest.controller.gpus import Gpus
from torchrig._pytest.controller.machines import Local, OnCluster
from torchrig._pytest.controller.ranks.group import Group
from torchrig._pytest.controller.results import Results
from torchrig._pytest.controller.workers import Started
from torchrig._pytest.messages import (
    Confirm,
    Finished,
    Import,
    Recall,
    Remark,
    Retire,
    Summary,
    Unwind,
    Warned,
)
from torchrig._pytest.options import WATCHER, Settings
from torchrig._records.devices import Usage
from torchrig._records.inputs import Recorded
from torchrig._records.status import Draws, StartMethod
from torchrig._schedule import starting
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.events import Address, Run, Sharing, Stop, Test
from torchrig._schedule.reservations import Holder

_FAR_AHEAD = 4
_LEAST_SECONDS_OF_A_TEST = 0.0003


@dataclass
class Shared:
    """What the lanes of a run have in common."""

    session: pytest.Session
    settings: Settings
    machines: Local | OnCluster
    results: Results
    dispatcher: Dispatcher
    gpus: Gpus
    quick: Container[str]
    """The ids of the tests that have passed before in a small part of the default limit."""
    stops: list[Stop] = field(default_factory=list)
    workers: set[Process] = field(default_factory=set)
    running: dict[int, tuple[Attempt, float]] = field(default_factory=dict)
    """By lane: the attempt that is under way, and since when."""
    remembered: list[tuple[Address, dict[str, str]]] = field(default_factory=list)
    recorded: list[Recorded] = field(default_factory=list)
    owed: int | None = None
    """After a test has ended the run, how many come before it."""
    names: dict[int, int] = field(default_factory=dict)
    """In a replay, the number in the id of the worker that each test failed in."""

    def is_stopping(self) -> bool:
        """Also tell the dispatcher, since a reporting hook may stop the run."""
        is_asked = self.session.shouldfail or self.session.shouldstop
        self.dispatcher.is_stopping |= bool(is_asked) and not self.results.is_aside
        return self.dispatcher.is_stopping


class WorkerHandle:
    """One worker, or one group of ranks, which starts with its first attempt."""

    last: Attempt

    def __init__(
        self,
        shared: Shared,
        lane: int,
        *,
        repeats: bool = False,
        name: int | None = None,
        imports: list[str] | None = None,
        is_spawned: bool = False,
    ) -> None:
        """One that `repeats` other workers' tests reports nothing, and needs their imports.

        `name` is the number in its id, if not its lane's. Given `imports`, it loads no other file.
        One that `is_spawned` is a fresh interpreter, whatever the run's start method.
        """
        self._shared, self._lane, self._repeats = shared, lane, repeats
        self._name, self._imports = lane if name is None else name, imports
        self._is_spawned = is_spawned
        self._holder, self._reservations = Holder(lane, repeats), shared.gpus.reservations
        self._order: list[str] = []
        self._sequence: list[int] = []
        self._history: list[Test] = []
        self._has_drawn = False
        self._recalled = 0
        self._is_accounted_for = False
        """Its end has been heard, in the middle of an attempt."""
        self.remembering: list[str] = []
        self._farewell: Farewell | None = None
        self._has_finished = False
        self._started: Started | None = None
        self.after = ""
        self._unsaved = 0
        """The tests whose coverage only this worker's memory holds."""

    @property
    def _processes(self) -> list[Process]:
        return self._started.processes if self._started else []

    @property
    def is_alive(self) -> bool:
        return any(each.ending is None for each in self._processes)

    def release_if_dead(self) -> None:
        """Stop counting its memory on the devices, though it has yet to be retired."""
        if not self.is_alive:
            self._reservations.forget(self._holder)

    def has_run(self, index: int) -> None:
        if not self._sequence:
            self._shared.results.record.sequences.append(self._sequence)
        self._sequence.append(index)

    async def _start(self, test: Test | None) -> Started:
        if self._started is None:
            workers = self._shared.machines.of(self._lane)
            if self._repeats:
                workers.starter.hurry_imports()
            self._order, lazily = self._reservations.order(self._lane), bool(self._imports)
            where = self._lane, self._name, self._order
            self._started = await workers.start(
                *where, test, lazily=lazily, is_spawned=self._is_spawned
            )
            if self._imports:
                self._send(Import(self._imports))
            self._shared.workers.update(self._processes)
        return self._started

    def _send(self, order: object) -> None:
        for process in self._processes:
            process.send(order)

    async def admit(self, test: Test, sharing: Sharing, *, repeats: bool) -> bool:
        """Wait for room for a test, and return False as soon as this worker must end for it."""
        reservations, lane = self._reservations, self._lane
        need = self._shared.gpus.need(test, sharing, self._shared.settings.jobs)
        reservations.ask(Holder(lane, repeats), need, can_make_way=True)
        await tasks.until(lambda: reservations.granted(lane) or reservations.must_make_way(lane))
        return reservations.granted(lane) and self._order == reservations.order(lane)

    async def attempt(
        self, test: Test, orders: Sequence[Run | Confirm], *, alone: bool = False, ahead: int = 0
    ) -> Attempt:
        """Send `orders`, and follow `test`, whose own order may have gone early."""
        shared, is_new = self._shared, self._started is None
        sharing = Sharing.ALONE if alone else Sharing.SHARES
        need = shared.gpus.need(test, sharing, shared.settings.jobs)
        self._reservations.ask(self._holder, need)
        await tasks.until(lambda: self._reservations.granted(self._lane))
        choice, starter = (await self._start(test)).choice, shared.machines.of(self._lane).starter
        self.last = attempt = Attempt(test, shared.session.config, f"gw{self._lane}", choice.method)
        attempt.longest = 0 if test.id in shared.quick else test.longest
        attempt.history, attempt.position = self._history, len(self._history)
        attempt.follows_a_draw = self._has_drawn
        self._history.append(test)
        self._unsaved += not (self._repeats or test.crashes)
        if test.is_remembered and self._recalled < len(shared.remembered):
            self._send(Recall(shared.remembered[self._recalled :]))
            self._recalled = len(shared.remembered)
        if ahead >= _FAR_AHEAD:  # Waking for each of its messages would cost more than its tests.
            self._processes[0].listen_after(ahead * _LEAST_SECONDS_OF_A_TEST)
        await self._follow(attempt, orders)
        attempt.had_company = self._reservations.had_company(self._lane)
        self._reservations.release(self._lane)
        if self._imports or self._is_spawned or test.rerun:
            return attempt
        if is_new and (attempt.ending is None or attempt.ending.cause != "lost-parent"):
            worked = attempt.phase is not None or attempt.ending is None
            starter.tell(starting.Started(worked, choice.generation))
        if attempt.missing is not None and choice.method is StartMethod.AFTER_TORCH:
            why = f"{test.placement.file} could not be collected without the other files"
            starter.tell(starting.Unsafe((choice.method,), why))
        return attempt

    async def run_unseen(self, tests: list[Test], upcoming: Test | None) -> Attempt:
        """Run tests in order until one kills the worker, and return the last attempt."""
        following = [each and each.address for each in (*tests[1:], upcoming)]
        for test, address in zip(tests, following, strict=True):
            order = Run(test.address, address, test.max_memory, unseen=True)
            if not (attempt := await self.attempt(test, [order])).judge().done:
                break
        return attempt

    async def tear_down(self, upcoming: Address | None) -> Attempt:
        rest = Attempt(self.last.test, self.last.config, self.last.worker_name, phase="teardown")
        rest.longest = rest.test.longest
        if self._is_accounted_for:  # Its ranks were ended, and their fixtures with them.
            rest.done = self.last.done
        else:
            await self._follow(rest, [Unwind(upcoming)])
        return rest

    async def _follow(self, attempt: Attempt, orders: Sequence[object]) -> None:
        shared, (first, *others) = self._shared, self._processes
        for process in self._processes:
            for order in orders[:-1]:
                process.post(order)
            for order in orders[-1:]:
                process.send(order)
            if others:
                process.colleagues = self._processes
            attempt.start_timer(process)
        first.limit_memory(attempt.test.max_memory, others)
        shared.running[self._lane] = (attempt, monotonic())
        if attempt.test.ranks is None:
            await attempt.follow(first)
            self._is_accounted_for = attempt.ending is not None
        else:
            self._is_accounted_for = await Group(self._processes, attempt).follow()
        del shared.running[self._lane]
        if attempt.phase is not None:
            self.after = f", after {attempt.test.id}"
        if not self._repeats:
            shared.stops += filter(None, [attempt.stop])
            for remark in attempt.remarks:
                shared.results.note(*remark)
            if attempt.finished is not None:
                self._take_finished(attempt.finished)
        if attempt.done is not None and attempt.done.usage is not None:
            self._take_usage(attempt.test, attempt.done.usage)
        if attempt.done is not None:
            shared.recorded += attempt.done.recorded
            self._has_drawn |= attempt.done.draws is Draws.VARYING
        imported = attempt.done.imported if attempt.done else []
        if attempt.phase is not None:
            shared.machines.of(self._lane).starter.note_imports(imported)
        if imported and (watcher := attempt.config.pluginmanager.get_plugin(WATCHER)):
            watcher.on_imported(imported)
        if attempt.gave_up or (attempt.done is not None and not self._is_accounted_for):
            self._unsaved = 0

    def _take_usage(self, test: Test, usage: Usage) -> None:
        self._reservations.hear(self._holder, usage.uses)
        if usage.picks_devices and (note := self._shared.gpus.stop_spreading(test)):
            self._shared.results.note(note)

    def forget(self) -> None:
        """It has ended, or its node has gone."""
        self._reservations.forget(self._holder)
        if covering.is_measured(self._shared.session.config):
            self._shared.results.record.coverage_lost += self._unsaved
        self._shared.workers.difference_update(self._processes)
        if self._started is not None and self._started.meeting is not None:
            self._started.meeting.close()

    async def begin_to_retire(self) -> bool:
        """Have it end its session. Return True if that stops where a hook is about to clear up."""
        shared = self._shared
        await self._start(shared.dispatcher.tests[0] if shared.settings.ranks else None)
        living = [] if self._is_accounted_for else self._processes
        self._farewell = Farewell(living, shared.results, shared.settings.timeout)
        is_rerun = self._repeats or shared.results.is_aside
        for process in living:
            process.send(Retire(is_heard=not is_rerun, is_rerun=is_rerun))
        deed = await self._farewell.hear(holds_clearing=True)
        if deed is not None:
            shared.machines.of(self._lane).cleared_up = deed
        return deed is not None

    async def retire(self) -> None:
        if self._farewell is None:
            await self.begin_to_retire()
        assert self._farewell is not None
        await self._farewell.hear(holds_clearing=False)
        if not self._repeats:
            self._take_last_words(self._farewell)
        self.forget()

    def _take_finished(self, finished: Finished, *, is_first_rank: bool = True) -> None:
        results = self._shared.results
        self._unsaved, self.remembering = 0, finished.remembering
        self._has_finished = True
        self._shared.recorded += filter(None, [finished.recorded])
        if results.is_aside:
            return
        if is_first_rank:
            self._shared.machines.nodes.down(self._name, finished.workeroutput)
        for label in finished.partly_informed:
            results.note(
                f"pytest_sessionfinish in {label} ran in each worker with what its tests had left, "
                "and then in the controller without. It sees the whole run at once only under "
                "pytest --no-rig."
            )
        results.most_forgiven = max(results.most_forgiven, finished.forgiven)
        if finished.status:
            results.wanted_status = max(results.wanted_status, finished.status)
            results.note(
                f"A hook set the exit status to {finished.status} in a worker. If it is meant for "
                'the controller alone, have it return when hasattr(config, "workerinput").',
                is_fault=True,
            )

    def _take_last_words(self, farewell: Farewell) -> None:
        """What goes wrong after the last test belongs to no test, but still fails the run."""
        shared = self._shared
        for process, message in farewell.messages:
            match message:
                case Warned():
                    wire.report_warning(shared.session.config, message)
                case Remark():
                    shared.results.note(*message)
                case Summary(text):
                    shared.results.summaries.append(text)
                case Stop():
                    shared.stops.append(message)
                    shared.dispatcher.is_stopping = True
                case Finished():
                    self._take_finished(message, is_first_rank=process is self._processes[0])
        for trouble in farewell.troubles():
            shared.results.note(f"A worker failed as it ended{self.after}: {trouble}", True)
        ending = self._processes[0].ending
        if ending is not None and not (self._has_finished or shared.results.is_aside):
            shared.machines.nodes.lose(self._name, ending.headline("a test"))
