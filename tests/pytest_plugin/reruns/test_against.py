"""`test --against`, `--against-python` and `--bisect`."""

import json
import os
import signal
import sys
import sysconfig

import pytest

GIT = "git", "-c", "user.name=n", "-c", "user.email=n@example.com"


def git(project, *words):
    done = project.run(*GIT, *words)
    assert done.status == 0, done.output
    return done.output.strip()


def commit(project, source=None, message="change"):
    if source is not None:
        project.write("src/mylib/__init__.py", source)
    if not (project.path / ".git").exists():
        project.write(".gitignore", "__pycache__\n.pytest_cache\n*.flag\n*.fifo\n*.jsonl")
        project.env["PYTHONPATH"] += os.pathsep + str(
            project.path / "src"
        )  # As an editable install.
        git(project, "init", "-qb", "main")
    git(project, "add", "-A")
    git(project, "commit", "-qm", message, "--allow-empty")
    return git(project, "rev-parse", "HEAD")


def changes(run):
    return {name: test.get("change") for name, test in run.tests.items()}


OLD_TESTS = """
    import mylib
    def test_fine(): pass
    def test_new(): assert mylib.VALUE == 1
    def test_alike(tmp_path): raise ValueError(f"{object()} in {tmp_path}: off by {-mylib.VALUE / 7e9}")
    def test_other_exception(): mylib.fail()
    def test_other_line():
        assert mylib.VALUE == 1
        assert mylib.VALUE == 2
    def test_crashes_alike(): segfault()
    def test_skips_there():
        if mylib.VALUE == 1: pytest.skip("not yet")
        assert False
    @pytest.mark.parametrize("n", {numbers})
    def test_cases(n): assert not n
"""


def test_each_failure_gets_its_change(project):
    project.tests(OLD_TESTS.replace("{numbers}", "[1]"), "tests/test_it.py")
    project.tests("def test_needs_new_code(): pass", "tests/test_other.py")
    commit(project, "VALUE = 1\ndef fail(): raise KeyError")
    project.write("src/mylib/__init__.py", "VALUE = NEW = 2\ndef fail(): raise IndexError")
    project.tests("\n\n" + OLD_TESTS.replace("{numbers}", "[1, 2]"), "tests/test_it.py")
    project.tests(
        "from mylib import NEW\ndef test_needs_new_code(): assert not NEW", "tests/test_other.py"
    )
    project.tests("def test_added(): assert False", "tests/test_added.py")
    before = git(project, "status", "--porcelain")
    run = project.rig("--against=main", "-j2")
    assert changes(run) == {
        "test_fine": None,
        "test_new": "newly-fails",
        "test_alike": "fails-alike",
        "test_other_exception": "fails-differently",
        "test_other_line": "fails-differently",
        "test_crashes_alike": "fails-alike",
        "test_skips_there": "unknown",
        "test_cases[1]": "fails-alike",
        "test_cases[2]": "added",
        "test_added": "added",
        "test_needs_new_code": "unknown",
    }, run.output
    assert "cannot import name 'NEW'" in run.tests["test_needs_new_code"]["on_baseline"]
    assert (run.status, git(project, "status", "--porcelain")) == (1, before)
    project.write("run.json", json.dumps(run.record))
    project.run("torchrig", "show", "run.json", "--markdown=run.md")
    comment = (project.path / "run.md").read_text()
    assert comment.index("test_skips_there") < comment.index("test_alike")

    run = project.rig("--against=main", "-k", "alike")
    assert (run.status, run.record["exit_status"], run.last_line) == (
        0,
        0,
        "2 failed, 9 deselected",
    )
    assert [verdict for *_, verdict in run.verdicts] == ["failed"] * 2
    assert project.rig("--against=main", "-k", "alike or test_new", "-x", "-j1").status == 1


@pytest.mark.parametrize(
    ("conftest", "said"),
    [
        ("from mylib import NEW", "cannot import name 'NEW'"),
        (
            "import os, runpy\nKEPT = runpy.run_path(os.environ['PROJECT'] + '/src/mylib/__init__.py')",
            "the working tree's src/mylib",
        ),
    ],
    ids=["cannot load", "takes today's code"],
)
def test_a_baseline_that_did_not_run_its_own_code_is_unknown(project, conftest, said):
    project.tests("def test_it(): assert False")
    commit(project, "def work(): pass")
    project.write("src/mylib/__init__.py", "NEW = 1\ndef work(): pass")
    project.write("conftest.py", conftest)
    run = project.rig("--against=main")
    assert (run.status, changes(run), said in run.output) == (1, {"test_it": "unknown"}, True), (
        run.output
    )


def test_another_environment(project):
    other = project.scratch / "other"
    project.run(sys.executable, "-m", "venv", "--without-pip", other)
    (packages,) = other.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "only_there.py").touch()
    project.tests("def test_new(): import only_there\ndef test_old(): assert False")
    run = project.rig(f"--against-python={other}")
    assert changes(run) == {"test_new": "newly-fails", "test_old": "fails-alike"}, run.output


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--against=nope"], "'nope' is no branch, tag or commit"),
        (["--bisect"], "--bisect needs a commit that was good; add --against REF"),
        (["--against=main", "--against-python=python"], "cannot be used together"),
        ([f"--against-python={sys.executable}"], "is this very environment"),
        (["--seeds=0"], "--seeds: '0' is not a whole number of at least 1"),
    ],
)
def test_bad_input(project, flags, said):
    project.tests("def test_it(): note(1)")
    assert "is not a git repository; run in a clone" in project.rig("--against=main").output
    commit(project)
    run = project.rig(*flags)
    assert (run.status, said in run.output, project.notes()) == (4, True, []), run.output


def test_a_shallow_clone(project):
    project.tests("def test_it(): pass")
    first, _ = commit(project), commit(project)
    git(project, "clone", "-q", "--depth=1", f"file://{project.path}", project.scratch / "clone")
    run = project.rig(f"--against={first}", cwd=project.scratch / "clone")
    assert (run.status, "this clone is shallow, so fetch it first" in run.output) == (4, True)


def test_bisecting_failures_crashes_leaks_and_commits_that_do_not_import(project):
    project.tests("""
        import mylib, torch
        KEPT = []
        def test_value(): assert mylib.N < 3
        def test_crash(): mylib.N < 9 or segfault()
        def test_leak(): mylib.N < 10 or KEPT.append(torch.ones(1))
        def test_hidden(): assert mylib.N < 6
        def test_uncommitted(): assert mylib.N < 99
        def test_flaky(): assert mylib.N < 4 or (mylib.N < 99 and not first_time(f"at {mylib.N}"))
    """)
    commits = [commit(project, "N = (" if n in (5, 6) else f"N = {n}") for n in range(12)]
    project.write("src/mylib/__init__.py", "N = 99")

    def state():
        return [git(project, *each.split()) for each in ("status -s", "rev-parse HEAD", "reflog")]

    before = state()
    run = project.rig(f"--against={commits[0]}", "--bisect", "--leaks", "-j2")
    found = {name[5:]: test.get("first_bad_commit") for name, test in run.tests.items()}
    expected = {"value": commits[3], "crash": commits[9], "leak": commits[10]}
    assert found == dict.fromkeys(found) | expected, run.output
    assert run.tests["test_hidden"]["suspect_commits"] == commits[5:8]
    assert run.tests["test_uncommitted"]["bisection"] == "the uncommitted changes broke it"
    assert ("too flaky to bisect" in run.tests["test_flaky"]["bisection"], state()) == (
        True,
        before,
    )


def test_the_bad_commit_of_a_merged_branch(project):
    project.tests("import mylib\ndef test_it(): assert mylib.N < 2")
    good = commit(project, "N = 0")
    git(project, "checkout", "-qb", "topic")
    _, bad, _ = (commit(project, f"N = {n}") for n in (1, 2, 3))
    git(project, "checkout", "-q", "main")
    commit(project, message="meanwhile")
    git(project, "merge", "-q", "--no-edit", "topic")
    assert project.rig(f"--against={good}", "--bisect").tests["test_it"]["first_bad_commit"] == bad


def test_ctrl_c_leaves_nothing_behind(project):
    project.tests("import mylib\ndef test_it(): assert mylib.work()")
    commit(project, "import helpers\ndef work(): helpers.meet('there'); helpers.hang()")
    project.write("src/mylib/__init__.py", "def work(): pass")
    process = project.start_rig("--against=main")
    project.wait_for("there")
    process.send_signal(signal.SIGINT)
    run = project.finish(process)
    assert (run.status, changes(run)) == (2, {"test_it": "unknown"})
    assert [each for each in os.listdir(project.env["TMPDIR"]) if "torchrig" in each] == []
