import pytest

from torchrig._records.devices import Room
from torchrig._schedule.resources import default_jobs, jobs_that_fit, rotated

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


@pytest.mark.parametrize(
    ("rooms", "size", "jobs"),
    [
        ([Room(80, 0, 1)], 1, 8),
        ([Room(80, 0, 1)], 19, 4),
        ([Room(80, 40, 1)], 19, 2),
        ([Room(80, 0, 1), Room(80, 40, 1)], 19, 4),
        ([Room(80, 0, 1)], 90, 1),
    ],
)
def test_jobs_that_fit(rooms, size, jobs):
    assert jobs_that_fit(rooms, [size] * 10, size) == jobs
