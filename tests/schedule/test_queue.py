from hypothesis import given, settings
from hypothesis import strategies as st

from torchrig._schedule.queue import SPLIT_AFTER, Placement, Queue

placements = st.builds(
    Placement,
    file=st.sampled_from("abc"),
    scope=st.sampled_from("xy"),
    bonds=st.lists(st.sampled_from("pqrs"), max_size=2).map(tuple) | st.just(()),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(placements, max_size=30), st.integers(1, 4), st.randoms(use_true_random=False))
def test_each_test_is_taken_once_and_bonded_tests_by_one_lane(tests, lanes, random):
    queue, now, active, taken = Queue(tests, lanes), 0.0, list(range(lanes)), []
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
    if lanes == 1:
        assert taken == sorted(taken)


def test_files_stay_whole_while_others_wait_or_while_they_are_quick():
    queue = Queue([Placement(file) for file in "aaaabc"], 2)
    assert [queue.take(lane, 0) for lane in (0, 1, 1, 1)] == [0, 4, 5, None]
    assert queue.next_chance() == SPLIT_AFTER
    assert [queue.take(lane, SPLIT_AFTER) for lane in (1, 0, 1)] == [2, 1, 3]


def test_a_split_prefers_the_gap_between_two_classes():
    queue = Queue([Placement("a", scope) for scope in "xxxxxxyyy"], 2)
    assert [queue.take(0, 0), queue.take(1, 0)] == [0, 6]
