"""`benchmarks/chaos_run.py` is the long form."""

import chaos
import pytest


@pytest.mark.parametrize(
    ("seed", "flags"), [(0, []), (1, ["--rig-isolate=test"]), (2, ["--rig-start=spawn"])]
)
def test_a_run_under_faults_reports_each_test_once_and_leaves_nothing(project, seed, flags):
    faults, problems, output = chaos.run(project, seed, flags, faults=14, tests=12, quick=True)
    assert problems == [], output
    assert faults.total() > 0


def test_a_stopped_fork_server_is_resumed_and_costs_no_test(project):
    project.tests("""
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            os.kill(os.getppid(), signal.SIGSTOP)
    """)
    project.rig("-j1", "--isolate=test", "--timeout=0").assert_passed(2)


def test_a_fork_server_whose_forks_cannot_start_is_replaced(project):
    project.tests("""
        import resource

        def test_spoils():
            resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (12, 12))

        @pytest.mark.parametrize("n", range(3))
        def test_later(n): pass
    """)
    project.rig("-j1", "--isolate=test").assert_passed(4)


def test_a_fork_server_that_is_killed_while_it_collects_again_fails_no_file(project):
    project.tests("""
        if not first_time("import") and first_time("again"):
            os.kill(os.getpid(), signal.SIGKILL)

        def test_kills():
            if first_time():
                os.kill(os.getppid(), signal.SIGKILL)
                hang()
    """)
    project.rig("-j1").assert_passed(1)


def test_running_out_of_descriptors_costs_one_test(project):
    project.tests("""
        import resource

        def test_leaks():
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            while True:
                os.dup(0)

        def test_later():
            open(__file__).close()
    """)
    outcomes = project.rig("-j1", "--tb=no").outcomes
    assert outcomes["test_leaks"] != "passed"
    assert outcomes["test_later"] == "passed"


FORKS_DIE = """
    from torchrig._pytest.child.worker import Worker

    if "PYTEST_XDIST_WORKER" in os.environ and any(map(first_time, {loads})):
        os.register_at_fork(after_in_child=lambda: setattr(Worker, "work", lambda *_: os._exit(3)))
"""


@pytest.mark.parametrize(
    ("loads", "method"), [("ab", "collected-template"), ("abcde", "torch-template")]
)
def test_one_sick_fork_server_after_another(project, loads, method):
    project.tests(FORKS_DIE.format(loads=list(loads)), "conftest.py")
    project.tests("@pytest.mark.parametrize('n', range(6))\ndef test_it(n): pass")
    run = project.rig("-j1")
    assert (list(run.outcomes.values())[1:], run.record["start"]) == (["passed"] * 5, method)
