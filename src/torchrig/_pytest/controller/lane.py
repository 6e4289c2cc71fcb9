"""A lane: it pulls tests, and sees each through to a verdict."""

from dataclasses import replace
from time import monotonic

from torchrig._process import tasks
from torchrig._process.process import NodeLostError
from torchrig._pytest.controller import inquiry
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.replay import Result
from torchrig._pytest.controller.worker_handle import Seat, Shared
from torchrig._pytest.messages import Run, Test
from torchrig._records.ending import Ending
from torchrig._records.leaks import LeakCheck

_MOST_EXCUSES = 3
_MOST_LOSSES = 3
_QUICK_SECONDS = 0.003
_RUN_OF_QUICK_TESTS = 4
# The most that a test is expected to take if it is sent early. The second admits untimed ones.
_EARLY_SECONDS, _EARLY_SECONDS_IN_A_QUICK_RUN = 0.03, 0.1


def _may_share_a_worker(first: Test, second: Test) -> bool:
    if first.isolate != second.isolate or first.isolate == "test":
        return False
    return first.isolate == "worker" or first.address.file == second.address.file


class Lane:
    def __init__(self, number: int, shared: Shared) -> None:
        self._number = number
        self._shared = shared
        self._seat = Seat(shared, number, on_late_teardown=self._add_late_teardown)
        self._open: Result | None = None
        """The last result, which stays open while wide fixtures may yet fail its teardown."""
        self._history: list[int] = []
        """The tests that the present worker has run."""
        self._unclaimed: list[Attempt] = []
        """Wide fixtures that failed as a worker made way for a retry."""
        self._to_blame: list[tuple[int, Result, list[int], int]] = []
        self._unfinished: int | None = None
        self._early: int | None = None
        """The test that was sent while the last one ran."""
        self._early_order: tuple[Run, Test | None]
        self._quick_in_a_row = 0
        self.finished = False

    async def run(self) -> None:
        shared = self._shared

        def is_over() -> bool:
            return shared.stopping or not (shared.queue.has_unclaimed or shared.busy)

        while True:
            try:
                if not await shared.sources.ready(self._number, unless=is_over):
                    break
                shared.busy.add(self._number)
                await self._work()
                shared.busy.discard(self._number)
                # Another lane may yet lose its node, and leave its tests to this one.
                await tasks.until(lambda: shared.queue.has_unclaimed or is_over())
                if is_over():
                    break
            except NodeLostError as error:
                self._recover(str(error))
        self.finished = True

    async def _work(self) -> None:
        while (index := await self._next()) is not None:
            self._unfinished = index
            await self._complete(index)
            self._unfinished = None
        await self._seat.retire()
        self.close_result()
        if self._shared.sources.nodes.is_awaited(self._number):
            await self._seat.occupy()  # As under xdist, where even an idle worker has a session.
            await self._seat.retire()
        # Only now, when no worker of this lane holds a fixture that a trial may need.
        while self._to_blame:
            index, result, history, length = self._to_blame.pop(0)
            result.add_blame(
                await inquiry.blame(self._shared, self._number, index, history[:length])
            )

    def _recover(self, why: str) -> None:
        """A test that was not yet reported runs again, unless nodes keep dying under it."""
        shared, index = self._shared, self._unfinished
        self._seat.vacate()
        self.abandon()
        self._open = self._unfinished = None
        if index is not None:
            shared.losses[index] += 1
            if shared.losses[index] == _MOST_LOSSES:
                self._fail_for_its_nodes(index, why)
                index = None
        shared.queue.give_back(self._number, index)
        shared.busy.discard(self._number)
        shared.sources.replace(self._number, why)

    def _fail_for_its_nodes(self, index: int, why: str) -> None:
        shared, detail = self._shared, f"its node was lost {_MOST_LOSSES} times ({why})"
        attempt = Attempt(shared.tests[index], shared.session.config, f"gw{self._number}")
        attempt.ending = Ending("exit", detail=detail)
        attempt.judge()
        result = shared.replay.begin(index)
        result.add_final(attempt)
        result.close()

    def _add_late_teardown(self, rest: Attempt) -> None:
        if self._open is not None:
            self._open.add_late_teardown(rest)
        elif rest.failed and self._history:
            self._unclaimed.append(rest)

    def abandon(self) -> None:
        """Report the open result, unless a suspicion of a leak still hangs over it."""
        if self._open is not None and self._open.is_published:
            self.close_result()

    def close_result(self) -> None:
        if self._open is not None:
            result, self._open = self._open, None
            result.close()

    async def _next(self) -> int | None:
        shared = self._shared
        if (early := self._early) is not None:
            self._early = None
            return early
        while not shared.stopping:
            if (index := shared.queue.take(self._number, monotonic())) is not None:
                return index
            if (chance := shared.queue.next_chance()) is None:
                break
            await tasks.until(lambda: shared.stopping, chance)
        return None

    async def _complete(self, index: int) -> None:
        shared, seat, test = self._shared, self._seat, self._shared.tests[index]
        if not (
            seat.last and _may_share_a_worker(seat.last.test, test) and await seat.unwind(test)
        ):
            await seat.retire()
        self.close_result()
        if shared.stopping and not seat.is_under_way:
            return
        result = shared.replay.begin(index)
        attempt = await self._final_attempt(test, result)
        if attempt is None:
            return
        if attempt.failed and shared.settings.blame:
            self._to_blame.append((index, result, self._history, len(self._history)))
        self._history.append(index)
        result.add_final(attempt)
        self._open = result
        while self._unclaimed:
            result.add_late_teardown(self._unclaimed.pop(0))
        if attempt.done is None or attempt.done.pollution or attempt.done.stale:
            await seat.retire()
        if test.leaks or shared.settings.leaks:
            result.add_leak_check(await self._leak_check(attempt))
        result.publish()

    async def _final_attempt(self, test: Test, result: Result) -> Attempt | None:
        shared, seat = self._shared, self._seat
        excuses, retries, alone = _MOST_EXCUSES, shared.settings.retries, False
        while True:
            inherited = seat.last.done.growth if seat.last and seat.last.done else 0
            attempt = await self._attempt(test, alone)
            if attempt.stop is not None:
                shared.stops.append(attempt.stop)
                if attempt.stop.how == "exit":
                    return None
            if excuses and self._is_excused(attempt, inherited, alone):
                excuses -= 1
                alone |= attempt.ending is not None and attempt.ending.cause == "lost-parent"
            else:
                attempt.judge()
                if not (attempt.failed and retries) or shared.stopping:
                    return attempt
                retries -= 1
                result.add_retried(attempt)
            await seat.retire()

    async def _attempt(self, test: Test, alone: bool) -> Attempt:
        if self._seat.last is None:
            self._history = []
        if self._seat.is_under_way:
            order, kept_for = self._early_order
        else:
            order, kept_for = self._order_for(test, self._early)
        then = None
        if self._early is None and self._may_send_early(test, kept_for):
            self._early = index = self._shared.queue.take(self._number, monotonic())
            assert index is not None
            self._early_order = self._order_for(self._shared.tests[index], None)
            then = self._early_order[0]._replace(is_early=True)
        attempt = await self._seat.attempt(test, order, kept_for=kept_for, alone=alone, then=then)
        is_quick = sum(report.duration for report in attempt.reports) < _QUICK_SECONDS
        self._quick_in_a_row = self._quick_in_a_row + 1 if is_quick else 0
        return attempt

    def _order_for(self, test: Test, taken: int | None) -> tuple[Run, Test | None]:
        """Return it with the test whose wide fixtures the worker will keep."""
        guess = self._shared.queue.peek(self._number) if taken is None else taken
        upcoming = None if guess is None else self._shared.tests[guess]
        if upcoming is not None and not _may_share_a_worker(test, upcoming):
            upcoming = None
        address = None if upcoming is None else upcoming.address
        # A wide fixture's teardown speaks of earlier tests too, so no retry may excuse it.
        keeps_fixtures = bool(test.leaks or self._shared.settings.retries)
        order = Run(
            test.address,
            address,
            test.max_memory,
            test.leaks,
            keeps_fixtures,
            is_only=test.isolate == "test",
        )
        return order, test if keeps_fixtures else upcoming

    def _may_send_early(self, test: Test, guessed: Test | None) -> bool:
        """Between quick tests, a worker would spend much of its time waiting for the next.

        No other lane can take a test that has been sent, so it must not be a slow one.
        """
        shared = self._shared
        guess = shared.queue.peek(self._number)
        if guess is None or shared.queue.held_by(self._number) < _RUN_OF_QUICK_TESTS:
            return False
        in_a_run = self._quick_in_a_row >= _RUN_OF_QUICK_TESTS
        most = _EARLY_SECONDS_IN_A_QUICK_RUN if in_a_run else _EARLY_SECONDS
        return (
            shared.sends_early
            and not shared.stopping
            and shared.queue.expected_seconds(guess) < most
            and shared.tests[guess] is guessed
            and guessed.placement.scope == test.placement.scope
            and not any(each.leaks or each.max_memory for each in (test, guessed))
        )

    def _is_excused(self, attempt: Attempt, inherited: int, alone: bool) -> bool:
        """Say whether an attempt went wrong through what may be no fault of its test."""
        if attempt.missing is not None:
            return self._shared.sources.of(self._number).distrust_torch_template(
                f"{attempt.test.placement.file} could not be collected without the other files"
            )
        if attempt.ending is None:
            return False
        if attempt.ending.cause == "lost-parent":
            return not alone  # With nothing else running, there is no one else to blame.
        if attempt.phase is None:
            return attempt.ending.cause == "exit"
        return attempt.ending.cause == "out-of-memory" and inherited > attempt.test.max_memory / 10

    async def _leak_check(self, attempt: Attempt) -> LeakCheck:
        shared, test = self._shared, attempt.test
        if not test.leaks:
            return LeakCheck("not-checked", reason="opted out")
        if attempt.failed or attempt.done is None or attempt.done.leak is None:
            return LeakCheck("not-checked", reason="failed" if attempt.failed else "crashed")
        check = attempt.done.leak
        if check.verdict != "not-confirmed":
            return check
        if inquiry.allows_test(shared.settings.allow_leak, test):
            return replace(check, verdict="allowed")
        if any(bond.startswith("group ") for bond in test.placement.bonds):
            await self._seat.retire()  # Its fixtures are a group's to itself.
        confirmed = await inquiry.confirm_leak(shared, self._number, attempt, check)
        if confirmed.verdict == "not-confirmed" and "alone" in confirmed.reason and self._seat.last:
            await self._seat.retire()  # Its fixtures may hold a port or a lock.
            confirmed = await inquiry.confirm_leak(shared, self._number, attempt, check)
        return confirmed
