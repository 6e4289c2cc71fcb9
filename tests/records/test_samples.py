"""Files that released versions wrote. They are never edited, and must always open whole."""

import json

import msgspec
import pytest
from projects import ROOT

from torchrig._records import reading, timings
from torchrig._records.traces import trace_file, trace_memory
from torchrig._records.traces.trace_spans import Spans

SAMPLES = ROOT / "tests" / "samples"


def lost(stored, opened, path=""):
    if isinstance(stored, list):
        stored, opened = dict(enumerate(stored)), dict(enumerate(opened))
    if not isinstance(stored, dict):
        return [] if stored == opened else [path]
    return [
        place
        for key, value in stored.items()
        for place in (
            lost(value, opened[key], f"{path}/{key}") if key in opened else [f"{path}/{key}"]
        )
    ]


@pytest.mark.parametrize(
    "name",
    sorted(each.name for each in SAMPLES.iterdir() if not each.name.startswith(("trace", "store"))),
)
def test_every_stored_value_is_read(name):
    path = SAMPLES / name
    opened = timings.read(path) if "timings" in name else reading.read(path, pytest.fail)
    assert lost(json.loads(path.read_bytes()), json.loads(msgspec.json.encode(opened))) == []


def test_the_trace_keeps_its_modules_and_its_backend():
    spans = Spans(trace_file.read(SAMPLES / "trace-1.json", pytest.fail))
    peaks = {pool.name: pool.peak for pool in trace_memory.replay(spans)}
    assert (peaks["npu"], spans.operators["npu::conv"].calls) == (1024, 1)
    assert peaks["cpu"] > 0
    assert spans.modules["0"].backward_s > 0


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("test-run-1.json", "held by test_kinds.py: KEPT"),
        ("test-run-1.json", "1 test leaked into test_kinds.py: KEPT"),
        ("test-run-1.json", "a failure: torchrig test -j1"),
        ("bench-run-1.json", "1 ok, 1 skipped"),
        ("comparison-1.json", "Against main"),
        ("comparison-1-causes.json", "it slowed down in 2 steps"),
        ("test-run-1-causes.json", "the first bad commit is e8c8d29"),
        ("test-run-1-unchanged.json", "4 unchanged"),
        (
            "trace-1-lines.json",
            "205 kB       1  input       (outside any module)  aten::ones       train.py:5",
        ),
        ("trace-1.json", "Peak on npu: 1.02 kB"),
    ],
)
def test_show_takes_it(project, name, shown):
    run = project.run("torchrig", "show", SAMPLES / name, "--html=page.html")
    assert (run.status, shown in run.output) == (0, True), run.output
    assert (project.path / "page.html").stat().st_size


@pytest.mark.parametrize("flag", ["--html", "--json", "--timings"])
def test_a_flag_taken_for_a_switch_does_not_cost_a_shards_record(project, flag):
    record = project.write("shard-1.json", (SAMPLES / "test-run-1.json").read_text())
    before = record.read_bytes()
    run = project.run("torchrig", "show", flag, record, SAMPLES / "test-run-1.json")
    assert (run.status, record.read_bytes()) == (4, before)
