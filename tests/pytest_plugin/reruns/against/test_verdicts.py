"""`test --against`: which failures the baseline excuses."""

import json
import os
import signal
import sys
import sysconfig

import pytest
from repositories import assert_changes, changes, commit, git

NEW, ALIKE, OTHER = "newly-fails", "fails-alike", "fails-differently"
OLD_TESTS = """
    import mylib
    def test_fine(): pass
    def test_new(): assert mylib.VALUE == 1
    def test_alike(tmp_path): raise ValueError(f"{object()} in {tmp_path}, {__file__}: off by {-mylib.VALUE / 7e9}")
    def test_other_exception(): mylib.fail()
    def check(value): assert value
    def test_other_line():
        check(mylib.VALUE == 1)
        check(mylib.VALUE == 2)
    def test_crashes_alike(): segfault()
    def test_crashes_elsewhere():
        mylib.VALUE == 1 or segfault()
        segfault()
    def test_skips_there():
        if mylib.VALUE == 1: pytest.skip("not yet")
        assert False
    @pytest.mark.parametrize("n", {numbers})
    def test_cases(n): assert not n
"""


def test_each_failure_gets_its_change(project):
    project.env["PYTHONPATH"] += f":{project.path / 'src'}"  # As an editable install.
    project.tests(OLD_TESTS.replace("{numbers}", "[1]"), "tests/test_it.py")
    project.tests("def test_needs_new_code(): pass", "tests/test_other.py")
    project.tests("import missing\ndef test_uncollected(): pass", "tests/test_broken.py")
    project.write("src/mylib/__init__.py", "VALUE = 1\ndef fail(): raise KeyError")
    commit(project)
    project.write("src/mylib/__init__.py", "VALUE = NEW = 2\ndef fail(): raise IndexError")
    project.tests("\n\n" + OLD_TESTS.replace("{numbers}", "[1, 2]"), "tests/test_it.py")
    project.tests(
        "from mylib import NEW\ndef test_needs_new_code(): assert not NEW", "tests/test_other.py"
    )
    project.tests("def test_uncollected(): assert False", "tests/test_broken.py")
    project.tests("import mylib\ndef test_added(): assert mylib.VALUE < 2", "tests/test_added.py")
    before = git(project, "status", "--porcelain")
    run = project.rig("--against=main", "-j2")
    assert changes(run) == {
        "test_fine": None,
        "test_new": NEW,
        "test_alike": ALIKE,
        "test_other_exception": OTHER,
        "test_other_line": OTHER,
        "test_crashes_alike": ALIKE,
        "test_crashes_elsewhere": OTHER,
        "test_skips_there": "unknown",
        "test_cases[1]": ALIKE,
        "test_cases[2]": "added",
        "test_added": "added",
        "test_needs_new_code": NEW,
        "test_uncollected": "unknown",
    }, run.output
    said = {name: test.get("on_baseline") for name, test in run.tests.items()}
    assert said["test_uncollected"] == "ModuleNotFoundError: No module named 'missing'"
    assert said["test_added"] == "with today's tests, it passes"
    assert said["test_cases[2]"] == "with today's tests, it fails too: assert not 2"
    assert (run.status, git(project, "status", "--porcelain")) == (1, before)
    project.write("run.json", json.dumps(run.record))
    project.run("torchrig", "show", "run.json", "--markdown=run.md")
    comment = (project.path / "run.md").read_text()
    assert comment.index("test_skips_there") < comment.index("test_alike")

    run = project.rig("--against=main", "-k", "alike")
    assert (run.status, run.record["exit_status"]) == (0, 0), run.output
    assert run.last_line == "2 failed, 11 deselected"
    assert [verdict for *_, verdict in run.verdicts] == ["failed"] * 2
    assert project.rig("--against=main", "tests/test_it.py::test_alike").status == 0
    assert project.rig("--against=main", "-k", "alike or test_new", "-x", "-j1").status == 1


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("conftest.py", "seeded(): pass", "seeded(): random.seed(0)"),
        ("test_it.py", "== 1", "== 2"),
        ("expected.txt", "1", "2"),
        ("pytest.ini", "[pytest]", "[pytest]\nfilterwarnings = error"),
        ("pytest.ini", "[pytest]", "[pytest]\naddopts = -W error"),
        ("conftest.py", "os.environ['MODE'] = 'a'", "os.environ['MODE'] = 'b'"),
    ],
    ids=["conftest", "test", "data", "configuration", "options", "variable"],
)
def test_a_change_to_the_suite_itself_is_not_excused(project, file, old, new):
    conftest = "import os, pytest\n@pytest.fixture(autouse=True)\ndef seeded(): pass\n"
    project.write("conftest.py", conftest + "def pytest_configure(): os.environ['MODE'] = 'a'")
    project.write("expected.txt", "1")
    project.tests("""
        import warnings
        def test_it():
            warnings.warn("soon")
            assert os.environ["MODE"] == "a"
            with open("expected.txt") as file: assert int(file.read()) == 1
    """)
    commit(project)
    project.write(file, (project.path / file).read_text().replace(old, new))
    assert_changes(project.rig("--against=main"), 1, test_it=NEW)


def test_another_limit_in_the_configuration_excuses_nothing(project):
    project.tests("def test_it(): hang()")
    commit(project)
    project.write("pytest.ini", "[pytest]\nrig_timeout = 0.5")
    run = project.rig("--against=main")
    assert_changes(run, 1, test_it="unknown")
    assert "the two configurations differ in rig_timeout = 0.5" in run.output


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
def test_a_test_that_needs_an_earlier_file(project, jobs):
    project.write("lib.py", "KNOWN = set()\ndef register(): KNOWN.add(1)")
    project.tests("import lib\ndef test_a(): lib.register(); lib.KNOWN.add(2)", "test_a.py")
    project.tests("import lib\ndef test_it(): 1 in lib.KNOWN or 1 / 0")
    commit(project)
    project.write("lib.py", "KNOWN = set()\ndef register(): pass")
    assert_changes(project.rig("--against=main", jobs), 1, test_it=NEW)


def test_a_project_in_a_folder_with_a_space(project):
    project.write("a b/pytest.ini", "[pytest]")
    project.tests("def test_old(): assert False", "a b/c d/test_it.py")
    commit(project)
    run = project.rig("--against=main", project.path / "a b/c d", cwd=project.path / "a b")
    assert_changes(run, 0, test_old=ALIKE)


def test_doctests_and_tests_inside_the_package(project):
    project.write("pytest.ini", "[pytest]\naddopts = --doctest-modules")
    library = """
        def double(x):
            ">>> double(3)\\n6"
            return x * 2
        def old():
            ">>> old()\\n'right'"
            return "wrong"
        def other():
            ">>> other()\\n'right'"
            return "near"
    """
    project.write("shop/__init__.py", library)
    project.write("shop/tests/__init__.py", "")
    project.tests(
        "from shop import double\ndef test_it(): assert double(3) == 6", "shop/tests/test_it.py"
    )
    commit(project)
    project.write("shop/__init__.py", library.replace("x * 2", "x + 2").replace("near", "far"))
    expected = {"shop.double": NEW, "shop.old": ALIKE, "shop.other": OTHER, "test_it": NEW}
    assert_changes(project.rig("--against=main"), 1, **expected)


def test_the_whole_result_counts(project):
    project.tests("""
        import unittest, lib, torch
        @pytest.fixture
        def closing():
            yield
            assert not lib.NEW, "corrupt"
        def test_teardown(closing): assert False
        def test_nan():
            loss = float("nan") if lib.NEW else 0.11
            assert loss < 0.1
        def test_digits():
            loss = 12345.6 if lib.NEW else 0.11
            assert loss < 0.1
        def test_nan_out_of_sight():
            values = torch.zeros(2000)
            values[1000] = float("nan") if lib.NEW else 2
            assert torch.allclose(values * 1, torch.ones(2000))
        def test_uncaptured_child():
            subprocess.run([sys.executable, "-c", "import lib; raise (KeyError if lib.NEW else OSError)"], check=True)
        def test_variable(): assert os.environ.get("NOT_SET") == "set"
        def test_second_line(): raise RuntimeError("Errors:\\n" + ("size" if lib.NEW else "key"))
        def test_cause(): raise RuntimeError("failed") from (KeyError() if lib.NEW else OSError())
        def test_dtype(): raise TypeError("float32" if lib.NEW else "float16")
        def test_hidden_difference():
            found = {letter: 0 for letter in "abcdefghijklmnop"} | {"z": "new" if lib.NEW else 0}
            assert found == dict.fromkeys("abcdefghijklmnop", 1) | {"z": 0}
        def test_child():
            subprocess.run([sys.executable, "-c", "import lib; raise (KeyError if lib.NEW else OSError)"], check=True, capture_output=True)
        class TestOps(unittest.TestCase):
            def fail_for(self, *numbers):
                for n in range(3):
                    with self.subTest(n=n): self.assertFalse(n in numbers)
            def test_more(self): self.fail_for(0, 1 if lib.NEW else 0)
            def test_moved(self): self.fail_for(1 if lib.NEW else 0)
            def test_fewer(self): self.fail_for(0, 0 if lib.NEW else 1)
    """)
    project.write("lib.py", "NEW = False")
    commit(project)
    project.write("lib.py", "NEW = True")
    run = project.rig("--against=main")
    expected = dict.fromkeys(run.tests, OTHER) | {
        "test_digits": ALIKE,
        "test_variable": ALIKE,
        "TestOps::test_fewer": ALIKE,
    }
    if not hasattr(pytest, "Subtests"):
        expected = {name: change for name, change in expected.items() if "::" not in name}
    assert {name: changes(run)[name] for name in expected} == expected, run.output
    assert run.tests["test_teardown"]["on_baseline"] == "assert False, but nothing in teardown"
    assert run.tests["test_second_line"]["on_baseline"] == "... key"


def test_every_failing_seed_counts(project):
    project.write("lib.py", "LIMIT = 0.5")
    project.tests("""
        import random, lib
        def test_worse(): assert random.random() < lib.LIMIT
        def test_same(): assert random.random() < 0.5
    """)
    commit(project)
    project.write("lib.py", "LIMIT = 0.0")
    run = project.rig("--against=main", "--seeds=12", "--seed=0")
    assert_changes(run, 1, test_worse=NEW, test_same=ALIKE)
    assert "it fails too, but not under seed" in run.tests["test_worse"]["on_baseline"]


def test_every_rank_counts(project):
    project.write("lib.py", "BAD = [0]")
    project.tests("""
        import lib, torch.distributed as dist
        pytestmark = pytest.mark.rig(ranks=2, backend="gloo")
        def test_more(): assert not dist.get_rank() in lib.BAD, "wrong"
        def test_same(): assert dist.get_rank() == 2
    """)
    project.write("pytest.ini", "[pytest]\naddopts = --assert=plain")
    commit(project)
    project.write("lib.py", "BAD = [0, 1]")
    run = project.rig("--against=main")
    assert_changes(run, 1, test_more=OTHER, test_same=ALIKE)
    assert "nothing in call on rank 1" in run.tests["test_more"]["on_baseline"]


def test_a_second_leak_is_not_the_first(project):
    project.write("lib.py", "FIRST, SECOND = [], []\nBOTH = [FIRST]")
    project.tests("""
        import lib, torch
        def test_same(): lib.FIRST.append(torch.ones(4))
        def test_more():
            for each in lib.BOTH: each.append(torch.ones(4))
    """)
    commit(project)
    project.write("lib.py", "FIRST, SECOND = [], []\nBOTH = [FIRST, SECOND]")
    assert_changes(project.rig("--against=main", "--leaks"), 1, test_same=ALIKE, test_more=OTHER)


@pytest.mark.parametrize("flags", [[], ["--bisect"]], ids=["plain", "bisecting"])
def test_the_baseline_has_its_own_imports_and_earlier_tests(project, flags):
    project.write("lib.py", "KNOWN = set()")
    project.tests("import lib\nlib.KNOWN.add('import')\ndef test_a(): pass", "test_a.py")
    tests = """
        import lib
        def test_prepares(): lib.KNOWN.add("test")
        def test_spoils(): lib.KNOWN.add("junk")
        def test_needs_an_import(): "import" in lib.KNOWN or 1 / 0
        def test_needs_a_test(): "test" in lib.KNOWN or 1 / 0
        def test_spoilt(): "junk" in lib.KNOWN and 1 / 0
    """
    project.tests(tests)
    commit(project)
    project.tests("def test_a(): pass", "test_a.py")
    project.tests(tests.replace('def test_prepares(): lib.KNOWN.add("test")', ""))
    run = project.rig("--against=main", "-j1", *flags)
    assert_changes(run, 1, test_needs_an_import=NEW, test_needs_a_test=NEW, test_spoilt=ALIKE)


@pytest.mark.parametrize(
    "gate",
    [
        "def pytest_sessionfinish(session): session.exitstatus = 1",
        "def pytest_sessionfinish(session):\n    if 'test_it' in sys.modules: session.exitstatus = 1",
        "def pytest_runtest_teardown(item): item.session.testsfailed += 1",
    ],
    ids=["in the controller", "in a worker", "by the count"],
)
def test_a_hooks_failure_is_never_excused(project, gate):
    project.tests("def test_old(): assert False")
    project.write("conftest.py", f"import sys\n{gate}")
    commit(project)
    run = project.rig("--against=main")
    assert_changes(run, 1, test_old=ALIKE)


def test_a_coverage_gate_is_never_excused(project):
    project.write("lib.py", "def old(): return 0\ndef untested():\n    return 1")
    project.tests("import lib\ndef test_old(): assert lib.old() == 1")
    commit(project)
    flags = "--against=main", "-ppytest_cov", "--cov=lib"
    assert_changes(project.rig(*flags, "--cov-fail-under=10"), 0, test_old=ALIKE)
    run = project.rig(*flags, "--cov-fail-under=99")
    assert_changes(run, 1, test_old=ALIKE)
    assert "no new failure" not in run.output


@pytest.mark.parametrize(
    "flag", ["--changed", "--shard=1/1", "--start=spawn", "--retries=1", "--ranks=2"]
)
def test_with_other_flags(project, flag):
    project.write("lib.py", "VALUE = 1")
    project.tests("import lib\ndef test_old(): assert False\ndef test_new(): assert lib.VALUE == 1")
    commit(project)
    project.write("lib.py", "VALUE = 22")
    assert_changes(project.rig("--against=main", flag), 1, test_old=ALIKE, test_new=NEW)


def test_another_environment(project):
    other = project.scratch / "other"
    project.run(sys.executable, "-m", "venv", "--without-pip", other)
    (packages,) = other.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "only_there.py").touch()
    project.tests("def test_new(): import only_there\ndef test_old(): assert False")
    assert_changes(project.rig(f"--against-python={other}"), 1, test_new=NEW, test_old=ALIKE)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--against=nope"], "'nope' is no branch, tag or commit"),
        (["--bisect"], "--bisect needs a commit that was good; add --against REF"),
        (["--against=main", "--against-python=python"], "cannot be used together"),
        ([f"--against-python={sys.executable}"], "is this very environment"),
        (["--seeds=0"], "--seeds: '0' is not a whole number of at least 1"),
        (["--build= "], "--build: ' ' is not a shell command"),
        (["--build=make", "--ray=local"], "--build and --ray cannot be used together"),
        (["--against=main", "--build=uv pip install -e ."], "over your own version"),
    ],
)
def test_bad_input(project, flags, said):
    project.tests("def test_it(): note(1)")
    assert "is not a git repository; run in a clone" in project.rig("--against=main").output
    commit(project)
    run = project.rig(*flags)
    assert (run.status, said in run.output, project.notes()) == (4, True, []), run.output


@pytest.mark.parametrize("command", ["test", "bench"])
def test_gits_own_reason_reaches_the_user(project, command):
    project.benchmarks("@benchmark()\ndef it(): return int")
    commit(project)
    project.env |= {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_NOSYSTEM": "1"}
    project.env["GIT_CONFIG_GLOBAL"] = os.devnull
    run = project.run("torchrig", command, "bench_it.py", "--against=main")
    assert (run.status, "--add safe.directory" in run.output) == (4, True), run.output


def test_a_shallow_clone(project):
    project.tests("def test_it(): assert False")
    first, _ = commit(project), commit(project)
    git(project, "clone", "-q", "--depth=1", f"file://{project.path}", project.scratch / "clone")
    run = project.rig(f"--against={first}", cwd=project.scratch / "clone")
    assert (run.status, "this clone is shallow, so fetch it first" in run.output) == (4, True)
    assert_changes(project.rig("--against=HEAD", cwd=project.scratch / "clone"), 0, test_it=ALIKE)


def test_a_sparse_blobless_clone_fetches_once(project):
    project.tests("def test_it(): assert False")
    for content in ("old", "new"):
        for number in range(5):
            project.write(f"data/{number}.txt", f"{content} {number}")
        commit(project)
    git(project, "config", "uploadpack.allowFilter", "true")
    clone = project.scratch / "clone"
    git(project, "clone", "-q", "--sparse", "--filter=blob:none", f"file://{project.path}", clone)
    project.env.pop("GIT_NO_LAZY_FETCH", None)
    packs = set(clone.glob(".git/objects/pack/*.pack"))
    assert_changes(project.rig("--against=HEAD~", cwd=clone), 0, test_it=ALIKE)
    assert len(set(clone.glob(".git/objects/pack/*.pack")) - packs) == 1


def test_ctrl_c_leaves_nothing_behind(project):
    project.tests("import mylib\ndef test_it(): assert mylib.work()")
    project.write("mylib.py", "import helpers\ndef work(): helpers.meet('there'); helpers.hang()")
    commit(project)
    project.write("mylib.py", "def work(): pass")
    process = project.start_rig("--against=main")
    project.wait_for("there")
    process.send_signal(signal.SIGINT)
    assert_changes(project.finish(process), 2, test_it="unknown")
    assert [each for each in os.listdir(project.env["TMPDIR"]) if "torchrig" in each] == []
    assert list(filter(os.path.isdir, project.scratch.glob("cache/torchrig/*"))) == []


def test_an_old_failure_whose_numbers_have_moved_shows_the_baselines(project):
    project.write("lib.py", "ERROR = 0.25")
    project.tests("""
        import lib
        def test_moved(): raise ValueError(f"not close\\ndifference: {lib.ERROR}")
        def test_steady(): raise ValueError(f"{object()} is off by 3")
    """)
    commit(project)
    project.write("lib.py", "ERROR = 1000.0")
    run = project.rig("--against=main")
    assert (run.status, changes(run)) == (0, {"test_moved": ALIKE, "test_steady": ALIKE})
    assert "fails-alike; on the baseline: its numbers differ: difference: 0.25" in run.output
    assert not run.tests["test_steady"].get("on_baseline")
