"""A lane's worker, from its start through its tests to its orderly end."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

import pytest

from torchrig._process import tasks
from torchrig._process.process import Process
from torchrig._pytest import wire
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.ending.farewell import Farewell
from torchrig._pytest.controller.gpus import Gpus
from torchrig._pytest.controller.machines import Local, OnCluster
from torchrig._pytest.controller.ranks.group import Group
from torchrig._pytest.controller.results import Results
from torchrig._pytest.controller.workers import Started
from torchrig._pytest.hooks import ControllerPart
from torchrig._pytest.messages import (
    Confirm,
    Finished,
    Import,
    News,
    Recall,
    Remark,
    Retire,
    Summary,
    Unwind,
    Warned,
)
from torchrig._pytest.settings import Settings
from torchrig._records.devices import Usage
from torchrig._records.status import StartMethod
from torchrig._schedule import starting
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.events import Address, Run, Sharing, Stop, Test
from torchrig._schedule.reservations import Holder

_FAR_AHEAD = 4
_LEAST_SECONDS_OF_A_TEST = 0.0003


@dataclass(kw_only=True)
class LaneContext:
    """What the lanes of a run, or of one round of reruns, have in common."""

    session: pytest.Session
    settings: Settings
    machines: Local | OnCluster
    results: Results
    dispatcher: Dispatcher
    gpus: Gpus
    parts: Sequence[ControllerPart]
    quick_ids: Container[str]
    """The tests that have passed before in a small part of the default limit."""
    worker_names: Mapping[int, int]
    """In a replay, the number in the id of the worker that each test failed in."""
    stops: list[Stop] = field(default_factory=list)
    workers: set[Process] = field(default_factory=set)
    running: dict[int, tuple[Attempt, float]] = field(default_factory=dict)
    """By lane: the attempt that is under way, and since when."""
    remembered: list[tuple[Address, dict[str, str]]] = field(default_factory=list)
    """The outcomes that a plugin goes by, and that each new worker must be told."""
    owed: int | None = None
    """After a test has ended the run, how many come before it."""

    def is_stopping(self) -> bool:
        """Say whether to start no more tests, and tell the dispatcher if a hook has asked that."""
        is_asked = self.session.shouldfail or self.session.shouldstop
        if is_asked and not self.results.are_reruns:
            self.dispatcher.is_stopping = True
        return self.dispatcher.is_stopping

    def pass_on(self, news: News) -> None:
        for part in self.parts:
            part.rig_hear(news.value)


class WorkerHandle:
    """One worker, or one group of ranks, which starts with its first attempt."""

    last: Attempt

    def __init__(
        self,
        context: LaneContext,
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
        self._context = context
        self._lane = lane
        self._repeats = repeats
        self._name = lane if name is None else name
        self._imports = imports
        self._is_spawned = is_spawned
        self._holder = Holder(lane, repeats)
        self._reservations = context.gpus.reservations
        self._order: list[str] = []
        self._sequence: list[int] = []
        self._history: list[Test] = []
        self._recalled = 0
        self._is_accounted_for = False
        """Its end has been heard, in the middle of an attempt."""
        self.remembering: list[str] = []
        self._farewell: Farewell | None = None
        self._has_finished = False
        self._started: Started | None = None
        self.after = ""
        self._unsaved = 0
        """How many tests it has begun since it last wrote out what features hold."""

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
            self._context.results.record.sequences.append(self._sequence)
        self._sequence.append(index)

    async def _start(self, test: Test | None) -> Started:
        if self._started is None:
            workers = self._context.machines.of(self._lane)
            if self._repeats:
                workers.starter.hurry_imports()
            self._order = self._reservations.order(self._lane)
            self._started = await workers.start(
                self._lane,
                self._name,
                self._order,
                test,
                lazily=bool(self._imports),
                is_spawned=self._is_spawned,
            )
            if self._imports:
                self._send(Import(self._imports))
            self._context.workers.update(self._processes)
        return self._started

    def _send(self, order: object) -> None:
        for process in self._processes:
            process.send(order)

    async def admit(self, test: Test, sharing: Sharing, *, repeats: bool) -> bool:
        """Wait for room for a test, and return False as soon as this worker must end for it."""
        reservations = self._reservations
        lane = self._lane
        need = self._context.gpus.need(test, sharing, self._context.settings.jobs)
        reservations.ask(Holder(lane, repeats), need, can_make_way=True)
        await tasks.until(lambda: reservations.granted(lane) or reservations.must_make_way(lane))
        return reservations.granted(lane) and self._order == reservations.order(lane)

    async def attempt(
        self, test: Test, orders: Sequence[Run | Confirm], *, alone: bool = False, ahead: int = 0
    ) -> Attempt:
        """Send `orders`, and follow `test`, whose own order may have gone early."""
        context = self._context
        is_new = self._started is None
        sharing = Sharing.ALONE if alone else Sharing.SHARES
        self._reservations.ask(
            self._holder, context.gpus.need(test, sharing, context.settings.jobs)
        )
        await tasks.until(lambda: self._reservations.granted(self._lane))
        started = await self._start(test)
        attempt = Attempt(
            test=test,
            config=context.session.config,
            worker_name=f"gw{self._lane}",
            start_method=started.choice.method,
            longest=0 if test.id in context.quick_ids else test.longest,
            history=self._history,
            position=len(self._history),
        )
        self.last = attempt
        self._history.append(test)
        if not (self._repeats or test.crashes):
            self._unsaved += 1
        if test.is_remembered and self._recalled < len(context.remembered):
            self._send(Recall(context.remembered[self._recalled :]))
            self._recalled = len(context.remembered)
        if ahead >= _FAR_AHEAD:  # Waking for each of its messages would cost more than its tests.
            self._processes[0].listen_after(ahead * _LEAST_SECONDS_OF_A_TEST)
        await self._follow(attempt, orders)
        attempt.had_company = self._reservations.had_company(self._lane)
        self._reservations.release(self._lane)
        if not (self._imports or self._is_spawned or test.rerun):
            self._tell_starter(attempt, started.choice, is_new=is_new)
        return attempt

    def _tell_starter(self, attempt: Attempt, choice: starting.Choice, *, is_new: bool) -> None:
        """Pass on what an attempt shows of the way that this worker was started."""
        starter = self._context.machines.of(self._lane).starter
        ending = attempt.ending
        if is_new and (ending is None or ending.cause != "lost-parent"):
            has_worked = attempt.phase is not None or ending is None
            starter.tell(starting.Started(has_worked, choice.generation))
        if attempt.missing is not None and choice.method is StartMethod.AFTER_TORCH:
            why = f"{attempt.test.placement.file} could not be collected without the other files"
            starter.tell(starting.Unsafe((choice.method,), why))

    async def run_unseen(self, tests: list[Test], upcoming: Test | None) -> Attempt:
        """Run tests in order until one kills the worker, and return the last attempt."""
        following = [each and each.address for each in (*tests[1:], upcoming)]
        for test, address in zip(tests, following, strict=True):
            order = Run(test.address, address, test.max_memory, unseen=True)
            attempt = await self.attempt(test, [order])
            if attempt.judge().done is None:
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
        context = self._context
        first, *others = self._processes
        for process in self._processes:
            for order in orders[:-1]:
                process.post(order)
            for order in orders[-1:]:
                process.send(order)
            if others:
                process.colleagues = self._processes
            attempt.start_timer(process)
        first.limit_memory(attempt.test.max_memory, others)
        context.running[self._lane] = (attempt, monotonic())
        if attempt.test.ranks is None:
            await attempt.follow(first)
            self._is_accounted_for = attempt.ending is not None
        else:
            self._is_accounted_for = await Group(self._processes, attempt).follow()
        del context.running[self._lane]
        self._take_what_was_said(attempt)

    def _take_what_was_said(self, attempt: Attempt) -> None:
        """Act on all that an attempt has told, beside its result."""
        context = self._context
        done = attempt.done
        for news in attempt.news:
            context.pass_on(news)
        if not self._repeats:
            if attempt.stop is not None:
                context.stops.append(attempt.stop)
            for remark in attempt.remarks:
                context.results.note(*remark)
            if attempt.finished is not None:
                self._take_finished(attempt.finished)
        if done is not None and done.usage is not None:
            self._take_usage(attempt.test, done.usage)
        if attempt.phase is not None:
            imported = [] if done is None else list(done.imported)
            self.after = f", after {attempt.test.id}"
            context.machines.of(self._lane).starter.note_imports(imported)
        if attempt.gave_up or (done is not None and not self._is_accounted_for):
            self._unsaved = 0

    def _take_usage(self, test: Test, usage: Usage) -> None:
        self._reservations.hear(self._holder, usage.uses)
        if usage.picks_devices and (note := self._context.gpus.stop_spreading(test)):
            self._context.results.note(note)

    def forget(self) -> None:
        """Stop counting it, since it has ended or its node has gone."""
        self._reservations.forget(self._holder)
        for part in self._context.parts:
            part.rig_worker_ended(self._unsaved)
        self._context.workers.difference_update(self._processes)
        if self._started is not None and self._started.meeting is not None:
            self._started.meeting.close()

    async def begin_to_retire(self) -> bool:
        """Have it end its session. Return True if that stops where a hook is about to clear up."""
        context = self._context
        await self._start(context.dispatcher.tests[0] if context.settings.ranks else None)
        living = [] if self._is_accounted_for else self._processes
        self._farewell = Farewell(living, context.results, context.settings.timeout)
        is_rerun = self._repeats or context.results.are_reruns
        for process in living:
            process.send(Retire(is_heard=not is_rerun, is_rerun=is_rerun))
        deed = await self._farewell.hear(holds_clearing=True)
        if deed is not None:
            context.machines.of(self._lane).cleared_up = deed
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
        results = self._context.results
        self._unsaved = 0
        self.remembering = finished.remembering
        self._has_finished = True
        if results.are_reruns:
            return
        if is_first_rank:
            self._context.machines.nodes.down(self._name, finished.workeroutput)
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
        """Act on what it said as it ended. A failure then is no test's, but still fails the run."""
        context = self._context
        for process, message in farewell.messages:
            match message:
                case Warned():
                    wire.report_warning(context.session.config, message)
                case Remark():
                    context.results.note(*message)
                case News():
                    context.pass_on(message)
                case Summary(text):
                    context.results.summaries.append(text)
                case Stop():
                    context.stops.append(message)
                    context.dispatcher.is_stopping = True
                case Finished():
                    self._take_finished(message, is_first_rank=process is self._processes[0])
        for trouble in farewell.troubles():
            context.results.note(f"A worker failed as it ended{self.after}: {trouble}", True)
        ending = self._processes[0].ending
        if ending is not None and not (self._has_finished or context.results.are_reruns):
            context.machines.nodes.lose(self._name, ending.headline("a test"))


async def rerun_in_lane(
    context: LaneContext,
    lane: int,
    tests: list[Test],
    *,
    name: int | None = None,
    imports: list[str] | None = None,
    is_spawned: bool = False,
) -> Attempt:
    """Run tests unseen in a fresh worker of a lane that is waiting, and return the last attempt."""
    worker = WorkerHandle(
        context, lane, repeats=True, name=name, imports=imports, is_spawned=is_spawned
    )
    attempt = await worker.run_unseen(tests, None)
    await worker.retire()
    return attempt
