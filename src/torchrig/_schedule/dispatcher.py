"""Seeing every test through to one verdict: events go in, and actions come out.

Each lane's part is a generator, so that it reads from top to bottom. It yields an action, and is
sent the event that came of it.
"""

from collections import Counter, deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torchrig._schedule import attempts, events
from torchrig._schedule.attempts import has_failed, may_share_a_worker
from torchrig._schedule.events import Action, Attempted, Done, Run, Sharing, Step, Test
from torchrig._schedule.findings import Finding
from torchrig._schedule.queue import Queue

MOST_LOSSES = 3
_MOST_EXCUSES = 3
_Result = TypeVar("_Result")
_Steps = Generator[Action, Any, _Result]


class _NodeLostError(Exception):
    """Unwinds a lane's steps, wherever they were."""


@dataclass
class Dispatcher:
    """Decides what each lane does next. It starts no process and reads no clock."""

    tests: Sequence[Test]
    queue: Queue
    retries: int = 0
    inquires: bool = False
    """Each lane looks into its failures, once it has run out of tests."""
    sends_early: bool = False
    ends_together: bool = False
    """A worker's last hooks may clear away what the others still use."""
    has_spare_ids: bool = True
    """A worker that repeats a test can have an id that no lane has."""
    has_devices: bool = False
    earlier: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """In a replay, the tests to run before each."""
    is_stopping: bool = False
    testing: set[int] = field(default_factory=set)
    """The lanes that have not yet run out of tests."""
    clearing: set[int] = field(default_factory=set)
    """The lanes whose worker is ending, with a hook that will clear away what tests may need."""
    paused: set[int] = field(default_factory=set)
    """The lanes that will begin no session and no test until those have ended."""
    now: float = 0.0
    busy: set[int] = field(default_factory=set)
    """The lanes that hold tests, and would give them back if their node were lost."""
    losses: Counter[int] = field(default_factory=Counter)
    _lanes: dict[int, _Steps[None]] = field(default_factory=dict)

    @property
    def is_over(self) -> bool:
        return self.is_stopping or not (self.queue.has_unclaimed or self.busy)

    @property
    def has_paused(self) -> bool:
        return self.testing <= self.paused

    def handle(self, lane: int, event: events.Event, now: float) -> Action:
        """Take what came of a lane's last action, which at first is None, and give its next."""
        self.now = now
        if lane not in self._lanes:
            self._lanes[lane] = _Lane(self, lane).steps()
        if isinstance(event, events.NodeLost):
            return self._lanes[lane].throw(_NodeLostError(event.why))
        return self._lanes[lane].send(event)


@dataclass
class _Worker:
    """What is known of a lane's present worker."""

    test: Test
    done: Done | None
    kept_for: Test | None
    """The test whose shared fixtures it has left standing."""
    sent_early: deque[Test | None]
    """For each test that it has gone on to or will, the `kept_for` after that test."""


class _Failure(NamedTuple):
    """A test that failed, and where. Its worker's history may grow, and is not copied."""

    test: int
    history: list[int]
    position: int


class _Lane:
    """One lane's decisions."""

    def __init__(self, run: Dispatcher, number: int) -> None:
        self._run = run
        self._number = number
        self._worker: _Worker | None = None
        self._history: list[int] = []
        """The tests that the present worker has run."""
        self._furthest: dict[str, int] = {}
        """The last of them in each file."""
        self._first_failure: _Failure | None = None
        """The present test's, which a retry may have overcome."""
        self._to_look_into: deque[_Failure] = deque()
        self._unfinished: int | None = None
        self._early: deque[int] = deque()
        """The tests that were taken to be sent early, whether or not a worker still has them."""
        self._is_open = False
        """A result is published, and awaits the teardown of shared fixtures."""
        self._quick_in_a_row = 0

    def steps(self) -> _Steps[None]:
        run = self._run
        while True:
            try:
                if not (yield Step.PLACE):
                    break
                run.busy.add(self._number)
                yield from self._work()
                run.busy.discard(self._number)
                yield Step.IDLE  # Another lane may yet lose its node, and leave its tests.
                if run.is_over:
                    break
            except _NodeLostError as error:
                yield from self._recover(str(error))
        yield Step.FINISH

    def _work(self) -> _Steps[None]:
        self._run.testing.add(self._number)
        while (index := (yield from self._next())) is not None:
            self._unfinished = index
            yield from self._complete(index, self._run.tests[index])
            self._unfinished = None
        if self._run.ends_together:
            yield from self._unwind(None)
            yield from self._close()  # So that the last hooks find every result.
        self._run.testing.discard(self._number)
        if self._run.ends_together:
            yield Step.AWAIT_OTHERS
        yield from self._retire()
        yield from self._close()
        yield Step.WIND_UP
        # Only now, when no worker of this lane holds a fixture that a repeat may need.
        while self._to_look_into:
            failure = self._to_look_into.popleft()
            yield events.Inquire(failure.test, failure.history[: failure.position])

    def _recover(self, why: str) -> _Steps[None]:
        """A test that was not yet reported runs again, unless nodes keep dying under it."""
        run = self._run
        index = self._unfinished
        condemned = None
        if index is not None:
            run.losses[index] += 1
            if run.losses[index] == MOST_LOSSES:
                condemned = index
                index = None
        run.queue.give_back(self._number, index, *self._early)
        run.busy.discard(self._number)
        for lanes in (run.testing, run.clearing, run.paused):
            lanes.discard(self._number)
        self._worker = self._unfinished = None
        self._early.clear()
        yield from self._close()
        yield events.Move(why, condemned)

    def _next(self) -> _Steps[int | None]:
        run = self._run
        while not (self._early or run.is_stopping):
            index = run.queue.take(self._number, run.now)
            if index is not None:
                return index
            chance = run.queue.next_chance(self._number)
            if chance is None:
                break
            yield events.Wait(chance)
        return self._early.popleft() if self._early else None

    def _close(self) -> _Steps[None]:
        if self._is_open:
            self._is_open = False
            yield Step.CLOSE

    def _unwind(self, upcoming: Test | None) -> _Steps[bool]:
        """Tear down what `upcoming` does not share, and say whether the worker is still fit."""
        worker = self._worker
        if worker is None or worker.done is None:
            return False
        kept_for = worker.kept_for
        if kept_for is None or (upcoming and upcoming.placement.scope == kept_for.placement.scope):
            return True
        worker.kept_for = upcoming
        rest = yield events.TearDown(upcoming.address if upcoming else None, bool(self._history))
        worker.done = rest.done and worker.done
        self._run.is_stopping |= rest.stop is not None
        return rest.done is not None and not rest.done.is_spoiled

    def _retire(self) -> _Steps[None]:
        if self._worker is not None:
            yield from self._unwind(None)
            if (yield Step.RETIRE):
                self._run.clearing.add(self._number)
            self._worker = None
        if self._run.clearing:
            yield from self._pause()

    def _pause(self) -> _Steps[None]:
        """Let sessions clear up while no test runs, and no session is left that began before."""
        run = self._run
        run.paused.add(self._number)
        if self._number in run.clearing:
            yield Step.AWAIT_PAUSE
            yield Step.LET_CLEAR_UP
            run.clearing.remove(self._number)
        yield Step.AWAIT_CLEARING
        run.paused.remove(self._number)

    def _may_follow(self, test: Test, index: int) -> bool:
        """A file's later tests may count on being last, so a worker never goes back in one."""
        upcoming = self._run.tests[index]
        goes_back = index < self._furthest.get(upcoming.address.file, index)
        return may_share_a_worker(test, upcoming) and not (goes_back or index in self._run.earlier)

    def _admit(
        self, index: int, sharing: Sharing = Sharing.SHARES, *, repeats: bool = False
    ) -> _Steps[None]:
        if self._run.has_devices and not (yield events.Admit(index, sharing, repeats)):
            yield from self._retire()

    def _make_way_for(self, index: int, test: Test) -> _Steps[None]:
        """Keep the present worker for this test if it is fit for it, and otherwise end it."""
        worker = self._worker
        may_stay = worker is not None and self._may_follow(worker.test, index)
        if self._run.clearing and worker is not None and not worker.sent_early:
            may_stay = False
        if may_stay:
            yield from self._admit(index)
            may_stay = yield from self._unwind(test)
        if not may_stay:
            yield from self._retire()

    def _complete(self, index: int, test: Test) -> _Steps[None]:
        """See one test through, as far as the report of its call."""
        yield from self._make_way_for(index, test)
        yield from self._close()
        has_gone_on = self._worker is not None and bool(self._worker.sent_early)
        if self._run.is_stopping and not has_gone_on:
            return
        yield events.Begin(index)
        attempt = yield from self._final_attempt(index, test)
        if attempt is None:
            return
        yield Step.ACCEPT
        self._history.append(index)
        if attempt.done is None or attempt.done.is_spoiled:
            yield from self._retire()
        confirmed = None
        if attempts.is_under_suspicion(test, attempt):
            confirmed = yield from self._confirm(index, attempt)
        if self._run.inquires and self._first_failure is not None:
            self._to_look_into.append(self._first_failure)
        self._is_open = True
        yield events.Publish(confirmed)

    def _final_attempt(self, index: int, test: Test) -> _Steps[Attempted | None]:
        """Run a test until an attempt stands. Return None if the suite ends the run in one."""
        run = self._run
        excuses = _MOST_EXCUSES
        retries = run.retries
        alone = False
        needs_whole_device = False
        self._first_failure = None
        while True:
            if needs_whole_device:
                yield from self._admit(index, Sharing.EMPTIES)
            before = self._worker
            inherited = before.done.memory.growth if before and before.done else 0
            attempt = yield from self._attempt(index, test, alone)
            run.is_stopping |= attempt.stop is not None
            if attempts.judge(test, attempt) is attempts.Judgement.CUT_SHORT:
                yield Step.CUT_SHORT
                return None
            if excuses and attempts.was_misplaced(attempt):
                excuses -= 1
            elif not needs_whole_device and attempts.was_crowded_out(attempt):
                needs_whole_device = True
                yield Step.RUN_AGAIN_ALONE
            elif excuses and attempts.is_excused(test, attempt, inherited=inherited, alone=alone):
                excuses -= 1
                alone |= attempt.ending is not None and attempt.ending.cause == "lost-parent"
                if before is not None and attempts.died_between_tests(attempt):
                    yield Step.RECORD_FAULT
            elif attempts.may_blame_the_fork(test, attempt) and (yield Step.TRY_WITHOUT_FORK):
                pass  # The next worker starts in a safer way.
            elif not has_failed(test, attempt):
                return attempt
            else:
                if self._first_failure is None:
                    self._first_failure = _Failure(index, self._history, len(self._history))
                if not retries or run.is_stopping:
                    return attempt
                retries -= 1
                yield Step.RETRY
            yield from self._retire()

    def _attempt(self, index: int, test: Test, alone: bool) -> _Steps[Attempted]:
        """Order a test, unless it was sent early, with any that may now be sent early."""
        run = self._run
        after = run.earlier.get(index, ())
        sent: deque[Test | None] = deque()
        if self._worker is None:
            self._history = list(after)
            self._furthest = {}
        else:
            sent = self._worker.sent_early
        self._furthest[test.address.file] = index
        orders: list[Run] = []
        if sent:
            kept_for = sent.popleft()
        else:
            order, kept_for = self._order_for(test, next(iter(self._early), None))
            orders.append(order)
        if len(sent) == len(self._early) and attempts.wants_more_early(len(sent)):
            while self._may_send_early(test, sent[-1] if sent else kept_for):
                early = run.queue.take(self._number, run.now)
                assert early is not None
                order, early_kept_for = self._order_for(run.tests[early], None)
                orders.append(order._replace(is_early=True))
                self._early.append(early)
                sent.append(early_kept_for)
        attempt: Attempted = yield events.Attempt(index, orders, alone, after, len(sent))
        if attempt.done is None or not attempt.done.takes_early:
            sent.clear()
        self._worker = _Worker(test, attempt.done, kept_for, sent)
        self._quick_in_a_row = attempts.count_quick(self._quick_in_a_row, attempt.seconds)
        return attempt

    def _order_for(self, test: Test, taken: int | None) -> tuple[Run, Test | None]:
        """Return a test's order, and the test whose shared fixtures the worker will then keep.

        `taken` is the lane's next test, if that is known. Otherwise it is guessed.
        """
        guess = self._run.queue.peek(self._number) if taken is None else taken
        upcoming = None
        if guess is not None and self._may_follow(test, guess):
            upcoming = self._run.tests[guess]
        # A shared fixture's teardown speaks of earlier tests too, so no retry may excuse it.
        keeps_fixtures = bool(test.checks or self._run.retries)
        order = Run(
            test=test.address,
            upcoming=None if upcoming is None else upcoming.address,
            max_memory=test.max_memory,
            checks=test.checks,
            keeps_fixtures=keeps_fixtures,
            unseen=test.rerun is not None,
            is_only=test.isolate == "test",
        )
        return order, test if keeps_fixtures else upcoming

    def _may_send_early(self, test: Test, kept_for: Test | None) -> bool:
        run = self._run
        guess = run.queue.peek(self._number)
        if not run.sends_early or run.is_stopping or run.clearing or guess is None:
            return False
        upcoming = run.tests[guess]
        if upcoming is not kept_for:
            return False
        held = run.queue.held_by(self._number)
        if held and run.queue.has_unclaimed:  # No lane will be idle for want of these.
            held = len(run.tests)
        seconds = run.queue.expected_seconds(guess)
        ahead = len(self._early)
        return attempts.may_send_early(test, upcoming, seconds, held, self._quick_in_a_row, ahead)

    def _confirm(self, index: int, attempt: Attempted) -> _Steps[Finding]:
        """Have a suspicion settled in another worker, beside the present one if that can be."""
        bonds = self._run.tests[index].placement.bonds
        if not self._run.has_spare_ids or any(bond.kind == "group" for bond in bonds):
            yield from self._retire()  # Only one process may hold an id, or a group's fixtures.
        usage = attempt.done and attempt.done.usage
        needs_quiet = usage is not None and usage.counts_others
        sharing = Sharing.EXCLUDES if needs_quiet else Sharing.SHARES
        yield from self._admit(index, sharing, repeats=True)
        confirmed: events.Confirmed = yield Step.CONFIRM
        has_company = self._worker is not None or bool(usage and usage.uses)
        if confirmed.fails_alone and has_company:
            yield from self._retire()  # Its fixtures may hold a port, a lock or a device's memory.
            yield from self._admit(index, Sharing.EMPTIES, repeats=True)
            confirmed = yield Step.CONFIRM
        return confirmed.finding
