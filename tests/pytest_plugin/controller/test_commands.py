"""Every printed command repeats its failure, and none gives a credential away."""

import json
import re

import pytest

from torchrig._pytest.controller.repeating.arguments import sort_by_harm

TOKEN_OPTION = "def pytest_addoption(parser): parser.addoption('--hub-token')"
NEEDING_OTHERS = {
    "a shared fixture's teardown": {
        "test_it.py": """
            @pytest.fixture(scope="module")
            def database():
                yield
                raise OSError("cannot close")
            def test_uses(database): pass
            def test_last(): pass
        """
    },
    "an earlier test": {
        "test_it.py": "SEEN = []\ndef test_a(): SEEN.append(1)\ndef test_b(): assert not SEEN"
    },
    "a crash after an earlier test": {
        "test_it.py": "SEEN = []\ndef test_a(): SEEN.append(1)\ndef test_b(): SEEN and segfault()"
    },
    "another file's import": {
        "test_a.py": "def test_a(): assert 'test_b' not in sys.modules",
        "test_b.py": "",
    },
    "a collection error": {"test_a.py": "import no_such_module", "test_b.py": "def test_b(): pass"},
    "two files of one name": {
        "a/test_it.py": "def test_a(): pass",
        "b/test_it.py": "def test_b(): pass",
    },
}


def printed(run):
    return re.search(r"^Repeat the (?:failure|error in collecting \S+): (.*)", run.output, re.M)[1]


@pytest.mark.parametrize("cause", NEEDING_OTHERS)
@pytest.mark.parametrize("flags", [[], ["-p", "no:cacheprovider"], ["--json=run.json"]])
def test_the_printed_command_fails_each_time(project, cause, flags):
    for name, source in NEEDING_OTHERS[cause].items():
        project.tests(source, name)
    command = printed(project.run("torchrig", "test", "-j1", *flags))
    for _ in range(2):
        again = project.repeat(command)
        assert again.status in (1, 2), again.output


def test_it_passes_once_the_fault_is_mended_and_a_test_that_fails_alone_runs_alone(project):
    source = "def test_a(): note('a')\ndef test_b(): assert {}"
    project.tests(source.format(False))
    command = printed(project.rig("-j1"))
    project.notes()
    assert (project.repeat(command).status, project.notes()) == (1, [])
    project.tests(source.format(True))
    again = project.repeat(command)
    assert (again.status, project.notes()) == (0, ["a"])
    assert "did not come back" in again.output
    gone = project.run("bash", "-c", command)
    assert (gone.status, "what ran before it is not known" in gone.output) == (0, True)


def test_a_configured_record_is_not_overwritten_by_its_own_command(project):
    project.write("pytest.ini", "[pytest]\nrig_json = run.json")
    project.tests(NEEDING_OTHERS["an earlier test"]["test_it.py"])
    command = printed(project.run("torchrig", "test", "-j1"))
    before = (project.path / "run.json").read_text()
    assert project.repeat(command).status == 1
    assert (project.path / "run.json").read_text() == before
    assert project.repeat(f"{command} --json again.json").status == 1
    assert json.loads((project.path / "again.json").read_text())["exit_status"] == 1


def test_a_blamed_command_keeps_the_order_and_the_numbers_of_pytest_randomly(project):
    project.tests("""
        SEEN = []
        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            SEEN.append(n)
            assert len(SEEN) < 4
    """)
    run = project.pytest(
        "--rig", "--rig-jobs", "1", "--rig-blame", "-p", "randomly", "--randomly-seed=3"
    )
    assert project.repeat(printed(run)).last_line == "1 failed, 3 passed"


def test_the_record_and_the_reports_name_the_subtest(project):
    if pytest.version_tuple < (9,):
        pytest.skip("pytest has no subtests")
    project.tests("""
        import unittest
        class TestOps(unittest.TestCase):
            def test_dtypes(self):
                for width in (32, 16):
                    with self.subTest(dtype=f"bf{width}"): self.assertTrue(width > 20)
    """)
    run = project.rig("--html=r.html")
    assert run.tests["TestOps::test_dtypes"]["failures"][0]["subtest"] == "(dtype='bf16')"
    project.write("run.json", json.dumps(run.record))
    assert "bf16" in project.run("torchrig", "show", "run.json", "--markdown=r.md").output
    assert all("bf16" in (project.path / name).read_text() for name in ("r.md", "r.html"))


def test_a_token_reaches_no_report_and_can_be_given_again(project):
    project.tests(TOKEN_OPTION, "conftest.py")
    project.tests("""
        def test_a(): pass
        def test_crashes(pytestconfig): pytestconfig.getoption("hub_token") and segfault()
    """)
    run = project.rig("-j1", "--hub-token", "SECRET456", "--html=r.html", "--debug-log=r.log")
    files = [*project.scratch.iterdir(), project.path / "r.html", project.path / "r.log"]
    assert [file.name for file in files if "SECRET456" in file.read_text()] == []
    assert "SECRET456" not in run.output
    project.env["HUB_TOKEN"] = "SECRET456"
    assert project.repeat(printed(run)).last_line == "1 failed"
    replay = re.search("its worker had run: (.*)", run.output)[1]
    again = project.repeat(replay)
    assert (again.last_line, "SECRET456" in again.output) == ("1 failed", False)
    without = project.repeat(replay.partition(" --hub-token")[0])
    assert (without.status, "harmless: --hub-token '***'" in without.output) == (0, True)


@pytest.mark.parametrize(
    "words",
    [
        ["-o", "log_file=notes.txt"],
        ["-olog_file=notes.txt"],
        ["-qo", "log_file=notes.txt"],
        ["--override-ini=addopts=--debug=notes.txt"],
        ["--debug", "notes.txt"],
        ["--junitxml=notes.txt", "--log-file", "notes.txt"],
        ["-p", "wipe"],
        ["-W", "ignore::wipe.Warning"],
        ["@arguments"],
        ["-k", "@arguments"],
    ],
)
def test_a_replay_obeys_nothing_harmful(project, words):
    project.tests("def test_it(): assert False")
    record = project.rig().record
    project.write("arguments", "test_it\n--debug=notes.txt")
    project.write("wipe.py", "open('notes.txt', 'w')")
    project.env["PYTHONPATH"] += f":{project.path}"
    notes = project.write("notes.txt", "mine")
    paths = {"@arguments": "@arguments"} if words == ["@arguments"] else {}
    project.write("run.json", json.dumps(record | {"arguments": words, "paths": paths}))
    run = project.run("torchrig", "replay", "run.json")
    assert notes.read_text() == "mine\n"
    assert run.status == (4 if "-k" in words else 1), run.output


def test_harmless_options_are_passed_on_and_the_others_named():
    words = "-xv -k a -p no:flaky -p xdist -Werror --runslow --device cuda -o xfail_strict=true"
    assert sort_by_harm(words.split()) == (
        ["-x", "-v", "-ka", "-pno:flaky", "-pxdist", "-Werror", "-oxfail_strict=true"],
        [["--runslow"], ["--device", "cuda"]],
    )


@pytest.mark.parametrize("plugins", [[], ["-p", "randomly"]])
def test_a_debugger_gets_the_same_numbers_and_hashes(project, plugins):
    project.tests("""
        import random
        AT_IMPORT = random.random()
        @pytest.fixture(scope="module")
        def shared(): return random.random()
        def test_it(shared): note([AT_IMPORT, shared, random.random(), hash("a")])
    """)
    for flags in ([], ["--pdb", "--timeout=9"]):
        run = project.run("torchrig", "test", "--seed", "7", *plugins, *flags)
        assert run.status == 0, run.output
    in_worker, in_process = project.notes()
    assert in_worker == in_process
    assert "--timeout has no effect" in run.output


@pytest.mark.parametrize(
    "flag", ["--json=r.json", "--shard=1/2", "--changed", "--retries=1", "--watch"]
)
def test_a_debugger_refuses_by_name_what_needs_workers(project, flag):
    project.tests("def test_it(): pass")
    run = project.run("torchrig", "test", "--pdb", flag)
    assert (run.status, f"{flag.partition('=')[0]} needs workers" in run.output) == (4, True)


def test_a_parameter_that_another_file_registers(project):
    project.write("registry.py", "NAMES = []")
    project.tests("import registry\nregistry.NAMES.append('x')\ndef test_a(): pass", "test_a.py")
    project.tests(
        "import registry\n@pytest.mark.parametrize('n', ['a', *registry.NAMES])\ndef test_it(n): assert n == 'a'"
    )
    run = project.repeat(project.rig("-j1").tests["test_it[x]"]["reproduce"])
    assert (run.status, "FAILED test_it.py::test_it[x]" in run.output) == (1, True), run.output


def test_a_credential_in_a_traceback_is_masked(project):
    conftest = """
        import pytest
        def pytest_addoption(parser): parser.addoption("--hub-token")
        @pytest.fixture
        def token(pytestconfig): return pytestconfig.getoption("hub_token")
    """
    project.write("conftest.py", conftest)
    project.tests("def test_it(token): print(token); assert not token")
    run = project.rig("--hub-token=opensesame", "--html=run.html")
    assert "token = '***'" in run.failure("test_it")["details"]
    assert "opensesame" not in json.dumps(run.record) + (project.path / "run.html").read_text()
