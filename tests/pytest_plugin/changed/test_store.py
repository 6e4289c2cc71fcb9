"""What `--changed` runs, reports and keeps."""

import json
import os
import shutil
import sys

import pytest
from edits import edit, selected
from projects import ROOT

from torchrig._pytest.features.changed.controller.reading.words import digest
from torchrig._records import store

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
    assert (run.last_line, {*project.notes()}) == ("1 passed, 1 unchanged", {"conftest", "a", "b"})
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
    assert len(json.loads((project.path / STORE).read_text())["tests"]) == 2


@pytest.mark.parametrize(
    ("spoil", "said", "is_replaced"),
    [
        (lambda text: text[: len(text) // 2], "is cut short", True),
        (lambda text: text.replace('"groups":[[', '"groups":[[99999,'), "is damaged", True),
        (lambda text: text.replace('"test_it.py"', '"test\\u0000"'), "is damaged", True),
        (lambda text: text.replace('"version":2', '"version":3'), "is in version 3", False),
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


def test_a_store_of_version_1_opens_and_excuses_nothing(project):
    shutil.copytree(ROOT / "examples" / "changed", project.path, dirs_exist_ok=True)
    project.tests("def test_it(): pass")
    path = shutil.copy(ROOT / "tests" / "samples" / "store-1.json", project.path / "old.json")
    assert store.read(path).outdated == list(json.loads(path.read_text())["known"]["tests"]) != []
    run = project.rig("--changed", "--store=old.json", "test_it.py")
    run.assert_passed(1)
    assert "every test runs, because" in run.output
    assert "old.json is a store of version 1" in run.output
    assert project.rig("--changed", "--store=old.json", "test_it.py").last_line == "1 unchanged"


def test_the_sample_of_version_2_opens_whole(tmp_path):
    sample = ROOT / "tests" / "samples" / "store-2.json"
    found = store.read(sample)
    assert "scale" in found.outlines["ops.py"].functions
    store.write(found, tmp_path / "again.json")
    before, after = (json.loads(each.read_text()) for each in (sample, tmp_path / "again.json"))
    assert sorted(map(str, before["inputs"])) == sorted(map(str, after["inputs"]))
    assert [len(before[name]) for name in before if name != "version"] == [
        len(after[name]) for name in before if name != "version"
    ]


def test_a_fresh_store_serves_though_pytest_adds_to_the_configured_markers(project):
    (project.path / "pytest.ini").unlink()
    project.write("pyproject.toml", '[tool.pytest.ini_options]\nmarkers = ["heavy: takes long"]')
    project.tests("def test_it(): pass")
    assert [selected(project), selected(project)] == [{"it"}, set()]
    edit(project, "pyproject.toml", "long", "longer")
    assert "1  pytest's configuration changed: markers" in project.rig("--changed").output


def test_no_secret_can_be_guessed_from_it(project):
    secrets = {"API_TOKEN": "true", "ODD_NAME": "hunter2", "DATABASE": "pg://me:word@127.0.0.1/db"}
    project.env |= secrets | {"PRECISION": "bf16"}
    project.write(".env", "PIN=1234")
    project.tests("""
        def test_token(): os.environ["API_TOKEN"]
        def test_odd(): os.environ["ODD_NAME"]
        def test_url(): os.environ["DATABASE"]
        def test_file(): open(".env").read()
        def test_setting(): assert os.environ["PRECISION"] == "bf16"
    """)
    everything = selected(project)
    text = (project.path / STORE).read_text()
    assert digest("bf16") in text
    assert not any(digest(each) in text for each in [*secrets.values(), "PIN=1234\n"])
    assert selected(project) == set()
    project.env["ODD_NAME"] = "hunter3"
    assert selected(project) == {"odd"}
    project.env["XDG_CACHE_HOME"] += "-of-another-machine"
    assert selected(project) == everything - {"setting"}


def test_a_moved_project_is_followed_in_its_new_place(project):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    project.tests("def helper(): return 1\ndef test_it(): assert helper() == 1")
    project.pytest()
    moved = shutil.copytree(project.path, project.scratch / "moved")
    project.rig("--changed", cwd=moved).assert_passed(1)
    edit(project, moved / "test_it.py", "return 1", "return 22")
    assert project.rig("--changed", cwd=moved).status == 1


def test_coverage_is_said_to_be_partial(project):
    project.tests("def test_it(): pass")
    flags = "--changed", "-p", "pytest_cov", "--cov=."
    project.rig(*flags)
    assert "The coverage is partial" in project.rig(*flags).output
