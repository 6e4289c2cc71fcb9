"""The lanes: each carries out the dispatcher's actions, and tells it what came of them."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from torchrig._process import debug_log, tasks
from torchrig._process.process import NodeLostError
from torchrig._pytest.controller import inquiry
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.machines import OnCluster
from torchrig._pytest.controller.repeater import Repeater
from torchrig._pytest.controller.results import Result
from torchrig._pytest.controller.worker_handle import Shared, WorkerHandle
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

    def __init__(self, number: int, shared: Shared) -> None:
        self._number, self._shared = number, shared
        self._worker = WorkerHandle(shared, number)
        self._repeater = Repeater(shared, number)
        self._open: Result | None = None
        """The accepted result, which stays open while shared fixtures may yet fail its teardown."""
        self._unclaimed: list[Attempt] = []
        """Shared fixtures that failed as a worker made way for a retry."""
        self._forgotten: list[str] = []
        self.finished = False

    async def run(self) -> None:
        event: events.Event = None
        while not self.finished:
            self._shared.is_stopping()
            action = self._shared.dispatcher.handle(self._number, event, monotonic())
            debug_log.note(f"gw{self._number}", "decision", event, "->", action)
            try:
                event = await self._act(action)
            except NodeLostError as error:
                event = events.NodeLost(str(error))

    def abandon(self) -> None:
        """Report the open result, unless a suspicion of a leak still hangs over it."""
        result, self._open = self._open, None
        if result is not None and result.is_published:
            result.close()

    async def _act(self, action: events.Action) -> events.Event:
        shared, dispatcher = self._shared, self._shared.dispatcher
        match action:
            case Step.ACCEPT:
                self._open = self._result
                self._open.add_final(self._attempt)
                self._worker.has_run(self._index)
                shared.gpus.sizes.learn(self._attempt.test, self._result.device_bytes)
                if (test := self._attempt.test).is_remembered:
                    phases = {str(each.when): str(each.outcome) for each in self._attempt.reports}
                    shared.remembered.append((test.address, phases))
                while self._unclaimed:
                    self._open.add_late_teardown(self._unclaimed.pop(0))
            case Step.CLOSE:
                self.abandon()
            case Step.TRY_WITHOUT_FORK:
                self._worker.release_if_dead()
                return await inquiry.is_the_forks_fault(shared, self._number, self._attempt)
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
                    shared.owed = max(shared.owed or 0, self._index)
            case Step.RECORD_FAULT if (ending := self._attempt.ending) is not None:
                where = f"{self._worker.after} and before {self._attempt.test.id}"
                shared.results.note(
                    f"A worker failed{where}: {ending.in_full('the gap between them')}", True
                )
            case Step.AWAIT_OTHERS:
                shared.gpus.reservations.park(self._number)
                await tasks.until(lambda: not dispatcher.testing)
            case Step.RETIRE:
                await self._repeater.retire()
                if await self._worker.begin_to_retire():
                    return True
                await self._retire()
            case Step.AWAIT_PAUSE:
                shared.gpus.reservations.park(self._number)
                await tasks.until(lambda: dispatcher.has_paused)
            case Step.LET_CLEAR_UP:
                await self._retire()
                shared.gpus.reservations.unpark(self._number)
            case Step.AWAIT_CLEARING:
                await tasks.until(lambda: not dispatcher.clearing)
            case Step.CONFIRM_LEAK:
                return await self._repeater.confirm(self._attempt, is_beside=self._worker.is_alive)
            case Step.PLACE:
                return await shared.machines.ready(self._number, lambda: dispatcher.is_over)
            case Step.IDLE:
                await tasks.until(lambda: dispatcher.queue.has_unclaimed or dispatcher.is_over)
            case Step.WIND_UP:
                shared.gpus.reservations.release(self._number)  # The run may have been stopped.
                if shared.machines.nodes.is_awaited(self._number):
                    await self._retire()  # As under xdist, where even an idle worker has a session.
            case Step.FINISH:
                self.finished = True
            case events.Begin(index):
                self._index, self._result = index, shared.results.begin(index)
            case events.Attempt(index, orders, alone, after, ahead):
                test = dispatcher.tests[index]
                self._note_forgetting()
                if index in dispatcher.earlier:
                    await self._run_earlier(index, after)
                self._attempt = await self._worker.attempt(test, orders, alone=alone, ahead=ahead)
                return self._attempt.judge()
            case events.Publish(leak):
                self._result.publish(leak)
            case events.TearDown(upcoming, served_others):
                facts = (rest := await self._worker.tear_down(upcoming)).judge()
                if self._open is not None:
                    self._open.add_late_teardown(rest)
                elif rest.failed and served_others:
                    self._unclaimed.append(rest)
                return facts
            case events.Wait(until):
                await tasks.until(shared.is_stopping, until)
            case events.Blame(index, earlier):
                blame = await inquiry.blame(shared, self._number, index, earlier)
                shared.results.record.tests[index].blame = blame
            case events.Move(why, condemned):
                self._move(why, condemned)
        return None

    async def _run_earlier(self, index: int, after: Sequence[int]) -> None:
        shared, tests = self._shared, self._shared.dispatcher.tests
        self._worker = WorkerHandle(shared, self._number, name=shared.names.get(index))
        if (
            after
            and (
                last := await self._worker.run_unseen([tests[each] for each in after], tests[index])
            ).ending
        ):
            shared.results.note(f"{last.test.id} ended its worker, before {tests[index].id}.", True)
            await self._retire()

    def _note_forgetting(self) -> None:
        while self._forgotten:
            self._shared.results.note(
                f"warning: a worker had to be replaced, and what {self._forgotten.pop()} had kept "
                "from its tests was lost to the later ones."
            )

    async def _retire(self) -> None:
        await self._worker.retire()
        self._forgotten = self._worker.remembering
        self._worker = WorkerHandle(self._shared, self._number)

    def _move(self, why: str, condemned: int | None) -> None:
        shared = self._shared
        self._worker.forget()
        self._repeater.forget()
        self._worker, self._open = WorkerHandle(shared, self._number), None
        shared.running.pop(self._number, None)
        shared.gpus.reservations.release(self._number)
        if condemned is not None:
            test = shared.dispatcher.tests[condemned]
            attempt = Attempt(test, shared.session.config, f"gw{self._number}")
            attempt.ending = Ending("exit", detail=f"its node was lost {MOST_LOSSES} times ({why})")
            attempt.judge()
            (result := shared.results.begin(condemned)).add_final(attempt)
            result.close()
        assert isinstance(shared.machines, OnCluster)
        shared.machines.move(self._number, why)


def run_lanes(shared: Shared, reporter: Any) -> None:
    count = 1 if shared.dispatcher.earlier else shared.settings.jobs
    lanes = [Lane(number, shared) for number in range(count)]
    try:
        slow_notices = _name_slow_tests(lanes, shared, reporter)
        tasks.run(shared.machines.hub, *(lane.run() for lane in lanes), slow_notices)
    except KeyboardInterrupt:
        _interrupt(lanes, shared)
        raise KeyboardInterrupt from None


async def _name_slow_tests(lanes: list[Lane], shared: Shared, reporter: Any) -> None:
    def finished() -> bool:
        return all(lane.finished for lane in lanes)

    due: dict[tuple[str, float], float] = {}
    while not finished():
        now = monotonic()
        running = {(each.test.id, since): each for each, since in shared.running.values()}
        due = {each: due.get(each, each[1] + SLOW_NOTICE_SECONDS) for each in running}
        for (test_id, since), when in due.items():
            if now >= when:
                due[test_id, since] = since + 2 * (when - since)
                if reporter is not None:
                    line = f"\ntorchrig: still running after {when - since:g} s: {test_id}"
                    if longest := running[test_id, since].longest:
                        line += f" (it may take {longest / 60:g} minutes, if it keeps working)"
                    reporter.write_line(line, yellow=True)
                    reporter.flush()
        await tasks.until(finished, min([now + SLOW_NOTICE_SECONDS, *due.values()]))


def _interrupt(lanes: list[Lane], shared: Shared) -> None:
    """Give fixtures a moment to clean up, as Ctrl-C does under plain pytest."""
    for lane in lanes:
        lane.abandon()
    for attempt, _ in shared.running.values():
        shared.results.note(f"Interrupted while running {attempt.test.id}")
    for worker in shared.workers:
        worker.interrupt()
        worker.send(Retire())
    latest = monotonic() + _TIME_TO_TEAR_DOWN
    while any(each.ending is None for each in shared.workers) and monotonic() < latest:
        shared.machines.hub.wait(latest)
