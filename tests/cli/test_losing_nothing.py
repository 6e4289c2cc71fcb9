"""No command writes over what it should not, or turns users' text into something else."""

import csv
import io
import shutil

import pytest
from projects import ROOT
from records import bench_record, result, save

from torchrig._records.bench import Comparison, ProcessSamples
from torchrig._records.shards import Shard
from torchrig._report.bench_formats import csv_line

CASE = "@benchmark\ndef case(): return int"


@pytest.mark.parametrize(
    "words",
    [
        "test --timings kept.json --json kept.json",
        "test --timings kept.json --json link.json",
        "test --json report --html report",
        "test --json report --junitxml ./report",
        "test --debug-log report --json report",
        "bench . --timings kept.json --json kept.json",
        "bench . --csv report --markdown report",
        "show run.json --html report --markdown report",
        "compare run.json run.json --csv report --html report",
    ],
)
def test_an_output_that_names_an_input_or_another_is_refused(project, words):
    project.tests("def test_it(): pass")
    project.benchmarks(CASE)
    kept = shutil.copy(ROOT / "tests/samples/timings-1.json", project.path / "kept.json")
    shutil.copy(ROOT / "tests/samples/bench-run-1.json", project.path / "run.json")
    (project.path / "link.json").symlink_to(kept)
    before, run = kept.read_bytes(), project.run("torchrig", *words.split())
    assert (run.status, kept.read_bytes(), (project.path / "report").exists()) == (4, before, False)
    assert "would be overwritten" in run.output or "both name" in run.output


def test_a_traced_scripts_own_files_stay(project):
    project.write("train.py", "import sys, torch\nopen(sys.argv[-1], 'w').write('{}')")
    (model := project.path / "model.pt").write_text("weights")
    (results := project.path / "results.json").write_text('{"loss": 1}')
    for words in (
        "train.py --output model.pt",
        "train.py --output new.pt",
        "train.py -o results.json",
    ):
        run = project.run("torchrig", "trace", *words.split())
        assert (run.status, "put -- before" in run.output) == (4, True), run.output
    assert (model.read_text(), results.read_text()) == ("weights", '{"loss": 1}')
    assert project.run("torchrig", "trace", "train.py", "trace.json").status == 0
    assert (project.path / "trace.json").read_text() == "{}"
    assert "traceEvents" in (project.path / "torchrig-trace.json").read_text()


def test_bench_leaves_the_tree_clean(project):
    project.benchmarks(CASE)
    project.tests("def test_it(): pass")
    project.run("git", "init", "-q")
    assert (
        project.run("torchrig", "bench", ".", "--budget=0").status == project.pytest().status == 0
    )
    assert ".pytest_cache" not in project.run("git", "status", "--porcelain").output


def test_settings_that_would_be_misread(project):
    project.tests("def test_it(): pass")
    (project.path / "pytest.ini").unlink()
    for line, status in (
        ("rig_json = false", 0),
        ("rig_html = true", 4),
        ("[tool.torchrig]\ntimeout = 1", 4),
    ):
        project.write("pyproject.toml", f"[tool.pytest.ini_options]\n{line}")
        run = project.run("torchrig", "test")
        assert (run.status, "rig_" in run.output) == (status, bool(status)), run.output
    assert not {"False", "True"} & {each.name for each in project.path.iterdir()}


def test_a_process_with_no_times(project):
    broken = result("f", processes=[ProcessSamples(1, [], [])] * 2)
    save(bench_record([broken, result("g")]), project.path / "run.json")
    for words in ("show run.json --html=a.html --markdown=a.md", "compare run.json run.json"):
        run = project.run("torchrig", *words.split())
        assert run.status == 0, run.output


@pytest.mark.parametrize("start", ["", " ", "\n", "\r\n ", "\u00a0", "\x00"])
def test_no_cell_is_a_formula(start):
    assert csv_line([f"{start}=1+1", -1.5]).lstrip('"').startswith("'")
    assert next(csv.reader(io.StringIO(csv_line(["a=1", -1.5])))) == ["a=1", "-1.5"]


def test_a_comparison_of_nothing_or_of_a_part_is_not_green(project):
    against = Comparison(kind="ref", baseline="main")
    for number, name in ((1, "f"), (2, "g")):
        others = [result(each).shard_key for each in "fg" if each != name]
        part = bench_record(
            [result(name, change="added")], comparison=against, shard=Shard(number, 2, others)
        )
        save(part, project.path / f"{number}.json")
    run = project.run("torchrig", "show", "1.json", "2.json")
    assert (run.status, "nothing was compared" in run.output) == (5, True), run.output
    whole = save(bench_record([result("f"), result("g")]), project.path / "whole.json")
    (project.path / "cut.json").write_bytes(whole.read_bytes().partition(b'"id":"g"')[0])
    for files in (["whole.json", "cut.json"], ["cut.json", "whole.json"]):
        assert project.run("torchrig", "compare", *files, "--markdown=c.md").status == 2
        assert "incomplete" in (project.path / "c.md").read_text().splitlines()[0]


def test_a_bench_run_that_cannot_start_leaves_no_green_record(project):
    project.benchmarks(CASE)
    command = ["torchrig", "bench", ".", "--budget=0", "--json=run.json"]
    assert project.run(*command).status == 0
    assert project.run(*command, "--against=no-such-ref").status == 4
    assert '"complete": false' in (project.path / "run.json").read_text()
