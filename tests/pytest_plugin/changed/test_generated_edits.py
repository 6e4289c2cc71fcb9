"""Generated projects and edits, with plain pytest as the judge. `benchmarks/` runs thousands."""

import edit_series
import pytest

SEEDS = range(100, 112)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_test_is_left_out_or_run_to_another_result_than_pytests(project, seed):
    tally, wrong = edit_series.compare(project, seed, edits=3)
    assert not wrong, wrong[0]
    assert tally["left out"] > 0
