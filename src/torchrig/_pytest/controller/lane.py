"""A lane: it carries out the dispatcher's actions, and tells it what came of each."""

from time import monotonic

from torchrig._process import debug_log, tasks
from torchrig._process.process import NodeLostError
from torchrig._pytest.controller import inquiry
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.machines import OnCluster
from torchrig._pytest.controller.replay import Result
from torchrig._pytest.controller.worker_handle import Shared, WorkerHandle
from torchrig._records.ending import Ending
from torchrig._schedule import events
from torchrig._schedule.dispatcher import MOST_LOSSES
from torchrig._schedule.events import Step


class Lane:
    """One of the `-j` places where tests run, one after another."""

    _attempt: Attempt
    _result: Result

    def __init__(self, number: int, shared: Shared) -> None:
        self._number, self._shared = number, shared
        self._worker = WorkerHandle(shared, number)
        self._open: Result | None = None
        """The accepted result, which stays open while shared fixtures may yet fail its teardown."""
        self._unclaimed: list[Attempt] = []
        """Shared fixtures that failed as a worker made way for a retry."""
        self.finished = False

    async def run(self) -> None:
        event: events.Event = None
        while not self.finished:
            self._shared.is_stopping()
            action = self._shared.dispatcher.handle(self._number, event, monotonic())
            debug_log.note(f"gw{self._number}", "decision", event, "->", action)
            try:
                event = await (
                    self._step(action) if isinstance(action, Step) else self._act(action)
                )
            except NodeLostError as error:
                event = events.NodeLost(str(error))

    def abandon(self) -> None:
        """Report the open result, unless a suspicion of a leak still hangs over it."""
        result, self._open = self._open, None
        if result is not None and result.is_published:
            result.close()

    async def _step(self, step: Step) -> events.Event:
        shared, dispatcher = self._shared, self._shared.dispatcher
        match step:
            case Step.ACCEPT:
                self._open = self._result
                self._open.add_final(self._attempt)
                while self._unclaimed:
                    self._open.add_late_teardown(self._unclaimed.pop(0))
            case Step.CLOSE:
                self.abandon()
            case Step.RETRY:
                self._result.add_retried(self._attempt)
            case Step.RETIRE:
                await self._retire()
            case Step.CONFIRM_LEAK:
                return await inquiry.confirm_leak(shared, self._number, self._attempt)
            case Step.PLACE:
                return await shared.machines.ready(self._number, lambda: dispatcher.is_over)
            case Step.IDLE:
                await tasks.until(lambda: dispatcher.queue.has_unclaimed or dispatcher.is_over)
            case Step.WIND_UP if shared.machines.nodes.is_awaited(self._number):
                await self._retire()  # As under xdist, where even an idle worker has a session.
            case Step.FINISH:
                self.finished = True
        return None

    async def _act(self, action: events.Action) -> events.Event:
        shared, tests = self._shared, self._shared.dispatcher.tests
        match action:
            case events.Begin(index):
                self._result = shared.replay.begin(index)
            case events.Attempt(index, orders, alone):
                self._attempt = await self._worker.attempt(tests[index], orders, alone=alone)
                shared.stops += filter(None, [self._attempt.stop])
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
                shared.replay.add_blame(index, blame)
            case events.Move(why, condemned):
                self._move(why, condemned)
        return None

    async def _retire(self) -> None:
        await self._worker.retire()
        self._worker = WorkerHandle(self._shared, self._number)

    def _move(self, why: str, condemned: int | None) -> None:
        shared = self._shared
        self._worker.forget()
        self._worker, self._open = WorkerHandle(shared, self._number), None
        shared.running.pop(self._number, None)
        shared.reservations.release(self._number)
        if condemned is not None:
            test, detail = (
                shared.dispatcher.tests[condemned],
                f"its node was lost {MOST_LOSSES} times",
            )
            attempt = Attempt(test, shared.session.config, f"gw{self._number}")
            attempt.ending = Ending("exit", detail=f"{detail} ({why})")
            attempt.judge()
            (result := shared.replay.begin(condemned)).add_final(attempt)
            result.close()
        assert isinstance(shared.machines, OnCluster)
        shared.machines.move(self._number, why)
