"""Packing, with the real dispatcher over model devices and workers, and no process."""

from collections import Counter
from random import Random

import pytest

from torchrig._records.devices import Room, Usage, Use
from torchrig._records.status import StartMethod
from torchrig._schedule import events
from torchrig._schedule.bundles import Costs, Placement, pack
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.events import Sharing, Step
from torchrig._schedule.queue import Queue
from torchrig._schedule.reservations import MOST_OVERTAKES, Holder, Need, Reservations
from torchrig._schedule.resources import rotated

TOTAL, CONTEXT = 100, 4


class Model:
    """Lanes that do as `Lane` and `WorkerHandle` do, in an order that the seed decides."""

    def __init__(self, seed, knows_sizes):
        self.draw = draw = Random(seed)
        self.names = [*map(str, range(draw.randint(1, 3)))]
        self.others = draw.choice([0, 30])
        room, count, lanes = TOTAL - self.others - CONTEXT, draw.randint(1, 40), draw.randint(1, 8)
        self.sizes = [draw.choice([0, 5, 5, 10, 25, room // 2, room]) for _ in range(count)]
        self.kept = [draw.choice([0, 0, size // 2]) for size in self.sizes]
        self.knows_sizes = knows_sizes
        self.tests = list(map(self.make_test, range(count)))
        places, costs = [test.placement for test in self.tests], Costs([1.0] * count, {})
        queue = Queue(places, costs, pack(places, costs, lanes), lanes)
        self.dispatcher = Dispatcher(self.tests, queue, has_devices=True)
        rooms = dict.fromkeys(self.names, Room(TOTAL, self.others, CONTEXT))
        self.reservations = Reservations(self.names, rooms)
        self.memory = {name: {} for name in self.names}
        self.attempts, self.passed, self.now = Counter(), Counter(), 0.0
        self.lanes = {number: self.lane(number) for number in range(lanes)}

    def make_test(self, number):
        file, gpus = f"file{number // 5}", self.draw.choice([None] * 9 + [1, len(self.names)])
        where = events.Address(str(number), 0, file, ()), (file, 0, ""), Placement(file, file, ())
        return events.Test(*where, 1, 0, "worker", False, gpus, (), False)

    def need(self, index, sharing):
        return Need(
            self.tests[index].gpus, self.sizes[index] if self.knows_sizes else None, sharing
        )

    def lane(self, number):
        reservations, event = self.reservations, None
        while (action := self.dispatcher.handle(number, event, self.now)) is not Step.FINISH:
            event = None
            match action:
                case Step.PLACE:
                    event = not self.dispatcher.is_over
                case Step.IDLE:
                    while not self.dispatcher.is_over:
                        yield
                case events.Wait(until):
                    self.now = max(self.now, until)
                case events.Admit(index, sharing):
                    reservations.ask(Holder(number), self.need(index, sharing), can_make_way=True)
                    while not (reservations.granted(number) or reservations.must_make_way(number)):
                        yield
                    event = reservations.granted(number)
                case events.Attempt(index):
                    event = last = yield from self.attempt(number, index)
                case events.TearDown():
                    event = last._replace(failed=False)
                case Step.RETIRE:
                    yield
                    for held in self.memory.values():
                        held.pop(number, None)
                    reservations.forget(Holder(number))
                case Step.ACCEPT:
                    self.passed[index] += not last.failed

    def attempt(self, number, index):
        reservations, size = self.reservations, self.sizes[index]
        reservations.ask(Holder(number), self.need(index, Sharing.SHARES))
        while not reservations.granted(number):
            yield
        self.attempts[index] += 1
        held, fits = self.memory[rotated(self.names, number)[0]], True
        if size:
            rest = self.others + sum(each for lane, each in held.items() if lane != number)
            if fits := rest + max(CONTEXT + size, held.get(number, 0)) <= TOTAL:
                held[number] = max(CONTEXT + size, held.get(number, 0))
        for _ in range(self.draw.randrange(6)):
            yield
        if size and fits:
            held[number] = CONTEXT + self.kept[index]
        uses = {
            name: Use(size, each[number] - CONTEXT, self.others + sum(each.values()), TOTAL)
            for name, each in self.memory.items()
            if number in each
        }
        reservations.hear(Holder(number), uses)
        had_company = reservations.had_company(number)
        reservations.release(number)
        usage = Usage(uses, size, ran_out=not fits)
        done = events.Done(is_spoiled=False, takes_early=False, usage=usage)
        heard = done, None, "teardown", not fits, fits, None, 1.0, StartMethod.SPAWN
        return events.Attempted(*heard, had_company=had_company)

    def play(self):
        for _ in range(100_000):
            number = self.draw.choice(list(self.lanes))
            if next(self.lanes[number], "over") == "over":
                del self.lanes[number]
            if not self.lanes:
                return
        pytest.fail(f"lanes {list(self.lanes)} wait for ever")


def test_with_known_sizes_what_runs_never_exceeds_a_device_and_every_test_runs_once():
    for seed in range(300):
        (model := Model(seed, knows_sizes=True)).play()
        assert model.passed == model.attempts == Counter(range(len(model.tests))), seed


def test_with_unknown_sizes_every_test_passes_by_its_second_attempt():
    most = 0
    for seed in range(300):
        (model := Model(seed, knows_sizes=False)).play()
        assert model.passed == Counter(range(len(model.tests))), seed
        most = max(most, *model.attempts.values())
    assert most == 2


def test_only_so_many_small_tests_pass_a_large_one():
    reservations = Reservations(["0"], {"0": Room(TOTAL, 0, 0)})
    reservations.ask(Holder(1), Need(bytes=20))
    reservations.ask(Holder(0), Need(bytes=90))
    for passed in range(100):  # Each starts before the last has ended.
        reservations.ask(Holder(passed + 2), Need(bytes=20))
        reservations.release(passed + 1)
        if reservations.granted(0):
            break
    assert passed == MOST_OVERTAKES


def test_a_reservation_waits_for_earlier_users_and_holds_back_later_ones():
    reservations = Reservations(["0", "1", "2"])
    for lane, gpus in ((1, None), (0, 2), (3, None), (2, None)):
        reservations.ask(Holder(lane), Need(gpus))
    assert [reservations.granted(lane) for lane in range(4)] == [False, True, True, False]
    reservations.release(1)
    assert [reservations.granted(lane) for lane in (0, 3)] == [True, False]


def test_lanes_go_round_the_devices_that_are_not_filled():
    rooms = {
        name: Room(TOTAL, others, CONTEXT) for name, others in zip("abc", (0, 80, 20), strict=True)
    }
    reservations = Reservations("abc", rooms)
    assert ["".join(reservations.order(lane)) for lane in range(3)] == ["acb", "cab", "acb"]
    reservations.ask(Holder(1), Need(bytes=90))
    assert reservations.order(1)[0] == "a"


def test_an_exclusive_device_is_given_up_before_another_worker_gets_it():
    reservations = Reservations("a", {"a": Room(TOTAL, 0, 0, is_exclusive=True)})
    for lane in range(2):
        reservations.ask(Holder(lane), Need(bytes=1), can_make_way=True)
    reservations.hear(Holder(0), {"a": Use(1, 0, 0, TOTAL)})
    reservations.release(0)
    assert (reservations.granted(1), reservations.must_make_way(0)) == (False, True)
    reservations.forget(Holder(0))
    assert reservations.granted(1)
