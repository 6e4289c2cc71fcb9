"""The lanes: each carries out the dispatcher's actions, and tells it what came of them."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from torchrig._process import debug_log, tasks
from torchrig._process.process import NodeLostError
from torchrig._pytest.controller import inquiry
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.machines import OnCluster
from torchrig._pytest.controller.results import Result
from torchrig._pytest.controller.worker_handle import LaneContext, WorkerHandle
from torchrig._pytest.messages import Retire
from torchrig._records.ending import Ending
from torchrig._schedule import events
from torchrig._schedule.dispatcher import MOST_LOSSES
from torchrig._schedule.events import Step

SLOW_NOTICE_SECONDS = 60.0
_TIME_TO_TEAR_DOWN = 0.4


class Lane:
    """One of the `-j` places where tests run, one after another."""

    _attempt: Attempt
    _result: Result
    _index: int

    def __init__(self, number: int, context: LaneContext) -> None:
        self._number = number
        self._context = context
        self._worker = WorkerHandle(context, number)
        offered = [part.rig_in_lane(context, number) for part in context.parts]
        self._parts = [part for part in offered if part is not None]
        self._open: Result | None = None
        """The accepted result, which stays open while shared fixtures may yet fail its teardown."""
        self._unclaimed: list[Attempt] = []
        """Shared fixtures that failed as a worker made way for a retry."""
        self._forgotten: list[str] = []
        self.finished = False

    async def run(self) -> None:
        event: events.Event = None
        while not self.finished:
            self._context.is_stopping()
            action = self._context.dispatcher.handle(self._number, event, monotonic())
            debug_log.note(f"gw{self._number}", "decision", event, "->", action)
            try:
                event = await self._act(action)
            except NodeLostError as error:
                event = events.NodeLost(str(error))

    def abandon(self) -> None:
        """Report the open result, unless a suspicion still hangs over it."""
        result = self._open
        self._open = None
        if result is not None and result.is_published:
            result.close()

    def _accept(self) -> None:
        """Take the last attempt for the test's result."""
        context = self._context
        test = self._attempt.test
        self._open = self._result
        self._open.add_final(self._attempt)
        self._worker.has_run(self._index)
        context.gpus.sizes.learn(test, self._result.record.device_bytes)
        if test.is_remembered:
            phases = {str(each.when): str(each.outcome) for each in self._attempt.reports}
            context.remembered.append((test.address, phases))
        while self._unclaimed:
            self._open.add_late_teardown(self._unclaimed.pop(0))

    async def _confirm(self) -> events.Confirmed:
        for part in self._parts:
            confirmed = await part.rig_confirm(self._attempt, is_beside=self._worker.is_alive)
            if confirmed is not None:
                return confirmed
        raise AssertionError(f"no feature has settled a suspicion of {self._attempt.test.id}")

    async def _act(self, action: events.Action) -> events.Event:
        context = self._context
        dispatcher = context.dispatcher
        match action:
            case Step.ACCEPT:
                self._accept()
            case Step.CLOSE:
                self.abandon()
            case Step.TRY_WITHOUT_FORK:
                self._worker.release_if_dead()
                return await inquiry.is_the_forks_fault(context, self._number, self._attempt)
            case Step.RETRY:
                self._result.add_retried(self._attempt)
                self._worker.has_run(self._index)
            case Step.RUN_AGAIN_ALONE:
                self._result.add_crowded_out(self._attempt)
            case events.Admit(index, sharing, repeats):
                return await self._worker.admit(dispatcher.tests[index], sharing, repeats=repeats)
            case Step.CUT_SHORT:
                self._worker.has_run(self._index)
                self._result.add_final(self._attempt)
                self._result.close()
                if self._attempt.phase != "teardown":  # A shared fixture may have gone early.
                    context.owed = max(context.owed or 0, self._index)
            case Step.RECORD_FAULT if (ending := self._attempt.ending) is not None:
                where = f"{self._worker.after} and before {self._attempt.test.id}"
                context.results.note(
                    f"A worker failed{where}: {ending.in_full('the gap between them')}", True
                )
            case Step.AWAIT_OTHERS:
                context.gpus.reservations.park(self._number)
                await tasks.until(lambda: not dispatcher.testing)
            case Step.RETIRE:
                for part in self._parts:
                    await part.rig_retire()
                if await self._worker.begin_to_retire():
                    return True
                await self._retire()
            case Step.AWAIT_PAUSE:
                context.gpus.reservations.park(self._number)
                await tasks.until(lambda: dispatcher.has_paused)
            case Step.LET_CLEAR_UP:
                await self._retire()
                context.gpus.reservations.unpark(self._number)
            case Step.AWAIT_CLEARING:
                await tasks.until(lambda: not dispatcher.clearing)
            case Step.CONFIRM:
                return await self._confirm()
            case Step.PLACE:
                return await context.machines.ready(self._number, lambda: dispatcher.is_over)
            case Step.IDLE:
                await tasks.until(lambda: dispatcher.queue.has_unclaimed or dispatcher.is_over)
            case Step.WIND_UP:
                context.gpus.reservations.release(self._number)  # The run may have been stopped.
                if context.machines.nodes.is_awaited(self._number):
                    await self._retire()  # As under xdist, where even an idle worker has a session.
            case Step.FINISH:
                self.finished = True
            case events.Begin(index):
                self._index = index
                self._result = context.results.begin(index)
            case events.Attempt(index, orders, alone, after, ahead):
                test = dispatcher.tests[index]
                self._note_forgetting()
                if index in dispatcher.earlier:
                    await self._run_earlier(index, after)
                self._attempt = await self._worker.attempt(test, orders, alone=alone, ahead=ahead)
                return self._attempt.judge()
            case events.Publish(confirmed):
                for judge in context.parts:
                    judge.rig_judge(self._result, confirmed)
                self._result.publish()
            case events.TearDown(upcoming, served_others):
                rest = await self._worker.tear_down(upcoming)
                facts = rest.judge()
                if self._open is not None:
                    self._open.add_late_teardown(rest)
                elif rest.failed and served_others:
                    self._unclaimed.append(rest)
                return facts
            case events.Wait(until):
                await tasks.until(context.is_stopping, until)
            case events.Inquire(index, earlier):
                for part in self._parts:
                    await part.rig_inquire(index, earlier)
            case events.Move(why, condemned):
                self._move(why, condemned)
        return None

    async def _run_earlier(self, index: int, after: Sequence[int]) -> None:
        """In a replay, start a worker and run in it what had come before this test."""
        context = self._context
        tests = context.dispatcher.tests
        self._worker = WorkerHandle(context, self._number, name=context.worker_names.get(index))
        if not after:
            return
        last = await self._worker.run_unseen([tests[each] for each in after], tests[index])
        if last.ending is not None:
            fault = f"{last.test.id} ended its worker, before {tests[index].id}."
            context.results.note(fault, is_fault=True)
            await self._retire()

    def _note_forgetting(self) -> None:
        while self._forgotten:
            self._context.results.note(
                f"warning: a worker had to be replaced, and what {self._forgotten.pop()} had kept "
                "from its tests was lost to the later ones."
            )

    async def _retire(self) -> None:
        await self._worker.retire()
        self._forgotten = self._worker.remembering
        self._worker = WorkerHandle(self._context, self._number)

    def _move(self, why: str, condemned: int | None) -> None:
        context = self._context
        self._worker.forget()
        for part in self._parts:
            part.rig_forget()
        self._worker = WorkerHandle(context, self._number)
        self._open = None
        context.running.pop(self._number, None)
        context.gpus.reservations.release(self._number)
        if condemned is not None:
            test = context.dispatcher.tests[condemned]
            attempt = Attempt(test, context.session.config, f"gw{self._number}")
            attempt.ending = Ending("exit", detail=f"its node was lost {MOST_LOSSES} times ({why})")
            attempt.judge()
            result = context.results.begin(condemned)
            result.add_final(attempt)
            result.close()
        assert isinstance(context.machines, OnCluster)
        context.machines.move(self._number, why)


def run_lanes(context: LaneContext, reporter: Any) -> None:
    count = 1 if context.dispatcher.earlier else context.settings.jobs
    lanes = [Lane(number, context) for number in range(count)]
    try:
        slow_notices = _name_slow_tests(lanes, context, reporter)
        tasks.run(context.machines.hub, *(lane.run() for lane in lanes), slow_notices)
    except KeyboardInterrupt:
        _interrupt(lanes, context)
        raise KeyboardInterrupt from None


async def _name_slow_tests(lanes: list[Lane], context: LaneContext, reporter: Any) -> None:
    def finished() -> bool:
        return all(lane.finished for lane in lanes)

    due: dict[tuple[str, float], float] = {}
    while not finished():
        now = monotonic()
        running = {(each.test.id, since): each for each, since in context.running.values()}
        due = {each: due.get(each, each[1] + SLOW_NOTICE_SECONDS) for each in running}
        for (test_id, since), when in due.items():
            if now >= when:
                due[test_id, since] = since + 2 * (when - since)
                if reporter is not None:
                    line = f"\ntorchrig: still running after {when - since:g} s: {test_id}"
                    longest = running[test_id, since].longest
                    if longest:
                        line += f" (it may take {longest / 60:g} minutes, if it keeps working)"
                    reporter.write_line(line, yellow=True)
                    reporter.flush()
        await tasks.until(finished, min([now + SLOW_NOTICE_SECONDS, *due.values()]))


def _interrupt(lanes: list[Lane], context: LaneContext) -> None:
    """Give fixtures a moment to clean up, as Ctrl-C does under plain pytest."""
    for lane in lanes:
        lane.abandon()
    for attempt, _ in context.running.values():
        context.results.note(f"Interrupted while running {attempt.test.id}")
    for worker in context.workers:
        worker.interrupt()
        worker.send(Retire())
    latest = monotonic() + _TIME_TO_TEAR_DOWN
    while any(each.ending is None for each in context.workers) and monotonic() < latest:
        context.machines.hub.wait(latest)
