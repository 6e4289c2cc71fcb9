"""`scripts/figures`, with steps that time nothing, in a repository of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
from projects import ROOT

# The harness changes the environment as it is imported, for the commands that it times.
with (
    mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]),
    mock.patch.dict(os.environ),
):
    import figure_tables
    import figures

PAGE = "Before.\n\n<!-- figures: crash -->\n<!-- end of figures -->\n\nAfter.\n"
STEP = """
import pathlib, subprocess, sys, time

ROOT = pathlib.Path(__file__).parents[2]

def measure(rounds=3):
    with open(ROOT / "taken", "a") as log:
        print(pathlib.Path(__file__).stem, file=log)
    {action}
    seconds = {{"torchrig": [0.5, 9.0, 0.25][:rounds], "xdist": [2.0] * rounds}}
    return {{"rounds": rounds, "crashes": {{"torchrig": 10, "xdist": 4}}, "seconds": seconds}}
"""


class Repository:
    """Has two steps, of which `crash` feeds its pages."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.minutes = 1
        self.git("init", "-q")
        self.write(".gitignore", "__pycache__\ntaken\n")
        for file in ("src/product.py", "benchmarks/harness.py", "benchmarks/steps/__init__.py"):
            self.write(file, "")
        self.write("README.md", PAGE.replace("crash", "headline"))
        self.write("docs/figures.md", PAGE)
        self.set_step("crash")
        self.set_step("other")

    def git(self, *words):
        identity = ["-c", "user.name=n", "-c", "user.email=n@example.com"]
        return subprocess.check_output(["git", *identity, *words], cwd=self.root, text=True)

    def read(self, name):
        return (self.root / name).read_text(encoding="utf-8")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text, encoding="utf-8")

    def commit(self):
        self.git("add", ".")
        self.git("commit", "-qm", "A change")

    def set_step(self, name, action="pass"):
        self.write(f"benchmarks/steps/{name}.py", STEP.format(action=action))
        self.commit()

    def figures(self, *arguments):
        """Return the command's exit status, and the steps that it started."""
        self.write("taken", "")
        steps = [
            figures.Step("crash", "crash", self.minutes, smallest={"rounds": 1}),
            figures.Step("other", "other", 1),
        ]
        status = figures.main(arguments, self.root, steps)
        return status, self.read("taken").split()

    def saved(self):
        return sorted(file.stem for file in self.root.glob("benchmarks/results/*"))


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "repository").mkdir()
    return Repository(tmp_path / "repository")


def test_a_run_writes_medians_and_their_commit_between_the_markers(repository):
    commit = repository.git("rev-parse", "HEAD").strip()
    assert repository.figures() == (0, ["crash", "other"])
    assert json.loads(repository.read("benchmarks/results/crash.json"))["commit"] == commit
    page = repository.read("docs/figures.md")
    assert "| One more crash | 2.00 s | 500 ms (**0.25**) |" in page
    assert page.startswith("Before.\n")
    assert page.endswith("After.\n")
    assert commit[:7] in page
    readme = repository.read("README.md")
    assert "A crash costs 0.25 of what it costs xdist." in readme
    assert commit[:7] in readme


def test_a_stopped_run_goes_on_where_it_stopped(repository):
    measure = figures._measure

    def until_the_second_step(checkout, step):
        if step.name == "other":
            raise KeyboardInterrupt
        return measure(checkout, step)

    with (
        mock.patch.object(figures, "_measure", until_the_second_step),
        pytest.raises(KeyboardInterrupt),
    ):
        repository.figures()
    assert "One more crash" in repository.read("docs/figures.md")
    assert repository.figures() == (0, ["other"])
    assert repository.figures() == (0, [])


@pytest.mark.parametrize(
    ("file", "stale"),
    [
        ("src/new/module.py", ["crash", "other"]),
        ("benchmarks/harness.py", ["crash", "other"]),
        ("benchmarks/steps/other.py", ["other"]),
        ("docs/guide.md", []),
        ("tests/test_new.py", []),
    ],
)
def test_only_the_source_and_its_own_benchmark_make_a_step_stale(repository, capsys, file, stale):
    repository.figures()
    repository.write(file, STEP.format(action="'Changed.'"))
    repository.commit()
    capsys.readouterr()
    assert repository.figures("--list") == (int(bool(stale)), [])
    listed = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in listed if line.endswith("stale")] == stale
    assert repository.figures() == (0, stale)


@pytest.mark.parametrize("file", ["src/product.py", "src/new.py", "benchmarks/steps/other.py"])
def test_uncommitted_code_is_refused_before_anything_is_measured(repository, capsys, file):
    repository.write(file, "# Changed.\n")
    assert repository.figures() == (2, [])
    assert file in capsys.readouterr().out


def test_named_steps_are_taken_alone_and_again_on_request(repository):
    assert repository.figures("other") == (0, ["other"])
    assert repository.figures("other") == (0, [])
    assert repository.figures("other", "--again") == (0, ["other"])
    with pytest.raises(SystemExit, match="2"):
        repository.figures("unknown")


@pytest.mark.parametrize(
    "action",
    [
        "1 / 0",
        "sys.exit(0)",
        "return {'seconds': float('nan')}",
        "(ROOT / 'benchmarks/steps/crash.py').write_text('')",
    ],
)
def test_a_failed_step_gives_no_figure_and_stops_no_other(repository, capsys, action):
    repository.set_step("crash", action)
    assert repository.figures() == (1, ["crash", "other"])
    assert "crash: FAILED" in capsys.readouterr().out
    assert repository.saved() == ["other"]
    assert figure_tables.NOT_MEASURED in repository.read("docs/figures.md")


def test_a_step_is_not_saved_if_a_commit_changes_the_source_while_it_runs(repository):
    def measure_during_a_commit(checkout, step):
        repository.write("src/product.py", "# Changed.\n")
        repository.commit()
        return {}

    with mock.patch.object(figures, "_measure", measure_during_a_commit):
        assert repository.figures("other") == (1, [])
    assert repository.saved() == []


@pytest.mark.slow
def test_a_step_that_hangs_is_ended_with_what_it_started(repository, capsys):
    start = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(99)'])"
    repository.set_step("crash", f"(ROOT / 'pid').write_text(str({start}.pid)); time.sleep(99)")
    repository.minutes = 5 / 60 / figures.PATIENCE
    assert repository.figures() == (1, ["crash", "other"])
    assert "it had not ended" in capsys.readouterr().out
    try:
        status = psutil.Process(int(repository.read("pid"))).status()
    except psutil.NoSuchProcess:
        status = psutil.STATUS_DEAD
    assert status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def test_the_pages_can_be_written_without_measuring(repository):
    repository.figures()
    written = repository.read("docs/figures.md")
    repository.write("docs/figures.md", written.replace("500 ms", "5 ms"))
    repository.write("src/product.py", "# Changed.\n")
    assert repository.figures("--write") == (0, [])
    assert repository.read("docs/figures.md") == written


def test_a_trial_is_small_and_leaves_the_repository_alone(repository, tmp_path):
    repository.write("src/product.py", "# Changed.\n")
    assert repository.figures("crash", f"--trial={tmp_path / 'trial'}") == (0, ["crash"])
    assert "median of 1 round." in (tmp_path / "trial/docs/figures.md").read_text()
    assert repository.git("status", "--porcelain").split() == ["M", "src/product.py"]


@pytest.mark.parametrize("name", figures.PAGES)
def test_our_own_pages_are_what_the_saved_results_give(name):
    page = (ROOT / name).read_text(encoding="utf-8")
    results = figures.Checkout(ROOT).results(figures.STEPS)
    assert page == figure_tables.fill(page, results), "run scripts/figures --write"


def test_every_step_has_its_files_and_one_table_on_the_page():
    page = (ROOT / "docs" / "figures.md").read_text(encoding="utf-8")
    shown = [
        step
        for name, block in figure_tables.BLOCKS.items()
        for step in block.steps * page.count(f"<!-- figures: {name} -->")
    ]
    assert sorted(shown) == sorted(step.name for step in figures.STEPS)
    inputs = {file for step in figures.STEPS for file in step.inputs}
    assert [file for file in inputs if not (ROOT / file).exists()] == []
