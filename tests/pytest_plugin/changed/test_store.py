"""What `--changed` runs, reports and keeps."""

import json
import os
import shutil
import sys

import pytest
from projects import ROOT

STORE = ".pytest_cache/d/torchrig/store.json"


def test_with_nothing_to_run_nothing_is_imported(project):
    project.tests(
        "note('conftest')\ndef pytest_addoption(parser): parser.addoption('--level')", "conftest.py"
    )
    for name in "ab":
        project.write(f"lib_{name}.py", "def work(): return 1")
        project.tests(
            f"import lib_{name}\nnote('{name}')\ndef test_{name}(): lib_{name}.work()",
            f"test_{name}.py",
        )
    flags = "--changed", "--level", "1"
    assert "every test runs, because there is no store at" in project.rig(*flags).output
    project.notes()
    run = project.rig(*flags)
    assert (run.status, run.last_line, project.notes()) == (0, "2 unchanged", []), run.output
    assert (run.record["unchanged"], run.record["tests"]) == (
        ["test_a.py::test_a", "test_b.py::test_b"],
        [],
    )
    project.write("lib_b.py", "def work(): return 2")
    run = project.rig(*flags)
    assert (run.last_line, {*project.notes()}) == ("1 passed, 1 unchanged", {"conftest", "b"})
    project.tests("def test_c(): pass", "more/test_c.py")
    assert list(project.rig(*flags).tests) == ["test_c"]
    assert len(project.rig("--changed", "--level", "2").tests) == 3


def test_failed_flaky_and_new_tests_run_first_and_a_branch_serves_again(project):
    project.write("lib.py", "def work(): return 1")
    source = """
        import lib
        def test_reached(): lib.work()
        def test_flaky(): assert not first_time()
        def test_fails_later(): assert first_time("later")
        def test_fine(): pass
    """
    project.tests(source)
    project.rig("--changed", "--retries=1")
    project.rig("-k", "later")
    project.write("lib.py", "def work(): return 2")
    project.tests(source + "    def test_new(): pass")
    assert list(project.rig("--changed").tests) == [
        "test_flaky",
        "test_fails_later",
        "test_new",
        "test_reached",
    ]
    project.write("lib.py", "def work(): return 1")
    assert list(project.rig("--changed").tests) == ["test_fails_later"]


def test_only_a_leak_check_excuses_from_one(project):
    project.tests("def test_it(): pass")
    counts = [
        len(project.rig("--changed", *flags).tests) for flags in ([], ["--leaks"], ["--leaks"], [])
    ]
    assert counts == [1, 1, 0, 0]


def test_shards_stores_merge_and_serve_in_another_checkout(project):
    project.tests("@pytest.mark.parametrize('n', range(4))\ndef test_it(n): pass")
    for number in (1, 2):
        project.rig("--changed", f"--shard={number}/2", f"--store=s{number}.json").assert_passed(2)
    assert project.run("torchrig", "show", "s1.json", "s2.json", "--store=all.json").status == 0
    assert os.path.dirname(sys.executable) not in (project.path / "all.json").read_text()
    other = shutil.copytree(project.path, project.scratch / "other")
    run = project.rig("--changed", "--store=all.json", cwd=other)
    assert (run.status, run.last_line) == (0, "4 unchanged")
    for number in (1, 2):
        project.run(
            "torchrig",
            "test",
            "--changed",
            f"--shard={number}/2",
            "--store=all.json",
            f"--json=r{number}.json",
        )
    run = project.run("torchrig", "show", "r1.json", "r2.json")
    assert (run.status, "4 unchanged" in run.output) == (0, True), run.output


def test_two_runs_at_once_lose_nothing(project):
    for name in "ab":
        project.tests(f"def test_it(): meet('began_{name}'); meet('end_{name}')", f"test_{name}.py")
    started = [project.start("torchrig", "test", "--changed", f"test_{name}.py") for name in "ab"]
    for event in ("began_a", "began_b", "end_a", "end_b"):
        project.wait_for(event)
    assert [project.finish(each).status for each in started] == [0, 0]
    assert len(json.loads((project.path / STORE).read_text())["known"]["tests"]) == 2


@pytest.mark.parametrize(
    ("spoil", "said", "is_replaced"),
    [
        (lambda text: text[: len(text) // 2], "is cut short", True),
        (lambda text: text.replace('"groups":[[', '"groups":[[99999,'), "is damaged", True),
        (lambda text: text.replace('"version":1', '"version":2'), "is in version 2", False),
        (lambda text: '{"mine": 1}', "is no store", False),
    ],
)
def test_with_a_bad_store_everything_runs(project, spoil, said, is_replaced):
    project.tests("def test_it(): pass")
    project.rig("--changed")
    (path := project.path / STORE).write_text(spoiled := spoil(path.read_text()))
    run = project.rig("--changed")
    run.assert_passed(1)
    assert (run.output.count(said), path.read_text() != spoiled) == (1, is_replaced)


def test_the_stored_sample_opens():
    from torchrig._records import store

    found = store.read(ROOT / "tests" / "samples" / "store-1.json")
    assert "scale" in found.outlines["ops.py"].functions
    assert [len(entries[0].groups) for entries in found.tests.values()] == [4] * 4


def test_coverage_is_said_to_be_partial(project):
    project.tests("def test_it(): pass")
    flags = "--changed", "-p", "pytest_cov", "--cov=."
    project.rig(*flags)
    assert "The coverage is partial" in project.rig(*flags).output
