"""The proof for NCCL, whose ranks cannot be seen to sleep, and the share of `-j`."""

from fractions import Fraction

import pytest

from torchrig._schedule.deadlocks import Collective, State, Whereabouts, is_deadlock
from torchrig._schedule.reservations import Holder, Need, Reservations


def spinning(name, since=0, at=60):
    call = Collective(("0", (0, 1)), 1, name, (("float32", (4,)),), is_pending=True)
    return Whereabouts(State.SPINNING, since, at, collectives=[call])


@pytest.mark.parametrize(
    ("other", "is_proved"),
    [
        (spinning("all_reduce"), False),
        (spinning("broadcast"), True),
        (spinning("broadcast", since=59), False),
        (spinning("broadcast", at=1), False),
        (Whereabouts(State.RETURNED, 0, 60), True),
        (Whereabouts(State.RUNNING, 0, 60), False),
        (None, False),
    ],
)
def test_beside_a_rank_in_all_reduce(other, is_proved):
    assert is_deadlock([spinning("all_reduce"), other]) == is_proved


def test_a_large_group_runs_alone_and_is_not_passed():
    reservations = Reservations([])
    for lane, size in enumerate([1, 9, 1]):
        reservations.ask(Holder(lane), Need(share_of_jobs=Fraction(size, 3)))
    assert [*map(reservations.granted, range(3))] == [True, False, False]
    reservations.release(0)
    assert [*map(reservations.granted, (1, 2))] == [True, False]
