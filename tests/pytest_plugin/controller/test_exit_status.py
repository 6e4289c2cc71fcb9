"""Green needs proof: what goes wrong outside a test's phases reaches every report."""

import json
import signal

import pytest

TWO = "def test_a(): pass\ndef test_b(): pass"
BETWEEN = """
    ran = []
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(item):
        if ran: {}
        ran.append(item)
        return (yield)
"""


def markdown(project):
    project.run(
        "torchrig",
        "show",
        project.scratch.joinpath("record.json").rename(project.path / "r.json"),
        "--markdown=r.md",
        "--html=r.html",
    )
    return (project.path / "r.md").read_text()


@pytest.mark.parametrize(
    ("act", "evidence"),
    [("segfault()", "SIGSEGV"), ("1 / 0", "ZeroDivisionError"), ("os._exit(0)", "status 0")],
)
def test_a_death_between_tests_fails_the_run_and_no_test(project, act, evidence):
    project.tests(BETWEEN.format(act), "conftest.py")
    project.tests(TWO)
    run = project.rig("-j1", "--retries=1")
    assert (run.status, set(run.outcomes.values())) == (1, {"passed"})
    assert run.last_line == "2 passed, 1 failed outside a test"
    (fault,) = run.record["faults"]
    assert evidence in fault
    assert "after test_it.py::test_a and before test_it.py::test_b" in fault
    assert evidence in run.junit.find(".//error").text
    assert markdown(project).startswith("### Tests (failed): 2 passed")
    assert "Tests (failed)" in (project.path / "r.html").read_text()


def test_a_death_while_a_leak_check_waits(project):
    project.tests("""
        import torchrig
        NPU = torchrig.Backend("npu")
        def test_caches():
            if first_time():
                open("pid", "w").write(str(os.getpid()))
            elif first_time("kill"):
                os.kill(pid := int(open("pid").read()), signal.SIGSEGV)
                while alive(pid): pass
            if not hasattr(NPU, "full"): NPU.allocated(1, 100)
            NPU.full = True
        def test_later(): pass
    """)
    run = project.rig("-j1", "--leaks")
    assert (run.status, "SIGSEGV" in run.record["faults"][0]) == (1, True)


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="pytest misses it too")
def test_a_thread_that_raises_after_its_test(project):
    project.tests("""
        def write():
            time.sleep(0.3)  # Past the moment at which its worker is replaced.
            raise ValueError("the writer failed")
        def test_a(): threading.Thread(target=write).start()
        def test_b(): pass
    """)
    run = project.rig("-j1", "-Werror")
    assert (run.status, "the writer failed" in run.record["faults"][0]) == (1, True)


@pytest.mark.parametrize("flag", ["--leaks", "--retries=1"])
def test_shouldfail_in_the_last_teardown(project, flag):
    project.tests("""
        @pytest.fixture(scope="session", autouse=True)
        def gate(request):
            yield
            request.session.shouldfail = "over budget"
        def test_a(): pass
    """)
    run = project.rig("-j1", flag)
    assert (run.status, "over budget" in run.output) == (1, True)
    assert run.junit.find(".//error") is not None


def test_exit_in_a_teardown_keeps_that_tests_failure(project):
    project.tests("""
        @pytest.fixture
        def board():
            yield
            pytest.exit("reset the board")
        def test_a(): pass
        def test_b(board): assert False, "the real cause"
        def test_c(): pass
    """)
    run = project.rig("-j1")
    assert (run.status, run.last_line) == (2, "1 failed, 1 passed")
    assert (run.outcomes["test_c"], run.record["complete"]) == ("not-run", False)


def test_exit_with_0_is_green_only_if_all_before_it_have_run(project):
    project.tests("def test_a(): pass\ndef test_b(): pytest.exit('enough', 0)\ndef test_c(): 1 / 0")
    assert project.rig("-j1").status == 0
    assert markdown(project).startswith("### Tests (incomplete)")
    project.tests(
        "def test_a(): 1 / 0\n@pytest.mark.rig(slow=True)\ndef test_b(): pytest.exit('enough', 0)"
    )
    assert project.rig("-j1").status == 2


@pytest.mark.parametrize("excuse", ["skip", "xfail"])
def test_only_a_pass_excuses_a_failure(project, excuse):
    project.tests(
        f"def test_it():\n    assert not first_time(), 'the real cause'\n    pytest.{excuse}('busy')"
    )
    run = project.rig("--retries=1")
    assert (run.status, run.outcomes) == (1, {"test_it": "failed"})
    assert "the real cause" in run.failure("test_it")["message"]


def test_a_check_that_cannot_run_is_refused_or_named(project):
    project.tests(TWO)
    assert "does nothing without --rig" in (run := project.pytest("--rig-leaks")).output
    assert run.status == project.rig("--leaks", "--pdb").status == 4
    project.write("pytest.ini", "[pytest]\nrig_leaks = true\naddopts = --rig-timeout=9")
    run = project.pytest()
    assert (run.status, "no leaks are checked" in run.output) == (0, True)


def test_a_marker_that_comes_too_late(project):
    project.tests("""
        @pytest.fixture
        def checked(request): request.applymarker(pytest.mark.rig(leaks=True))
        def test_it(checked): pass
    """)
    run = project.rig()
    assert (run.status, "rig(leaks=) was added after collection" in run.output) == (1, True)
    project.rig("--leaks").assert_passed(1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_never_leaves_a_green_record(project, number):
    project.tests(
        """
        def pytest_terminal_summary(config):
            if not hasattr(config, "workerinput"):
                meet("reporting")
                meet("signalled")
        """,
        "conftest.py",
    )
    project.tests("def test_a(): pass\ndef test_b(): meet('running'); hang()")
    controller = project.start_rig("-j1")
    project.wait_for("running")
    controller.send_signal(number)
    project.wait_for("reporting")
    controller.send_signal(number)
    if number == signal.SIGTERM:
        project.wait_for("signalled")
    run = project.finish(controller)
    assert (run.record["exit_status"] != 0, run.record["complete"]) == (True, False)
    if number == signal.SIGTERM:
        assert run.status == run.record["exit_status"] == 2
        assert markdown(project).startswith("### Tests (interrupted): 1 passed")


@pytest.mark.parametrize("cause", ["conftest", "--timeout=soon", "--no-such-flag"])
def test_a_run_that_cannot_start_leaves_no_green_report(project, cause):
    project.tests(TWO)
    command = ["torchrig", "test", "--json=r.json", "--html=r.html", "--junitxml=r.xml"]
    assert project.run(*command).status == 0
    (record := project.path / "r.json").chmod(0o600)
    if cause == "conftest":
        project.write("conftest.py", "import no_such_module")
    assert project.run(*command, *[cause] * (cause != "conftest")).status == 4
    assert (json.loads(record.read_text())["exit_status"], record.stat().st_mode & 0o777) == (
        4,
        0o600,
    )
    for name in ("r.html", "r.xml"):
        assert "did not finish" in (project.path / name).read_text()


def test_a_missing_shard_is_not_headed_passed(project):
    project.tests(TWO)
    project.rig("--shard=1/2")
    assert markdown(project).startswith("### Tests (incomplete)")


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="pytest misses it too")
def test_the_next_test_cannot_excuse_a_threads_exception(project):
    project.tests("""
        GO = threading.Event()
        def test_a(): threading.Thread(target=lambda: GO.wait() / 0).start()
        @pytest.mark.xfail
        def test_b(): pass
    """)
    project.tests(
        "def pytest_runtest_logfinish():\n    if 'test_it' in sys.modules: sys.modules['test_it'].GO.set()",
        "conftest.py",
    )
    run = project.rig("-j1", "-Werror")
    assert (run.status, "ZeroDivisionError" in run.record["faults"][0]) == (1, True)
