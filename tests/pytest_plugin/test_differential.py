"""`benchmarks/against_pytest.py` runs many more of these."""

import differential
import pytest


@pytest.mark.parametrize("seed", range(36))
def test_no_false_pass_no_command_that_passes_and_a_healthy_suite_has_pytests_outcomes(
    project, seed
):
    *_, wrong = differential.compare(project, seed)
    assert wrong is None, wrong


@pytest.mark.parametrize("seed", [223, 1158, 1175, 1278, 1344, 1420])
def test_suites_that_once_gave_a_false_pass(project, seed):
    *_, wrong = differential.compare(project, seed, has_session_hooks=False)
    assert wrong is None, wrong


def test_those_seeds_make_healthy_suites_and_each_kind_of_fault():
    faults = [differential.generate(seed).faults for seed in range(36)]
    assert faults.count([]) >= 5
    for kind in ("fixture's setup", "fixture's teardown", "the hook", "a test does"):
        assert kind in str(faults)


@pytest.mark.parametrize("seed", [2311, 2414, 2491])
def test_suites_whose_last_hooks_once_went_unheard(project, seed):
    *_, wrong = differential.compare(project, seed)
    assert wrong is None, wrong
