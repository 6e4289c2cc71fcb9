from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from torchrig._schedule import shards
from torchrig._schedule.bundles import Costs, Placement, pack
from torchrig._schedule.costs import expected_seconds
from torchrig._schedule.queue import SPLIT_AFTER, Queue, predict

placements = st.builds(
    Placement,
    file=st.sampled_from("abc"),
    scope=st.sampled_from("xy"),
    bonds=st.lists(st.sampled_from("pqrs"), max_size=2).map(tuple) | st.just(()),
    slow=st.sampled_from([None] * 8 + [True, False]),
)
quick = settings(derandomize=True, deadline=None, database=None, max_examples=300)
suites = st.lists(placements, max_size=30), st.integers(1, 4), st.randoms(use_true_random=False)


def drawn_costs(tests, random):
    return Costs(
        [random.choice([0, 0.01, 0.3, 0.3, 5]) for _ in tests], {"a": random.choice([0, 1])}
    )


def queue_of(tests, lanes, costs=None):
    costs = costs or Costs([0] * len(tests), {})
    return Queue(tests, costs, pack(tests, costs, lanes), lanes)


@quick
@given(*suites)
def test_each_test_is_taken_once_and_bonded_tests_by_one_lane(tests, lanes, random):
    queue, now, active, taken = (
        queue_of(tests, lanes, drawn_costs(tests, random)),
        0.0,
        list(range(lanes)),
        [],
    )
    while active:
        lane = random.choice(active)
        if (index := queue.take(lane, now)) is not None:
            taken.append((index, lane))
            queue.peek(lane)
        elif (chance := queue.next_chance()) is None:
            active.remove(lane)
        else:
            assert chance > now
            now = chance
    assert sorted(index for index, _ in taken) == list(range(len(tests)))
    for bond in "pqrs":
        assert len({lane for index, lane in taken if bond in tests[index].bonds}) <= 1
    if lanes == 1 and not any(test.slow for test in tests):
        assert taken == sorted(taken)


def test_files_stay_whole_while_others_wait_or_while_they_are_quick():
    queue = queue_of([Placement(file) for file in "aaaabc"], 2, Costs([0.01] * 6, {}))
    assert [queue.take(lane, 0) for lane in (0, 1, 1, 1)] == [0, 4, 5, None]
    assert queue.next_chance() == SPLIT_AFTER
    assert [queue.take(lane, SPLIT_AFTER) for lane in (1, 0, 1)] == [2, 1, 3]


def test_a_split_prefers_the_gap_between_two_classes():
    queue = queue_of([Placement("a", scope) for scope in "xxxxxxyyy"], 2)
    assert [queue.take(0, 0), queue.take(1, 0)] == [0, 6]


@quick
@given(*suites)
def test_no_test_is_lost_or_repeated_whatever_lanes_die(tests, lanes, random):
    queue, finished, running, deaths, now = (
        queue_of(tests, lanes, drawn_costs(tests, random)),
        [],
        {},
        12,
        0,
    )
    while len(finished) < len(tests):
        lane, now = random.randrange(lanes) if deaths else now % lanes, now + 1
        assert now < 2000, "some tests are never handed out"
        if deaths and random.random() < 0.3:
            deaths -= 1
            queue.give_back(lane, running.pop(lane, None))
        elif lane in running:
            finished.append(running.pop(lane))
        elif (index := queue.take(lane, now)) is not None:
            held = {bond for other in running.values() for bond in tests[other].bonds}
            assert held.isdisjoint(tests[index].bonds)
            running[lane] = index
            queue.peek(lane)
        deaths *= now < 200
    assert sorted(finished) == list(range(len(tests)))
    assert [queue.take(lane, now) for lane in range(lanes)] == [None] * lanes


def test_slow_tests_start_first_unless_their_fixture_costs_too_much():
    tests = [
        Placement("a"),
        Placement("a"),
        Placement("b"),
        Placement("b"),
        Placement("c", slow=True),
        Placement("d"),
        Placement("e"),
    ]
    costs = Costs([0.1, 9, 8, 0.1, 0.5, 0.1, 0.1], {"b": 2})
    bundles = pack(tests, costs, 2)
    assert [(each.units, each.is_slow) for each in bundles] == [
        ([[1]], True),
        ([[4]], True),
        ([[2, 3]], False),
        ([[5], [6]], False),
        ([[0]], False),
    ]
    assert round(predict(tests, costs, bundles, 2), 6) == 11.4


def test_an_unknown_test_is_like_its_nearest_kin():
    known = {"a::f[1]": 4.0, "a::g": 2.0, "b::h": 0.0, "gone::x": 999.0}
    names = ["a::f[1]", "a::g", "b::h", "a::f[2]", "a::new", "c::new", "c::marked"]
    assert expected_seconds(names, known, [False] * 6 + [True])[3:] == [4, 3, 2, 40]


@quick
@given(*suites)
def test_shards_are_the_same_in_any_order_and_keep_groups_whole(tests, count, random):
    costs, order = drawn_costs(tests, random), list(range(len(tests)))
    chosen = shards.split(list(map(str, order)), tests, costs, count)
    assert set(chosen) <= set(range(count))
    random.shuffle(order)
    shuffled = Costs([costs.seconds[n] for n in order], costs.setups)
    assert shards.split(list(map(str, order)), [tests[n] for n in order], shuffled, count) == [
        chosen[n] for n in order
    ]
    for bond in "pqrs":
        assert (
            len({shard for shard, test in zip(chosen, tests, strict=True) if bond in test.bonds})
            <= 1
        )


def test_shards_are_even_and_divide_few_files():
    draw = Random(0)
    for _ in range(30):
        tests = [Placement(f"f{int(draw.paretovariate(0.6)) % 40}") for _ in range(600)]
        seconds = [draw.lognormvariate(-3, 1.5) for _ in tests]
        chosen = shards.split(list(map(str, range(600))), tests, Costs(seconds, {}), 4)
        loads = [
            sum(each for each, shard in zip(seconds, chosen, strict=True) if shard == n)
            for n in range(4)
        ]
        assert max(loads) <= 1.04 * max(sum(seconds) / 4, *seconds)
        visits = set(zip(tests, chosen, strict=True))
        assert len(visits) <= 1.75 * len(set(tests))


def test_a_file_that_is_slow_to_import_is_split_only_if_its_tests_outlast_that():
    for seconds, splits_at in ((0.1, 5), (2.0, 0)):
        tests, costs = [Placement("a")] * 6, Costs([seconds] * 6, {})
        queue = Queue(tests, costs, pack(tests, costs, 2, reorders=False), 2)
        queue.head_starts = {"a": 5}
        assert queue.take(0, 0) == 0
        if splits_at:
            assert (queue.take(1, 0), queue.next_chance()) == (None, splits_at)
        assert queue.take(1, splits_at) is not None
