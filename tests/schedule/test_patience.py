from torchrig._records.ending import Ending
from torchrig._schedule.starting import Patience

KILLED, HUNG = Ending("exit", -9), Ending("timeout")


def test_five_kills_or_two_hangs_end_it():
    kills, hangs = Patience(int), Patience(int)
    assert [kills.outlasts(KILLED) for _ in range(5)] == [True] * 4 + [False]
    assert [hangs.outlasts(HUNG) for _ in range(2)] == [True, False]


def test_progress_renews_it():
    done = []
    patience = Patience(done.__len__)
    for _ in range(10):
        assert patience.outlasts(HUNG)
        done.append(1)
