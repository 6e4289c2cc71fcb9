import json
import re
import shlex
import shutil

import pytest
from projects import ROOT

STATE = "from state import SEEN\n"


@pytest.fixture
def red(project):
    """A record whose failure needs an earlier test of its own worker, from a path that has gone."""
    project.write("state.py", "SEEN = []")
    project.tests(
        STATE + "@pytest.mark.parametrize('n', range(5))\ndef test_earlier(n): SEEN.append(n)",
        "test_a.py",
    )
    project.tests(
        STATE + "def test_victim(): assert 3 not in SEEN\ndef test_later(): pass", "test_b.py"
    )
    run = project.rig("-j1", f"--basetemp={project.scratch / 'base'}", project.path)
    assert run.status == 1
    text = json.dumps(run.record).replace(str(project.path), "/gone/checkout")
    (project.path / "run.json").write_text(text)
    return run


def test_it_repeats_the_failure_and_names_the_cause(project, red):
    (kept := project.scratch / "base" / "kept").touch()
    run = project.run("torchrig", "replay", "run.json")
    assert (run.status, run.last_line, kept.exists()) == (1, "1 failed", True), run.output
    assert "test_victim passes alone, but fails after test_a.py::test_earlier[3]" in run.output
    assert f"seed {red.record['seed']}" in run.output


def test_a_run_with_no_record_prints_a_replay_that_works(project, red):
    output = project.run("torchrig", "test", "-j1").output
    command = re.search("its worker had run: (.*)", output)[1]
    assert project.run(*shlex.split(command)).last_line == "1 failed"


def test_it_says_when_tests_have_gone_or_the_failure_does_not_come_back(project, red):
    (project.path / "test_a.py").unlink()
    run = project.run("torchrig", "replay", "run.json", "test_b.py::test_victim")
    assert run.status == 0, run.output
    assert "5 tests that ran before test_b.py::test_victim cannot be found" in run.output
    assert "test_victim did not come back" in run.output
    project.tests("def test_other(): pass", "test_b.py")
    run = project.run("torchrig", "replay", "run.json")
    assert (run.status, "Not replayed" in run.output) == (5, True)
    run = project.run("torchrig", "replay", "run.json", "test_b.py::test_later")
    assert (run.status, "that test passed" in run.output) == (4, True)


def test_a_record_without_sequences_is_replayed_by_its_times(project, red):
    del red.record["sequences"], red.record["paths"]
    project.write("run.json", json.dumps(red.record))
    assert (
        "fails after test_a.py::test_earlier[3]"
        in project.run("torchrig", "replay", "run.json").output
    )
    shutil.copy(ROOT / "tests/samples/bench-run-1.json", project.path)
    assert project.run("torchrig", "replay", "bench-run-1.json").status == 4


def test_a_retry_hides_the_polluter_from_neither_blame_nor_replay(project):
    project.tests(
        "SEEN = []\ndef test_pollutes(): SEEN.append(1)\ndef test_victim(): assert not SEEN"
    )
    run = project.rig("-j1", "--blame", "--retries=1", "--shard=1/1")
    assert run.tests["test_victim"]["blame"]["culprits"] == ["test_it.py::test_pollutes"]
    assert run.record["sequences"] == [[0, 1], [1]]
    project.write("run.json", json.dumps(run.record))
    project.run("torchrig", "show", "run.json", "--json=merged.json")
    assert project.run("torchrig", "replay", "merged.json").status == 1


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_an_import_is_blamed(project, start):
    project.write("state.py", "SEEN = []")
    project.tests("def test_a(): pass", "test_a.py")
    project.tests(
        STATE + "def test_victim(): assert not SEEN\ndef test_broken(): 1 / 0", "test_b.py"
    )
    project.tests(STATE + "SEEN.append(1)\ndef test_c(): pass", "test_c.py")
    run = project.rig("-j1", "--blame", f"--start={start}")
    assert "test_victim passes alone, but fails after the import of test_c.py" in run.output
    assert run.tests["test_broken"]["blame"]["verdict"] == "fails-alone"
    command = shlex.split(run.tests["test_victim"]["blame"]["command"])
    assert project.run(*command).last_line == "1 failed, 2 deselected"


def test_the_plain_command_repeats_an_id_with_colons(project):
    project.tests("""
        class TestOps:
            def test_other(self): 1 / 0
        setattr(TestOps, "test_aten::add", lambda self: 1 / 0)
        @pytest.mark.parametrize("op", ["aten::mul", "a]::[b"])
        def test_op(op): 1 / 0
    """)
    for test in project.rig("-j1").tests.values():
        again = project.run(*shlex.split(test["reproduce"]))
        assert (again.status, again.last_line.partition(",")[0]) == (1, "1 failed"), again.output
        assert f"FAILED {test['id']}" in again.output


def test_a_worker_never_goes_back_in_a_file(project):
    project.tests("""
        @pytest.mark.parametrize("n", range(8))
        def test_early(n):
            if n == 0: meet("stolen")
            if n == 2: meet("stolen", "thief")
        @pytest.mark.parametrize("n", range(8))
        def test_late(n): pass
    """)
    run = project.rig("-j2", "--timeout=60")
    run.assert_passed(16)
    assert len(run.record["sequences"]) > 2
    assert all(sequence == sorted(sequence) for sequence in run.record["sequences"])


def test_the_earlier_tests_pass_through_every_hook_and_the_runs_other_flags_do_no_harm(project):
    project.tests(
        "def pytest_runtest_logreport(report): os.environ[report.head_line] = '1'",
        "sub/conftest.py",
    )
    project.tests(
        "def test_a(): pass\ndef test_b(): assert 'test_a' not in os.environ", "sub/test_it.py"
    )
    project.write("elsewhere/test_broken.py", "import no_such_module")
    ini = project.write("ci.ini", "[pytest]")
    assert project.rig("-j1", "-xv", "-c", ini, cwd=project.path / "sub").status == 1
    ini.unlink()
    (project.scratch / "record.json").rename(project.path / "run.json")
    run = project.run("torchrig", "replay", "run.json")
    assert (run.last_line, "fails after sub/test_it.py::test_a" in run.output) == ("1 failed", True)
