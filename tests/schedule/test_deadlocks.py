"""The proof for NCCL, whose calls only queue work, and the share of `-j`."""

from fractions import Fraction

import pytest

from torchrig._schedule.deadlocks import (
    Collective,
    Communicator,
    Launch,
    State,
    Whereabouts,
    is_deadlock,
)
from torchrig._schedule.reservations import Holder, Need, Reservations

BOTH = Communicator("0", (0, 1))
PAIR = Communicator("0", (0, 1), is_of_a_pair=True)


def collective(name, *, is_pending=True):
    return Collective(("0", (0, 1)), 1, name, (("float32", (4,)),), is_pending, Launch(BOTH, 0))


def transfer(name, sender, position=0, on=PAIR, *, is_pending=True):
    route = f"from {sender}", (sender, 1 - sender)
    return Collective(route, 1, name, (), is_pending, Launch(on, position))


def rank(state, *calls, since=0, at=60, **more):
    return Whereabouts(State[state], since, at, collectives=calls, **more)


@pytest.mark.parametrize(
    ("other", "is_proved"),
    [
        (rank("QUEUED", collective("all_reduce")), False),
        (rank("QUEUED", collective("broadcast")), True),
        (rank("QUEUED", collective("broadcast"), since=59), False),
        (rank("QUEUED", collective("broadcast"), at=1), False),
        (rank("RETURNED"), True),
        (rank("RETURNED", collective("all_reduce", is_pending=False)), False),
        (rank("RETURNED", has_lost_count=True), False),
        (rank("RUNNING"), False),
        (None, False),
        (rank("QUEUED", transfer("recv", 0)), False),
        (rank("SYNCHRONISING", transfer("recv", 0)), True),
        (rank("QUEUED", transfer("recv", 0, on=BOTH)), True),
        (rank("JOINING", joining=BOTH), False),
        (rank("JOINING", joining=PAIR), True),
        (rank("WAITING"), True),
    ],
)
def test_beside_a_rank_that_waits_for_all_reduce(other, is_proved):
    assert is_deadlock([rank("SYNCHRONISING", collective("all_reduce")), other]) == is_proved


@pytest.mark.parametrize(("second", "is_proved"), [(0, False), (1, True)], ids=["a batch", "apart"])
def test_ranks_that_both_receive_first(second, is_proved):
    ranks = [
        rank("QUEUED", transfer("recv", 1 - own), transfer("send", own, position=second))
        for own in (0, 1)
    ]
    assert is_deadlock(ranks) == is_proved


def test_a_small_send_may_end_before_its_receive_has_started():
    sender = rank("RETURNED", transfer("send", 0, is_pending=False))
    assert not is_deadlock([sender, rank("SYNCHRONISING", transfer("recv", 0))])


def test_a_rank_that_may_be_computing_may_yet_come_to_gloo():
    listening = rank("QUEUED", transfer("recv", 1))
    assert not is_deadlock([listening, rank("WAITING")])


def test_a_large_group_runs_alone_and_is_not_passed():
    reservations = Reservations([])
    for lane, size in enumerate([1, 9, 1]):
        reservations.ask(Holder(lane), Need(share_of_jobs=Fraction(size, 3)))
    assert [*map(reservations.granted, range(3))] == [True, False, False]
    reservations.release(0)
    assert [*map(reservations.granted, (1, 2))] == [True, False]
