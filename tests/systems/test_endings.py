"""Crashes, hangs and stray processes, where workers are spawned and have no supervisor."""

import json
import re
import shutil
import signal

import psutil
import pytest
import score
from helpers import alive
from projects import ROOT
from systems import IS_WINDOWS, IS_WINE

CORPUS = ROOT / "tests" / "corpus" / "faults"
EXPECTED = json.loads((CORPUS / "expected.json").read_text())
HANGS = ("test_polls_for_ever", "test_deadlocks_in_c", "test_hangs_deaf", "test_is_suspended")
# These name signals, functions or programs that Windows lacks. Tests below do their deeds there.
NEED_POSIX = {
    *("test_sigkill.py", "test_sigstop.py", "test_hang_gil.py", "test_hang_signals_ignored.py"),
    *("test_stray_processes.py", "test_distributed_spawn.py"),
}
PORTABLE = [name for name in EXPECTED if name not in NEED_POSIX]
SLEEPER = "[sys.executable, '-c', 'import threading; threading.Event().wait()']"


def test_no_worker_is_forked(project):
    project.tests("""
        import psutil
        def test_it(): note(psutil.Process().ppid())
    """)
    process = project.start_rig("-j1")
    run = project.finish(process)
    run.assert_passed(1)
    assert "because this system cannot fork safely" in run.output
    assert IS_WINDOWS or project.notes() == [process.pid]


@pytest.mark.windows
@pytest.mark.parametrize("name", PORTABLE)
def test_a_fault_of_the_corpus(project, name):
    (shutil.copytree if (CORPUS / name).is_dir() else shutil.copy)(
        CORPUS / name, project.path / name
    )
    project.tests(
        f"""
        ctypes.string_at = lambda address: segfault()  # Or ctypes would catch the fault.

        def pytest_itemcollected(item):
            if item.name in {HANGS}:
                item.add_marker(pytest.mark.rig(timeout=1))
        """,
        "conftest.py",
    )
    timeout = 20 if name == "import_hang" else 120
    # Wine does not tell which pages are shared, so there each of three processes counts torch's.
    cap = "2GB" if IS_WINE and "dataloader" in name else "1GB"
    run = project.rig("-j1", f"--max-memory={cap}", f"--timeout={timeout}", name)
    expected = EXPECTED[name]
    wanted = {key: value for key, value in expected.items() if key[0] != "_"}
    assert score.verdict_problems(run.junit, wanted) == [], run.output
    assert (run.status != 0) == ("failed" in wanted.values())
    assert all(text in run.output for text in expected.get("_report_contains", []))
    if pattern := expected.get("_failure_matches"):
        assert re.search(pattern, next(run.junit.iter("failure")).get("message"))
    if "segfault" in name:
        assert "EXCEPTION_ACCESS_VIOLATION" in run.output


def test_a_crash_is_named_with_its_stack_and_its_last_output(project):
    project.tests("""
        def test_reads_nothing():
            print("last words", flush=True)
            segfault()
        def test_aborts(): os.abort()
        def test_exits(): os._exit(0)
        def test_after(): pass
    """)
    run = project.rig("-j1")
    assert list(run.outcomes.values()) == ["crashed", "crashed", "crashed", "passed"]
    fault = "exception 0xC0000005 (EXCEPTION_ACCESS_VIOLATION)" if IS_WINDOWS else "SIGSEGV"
    assert fault in run.failure("test_reads_nothing")["message"]
    assert "in test_reads_nothing" in run.failure("test_reads_nothing")["details"]
    assert "last words" in run.output
    assert "abort" in run.failure("test_aborts")["message"].lower()


def test_a_test_that_closes_pytests_descriptors_fails_alone(project):
    project.tests("def test_closes(): os.closerange(3, 256)\ndef test_after(): pass")
    run = project.rig("-j1")
    assert run.outcomes == {"test_closes": "failed", "test_after": "passed"}, run.output
    assert "faults" not in run.record


def test_a_timeout_has_a_stack_whatever_holds_the_process(project):
    project.tests("""
        import psutil
        pytestmark = pytest.mark.rig(timeout=1)
        def test_waits(): hang()
        def test_holds_the_gil():
            if os.name == "nt":
                ctypes.PyDLL("kernel32").Sleep(-1)
            ctypes.PyDLL(None).sleep(1000)
        def test_ignores_signals():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            hang()
        def test_is_suspended():
            psutil.Process().suspend()
            hang()
    """)
    run = project.rig("-j2")
    assert set(run.outcomes.values()) == {"timeout"}, run.output
    for name in run.tests:
        assert f"in {name}" in run.failure(name)["details"]
        assert "Abort" not in run.failure(name)["details"]


@pytest.mark.windows
def test_a_fault_that_was_handled_is_no_part_of_a_later_report(project):
    project.tests("""
        def test_catches_a_fault():
            with pytest.raises(OSError):
                ctypes.string_at(0)
        @pytest.mark.rig(timeout=1)
        def test_waits(): hang()
    """)
    run = project.rig("-j1")
    assert run.outcomes == {"test_catches_a_fault": "passed", "test_waits": "timeout"}
    assert "test_catches_a_fault" not in run.failure("test_waits")["details"]


def test_a_worker_that_is_killed_or_grows_costs_one_test(project):
    project.tests("""
        import psutil
        def test_is_killed(): psutil.Process().kill()
        def test_grows():
            kept = b"x" * 600_000_000
            hang()
        def test_after(): pass
    """)
    run = project.rig("-j1", "--max-memory=300MB")
    assert list(run.outcomes.values()) == ["crashed", "out-of-memory", "passed"], run.output
    assert "in test_grows" in run.failure("test_grows")["details"]


@pytest.mark.parametrize("ending", ["pass", "segfault()"])
def test_what_a_test_has_started_ends_with_its_worker(project, ending):
    project.tests(f"""
        def test_starts_processes():
            note(subprocess.Popen({SLEEPER}).pid)
            apart = {{"creationflags": 0x208}} if os.name == "nt" else {{}}  # Detached, in a group.
            orphaning = f"import subprocess, sys; subprocess.Popen({SLEEPER}, **{{apart}})"
            subprocess.run([sys.executable, "-c", orphaning], check=True)
            {ending}
    """)
    run = project.rig("-j1")
    (child,) = project.notes()
    assert list(run.outcomes.values()) == ["passed" if ending == "pass" else "crashed"]
    assert project.survivors() == []
    assert not alive(child)


@pytest.mark.windows
def test_no_process_outlives_a_controller_that_is_killed(project):
    project.tests(f"""
        import psutil
        def test_it():
            subprocess.Popen({SLEEPER}, creationflags=subprocess.DETACHED_PROCESS)
            note(psutil.Process().ppid())
            meet("running")
            hang()
    """)
    process = project.start_rig("-j1")
    project.wait_for("running")
    assert len(score.tagged_pids(project.env[score.TAG_VARIABLE])) >= 3
    (controller,) = project.notes()
    psutil.Process(controller).kill()
    project.finish(process)
    assert project.survivors() == []


@pytest.mark.posix
def test_closing_the_terminal_ends_the_workers(project):
    project.tests("def test_it():\n    meet('running')\n    hang()")
    process = project.start_rig("-j1")
    project.wait_for("running")
    process.send_signal(signal.SIGHUP)
    assert project.finish(process).status == 2
    assert project.survivors() == []


def test_an_interrupted_run_tears_down_and_writes_its_reports(project):
    project.tests(
        """
        def interrupt():
            meet("running", side="controller")
            signal.raise_signal(signal.SIGINT)
        def pytest_sessionstart(session):
            if not hasattr(session.config, "workerinput"):
                threading.Thread(target=interrupt, daemon=True).start()
        """,
        "conftest.py",
    )
    project.tests("""
        @pytest.fixture
        def resource():
            yield
            note("torn down")
        def test_before(): pass
        def test_waits(resource):
            meet("running")
            while True:
                time.sleep(1000)
    """)
    run = project.rig("-j1")
    assert (run.status, run.outcomes["test_before"]) == (2, "passed"), run.output
    assert project.notes() == ["torn down"]
