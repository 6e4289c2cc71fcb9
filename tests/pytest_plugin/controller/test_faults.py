"""Whatever a test does to its process costs that test, and no other."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

START_METHODS = {
    "collected-template": ([], ""),
    "torch-template": ([], "threading.Thread(target=hang, daemon=True).start()"),
    "spawn": (["--start", "spawn"], ""),
}


@pytest.mark.parametrize("method", START_METHODS)
def test_each_death_fails_its_own_test_in_its_own_phase(project, method):
    flags, at_import = START_METHODS[method]
    project.tests(f"""
        {at_import}
        @pytest.fixture
        def dies_in_setup(): segfault()
        @pytest.fixture
        def dies_in_teardown():
            yield
            os._exit(0)
        def test_before(): pass
        def test_setup(dies_in_setup): pass
        def test_call():
            print("step", 6 * 7)
            os.abort()
        def test_teardown(dies_in_teardown): pass
        @pytest.mark.xfail
        def test_xfail(): segfault()
        @pytest.mark.rig(timeout=0.5)
        def test_hang(): hang()
        def test_after(): pass
    """)
    run = project.rig("-j2", *flags)
    assert run.record["start"] == method
    assert run.status == 1
    endings = {
        name: (test["outcome"], *(failure["phase"] for failure in test.get("failures", [])))
        for name, test in run.tests.items()
    }
    assert endings == {
        "test_before": ("passed",),
        "test_setup": ("crashed", "setup"),
        "test_call": ("crashed", "call"),
        "test_teardown": ("crashed", "teardown"),
        "test_xfail": ("crashed", "call"),
        "test_hang": ("timeout", "call"),
        "test_after": ("passed",),
    }
    assert [verdict for *_, verdict in run.verdicts].count("failed") == 5
    failure = run.failure("test_call")
    assert "SIGABRT" in failure["message"]
    assert re.search(r'test_it.py", line \d+ in test_call', failure["details"])
    assert "reproduce: torchrig test --seed" in failure["details"]
    assert "step 42" in failure["output"]
    assert "exited with status 0" in run.failure("test_teardown")["message"]


def test_a_timeout_shows_every_thread_even_of_a_stopped_or_deaf_process(project):
    project.tests("""
        def prefetch(): hang()
        def test_threads():
            threading.Thread(target=prefetch).start()
            hang()
        def test_stopped(): os.kill(os.getpid(), signal.SIGSTOP)
        def test_deaf():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            hang()
    """)
    run = project.rig("--timeout=0.5", "-j2")
    assert set(run.outcomes.values()) == {"timeout"}
    assert "in prefetch" in run.failure("test_threads")["details"]
    assert "in test_threads" in run.failure("test_threads")["details"]
    assert "in test_stopped" in run.failure("test_stopped")["details"]
    assert "No stack" in run.failure("test_deaf")["details"]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_odd_ways_to_go_wrong(project, start):
    project.tests("""
        def test_closes_everything(): os.closerange(3, 100_000)
        def test_scribbles():
            for fd in map(int, os.listdir("/proc/self/fd")):
                if os.path.exists(link := f"/proc/self/fd/{fd}") and "socket" in os.readlink(link):
                    os.write(fd, b"not a message, but long enough for a header")
        def test_execs(): os.execvp("true", ["true"])
        def test_interrupts(): raise KeyboardInterrupt
        def test_kills_its_group(): os.killpg(0, signal.SIGTERM)
        def test_kills_its_parent():
            os.kill(os.getppid(), signal.SIGKILL)
            hang()
        def test_after(): pass
    """)
    run = project.rig("-j1", f"--start={start}")
    assert list(run.outcomes.values()) == ["crashed"] * 6 + ["passed"]
    assert "descriptor was closed" in run.failure("test_closes_everything")["message"]
    assert "stray bytes" in run.failure("test_scribbles")["message"]
    assert "parent was killed" in run.failure("test_kills_its_parent")["message"]


def test_a_bystander_is_not_blamed_when_the_fork_server_is_killed(project):
    project.tests("""
        def test_killer():
            if first_time("killer"): meet("both")
            os.kill(os.getppid(), signal.SIGKILL)
            hang()
        def test_bystander():
            if first_time("bystander"):
                meet("both", "other")
                hang()
    """)
    assert project.rig("-j2").outcomes == {"test_killer": "crashed", "test_bystander": "passed"}


def test_a_fork_that_returns_into_pytest_cannot_report(project):
    project.tests("""
        @pytest.fixture
        def resource():
            yield
            note("torn down")
        def test_forks(resource):
            if child := os.fork():
                os.waitpid(child, 0)
                segfault()
        def test_forks_and_passes(resource):
            if child := os.fork():
                os.waitpid(child, 0)
        def test_after(): note("after")
    """)
    run = project.rig("-j1")
    assert list(run.outcomes.values()) == ["crashed", "passed", "passed"]
    assert project.notes() == ["torn down", "after"]


def test_a_shared_fixture_that_dies_in_a_late_teardown_fails_the_last_test(project):
    project.tests("""
        @pytest.fixture(scope="module")
        def server():
            yield
            if first_time(): segfault()
        def test_pollutes(server, tmp_path): os.chdir(tmp_path)
        def test_next(server): pass
    """)
    run = project.rig("-j1")
    assert run.outcomes == {"test_pollutes": "crashed", "test_next": "passed"}
    assert run.failure("test_pollutes")["phase"] == "teardown"
    assert [verdict for *_, verdict in run.verdicts] == ["passed", "failed"]


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [("segfault()", "crashed"), ("hang()", "timeout"), ("sys.exit(0)", "error")],
)
def test_a_fault_at_import_fails_that_file_and_the_rest_run(project, fault, outcome):
    project.tests("def test_a(): pass", "test_a.py")
    project.tests(f"print('loading', 6 * 7)\n{fault}\ndef test_b(): pass", "test_b.py")
    project.tests("def test_c(): pass", "test_c.py")
    run = project.rig("--timeout=2")
    assert (run.status, run.outcomes) == (1, {"test_a": "passed", "test_c": "passed"})
    (error,) = run.record["collection_errors"]
    assert (error["id"], error["failure"]["outcome"]) == ("test_b.py", outcome)
    assert outcome == "error" or "loading 42" in run.output


def test_faults_in_a_nested_conftest_and_a_named_test_spare_the_rest(project):
    project.tests("segfault()", "suite/deep/conftest.py")
    project.tests("def test_hidden(): pass", "suite/deep/test_hidden.py")
    project.tests("def test_a(): pass", "suite/test_a.py")
    project.tests("segfault()\ndef test_b(): pass", "test_b.py")
    run = project.rig("suite", "test_b.py::test_b", "--start=spawn", "--isolate=test")
    assert (run.status, run.outcomes) == (1, {"test_a": "passed"})
    assert {each["id"] for each in run.record["collection_errors"]} == {"suite/deep", "test_b.py"}


def test_an_ordinary_import_error_stops_the_run_as_in_pytest(project):
    project.tests("def test_a(): pass", "test_a.py")
    project.tests("import no_such_module", "test_b.py")
    run = project.rig()
    assert (run.status, run.outcomes) == (2, {"test_a": "not-run"})
    run = project.rig("--continue-on-collection-errors")
    assert (run.status, run.outcomes) == (1, {"test_a": "passed"})


def test_a_crash_outside_any_file_is_an_internal_error_with_evidence(project):
    project.tests("def pytest_collection_modifyitems(): segfault()", "conftest.py")
    project.tests("def test_a(): pass")
    run = project.rig()
    assert run.status == 3
    assert "in pytest_collection_modifyitems" in run.output


def test_expected_crashes(project):
    project.tests("""
        pytestmark = pytest.mark.rig(crashes=True)
        def test_dies(): segfault()
        def test_exits(): os._exit(3)
        def test_lives(): pass
        def test_raises(): raise ValueError
        @pytest.mark.xfail
        def test_lives_under_xfail(): raise ValueError
        @pytest.mark.rig(timeout=0.3)
        def test_hangs(): hang()
        @pytest.fixture
        def broken(): segfault()
        def test_never_starts(broken): pass
        @pytest.mark.rig(crashes=False)
        def test_opts_out(): pass
    """)
    assert list(project.rig().outcomes.values()) == [
        *("passed", "passed", "failed", "failed", "failed", "timeout", "crashed", "passed")
    ]
    plain = project.pytest("-rs")
    assert plain.last_line == "1 passed, 7 skipped"
    assert "run it with `torchrig test`" in plain.output


def test_memory_caps_count_resident_pages_of_the_whole_tree_once(project):
    project.tests("""
        import mmap
        SHARED = b"x" * 120_000_000
        def test_address_space_is_free():
            assert len(mmap.mmap(-1, 4_000_000_000))
        def test_forks_share_the_template():
            for _ in range(4):
                if os.fork() == 0: hang()
            time.sleep(0.3)  # Long enough to be weighed.
        def test_grandchild_counts():
            hog = "x = b'x' * 400_000_000; import signal; signal.pause()"
            subprocess.run(["sh", "-c", f'setsid {sys.executable} -c "{hog}" &'])
            hang()
        def test_brief_spike(): assert len(b"x" * 260_000_000)
        @pytest.mark.rig(max_memory="1GB")
        def test_marker_raises_the_cap(): assert len(b"x" * 400_000_000)
    """)
    run = project.rig("-j1", "--max-memory=300MB", "--timeout=30")
    assert list(run.outcomes.values()) == [
        *("passed", "passed", "out-of-memory", "out-of-memory", "passed")
    ]
    assert "over the cap of 300 MB" in run.failure("test_brief_spike")["message"]


def test_a_test_is_not_blamed_for_memory_that_earlier_ones_kept(project):
    project.tests("""
        KEPT = []
        @pytest.mark.parametrize("n", range(4))
        def test_keeps(n): KEPT.append(b"x" * 100_000_000)
    """)
    project.rig("-j1", "--max-memory=300MB").assert_passed(4)


def test_ending_a_worker_ends_its_descendants_and_no_others(project):
    project.tests("""
        def daemon():
            command = ["sh", "-c", "env -i setsid sleep 600 >/dev/null 2>&1 & echo $!"]
            return int(subprocess.check_output(command))
        @pytest.mark.rig(group="a")
        def test_crashes():
            meet("started", "other")
            note(daemon())
            segfault()
        @pytest.mark.rig(group="a")
        def test_next():
            assert not alive(int(open("notes.jsonl").read()))
            meet("swept")
        def test_neighbour():
            mine = daemon()
            meet("started")
            meet("swept", "other")
            assert alive(mine)
    """)
    assert list(project.rig("-j2", "--timeout=30", "--start=fork").outcomes.values()) == [
        *("crashed", "passed", "passed")
    ]


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("when", ["import", "test"])
def test_nothing_outlives_a_killed_controller(project, start, when):
    project.tests(f"""
        def block():
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            meet("running")
            ctypes.PyDLL(None).pause()
        {"block()" if when == "import" else ""}
        def test_it(): block()
    """)
    controller = project.start_rig(f"--start={start}")
    project.wait_for("running")
    controller.kill()
    assert project.finish(controller).status == -signal.SIGKILL
    assert project.survivors() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_the_run_and_still_reports(project, number):
    project.tests("""
        @pytest.fixture(scope="session")
        def container():
            yield
            note("cleaned up")
        def test_done(): pass
        def test_running(container):
            meet("running")
            hang()
        def test_never(): pass
    """)
    controller = project.start_rig("-j1")
    project.wait_for("running")
    controller.send_signal(number)
    run = project.finish(controller)
    assert (run.status, run.last_line) == (2, "1 passed")
    assert list(run.outcomes.values()) == ["passed", "not-run", "not-run"]
    assert run.verdicts == [("test_it", "test_done", "passed"), ("torchrig", "run", "failed")]
    assert "Interrupted while running test_it.py::test_running" in run.output
    assert project.notes() == ["cleaned up"]


def test_an_interrupt_does_not_wait_for_a_deaf_test(project):
    project.tests("""
        def test_deaf():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            meet("running")
            hang()
    """)
    controller = project.start_rig("--timeout=0")
    project.wait_for("running")
    controller.send_signal(signal.SIGINT)
    assert project.finish(controller).status == 2


def test_floods_are_cut_in_reports_and_kept_on_disk(project):
    project.tests("""
        import logging
        def flood(): os.write(1, b"head\\xff\\0" + b"x" * 5_000_000 + b"tail")
        def test_fails():
            flood()
            logging.error("y" * 3_000_000)
            raise ValueError("lone \\udc80 surrogate")
        def test_crashes():
            flood()
            segfault()
    """)
    run = project.rig("-j1")
    assert list(run.outcomes.values()) == ["failed", "crashed"]
    assert len(run.output) < 600_000
    for name in run.tests:
        output = run.failure(name)["output"]
        assert "head\ufffd" in output
        assert "xtail" in output
        kept = Path(re.search(r"all of it is in (\S+)", output)[1])
        assert kept.stat().st_size == 5_000_010
    assert len(run.verdicts) == 2


def test_a_closed_output_pipe_leaves_nothing_running(project):
    project.tests("@pytest.mark.parametrize('n', range(200))\ndef test_it(n): pass")
    controller = project.start_rig("-v")
    controller.stdout.readline()
    controller.stdout.close()
    assert controller.wait(60) != 0


def test_standard_input_is_empty_unless_one_uncaptured_job_runs(project):
    project.tests("def test_reads(): note(os.read(0, 10).decode())")
    for flags, seen in (([], ""), (["-s", "-j2"], ""), (["-s", "-j1"], "typed")):
        project.finish(project.start_rig(*flags, stdin=subprocess.PIPE), b"typed").assert_passed(1)
        assert project.notes() == [seen]


@pytest.mark.parametrize(
    ("body", "flags", "evidence"),
    [
        ("atexit.register(os.abort)", [], "SIGABRT"),
        ("Cycle(os.abort)", [], "SIGABRT"),
        pytest.param(
            *("Cycle(lambda: 1 / 0)", ["-Werror"], "ZeroDivisionError"),
            marks=pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="pytest misses it too"),
        ),
        ("os.environ['VERDICT'] = '1'", ["--start=spawn"], "set the exit status to 1"),
        (
            "request.session.addfinalizer(lambda: 1 / 0); pytest.exit('done', 0)",
            [],
            "ZeroDivisionError",
        ),
    ],
)
def test_what_goes_wrong_after_the_last_test_still_fails_the_run(project, body, flags, evidence):
    project.tests(
        "def pytest_sessionfinish(session):\n    if 'VERDICT' in os.environ: session.exitstatus = 1",
        "conftest.py",
    )
    project.tests(f"""
        import atexit, gc
        class Cycle:
            def __init__(self, last_act): self.me, self.last_act = self, last_act
            def __del__(self): self.last_act()
        def test_it(request):
            gc.disable()
            {body}
    """)
    run = project.rig(*flags)
    assert run.status == 1
    assert evidence in run.output
