"""Other plugins keep working."""

import pytest

XDIST = ("-p", "xdist")


def test_a_timeout_comes_from_the_first_place_that_gives_one(project):
    project.tests("""
        @pytest.mark.rig(timeout=0.6)
        @pytest.mark.timeout(0.1)
        def test_our_marker(): hang()
        @pytest.mark.timeout(0.5)
        def test_their_marker(): hang()
        @pytest.mark.timeout(0.3, method="thread")
        def test_their_thread(): hang()
        @pytest.mark.timeout(0.2)
        def test_beyond_their_signal():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            hang()
        @pytest.mark.timeout(0)
        def test_unlimited(): time.sleep(0.6)
        def test_flag(): hang()
    """)
    project.write("pytest.ini", "[pytest]\ntimeout = 0.1\nrig_timeout = 9")
    run = project.rig("-p", "timeout", "--timeout", "0.4", "-j2")
    assert run.outcomes["test_unlimited"] == "passed"
    assert {n: t["failures"][0]["message"] for n, t in run.tests.items() if "failures" in t} == {
        "test_our_marker": "timed out in call after 0.6 s",
        "test_their_marker": "Failed: Timeout (>0.5s) from pytest-timeout.",
        "test_their_thread": "timed out in call after 0.3 s",
        "test_beyond_their_signal": "timed out in call after 0.2 s",
        "test_flag": "timed out in call after 0.4 s",
    }


def test_timeout_after_the_separator_is_the_plugins(project):
    project.tests("def test_it(): hang()")
    run = project.rig("-p", "timeout", "--", "--timeout=0.2")
    assert "from pytest-timeout" in run.failure("test_it")["message"]
    assert " -- " in run.tests["test_it"]["reproduce"]


def test_randomly_shuffles_once_and_the_seed_repeats_it(project):
    project.tests("""
        import random
        @pytest.mark.parametrize("n", range(12))
        def test_it(n): note([n, random.random()])
    """)
    project.pytest("-p", "randomly", "-p", "no:cacheprovider", "--randomly-seed=4")
    plain = project.notes()
    assert plain != sorted(plain)
    project.rig("-p", "randomly", "--seed=4", "-j1", "--isolate=test").assert_passed(12)
    assert project.notes() == plain
    project.rig("-p", "randomly", "--randomly-seed=4", "-j2", "--start=spawn").assert_passed(12)
    assert sorted(project.notes()) == sorted(plain)


@pytest.mark.parametrize("others", [(), XDIST])
def test_rerunfailures(project, others):
    project.tests("""
        def test_flaky(): assert not first_time()
        def test_broken(): assert False
        def test_crash(): segfault()
    """)
    run = project.rig(*others, "-p", "rerunfailures", "--reruns=2", "-j2")
    assert run.outcomes == {"test_flaky": "flaky", "test_broken": "failed", "test_crash": "crashed"}
    assert (run.last_line, run.record["start"]) == (
        "2 failed, 1 passed, 3 rerun",
        "collected-template",
    )
    assert run.failure("test_crash")["phase"] == "call"


def test_hypothesis(project):
    project.tests("""
        from hypothesis import given, strategies
        @given(strategies.integers())
        def test_holds(n): assert n == n
        @given(strategies.integers())
        def test_shrinks(n): assert n < 17
    """)
    run = project.rig("-p", "hypothesispytest", "--hypothesis-show-statistics", "-j2")
    assert run.outcomes == {"test_holds": "passed", "test_shrinks": "failed"}
    assert "n=17" in run.failure("test_shrinks")["details"]
    assert "test_it.py::test_holds:\n" in run.output.partition("Hypothesis Statistics")[2]


@pytest.mark.parametrize("plugins", [(), XDIST])
def test_a_project_set_up_for_xdist(project, plugins):
    project.write("pytest.ini", "[pytest]\naddopts = -n 3 --dist loadgroup --strict-markers")
    project.tests("""
        @pytest.mark.parametrize("side", ["inside", "other"])
        def test_ids(side, worker_id, testrun_uid):
            meet("both", side)
            assert worker_id == os.environ["PYTEST_XDIST_WORKER"]
            note([worker_id, testrun_uid, os.environ["PYTEST_XDIST_WORKER_COUNT"]])
    """)
    for name in "ab":
        grouped = f"@pytest.mark.xdist_group('db')\ndef test_{name}(): pass"
        project.tests(grouped, f"test_later_{name}.py")
    run = project.rig(*plugins, "--timeout=30")
    run.assert_passed(4)
    ids, uids, counts = map(set, zip(*project.notes(), strict=True))
    assert (len(ids), len(uids), counts) == (2, 1, {"3"})
    assert run.tests["test_a"]["worker"] == run.tests["test_b"]["worker"]


def test_n_auto_and_loadfile(project):
    project.write("pytest.ini", "[pytest]\naddopts = -n auto --dist loadfile")
    project.tests("@pytest.mark.parametrize('n', range(4))\ndef test_it(n): note(os.getpid())")
    project.env["PYTEST_XDIST_AUTO_NUM_WORKERS"] = "3"
    assert project.rig(*XDIST).record["jobs"] == 3
    assert len(set(project.notes())) == 1
    assert project.rig(*XDIST, "-j2").record["jobs"] == 2


def test_xdist_hooks_and_worker_ids_read_at_configure_time(project):
    project.tests(
        """
        def pytest_configure(config):
            if hasattr(config, "workerinput"):
                config.port = config.workerinput["port"]
            else:
                os.environ["FROM_CONTROLLER"] = "yes"
        def pytest_configure_node(node): node.workerinput["port"] = f"port of {node.gateway.id}"
        def pytest_sessionfinish(session):
            if hasattr(session.config, "workeroutput"):
                session.config.workeroutput["used"] = session.config.port
        def pytest_testnodedown(node): note(node.workeroutput["used"])
        """,
        "conftest.py",
    )
    project.tests("""
        @pytest.mark.parametrize("n", range(2))
        def test_it(n, request, worker_id):
            assert request.config.port == f"port of {worker_id}"
            assert os.environ["FROM_CONTROLLER"] == "yes"
    """)
    project.rig(*XDIST, "-n2").assert_passed(2)
    assert sorted(project.notes()) == ["port of gw0", "port of gw1"]


def test_every_installed_plugin_at_once_under_plain_pytest_with_rig(project):
    del project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    project.tests("def test_crash(): segfault()\ndef test_fine(): pass")
    run = project.run("pytest", "--rig", "--rig-jobs", "2", "-W", "error")
    assert (run.status, run.last_line) == (1, "1 failed, 1 passed")


def test_xdists_fixtures_raise_no_warning_without_it(project):
    project.tests("def test_it(worker_id, testrun_uid): pass")
    project.rig("-Werror", "-n2", "--max-worker-restart=0").assert_passed(1)


def test_an_idle_node_goes_down_too(project):
    hooks = """
        def pytest_sessionfinish(session):
            getattr(session.config, "workeroutput", {})["said"] = 1
        def pytest_testnodedown(node): note([node.gateway.id, node.workeroutput["said"]])
    """
    project.tests(hooks, "conftest.py")
    project.tests("def test_it(): pass")
    project.rig("-p", "xdist", "-n2").assert_passed(1)
    assert sorted(project.notes()) == [["gw0", 1], ["gw1", 1]]


@pytest.mark.parametrize("plugins", [(), XDIST])
def test_a_conftest_chooses_what_n_auto_means(project, plugins):
    hook = (
        "@pytest.hookimpl(optionalhook=True)\ndef pytest_xdist_auto_num_workers(config): return 3"
    )
    project.tests(hook, "conftest.py")
    project.tests(
        "COUNT = os.environ['PYTEST_XDIST_WORKER_COUNT']\ndef test_it(): assert COUNT == '3'"
    )
    run = project.rig(*plugins, "-n", "auto")
    assert (run.status, run.record["jobs"]) == (0, 3), run.output


def test_xdists_helpers_and_its_other_hooks(project):
    project.tests(
        """
        import xdist
        def pytest_sessionstart(session):
            if xdist.is_xdist_controller(session): note(session.config.option.numprocesses)
        def pytest_xdist_setupnodes(specs): note(len(specs))
        def pytest_xdist_node_collection_finished(node, ids): note([node.gateway.id, *ids])
        def pytest_xdist_make_scheduler(): ...
        """,
        "conftest.py",
    )
    project.tests("def test_it(): pass")
    run = project.rig(*XDIST, "-n1")
    assert project.notes() == [1, 1, ["gw0", "test_it.py::test_it"]]
    assert "pytest_xdist_make_scheduler in conftest.py is not called" in run.output


def test_pytest_benchmarks_gate_is_refused_and_its_reports_are_warned_of(project):
    project.tests("def test_it(benchmark): benchmark(int)")
    run = project.rig("-p", "benchmark", "--benchmark-compare", "--benchmark-compare-fail=mean:5%")
    assert (run.status, "pytest --no-rig" in run.output) == (4, True)
    run = project.rig("-p", "benchmark", "--benchmark-autosave")
    assert (run.status, "times nothing in a worker" in run.output) == (0, True)


def test_func_only_leaves_the_setup_untimed(project):
    project.tests("""
        @pytest.fixture
        def slow(): time.sleep(1)
        @pytest.mark.timeout(0.3, func_only=True)
        def test_it(slow): pass
    """)
    project.rig("-p", "timeout", "--timeout=0.4").assert_passed(1)


def test_a_conftests_summary_shows_what_the_tests_left(project):
    project.tests(
        """
        ERRORS = []
        @pytest.fixture
        def errors(): return ERRORS
        def pytest_terminal_summary(terminalreporter):
            for each in ERRORS: terminalreporter.write_line(f"largest error: {each}")
        """,
        "conftest.py",
    )
    project.tests("def test_it(errors): errors.append(6 * 7)")
    assert project.rig().output.count("largest error: 42") == 1
