"""The history of each case, from the records of many commits."""

import json
import math
import random

import pytest
from records import at_commit, commit_name, result, save
from repositories import commit

from torchrig._bench.history.assembling import history
from torchrig._records.bench import Baseline
from torchrig._records.shards import Shard
from torchrig._report.terminal import history_table


def steps(found):
    return {mark.position: mark for case in found.cases for mark in case.marks}


def test_paired_ratios_hold_across_unlike_machines_in_any_order():
    draw = random.Random(1)
    planted = {10: 1.1, 30: 1.1, 45: 1 / 1.1}
    records = [
        at_commit(n, ratio=planted.get(n, 1.0), seconds=draw.uniform(1, 3), threads=n % 3 + 1)
        for n in range(1, 61)
    ]
    draw.shuffle(records)
    found = history(records)
    assert [each.hash for each in found.commits] == [commit_name(n) for n in range(1, 61)]
    assert {position + 1: mark.ratio for position, mark in steps(found).items()} == planted
    assert history_table.figures(found.cases[0])["change"] == pytest.approx(1.1)
    assert found.notes == []


def test_against_one_release_only_the_first_slower_commit_has_stepped():
    records = [at_commit(n, ratio=1.2 if n > 4 else 1.0, baseline=0) for n in range(2, 9)]
    found = history(records)
    assert {position: mark.ratio for position, mark in steps(found).items()} == {
        3: pytest.approx(1.2)
    }
    assert history_table.figures(found.cases[0])["change"] == pytest.approx(1.2)


def test_a_commit_without_a_record_breaks_the_chain_and_that_is_said():
    found = history([at_commit(1, 1.0), at_commit(2, 1.0), at_commit(4, 1.1, seconds=9)])
    assert history_table.figures(found.cases[0])["change"] == pytest.approx(1.1)
    assert f"no ratio links 1 commit ({commit_name(4)[:9]})" in found.notes[0]


def test_a_doubtful_ratio_is_a_step_only_where_the_work_changed_that_way():
    doubtful = {"ratio": 1.06, "verdict": "inconclusive"}
    works = [{}, {"work": "more"}, {"work": "less"}]
    found = history([at_commit(n, **doubtful, **work) for n, work in enumerate(works, start=1)])
    (mark,) = steps(found).values()
    assert history_table.what_stepped(mark) == "perhaps slower, 1.060x; more work"


@pytest.mark.parametrize("seed", range(5))
def test_unpaired_times_step_neither_by_noise_nor_with_the_machine(seed):
    draw = random.Random(seed)
    records = []
    for n in range(1, 81):
        load = 1.5 if 60 <= n < 66 else 1.0  # The yardstick shows it too.
        spike = 2.0 if n == 10 else 1.0
        own = 1.3 ** (n >= 20) / 1.3 ** (n >= 40) * math.exp(draw.gauss(0, 0.02))
        threads = 4 if n >= 72 else 1
        seconds = own * load * spike / threads
        records.append(at_commit(n, seconds=seconds, yardstick=load, threads=threads))
    found = history(records)
    assert {n + 1: mark.ratio > 1 for n, mark in steps(found).items()} == {20: True, 40: False}


def test_memory_and_failures_are_steps():
    held = [10, 10, 5000, 5000]
    records = [at_commit(n, held_bytes=size) for n, size in enumerate(held, start=1)]
    records.append(at_commit(5, results=[result("case", times=(), status="crashed")]))
    found = steps(history(records))
    assert {n: history_table.what_stepped(mark) for n, mark in found.items()} == {
        2: "memory held 10 B -> 5 kB",
        4: "newly crashed",
    }


def beside(record, **fields):
    """Give a comparison's result the figures of its baseline."""
    record.results[0].baseline = Baseline(**{"status": "ok"} | fields)
    return record


@pytest.mark.parametrize("is_paired", [False, True])
def test_a_side_branch_is_no_step_for_the_commit_that_follows_it_in_time(is_paired):
    def child(number, parent, held, status="ok"):
        record = at_commit(number, 1.0 if is_paired else None, baseline=parent, held_bytes=held)
        record.commit_facts.parents = [commit_name(parent)]
        record.results[0].status = status
        return beside(record, held_bytes=10) if is_paired else record

    records = [child(1, 0, 10), child(2, 1, 5000), child(3, 1, 10)]
    assert list(steps(history(records))) == [1]
    records = [child(1, 0, 10), child(2, 1, 10, "crashed"), child(3, 1, 10, "crashed")]
    assert list(steps(history(records))) == [1, 2]


def test_a_larger_benchmark_is_no_step_since_its_baseline_ran_it_too():
    records = [
        beside(at_commit(n, 1.0, held_bytes=size), held_bytes=size)
        for n, size in enumerate([10, 5000], start=1)
    ]
    assert steps(history(records)) == {}


def test_a_step_is_marked_once_though_a_later_comparison_spans_it():
    records = [at_commit(1, 1.0), at_commit(2, 1.5), at_commit(3, 1.5, baseline=1)]
    assert list(steps(history(records))) == [1]


def test_a_step_at_the_first_commit_is_in_the_change_and_outlasts_a_plain_run():
    plain = at_commit(1)
    plain.started = "2099-01-01T00:00:00+00:00"
    found = history([at_commit(1, 1.5), plain, at_commit(2, 1.0)])
    assert history_table.figures(found.cases[0])["change"] == pytest.approx(1.5)


def test_what_has_no_time_at_the_latest_commit_is_named():
    first = at_commit(1, results=[result(name) for name in ("gone", "skips", "stays")])
    skips = result("skips", times=(), status="skipped")
    second = at_commit(2, results=[skips, result("stays")])
    second.errors = ["bench_gone.py: ImportError\nTraceback"]
    second.commit += "-dirty"
    said = history_table.text(history([first, second]))
    for words in ("newly skipped", "1 case did not run: gone", "py: ImportError\n", "uncommitted"):
        assert words in said


def test_a_commit_whose_only_file_cannot_be_imported_still_has_a_record(project):
    project.benchmarks("import absent")
    run = project.run("torchrig", "bench", "bench_it.py", "--json=one.json")
    assert run.status == 1
    assert "absent" in json.loads((project.path / "one.json").read_text())["errors"][0]


def test_a_negative_margin_in_a_record_is_refused(project):
    for n in (1, 2):
        record = at_commit(n, 1.0)
        record.margin = -1
        save(record, project.path / f"{n}.json")
    run = project.run("torchrig", "show", "1.json", "2.json")
    assert (run.status, "margin" in run.output) == (4, True)


def test_shards_are_joined_and_a_case_that_ran_again_counts_once():
    def part(n, index, seconds=1.0, started="2030-01-01T00:00:00+00:00"):
        record = at_commit(n, results=[result(f"case{index}", times=[seconds] * 3)])
        record.shard = Shard(index, 2)
        record.started = started
        return record

    again = part(2, 1, seconds=1.01, started="2030-01-02T00:00:00+00:00")
    whole = [again, part(1, 1), part(1, 2), part(2, 1, seconds=9.0), part(2, 2)]
    found = history(whole)
    assert [[point.time_s[0] for point in case.points] for case in found.cases] == [
        [1.0, 1.01],
        [1.0, 1.0],
    ]
    assert (found.lacks_a_latest_shard, history(whole[:-1]).lacks_a_latest_shard) == (False, True)


def test_records_that_are_of_no_commit_are_left_out_by_name():
    dirty, outside, check = (at_commit(2, seconds=9) for _ in range(3))
    dirty.commit += "-dirty"
    outside.commit = None
    check.check = True
    found = history([at_commit(1), at_commit(2), dirty, outside, check])
    assert steps(found) == {}
    assert sum(note.startswith("Left out: 1 record") for note in found.notes) == 3


def test_what_a_history_cannot_write_is_refused(project):
    for n in (1, 2):
        save(at_commit(n), project.path / f"{n}.json")
    run = project.run("torchrig", "show", "1.json", "2.json", "--json=all.json")
    assert (run.status, "--json is for one run" in run.output) == (4, True)


def test_real_records_of_commits_within_one_second(project):
    project.benchmarks("import lib\n@benchmark\ndef case(): return lib.work")
    commits = []
    for number, size in enumerate([100, 100, 10_000, 10_000]):
        project.write("lib.py", f"def work(): sum(range({size}))" + "\n#" * number)
        commits.append(commit(project, message=f"Sum <b>{size}</b>"))
        if number:
            flags = "--against=HEAD~1", "--budget=20", "--margin=200", f"--json={9 - number}.json"
            project.run("torchrig", "bench", "bench_it.py", *flags)
    run = project.run("sh", "-c", "torchrig show ?.json --markdown=c.md")
    assert run.status == 0, run.output
    assert f"case stepped at:\n  {commits[2][:9]} Sum <b>10000</b>: slower, " in run.output
    assert f"{commits[1][:9]} to {commits[3][:9]}: 1 step in 1 of 1 case" in run.output
    assert f"| `{commits[2][:9]} Sum <b>10000</b>` |" in (project.path / "c.md").read_text()
