"""Hooks at the end of a session see what the tests left in every process, and do no harm."""

import pytest

STATE = """
import state
class Checker:
    def verify(self): assert not state.BAD
checker = Checker()
"""
GATES = {
    "sessionfinish": "def pytest_sessionfinish(session):\n    if state.BAD: session.exitstatus = 7",
    "unconfigure": "def pytest_unconfigure(): checker.verify()",
    "cleanup": "def pytest_configure(config): config.add_cleanup(checker.verify)",
    "loop": "@pytest.hookimpl(wrapper=True)\ndef pytest_runtestloop(session):\n"
    "    yield\n    session.testsfailed += len(state.BAD)\n    return True",
    "teardown": "def pytest_runtest_teardown(item): item.session.testsfailed += len(state.BAD)",
    "summary's status": "def pytest_terminal_summary(terminalreporter):\n"
    "    if state.BAD: terminalreporter._session.exitstatus = 1",
    "summary's exit": "def pytest_terminal_summary():\n    if state.BAD: pytest.exit('bad', 1)",
    "summary's error": "def pytest_terminal_summary(): 1 / (1 - len(state.BAD))",
    "unconfigure's status": "def pytest_sessionstart(session): globals()['session'] = session\n"
    "def pytest_unconfigure():\n    if state.BAD: session.exitstatus = 7",
}


@pytest.mark.parametrize("gate", GATES)
def test_a_gate_fails_the_run_only_if_a_test_left_it_cause(project, gate):
    project.write("state.py", "BAD = []")
    project.tests(STATE + GATES[gate], "conftest.py")
    project.tests("import state\ndef test_a(): state.BAD.append(1)\ndef test_b(): pass")
    run = project.rig("-j2")
    assert run.status == run.record["exit_status"] == project.pytest().status != 0, run.output
    project.rig("-j2", "-k", "test_b").assert_passed(1)


def test_a_status_that_the_controllers_last_hook_sets_is_in_the_record(project):
    project.tests(
        """
        def pytest_sessionstart(session): globals()["session"] = session
        def pytest_unconfigure(config):
            if not hasattr(config, "workerinput"): session.exitstatus = 7
        """,
        "conftest.py",
    )
    project.tests("def test_it(): pass")
    run = project.rig()
    assert run.status == run.record["exit_status"] == 7


def test_a_summary_that_needs_every_report_fails_no_healthy_run(project):
    project.tests(
        """
        SEEN = {}
        def pytest_runtest_logreport(report): SEEN[report.head_line] = report
        def pytest_terminal_summary(): print(SEEN["test_a"], SEEN["test_b"])
        """,
        "conftest.py",
    )
    project.tests("def test_a(): meet('both')\ndef test_b(): meet('both', 'b')")
    project.rig("-j2").assert_passed(2)


def test_a_gate_in_a_conftest_that_the_controller_never_loads(project):
    project.tests(
        """
        def pytest_sessionfinish(session):
            if session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
                session.exitstatus = 1
        """,
        "deep/er/conftest.py",
    )
    project.tests("def test_it(): pytest.skip()", "deep/er/test_it.py")
    assert project.rig().status == project.pytest().status == 1


def test_an_installed_plugins_gate(project):
    folder = project.scratch / "site-packages"
    project.env["PYTHONPATH"] += f":{folder}"
    project.write(folder / "gate/state.py", "BAD = []")
    hook = "from . import state\ndef pytest_sessionfinish(session):\n    if state.BAD: session.exitstatus = 1"
    project.write(folder / "gate/__init__.py", hook)
    project.tests("from gate import state\ndef test_it(): state.BAD.append(1)")
    run = project.rig("-p", "gate")
    assert (run.status, run.record["start"]) == (1, "collected-template")


def test_a_hook_runs_in_the_worker_and_then_in_the_controller(project):
    project.tests(
        """
        SEEN = []
        @pytest.fixture
        def seen(): SEEN.append(1)
        def pytest_sessionfinish(session): note([len(session.items), session.testsfailed, SEEN])
        """,
        "conftest.py",
    )
    project.tests("def test_a(seen): pass\ndef test_b(): 1 / 0")
    run = project.rig("-j1")
    assert project.notes() == [[2, 1, [1]], [0, 1, []]]
    assert "only under pytest --no-rig" in run.output
    assert run.record["start"] == "collected-template"


def test_a_gate_on_the_results_sees_those_of_every_worker(project):
    project.tests(
        """
        def pytest_sessionfinish(session):
            stats = session.config.pluginmanager.get_plugin("terminalreporter").stats
            if {kind: len(reports) for kind, reports in stats.items()}.get("skipped", 0) > 3:
                session.exitstatus = 1
        """,
        "deep/er/conftest.py",
    )
    skips = "def test_one(): pytest.skip()\ndef test_two(): pytest.skip()"
    project.tests(f"def test_ok(): meet('both')\n{skips}", "deep/er/test_a.py")
    project.tests(f"def test_ok(): meet('both', 'b')\n{skips}", "deep/er/test_b.py")
    run = project.rig("-j2", "--dist=loadfile")
    assert (run.status, "whole run" in run.output) == (1, False), run.output


def test_an_editor_hears_the_tree_once(project):
    project.tests("def pytest_sessionfinish(session): note(len(session.items))", "conftest.py")
    project.tests("def test_a(): pass\ndef test_b(): pass")
    assert project.pytest("--rig", "--collect-only").status == 0
    assert project.notes() == [2]


@pytest.mark.parametrize("flags", [["--shard=2/2"], ["--changed"]])
def test_a_run_with_nothing_to_do_stays_green_though_a_hook_copies_pytests_status(project, flags):
    hook = "def pytest_sessionfinish(session, exitstatus): session.exitstatus = exitstatus"
    project.tests(hook, "conftest.py")
    project.tests("def test_it(): pass")
    assert [project.rig(*flags).status for _ in range(2)] == [0, 0]


def test_the_tests_of_other_shards_are_deselected(project):
    project.tests("def pytest_deselected(items): note([i.name for i in items])", "conftest.py")
    project.tests("def test_a(): pass\ndef test_b(): pass")
    run = project.rig("-j1", "--shard=1/2")
    assert sorted([*run.outcomes, *project.notes()[0]]) == ["test_a", "test_b"]


def test_a_usage_error_in_a_worker_names_the_remedy(project):
    project.tests(
        """
        def pytest_configure(config):
            if hasattr(config, "workerinput"): raise pytest.UsageError("not with xdist")
        """,
        "conftest.py",
    )
    project.tests("def test_it(): pass")
    run = project.rig()
    assert (run.status, "crashed" in run.output) == (4, False)
    assert "not with xdist" in run.output
    assert "--no-rig" in run.output


def test_a_hook_that_clears_up_or_judges_the_results_changes_nothing(project):
    project.tests(
        """
        import pathlib, shutil
        SCRATCH = pathlib.Path("scratch")
        def pytest_sessionstart(): SCRATCH.mkdir(exist_ok=True)
        def pytest_sessionfinish(session):
            shutil.rmtree(SCRATCH, ignore_errors=True)
            if not session.config.pluginmanager.get_plugin("terminalreporter").stats.get("passed"):
                session.exitstatus = 1
        """,
        "conftest.py",
    )
    project.tests("@pytest.mark.parametrize('n', range(4))\ndef test_it(n): os.listdir('scratch')")
    project.rig("-j2", "--isolate=test").assert_passed(4)
    assert not (project.path / "scratch").exists()


def test_no_session_ends_while_another_lane_is_testing(project):
    project.tests(
        """
        def pytest_sessionfinish(session):
            note(["end", hasattr(session.config, "workerinput")])
        """,
        "conftest.py",
    )
    project.tests("def test_a(): meet('both')", "test_a.py")
    project.tests(
        "def test_b(): meet('both', 'b')\ndef test_c(): time.sleep(0.3); note('c')", "test_b.py"
    )
    project.rig("-j2", "--dist=loadfile").assert_passed(3)
    assert project.notes()[0] == "c"


def test_a_hook_that_raises_only_in_the_controller_leaves_no_green_record(project):
    project.tests(
        "def pytest_unconfigure(config): hasattr(config, 'workerinput') or 1 / 0", "conftest.py"
    )
    project.tests("def test_it(): pass")
    run = project.rig()
    assert run.status == run.record["exit_status"] == 1


QUARANTINE = """
    FAILED = set()
    def pytest_runtest_logreport(report):
        if report.failed: FAILED.add(report.nodeid)
    def pytest_sessionfinish(session):
        real = [each for each in session.items if each.nodeid in FAILED and "known" not in each.name]
        session.exitstatus = int(bool(real) or not session.items)
"""


@pytest.mark.parametrize("folder", ["", "below/"])
@pytest.mark.parametrize("test", ["test_real(): 1 / 0", "test_known(): 1 / 0", "test_fine(): pass"])
def test_a_hook_that_judges_by_the_items_gives_pytests_status(project, folder, test):
    project.write(f"{folder}conftest.py", QUARANTINE)
    project.tests(f"def {test}", f"{folder}test_it.py")
    run = project.rig("-j2")
    assert run.status == project.pytest().status == int("real" in test), run.output


def test_no_worker_forgives_for_another(project):
    hook = "def pytest_sessionfinish(session): session.exitstatus = int(session.testsfailed > 1)"
    project.write("below/conftest.py", hook)
    project.tests("def test_a(): 1 / 0\ndef test_b(): 1 / 0", "below/test_it.py")
    assert project.rig("--isolate=test").status == 1


def test_a_hook_that_cannot_run_twice_gets_the_remedy(project):
    project.write("conftest.py", "import os\ndef pytest_sessionstart(): os.mkdir('made')")
    project.tests("def test_it(): pass")
    run = project.rig()
    assert (run.status, 'hasattr(config, "workerinput")' in run.output) == (3, True)


def test_a_folder_with_a_fixed_name_is_not_the_workers_that_made_it(project):
    conftest = """
        import os, shutil
        def pytest_sessionstart(session):
            if hasattr(session.config, "workerinput"): os.makedirs("shared", exist_ok=True)
        def pytest_sessionfinish(): shutil.rmtree("shared", ignore_errors=True)
    """
    project.write("conftest.py", conftest)
    project.tests("def test_it(): os.listdir('shared')")
    project.rig("-j1", "--debug-log=run.log").assert_passed(1)
    assert "ClearsUp" in (project.path / "run.log").read_text()
