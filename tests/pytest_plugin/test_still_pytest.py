"""pytest's own features give what they give under plain pytest."""

import re
import subprocess

import pytest

from torchrig._pytest import features

EVERYTHING = '''
    """
    >>> 1 + 1
    2
    """
    import logging, unittest, warnings
    class Odd(UserWarning):
        def __init__(self, a, b): super().__init__(f"{a} and {b}")
    warnings.warn("at import")
    def test_pass(tmp_path, record_property, request):
        (tmp_path / "file").touch(exist_ok=False)
        record_property("object", Odd(1, 2))
        warnings.warn(Odd(3, 4))
        assert request.config.getoption("--flavour") == "mint"
    def test_fail():
        print("said", 6 * 7)
        logging.getLogger("lib").warning("logged %d", 6 * 8)
        assert [1, 2] == [1, 3]
    @pytest.fixture
    def broken():
        yield
        raise OSError("in teardown")
    def test_error(broken): pass
    def test_skip(): pytest.skip("not today")
    @pytest.mark.xfail(reason="known")
    def test_xfail(): assert False
    @pytest.mark.xfail
    def test_xpass(): pass
    @pytest.mark.xfail(strict=True)
    def test_strict(): pass
    def test_fixtures(capsys, caplog, recwarn):
        print("mine")
        assert capsys.readouterr().out == "mine\\n"
    def test_capfd(capfd):
        os.write(2, b"raw")
        assert capfd.readouterr().err == "raw"
    def test_subtests(subtests):
        for n in range(3):
            with subtests.test(n=n):
                assert n != 1
    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls): cls.value = 1
        def test_value(self): self.assertEqual(self.value, 1)
        def test_sub(self):
            for n in range(2):
                with self.subTest(n=n): self.assertEqual(n, 0)
        @unittest.expectedFailure
        def test_expected(self): self.fail()
    @pytest.mark.parametrize("n", [1, 1, "a::b[c]"])
    def test_ids(n): pass
    def test_deselected(): pass
'''
CONFTEST = """
    import pytest
    FAILED = []
    def pytest_addoption(parser): parser.addoption("--flavour")
    def pytest_report_header(): return "from the conftest"
    def pytest_report_collectionfinish(items): return f"{len(items)} to go"
    def pytest_runtest_logreport(report):
        if report.failed: FAILED.append(report.nodeid)
    def pytest_terminal_summary(terminalreporter):
        terminalreporter.write_line(f"conftest saw {len(FAILED)}")
"""


def steady(output):
    """Drop times, the name by which each script calls the interpreter, and what torchrig adds."""
    output = re.sub(r", (testrun_uid|worker_id)\b", "", output)
    output = re.sub(r"bin/python[\d.]*", "", output)
    output = re.sub(r"=+ torchrig =+\n(?:[^=].*\n)*|torchrig: .*\n", "", output)
    return re.sub(r"=* ?(.*) in \d+\.\d+s.*", r"\1", output)


@pytest.fixture
def suite(project):
    project.write("conftest.py", CONFTEST)
    project.write("test_it.py", EVERYTHING.replace("import logging", "import os, pytest, logging"))
    project.write("test_absent.py", "import pytest\npytest.importorskip('no_such_module')")
    return ["--doctest-modules", "--flavour=mint", "-k", "not deselected", "-ra"]


@pytest.mark.parametrize(
    "flags", [[], ["-v"], ["--collect-only"], ["--collect-only", "-q"], ["-x"]]
)
def test_one_job_prints_exactly_what_pytest_prints(project, suite, flags):
    # pytest's own capture swallows what it prints about unittest's subtests.
    suite.append("--deselect=test_it.py::Case::test_sub")
    plain, rig = project.pytest(*suite, *flags), project.rig("-j1", *suite, *flags)
    address = re.compile(r"0x[0-9a-f]+")
    assert address.sub("", steady(rig.output)) == address.sub("", steady(plain.output))
    assert (rig.status, rig.verdicts) == (plain.status, plain.verdicts)


@pytest.mark.parametrize("flags", [[], ["--isolate=test"], ["--start=spawn"]])
def test_parallel_runs_give_the_same_results(project, suite, flags):
    suite += ["--durations=0", "-vv"]
    plain, rig = project.pytest(*suite), project.rig("-j2", *suite, *flags)
    assert (rig.status, rig.verdicts, rig.last_line) == (1, plain.verdicts, plain.last_line)
    for text in ("said 42", "logged 48", "Odd: 3 and 4", "s call     test_it.py::test_pass"):
        assert text in rig.output
    assert rig.junit.find(".//property").attrib == {"name": "object", "value": "1 and 2"}
    assert set(rig.outcomes.values()) == {
        *("passed", "failed", "error", "skipped", "xfailed", "xpassed")
    }


def test_markers_select_and_maxfail_stops(project):
    project.write("pytest.ini", "[pytest]\nmarkers = bad")
    project.tests("""
        @pytest.fixture(scope="session", autouse=True)
        def wide():
            yield
            note("down")
        def test_good(): pass
        @pytest.mark.bad
        @pytest.mark.parametrize("n", range(4))
        def test_bad(n): segfault() if n == 0 else 1 / 0
    """)
    run = project.rig("-j1", "-m", "bad", "--maxfail=2")
    assert list(run.outcomes.values()) == ["crashed", "failed", "not-run", "not-run"]
    assert (run.status, project.notes()) == (1, ["down"])
    assert project.rig("-k", "nothing").status == 5


def test_last_failed_failed_first_and_new_first(project):
    project.tests("def test_a(): pass\ndef test_b():\n    if first_time(): segfault()")
    project.tests("import no_such_module", "test_broken.py")
    project.rig("--continue-on-collection-errors")
    project.tests("", "test_broken.py")
    assert list(project.rig("--ff", "--collect-only").tests) == ["test_b", "test_a"]
    run = project.rig("--lf")
    assert run.outcomes == {"test_b": "passed"}
    assert "run-last-failure: rerun previous 1 failure" in run.output
    assert "no previously failed tests" in project.rig("--lf").output
    project.tests("def test_a(): pass\ndef test_b(): pass\ndef test_new(): pass")
    assert list(project.rig("--nf").tests) == ["test_new", "test_a", "test_b"]


def test_stepwise(project):
    project.tests("def test_a(): pass\ndef test_b(): assert not first_time()\ndef test_c(): pass")
    assert list(project.rig("--sw", "-j2").outcomes.values()) == ["passed", "failed", "not-run"]
    assert project.rig("--sw").outcomes == {"test_b": "passed", "test_c": "passed"}


def test_uncaptured_output_and_live_logs_reach_the_terminal_once(project):
    project.write("conftest.py", "def pytest_configure(): print('configured')")
    # One argument each: unbuffered, print() writes them apart, and other processes write between.
    project.tests("""
        import logging
        print("imported")
        def test_it(capsys):
            with capsys.disabled(): print(f"always {6 * 7}")
        def test_prints():
            print(f"printed {6 * 8}")
            logging.warning("logged %d", 6 * 9)
    """)
    words = ("configured", "imported", "always 42", "printed 48", "logged 54")
    for flags, counts in (
        (["-s"], [1, 1, 1, 1, 0]),
        (["--log-cli-level=INFO", "--log-file=log.txt"], [1, 0, 1, 0, 1]),
    ):
        output = project.rig("-j2", *flags).output
        assert [output.count(word) for word in words] == counts
    assert "logged 54" in (project.path / "log.txt").read_text()


def test_workers_keep_each_others_temporary_files(project):
    project.tests("""
        @pytest.mark.parametrize("n", range(4))
        def test_it(tmp_path, tmp_path_factory, n):
            (tmp_path / "kept").touch()
            note(str(tmp_path_factory.getbasetemp().parent))
    """)
    project.rig("-j2", "--isolate=test", "--basetemp=base").assert_passed(4)
    assert set(project.notes()) == {str(project.path / "base")}
    assert len({path.resolve() for path in project.path.glob("base/*/*/kept")}) == 4


def test_pytest_exit_and_shouldstop_end_the_run(project):
    project.tests("""
        def test_exit(): pytest.exit("enough", 7)
        def test_stop(request): request.session.shouldstop = "had it"
        def test_never(): pass
    """)
    run = project.rig("-j1")
    assert (run.status, set(run.outcomes.values())) == (7, {"not-run"})
    run = project.rig("-j1", "-k", "not exit")
    assert (run.status, list(run.outcomes.values())) == (2, ["passed", "not-run"])
    assert "Interrupted: had it" in run.output


def test_the_junit_fixtures_reach_the_file(project):
    project.tests("""
        @pytest.mark.parametrize("n", range(2))
        def test_it(n, record_testsuite_property, record_xml_attribute):
            record_testsuite_property("arch", "sm90")
            record_xml_attribute("assertions", n)
    """)
    junit = project.rig("-j1", "--isolate=test", "-o", "junit_family=xunit1").junit
    assert [each.attrib for each in junit.iter("property")] == [{"name": "arch", "value": "sm90"}]
    assert [each.get("assertions") for each in junit.iter("testcase")] == ["0", "1"]


def test_pdb_runs_in_process_and_says_so(project):
    project.tests("def test_it():\n    secret = 6 * 7\n    note(os.getpid())\n    assert False")
    process = project.start("torchrig", "test", "--pdb", stdin=subprocess.PIPE)
    run = project.finish(process, b"p secret\nc\n")
    assert "run tests in-process" in run.output
    assert "(Pdb) 42" in run.output
    assert project.notes() == [process.pid]


def test_a_breakpoint_in_a_worker_fails_with_advice(project):
    project.tests("def test_it(): breakpoint()\ndef test_after(): print('x')")
    run = project.rig("-j1")
    assert run.outcomes == {"test_it": "failed", "test_after": "passed"}
    assert "add --pdb" in run.failure("test_it")["message"]


def test_the_idle_plugin_imports_nothing_heavy_and_starts_nothing(project):
    project.tests("""
        @pytest.mark.rig(timeout=1)
        def test_it(): note([name for name in sys.modules if name.startswith(("torch", "psutil"))])
    """)
    assert project.pytest("--strict-markers", "--rig", "--no-rig").status == 0
    assert set(*project.notes()) == {
        *("torchrig", "torchrig._pytest", "torchrig._pytest.plugin", "torchrig._pytest.options"),
        *("torchrig._pytest.core_options", "torchrig._pytest.option_parsers"),
        "torchrig._pytest.plugin_names",
        *("torchrig._records", "torchrig._records.units", "torchrig._records.files"),
        *("torchrig._process", "torchrig._process.warm", "torchrig._process.warm.current"),
        *("torchrig._pytest.registry", "torchrig._pytest.features"),
        *(f"torchrig._pytest.features.{name}" for name in features.NAMES),  # Not their code.
    }


def test_a_collection_at_import_frees_what_is_older_than_torch(project):
    project.tests("""
        import gc, weakref
        class Cycle: pass
        cycle = Cycle()
        cycle.me, gone = cycle, weakref.ref(cycle)
        import torch
        del cycle
        gc.collect()
        IS_GONE = gone() is None
        def test_it(): assert IS_GONE
    """)
    project.rig().assert_passed(1)


def test_plugins_clean_up_after_a_wrong_test_id(project):
    project.tests(
        "def pytest_configure(): note(1)\ndef pytest_unconfigure(): note(-1)", "conftest.py"
    )
    project.tests("def test_it(): pass")
    run = project.rig("test_it.py::nope")
    assert (run.status, run.output.count("not found"), sorted(project.notes())) == (
        4,
        1,
        [-1, -1, 1, 1],
    )


def test_the_record_has_the_status_that_a_late_exit_gives(project):
    project.tests("def pytest_sessionfinish(): pytest.exit('gate', 7)", "conftest.py")
    project.tests("def test_it(): pass")
    run = project.rig()
    assert (run.status, run.record["exit_status"]) == (7, 7)
