import json

import msgspec
import pytest
from records import bench_record, result, run_record, save

from torchrig._records import reading, run
from torchrig._records.bench import BenchRecord
from torchrig._records.writing import Journal

RECORDS = {
    "results": bench_record(
        [result(name, [1.0, 2.0]) for name in ("caf\u00e9", 'a"}],', "\U0001f525")]
    ),
    "tests": run_record(
        [
            run.TestRecord(id=name, outcome="passed", peak_bytes={"a": 1}, attempts=12)
            for name in ("caf\u00e9", "}]", "c")
        ]
    ),
}


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_saved_again_by_an_editor_reads_the_same(tmp_path, record, encoding):
    text = json.dumps(msgspec.to_builtins(record), indent="\t", sort_keys=True, ensure_ascii=False)
    (path := tmp_path / "run.json").write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    assert reading.read(path, pytest.fail) == record


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("entries", RECORDS)
def test_a_cut_at_any_byte_gives_just_the_whole_entries_before_it(tmp_path, entries, indent):
    whole = getattr(RECORDS[entries], entries)
    data = msgspec.json.format(msgspec.json.encode(RECORDS[entries]), indent=indent)
    path, counts = tmp_path / "run.json", []
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        warnings = []
        try:
            record = reading.read(path, warnings.append)
        except reading.UnreadableError as error:
            record = None
            warnings.append(str(error))
        held = getattr(record, entries, [])
        assert held == whole[: len(held)]
        assert ["cut short" in each for each in warnings] == [True], length
        assert record is None or not record.complete
        counts.append(len(held))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("id,variant\n", "is not valid JSON"),
        ("[1]", "holds other JSON"),
        ("[" * 100_000, "is not valid JSON"),
        ('{"machine_info": {}, "version": "5"}', "pytest-benchmark's results"),
        ('{"format": "theirs", "version": 1}', "'theirs'"),
        ('{"format": "torchrig-bench-run", "version": 2}', "version 2 of torchrig-bench-run"),
        ('{"format": "torchrig-bench-run", "version": 1}', "damaged: Object missing"),
        ('{"format": "torchrig-test-run", "version": 1}', "holds a test run"),
    ],
    ids=lambda each: each[:20],
)
def test_other_files_are_refused_by_name(tmp_path, text, cause):
    (path := tmp_path / "run.json").write_text(text)
    with pytest.raises(reading.UnreadableError, match=f"run.json.*{cause}"):
        reading.read(path, pytest.fail, BenchRecord)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (path := save(RECORDS["tests"], tmp_path / "run.json")).open("ab") as file:
        file.truncate(reading.LARGEST_RECORD + 1)
    with pytest.raises(reading.UnreadableError, match="over the limit of 2 GB"):
        reading.read(path, pytest.fail)


def test_the_journal_is_whole_after_every_update(tmp_path):
    record, path = bench_record([]), tmp_path / "run.json"
    journal = Journal(record, path)
    for devices in ({}, {}, {"cuda:0": "a long name"}, {}):
        record.machine.devices = devices
        record.results.append(result(f"case{len(record.results)}"))
        journal.update()
        assert reading.read(path, pytest.fail) == record
    journal.close()
