"""Over 200 seeded changes, each warm run gives what a cold one gives."""

import pytest
from warm_series import Series

CHANGES = 25


@pytest.mark.parametrize("seed", range(8))
def test_a_series_of_changes(project, warm, seed):
    series = Series(warm, seed)
    series.result("--warm")
    changes = []
    served = 0
    for _ in range(CHANGES):
        changes.append(series.change())
        found, was_warm = series.result("--warm")
        served += was_warm
        assert found == series.result()[0], changes
    assert 0 < served < CHANGES
