"""The dispatcher against model workers, under any order of crashes, losses and stops."""

from collections import Counter, deque
from random import Random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from torchrig._pytest.features.leaks.findings import LeakFinding, LookForLeaks
from torchrig._records.ending import Ending
from torchrig._records.leaks import LeakCheck
from torchrig._records.status import StartMethod
from torchrig._schedule import attempts, events
from torchrig._schedule.bundles import Bond, Costs, Placement, pack
from torchrig._schedule.dispatcher import MOST_LOSSES, Dispatcher
from torchrig._schedule.events import Step
from torchrig._schedule.queue import Queue

DEATHS = {
    "crashes": (Ending("exit", -11), "call"),
    "exits with 0": (Ending("exit", 0), "call"),
    "dies in teardown": (Ending("exit", -11), "teardown"),
    "dies before the test": (Ending("exit", 1), None),
    "hangs": (Ending("timeout"), "call"),
    "runs out of memory": (Ending("out-of-memory"), "setup"),
    "loses its parent": (Ending("lost-parent"), "call"),
    "ends the run": (Ending("exit", 0), "call"),
}
UNFAILED = ("passes", "pollutes", "keeps memory", "asks to stop")
COMMON = [*DEATHS, "passes", "pollutes", "keeps memory", "fails", "is missing"]
COMMON.remove("ends the run")
FATES = ["passes"] * 12 + [*COMMON, "loses its node"] * 3 + ["ends the run", "asks to stop"]
USUAL = {"isolate": "worker", "crashes": False, "checks": (), "max_memory": 0, "bonds": ()}
UNUSUAL = [
    *({"isolate": each} for each in ("file", "test")),
    {"isolate": "test", "crashes": True},
    {"checks": (LookForLeaks(("cpu",)),)},
    {"checks": (LookForLeaks(("cpu",)),), "bonds": (Bond("group", "db"),)},
    {"max_memory": 100},
]


def make_test(number, file, bonds, **fields):
    address = events.Address(f"{file}::{number}", 0, file, ())
    where = address, (file, 0, ""), Placement(file, file, bonds)
    return events.Test(*where, timeout=1, gpus=None, seeded_by_suite=False, **fields)


def attempted(fate, *, method=StartMethod.SPAWN, suspects=False):
    stop = {"ends the run": "exit", "asks to stop": "shouldstop"}.get(fate)
    failed, is_spoiled, done = fate == "fails", fate == "pollutes", None
    ending, phase = DEATHS.get(fate, (None, None if fate == "is missing" else "teardown"))
    if phase and not ending:
        early = attempts.takes_early(failed=failed, stops=bool(stop), is_spoiled=is_spoiled)
        leak = LeakCheck("not-confirmed" if fate == "keeps memory" else "clean")
        memory = events.Memory({}, None, growth=50)
        findings = [LeakFinding(leak)] if suspects else []
        done = events.Done(is_spoiled, early, memory=memory, findings=findings)
    stop = stop and events.Stop(stop, "")
    return events.Attempted(done, ending, phase, failed, fate in UNFAILED, stop, 0.001, method)


class ModelWorker:
    def __init__(self):
        self.inbox, self.ran = deque(), []
        self.takes_early, self.is_fit, self.is_alive = False, True, True

    def next_order(self):
        """What the real one does with an order that was sent early."""
        while self.inbox:
            is_welcome, self.takes_early = self.takes_early, False
            if not (order := self.inbox.popleft()).is_early or is_welcome:
                return order
        return None


class ModelLane:
    def __init__(self):
        self.action, self.worker = Step.PLACE, None
        self.begun = self.fate = self.accepted = None
        self.is_published = False


class AnyRun(RuleBasedStateMachine):
    lanes = ()

    @initialize(
        seed=st.integers(),
        lanes=st.integers(1, 3),
        retries=st.sampled_from([0, 0, 2]),
        switches=st.tuples(st.booleans(), st.booleans()),
    )
    def plan(self, seed, lanes, retries, switches):
        # Hypothesis favours small lists, and sending early takes a long run of plain tests.
        draw = Random(seed)
        kinds = [USUAL] * draw.choice([3, 60]) + [USUAL | each for each in UNUSUAL]
        self.tests = [
            make_test(number, f"file{file}", **draw.choice(kinds))
            for file in range(draw.randint(1, 3))
            for number in range(draw.randint(1, 12))
        ]
        places = [test.placement for test in self.tests]
        costs = Costs([0.001] * len(places), {})
        queue = Queue(places, costs, pack(places, costs, lanes), lanes)
        inquires, holds_back = switches
        self.dispatcher = Dispatcher(self.tests, queue, retries, inquires, not holds_back)
        self.lanes, self.now = [ModelLane() for _ in range(lanes)], 0.0
        self.verdicts, self.reruns = Counter(), Counter()
        for number in range(lanes):
            assert self.dispatcher.handle(number, None, 0) is Step.PLACE

    @rule(seed=st.integers(), commonest=st.sampled_from(["passes", "loses its node", *COMMON]))
    def advance(self, seed, commonest):
        draw = Random(seed)
        for _ in range(20):
            fate = draw.choice([commonest, draw.choice(FATES)])
            self.step(draw.randrange(len(self.lanes)), fate)

    @precondition(lambda self: self.verdicts)
    @rule(really=st.integers(0, 3))
    def a_reporting_hook_stops_the_run(self, really):
        self.dispatcher.is_stopping |= really == 3

    def step(self, number, fate):
        lane, dispatcher = self.lanes[number], self.dispatcher
        is_blocked = not (dispatcher.queue.has_unclaimed or dispatcher.is_over)
        if lane.action is Step.FINISH or (lane.action is Step.IDLE and is_blocked):
            return
        waits_for_a_node = lane.action in (Step.RETIRE, Step.CONFIRM, Step.WIND_UP) or (
            isinstance(lane.action, events.Attempt | events.TearDown | events.Inquire)
        )
        if fate == "loses its node" and waits_for_a_node:
            event = events.NodeLost("gone")
        else:
            event = self.carry_out(lane, lane.action, "passes" if "node" in fate else fate)
        lane.action = dispatcher.handle(number, event, self.now)

    def carry_out(self, lane, action, fate):
        match action:
            case Step.PLACE:
                return not self.dispatcher.is_over
            case events.Wait(until):
                self.now = max(self.now, until)
            case events.Begin(index):
                assert lane.accepted is None, "the last result was left open"
                assert not self.verdicts[index]
                lane.begun, self.reruns[index] = index, 0
            case events.Attempt(index, orders, _):
                assert index == lane.begun
                return self.attempt(lane, self.tests[index], orders, fate)
            case events.TearDown():
                assert lane.worker.is_alive
                assert lane.worker.next_order() is None, "a test ran unwatched"
                rest = attempted(fate if fate in ("crashes", "fails", "pollutes") else "passes")
                lane.worker.is_alive = rest.done is not None
                lane.worker.is_fit &= lane.worker.is_alive and not rest.done.is_spoiled
                return rest
            case Step.RETIRE:
                assert lane.worker.next_order() is None, "a test ran unwatched"
                lane.worker = None
            case Step.RETRY:
                self.reruns[lane.begun] += 1
                assert self.reruns[lane.begun] <= self.dispatcher.retries
                assert not self.deserves_a_pass(lane)
            case Step.ACCEPT:
                passes = not attempts.has_failed(self.tests[lane.begun], lane.facts)
                assert passes == self.deserves_a_pass(lane), lane.fate
                lane.accepted, lane.is_published = lane.begun, False
            case Step.CONFIRM:
                assert lane.fate == "keeps memory"
                finding = LeakFinding(LeakCheck("not-confirmed"))
                return events.Confirmed(finding, fails_alone=fate == "fails")
            case events.Publish(confirmed):
                is_suspect = lane.fate == "keeps memory" and bool(self.tests[lane.accepted].checks)
                assert (confirmed is not None) == is_suspect
                lane.is_published = True
            case Step.CLOSE:
                assert lane.is_published
                self.give_verdict(lane.accepted)
                lane.accepted = None
            case events.Inquire(index, earlier):
                assert lane.worker is None
                assert self.verdicts[index]
                assert index not in earlier
            case events.Move(_, condemned):
                assert lane.accepted is None or not lane.is_published
                lane.worker = lane.accepted = None
                if condemned is not None:
                    assert self.dispatcher.losses[condemned] == MOST_LOSSES
                    self.give_verdict(condemned)
        return None

    def attempt(self, lane, test, orders, fate):
        worker = lane.worker = lane.worker or ModelWorker()
        assert worker.is_fit, "a spoiled or dead worker was given a test"
        assert all(attempts.may_share_a_worker(each, test) for each in worker.ran)
        assert test not in worker.ran, "a retry needs a fresh worker"
        worker.inbox += orders
        assert worker.next_order().test == test.address, "it runs another test than is followed"
        method = StartMethod.AFTER_TORCH if len(worker.ran) % 2 else StartMethod.SPAWN
        lane.fate, lane.facts = fate, attempted(fate, method=method, suspects=bool(test.checks))
        worker.ran.append(test)
        done = lane.facts.done
        worker.is_alive, worker.takes_early = not lane.facts.ending, bool(done and done.takes_early)
        worker.is_fit = done is not None and not done.is_spoiled
        return lane.facts

    def deserves_a_pass(self, lane):
        """Only by its worker's word, or by the death that its marker asks for."""
        if self.tests[lane.begun].crashes:
            return lane.fate in ("crashes", "exits with 0")
        return lane.fate in UNFAILED

    def give_verdict(self, index):
        self.verdicts[index] += 1
        assert self.verdicts[index] == 1

    def teardown(self):
        if not self.lanes:
            return
        for _ in range(1000):
            for number in range(len(self.lanes)):
                self.step(number, "passes")
            if all(lane.action is Step.FINISH for lane in self.lanes):
                break
        for lane in self.lanes:
            assert (lane.action, lane.worker, lane.accepted) == (Step.FINISH, None, None)
        assert self.dispatcher.is_stopping or len(self.verdicts) == len(self.tests)


TestAnyRun = AnyRun.TestCase
TestAnyRun.settings = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=400,
    stateful_step_count=15,
    suppress_health_check=list(HealthCheck),
)


def actions(tests, fates, **rules):
    """Play one lane, whose attempts meet `fates` in turn, and return all that it is told to do."""
    places, costs = [test.placement for test in tests], Costs([0.001] * len(tests), {})
    dispatcher = Dispatcher(tests, Queue(places, costs, pack(places, costs, 1), 1), **rules)
    told, event, fates = [], None, iter(fates)
    while (action := dispatcher.handle(0, event, 0)) is not Step.FINISH:
        told.append(action)
        event = True if action is Step.PLACE else None
        if isinstance(action, events.Attempt | events.TearDown):
            fate = next(fates, "passes") if isinstance(action, events.Attempt) else "passes"
            event = events.NodeLost("gone") if "node" in fate else attempted(fate)
    return told


def test_a_lost_parent_is_excused_once_and_the_test_then_runs_alone():
    told = actions([make_test(0, "a", **USUAL)], ["loses its parent"] * 9)
    assert [each.alone for each in told if isinstance(each, events.Attempt)] == [False, True]


def test_a_test_that_was_sent_early_is_given_back_with_the_lost_one():
    tests = [make_test(number, "a", **USUAL) for number in range(6)]
    told = actions(tests, ["loses its node"], sends_early=True)
    tried = [each for each in told if isinstance(each, events.Attempt)]
    assert [order.is_early for order in tried[0].orders] == [False, True]
    assert [each.test for each in tried] == [0, 0, 1, 2, 3, 4, 5]
    assert told.count(Step.CLOSE) == 6
