import pytest

from torchrig._schedule.resources import Reservations, default_jobs, rotated

GIB = 2**30


@pytest.mark.parametrize(
    ("cores", "memory", "cap", "devices", "jobs"),
    [
        (2, 64, 0, 0, 2),
        (64, 64, 0, 0, 8),
        (64, 3, 0, 0, 3),
        (64, 64, 20, 0, 3),
        (64, 64, 0, 16, 16),
        (64, 64, 0, 1, 1),
        (4, 0, 0, 0, 1),
    ],
)
def test_default_jobs(cores, memory, cap, devices, jobs):
    assert default_jobs(cores=cores, memory=memory * GIB, cap=cap * GIB, devices=devices) == jobs


def test_rotation_keeps_every_device():
    assert [rotated(["4", "6", "7"], lane) for lane in (1, 3)] == [["6", "7", "4"], ["4", "6", "7"]]


def test_a_reservation_waits_for_earlier_users_and_holds_back_later_ones():
    reservations = Reservations(devices=3)
    for lane, gpus in ((1, None), (0, 2), (3, None), (2, None)):
        reservations.ask(lane, gpus)
    assert [reservations.granted(lane) for lane in range(4)] == [False, True, True, False]
    reservations.release(1)
    assert [reservations.granted(lane) for lane in (0, 3)] == [True, False]
