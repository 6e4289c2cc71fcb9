"""Which tests share a process, and which share a moment."""

from collections import Counter

import pytest

PIDS = """
    @pytest.mark.parametrize("n", range(2))
    def test_it(n): note(os.getpid())
"""


def grouping(values):
    """Number values by first appearance: [7, 7, 9] gives [0, 0, 1]."""
    return [list(dict.fromkeys(values)).index(value) for value in values]


@pytest.mark.parametrize(
    ("level", "processes"),
    [("worker", [0, 0, 0, 0]), ("file", [0, 0, 1, 1]), ("test", [0, 1, 2, 3])],
)
def test_isolation_levels(project, level, processes):
    project.tests(PIDS, "test_a.py")
    project.tests(PIDS, "test_b.py")
    assert project.rig("-j1", f"--isolate={level}").status == 0
    assert grouping(project.notes()) == processes


def test_the_marker_isolates_one_test_and_fixtures_are_torn_down_around_it(project):
    project.tests("""
        @pytest.fixture(scope="session", autouse=True)
        def wide():
            note("up")
            yield
            note("down")
        def test_a(): pass
        def test_b(): pass
        @pytest.mark.rig(isolate="test")
        def test_c(): note("alone")
        def test_d(): pass
    """)
    project.rig("-j1").assert_passed(4)
    assert project.notes() == ["up", "down", "up", "alone", "down", "up", "down"]


def test_one_file_is_split_rather_than_leave_a_core_idle(project):
    project.tests("def test_a(): meet('both')\ndef test_b(): meet('both', 'other')")
    project.rig("-j2", "--timeout=30").assert_passed(2)


def test_tests_behind_a_slow_one_move_and_a_session_fixture_is_built_once_a_worker(project):
    project.tests(
        "@pytest.fixture(scope='session', autouse=True)\ndef wide(): note(os.getpid())",
        "conftest.py",
    )
    project.tests("def test_slow(): meet('x')\ndef test_behind(): meet('x', 'other')", "test_a.py")
    project.tests("def test_quick(): pass", "test_b.py")
    project.rig("-j2", "--timeout=30").assert_passed(3)
    assert list(Counter(project.notes()).values()) == [1, 1]


def test_a_group_never_overlaps_even_across_files_crashes_and_processes(project):
    for name in "abc":
        project.tests(
            f"""
            import fcntl
            @pytest.mark.rig(group="db")
            @pytest.mark.parametrize("n", range(3))
            def test_{name}(n):
                with open("db.lock", "w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    note(os.environ["PYTEST_XDIST_WORKER"])
                    if first_time(): segfault()
            def test_free_{name}(): pass
            """,
            f"test_{name}.py",
        )
    run = project.rig("-j3", "--isolate=file")
    assert Counter(run.outcomes.values()) == {"passed": 11, "crashed": 1}
    assert len(set(project.notes())) == 1


def test_retries_use_a_fresh_worker_and_report_flaky(project):
    project.tests("""
        SEEN = []
        def test_flaky():
            SEEN.append(1)
            assert len(SEEN) == 1 and not first_time("a"), "cold cache"
        def test_crashes_once():
            if first_time("b"): segfault()
        def test_broken():
            note(os.getpid())
            assert False
    """)
    run = project.rig("--retries=2", "-j1")
    assert list(run.outcomes.values()) == ["flaky", "flaky", "failed"]
    assert [test["attempts"] for test in run.tests.values()] == [2, 2, 3]
    assert len(set(project.notes())) == 3
    assert "FLAKY test_it.py::test_flaky (attempt 2; at first: AssertionError: cold" in run.output
    assert [verdict for *_, verdict in run.verdicts] == ["failed", "passed", "passed"]
    assert run.last_line == "1 failed, 2 passed, 4 rerun"


def test_only_a_failure_that_looks_like_a_collision_gets_the_hint(project):
    project.tests("def test_it(): assert False")
    assert "group=" not in project.rig("-j2").output
    project.tests("def test_it(): os.mkdir('.')")
    assert "group=" not in project.rig("-j2").output
    project.tests("def test_it(): meet('both'); os.mkdir('.')")
    project.tests("def test_other(): meet('both', 'other')", "test_other.py")
    assert 'try -j1, or mark them @pytest.mark.rig(group="name")' in project.rig("-j2").output


def test_a_long_test_is_named_while_it_runs(project):
    project.write(
        "conftest.py",
        "from torchrig._pytest.controller import lane\nlane.SLOW_NOTICE_SECONDS = 0.2",
    )
    project.tests("def test_long(): meet('named')")
    controller = project.start_rig("-j2")
    line = next(line for line in controller.stdout if b"still running" in line)
    project.wait_for("named")
    assert line.startswith(
        b"torchrig: still running after 0.2 s: test_it.py::test_long (it may take 30"
    )
    project.finish(controller).assert_passed(1)


@pytest.mark.parametrize("last", ["", "def test_last(errors): pass"])
def test_a_retry_does_not_excuse_a_shared_fixtures_teardown(project, last):
    project.tests(f"""
        @pytest.fixture(scope="module")
        def errors():
            yield (logged := [])
            assert not logged
        def test_logs(errors): errors.append("boom")
        def test_flaky(errors): assert not first_time()
        {last}
    """)
    run = project.rig("-j1", "--retries=1")
    assert (run.status, run.outcomes["test_flaky"]) == (1, "error")
    assert "boom" in run.failure("test_flaky")["details"]


def test_faults_among_very_quick_tests_cost_only_themselves(project):
    project.tests("""
        @pytest.mark.parametrize("n", range(120))
        def test_it(n):
            note(n)
            assert "stray" not in [each.name for each in threading.enumerate()]
            if n == 20: segfault()
            if n == 40: threading.Thread(target=hang, name="stray", daemon=True).start()
            if n == 60: assert False
            if n == 100: pytest.exit("enough")
    """)
    project.write(
        "conftest.py", "import torchrig._schedule.attempts as attempts\nattempts.QUICK_SECONDS = 60"
    )
    run = project.rig("-j1")
    assert project.notes() == sorted([*range(101), 20])  # The crash is tried without a fork too.
    expected = {20: "crashed", 60: "failed"} | dict.fromkeys(range(100, 120), "not-run")
    assert list(run.outcomes.values()) == [expected.get(n, "passed") for n in range(120)]


def test_faults_in_a_long_run_of_quick_tests_cost_only_their_own(project):
    project.tests("""
        @pytest.mark.parametrize("n", range(900))
        def test_it(n):
            note(n)
            if n == 300: segfault()
            if n == 500: os.chdir("/")
            assert n != 700
    """)
    run = project.rig("-j1")
    assert project.notes() == sorted([*range(900), 300])  # The crash is tried without a fork too.
    assert {name: outcome for name, outcome in run.outcomes.items() if outcome != "passed"} == {
        "test_it[300]": "crashed",
        "test_it[700]": "failed",
    }
