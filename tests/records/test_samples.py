"""Files that released versions wrote. They are never edited, and must always open whole."""

import json
import re

import msgspec
import pytest
from projects import ROOT

from torchrig._records import reading, store, timings
from torchrig._records.bench import BenchRecord
from torchrig._records.run import RunRecord
from torchrig._records.traces import trace_file, trace_memory
from torchrig._records.traces.trace_spans import Spans

SAMPLES = ROOT / "tests" / "samples"
FORMATS = {
    RunRecord: ["test-run-1*"],
    BenchRecord: ["bench-run-1*", "comparison-1*"],
    timings.Timings: ["timings-1*"],
    store._File: ["store-2*"],
    trace_file._Trace: ["trace-1*"],
}
"""The class that holds each format's present version, and that version's samples."""
ALWAYS_EMPTY = {"LeakCheck.caveat"}  # It is moved to the run's `leak_caveat`.


def named(*patterns):
    return sorted(path.name for pattern in patterns for path in SAMPLES.glob(pattern))


def contents(name):
    return json.loads((SAMPLES / name).read_bytes())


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


def texts_in(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return sorted(text for each in value for text in texts_in(each))
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize("name", named("store-2*"))
def test_a_store_loses_nothing_when_it_is_read_and_written(name, tmp_path):
    again = tmp_path / name
    store.write(store.read(SAMPLES / name), again)
    assert texts_in(json.loads(again.read_bytes())) == texts_in(contents(name))


@pytest.mark.parametrize("name", named("trace*"))
def test_every_event_of_a_trace_is_read_and_torchrigs_own_are_whole(name):
    opened = json.loads(msgspec.json.encode(trace_file.read(SAMPLES / name, pytest.fail)))
    pairs = zip(contents(name)["traceEvents"], opened, strict=True)
    own = [(stored, read) for stored, read in pairs if stored.get("cat") in ("torchrig", "module")]
    assert own
    for stored, read in own:
        stored.pop("s", None)  # It tells Perfetto how to draw an instant.
        assert lost(stored, read) == []


def fields_with_values(kind, values):
    """Yield each field at or below this type, with the values that these JSON values give it."""
    lists = [each for each in values if isinstance(each, list)]
    objects = [each for each in values if isinstance(each, dict)]
    if isinstance(kind, msgspec.inspect.UnionType):
        for choice in kind.types:
            yield from fields_with_values(choice, values)
    elif isinstance(kind, msgspec.inspect.CollectionType):
        yield from fields_with_values(kind.item_type, [item for each in lists for item in each])
    elif isinstance(kind, msgspec.inspect.TupleType):
        for position, item_type in enumerate(kind.item_types):
            yield from fields_with_values(item_type, [each[position] for each in lists])
    elif isinstance(kind, msgspec.inspect.DictType):
        items = [item for each in objects for item in each.values()]
        yield from fields_with_values(kind.value_type, items)
    elif hasattr(kind, "fields"):
        names = [field.encode_name for field in kind.fields]
        objects += [dict(zip(names, each, strict=False)) for each in lists]  # Stored as arrays.
        for name, field in zip(names, kind.fields, strict=True):
            own = [each[name] for each in objects if name in each]
            yield f"{kind.cls.__name__}.{name}", own
            yield from fields_with_values(field.type, own)


def test_every_field_has_a_value_in_some_sample():
    """Mend a failure with a new sample that torchrig has written, and never by editing one."""
    declared = set()
    held = set()
    for kind, patterns in FORMATS.items():
        samples = list(map(contents, named(*patterns)))
        for field, values in fields_with_values(msgspec.inspect.type_info(kind), samples):
            declared.add(field)
            if any(each is not False and each not in (None, "", [], {}) for each in values):
                held.add(field)
    assert {"Failure.subtest", "Baseline.held_bytes", "Function.words", "Args.Signal"} <= declared
    assert declared - held == ALWAYS_EMPTY


def test_each_format_has_a_sample_of_its_present_version():
    for kind, patterns in FORMATS.items():
        (version,) = (each for each in msgspec.structs.fields(kind) if each.name == "version")
        stored = {contents(name)[version.encode_name] for name in named(*patterns)}
        assert stored == {version.default}


@pytest.mark.parametrize("name", named("*"))
def test_no_sample_names_a_folder_of_the_machine_that_wrote_it(name):
    assert re.findall(r"/(?:home|root|tmp|work|Users)/\S*", (SAMPLES / name).read_text()) == []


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
        ("trace-1-signal.json", "SIGTERM ended the run in train.py:10"),
        ("test-run-1-faults.json", "leaked 4 kB on cpu in every 2 runs"),
        ("test-run-1-crowded.json", "test_crowded: torch.OutOfMemoryError"),
        ("test-run-1-merged.json", "The run is incomplete."),
        ("test-run-1-suspects.json", "Against main: 1 new failure, 1 changed failure"),
        ("comparison-1-memory.json", "400 kB -> 1.2 MB (more)"),
        ("comparison-1-device.json", "4.000x (4.000 .. 4.000) on the device"),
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
