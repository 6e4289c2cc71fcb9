"""A lane: it pulls tests, and keeps one fit worker at a time to run them."""

from dataclasses import dataclass, field
from time import monotonic

import pytest

from torchrig._process import tasks
from torchrig._process.process import Process
from torchrig._pytest.attempt import Attempt
from torchrig._pytest.messages import Address, Finished, Retire, Run, Stop, Test, Unwind
from torchrig._pytest.options import DEFAULT_TIMEOUT, Settings
from torchrig._pytest.replay import Replay, Result
from torchrig._pytest.source import Source
from torchrig._records.ending import Ending
from torchrig._report import evidence
from torchrig._schedule.queue import Queue
from torchrig._schedule.resources import Reservations

_MOST_EXCUSES = 3


@dataclass
class Shared:
    """What the lanes of a run have in common."""

    session: pytest.Session
    settings: Settings
    tests: list[Test]
    source: Source
    replay: Replay
    queue: Queue
    reservations: Reservations
    stops: list[Stop] = field(default_factory=list)

    @property
    def stopping(self) -> bool:
        return bool(self.stops or self.session.shouldfail or self.session.shouldstop)


def _may_share_a_worker(first: Test, second: Test) -> bool:
    if first.isolate != second.isolate or first.isolate == "test":
        return False
    return first.isolate == "worker" or first.address.file == second.address.file


def _address(test: Test | None) -> Address | None:
    return None if test is None else test.address


class Lane:
    def __init__(self, number: int, shared: Shared) -> None:
        self._number = number
        self._shared = shared
        self.worker: Process | None = None
        self.running: tuple[Test, float] | None = None
        """The test that is under way, and since when."""
        self.finished = False
        self._last: Attempt | None = None
        self._kept_for: Test | None = None
        """The test for which the worker has kept its wide fixtures."""
        self._open: Result | None = None
        """The last result, which stays open while those fixtures may yet fail its teardown."""

    async def run(self) -> None:
        while (index := await self._next()) is not None:
            await self._complete(index)
        await self._retire()
        self.finished = True

    async def _next(self) -> int | None:
        shared = self._shared
        while not shared.stopping:
            if (index := shared.queue.take(self._number, monotonic())) is not None:
                return index
            if (chance := shared.queue.next_chance()) is None:
                break
            await tasks.until(lambda: shared.stopping, chance)
        return None

    async def _complete(self, index: int) -> None:
        shared, test = self._shared, self._shared.tests[index]
        await self._prepare_for(test)
        if shared.stopping:
            return
        result = shared.replay.begin(index)
        excuses, retries, alone = _MOST_EXCUSES, shared.settings.retries, False
        while True:
            inherited = self._last.done.growth if self._last and self._last.done else 0
            attempt = await self._attempt(test, alone)
            if attempt.stop is not None:
                shared.stops.append(attempt.stop)
                if attempt.stop.how == "exit":
                    return
            if excuses and self._is_excused(attempt, inherited, alone):
                excuses -= 1
                alone |= attempt.ending is not None and attempt.ending.cause == "lost-parent"
            else:
                attempt.judge()
                if not (attempt.failed and retries) or shared.stopping:
                    break
                retries -= 1
                result.add_retried(attempt)
            await self._retire()
        result.add_final(attempt)
        self._open = result
        if attempt.done is None or attempt.done.pollution or attempt.done.stale:
            await self._retire()

    def _is_excused(self, attempt: Attempt, inherited: int, alone: bool) -> bool:
        """Say whether an attempt went wrong through what may be no fault of its test."""
        if attempt.missing is not None:
            return self._shared.source.distrust_torch_template(
                f"{attempt.test.placement.file} could not be collected without the other files"
            )
        if attempt.ending is None:
            return False
        if attempt.ending.cause == "lost-parent":
            return not alone  # With nothing else running, there is no one else to blame.
        if attempt.phase is None:
            return attempt.ending.cause == "exit"
        return attempt.ending.cause == "out-of-memory" and inherited > attempt.test.max_memory / 10

    async def _attempt(self, test: Test, alone: bool) -> Attempt:
        shared = self._shared
        shared.reservations.ask(self._number, test.gpus, alone=alone)
        await tasks.until(lambda: shared.reservations.granted(self._number))
        if self.worker is None:
            self.worker = await shared.source.worker(self._number)
        guess = shared.queue.peek(self._number)
        upcoming = None if guess is None else shared.tests[guess]
        self._kept_for = upcoming if upcoming and _may_share_a_worker(test, upcoming) else None
        order = Run(test.address, _address(self._kept_for), test.max_memory)
        self._last = attempt = Attempt(test, shared.session.config, f"gw{self._number}")
        await self._follow(attempt, order)
        shared.reservations.release(self._number)
        return attempt

    async def _follow(self, attempt: Attempt, order: Run | Unwind) -> None:
        assert self.worker is not None
        self.worker.send(order)
        self.worker.limit_time(attempt.test.timeout)
        self.worker.limit_memory(attempt.test.max_memory)
        self.running = (attempt.test, monotonic())
        await attempt.follow(self.worker)
        self.running = None
        if attempt.done is not None:
            self._shared.source.note_imports(attempt.done.imported)

    async def _prepare_for(self, test: Test) -> None:
        fit = self._last is not None and _may_share_a_worker(self._last.test, test)
        if fit and self._kept_for is not test:
            fit = await self._unwind(test)
        if fit:
            self.close_result()
        else:
            await self._retire()

    async def _unwind(self, upcoming: Test | None) -> bool:
        """Tear down what was kept for another test, and say whether the worker is still fit."""
        last = self._last
        assert last is not None
        if self._kept_for is None or last.done is None:
            return last.done is not None
        self._kept_for = upcoming
        rest = Attempt(last.test, last.config, last.worker_name, phase="teardown")
        await self._follow(rest, Unwind(_address(upcoming)))
        rest.judge()
        if self._open is not None:
            self._open.add_late_teardown(rest)
        return rest.done is not None and not rest.done.stale and not rest.done.pollution

    def close_result(self) -> None:
        if self._open is not None:
            result, self._open = self._open, None
            result.close()

    async def _retire(self) -> None:
        worker = self.worker
        if worker is not None and worker.ending is None:
            await self._unwind(None)
        self.close_result()
        if worker is not None and worker.ending is None:
            worker.send(Retire())
            worker.limit_time(self._shared.settings.timeout or DEFAULT_TIMEOUT)
            while not isinstance(message := await tasks.receive(worker), Ending):
                if isinstance(message, Finished):
                    self._shared.source.nodes.down(self._number, message.workeroutput)
            if message.status != 0 and self._last is not None:
                during = f"a worker's exit, after {self._last.test.id}"
                self._shared.replay.note(evidence.in_full(message, during))
        self.worker = self._last = self._kept_for = None
