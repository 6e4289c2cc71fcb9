import asyncio
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from torchrig._pytest.features.blame.search import find_culprits


def blame(count, fails):
    runs = []

    async def fails_after(tests):
        runs.append(tests)
        return fails(tests)

    return *asyncio.run(find_culprits(range(count), fails_after)), len(runs)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(0, 999), min_size=1, max_size=4))
def test_exactly_the_needed_tests_are_found_in_few_runs(needed):
    verdict, culprits, runs = blame(1000, needed.issubset)
    assert (verdict, culprits) == ("order", sorted(needed))
    assert runs <= 10 + 11 * len(needed)


def test_a_failure_that_comes_and_goes_blames_nobody():
    for period in range(2, 9):
        outcomes = itertools.cycle([False] * (period - 1) + [True])
        assert blame(50, lambda tests, outcomes=outcomes: next(outcomes))[:2] == ("sometimes", [])
