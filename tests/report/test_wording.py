"""Summaries read as English for none, one and many, and give the right cause."""

from typing import get_args

import pytest
from records import bench_record, result, run_record

from torchrig._records import account, bench, merging, run
from torchrig._records.shards import Shard
from torchrig._records.status import FINE, INTERRUPTED
from torchrig._report.sections import explanations
from torchrig._report.terminal import bench_table, summary

STORED_WORDS = {*get_args(run.Outcome), *get_args(run.Change), *get_args(bench.Change)}
NOT_PROSE = {word for word in STORED_WORDS if "-" in word} | {"timeout"}
FAILURE = run.Failure(outcome="failed", phase="call", message="it broke", details="")


def made(outcome="passed", name="a", **more):
    failures = [FAILURE] if outcome in (*run.FAILURES, "flaky") else []
    return run.TestRecord(id=name, outcome=outcome, failures=failures, **more)


@pytest.mark.parametrize(
    ("tried", "lines"),
    [
        (
            [run.SeedsTried(1, [], "nothing")],
            [
                "Seeds: no test depends on the run's seed, so no other was tried",
                "  1 test drew no random numbers, so one seed was enough",
            ],
        ),
        ([run.SeedsTried(1, [])], ["Seeds: 1 test ran under 1 seed, and none failed"]),
        (
            [run.SeedsTried(50, [44]), run.SeedsTried(3, [])],
            [
                "Seeds: 2 tests ran under up to 50 seeds, and 1 failed",
                "  a failed under 1 of 50 seeds: --seed 44",
            ],
        ),
    ],
)
def test_seeds_are_told_without_a_count_of_zero(tried, lines):
    record = run_record([made(seeds=each) for each in tried])
    assert list(explanations.seeds(record)) == lines


@pytest.mark.parametrize(
    ("changes", "counts"),
    [
        (["newly-fails"], "1 new failure"),
        (["fails-alike", "newly-fails", "newly-fails"], "2 new failures, 1 old failure"),
        (["fails-alike"] * 2, "no new failure; 2 old failures"),
        (["added", "added"], "2 failures of added tests"),
    ],
)
def test_failures_are_counted_against_a_baseline_in_plain_words(changes, counts):
    record = run_record([made("failed", change=each) for each in changes], baseline="main")
    assert explanations.against(record) == f"Against main: {counts}"


@pytest.mark.parametrize("change", get_args(run.Change))
def test_each_change_of_a_test_is_counted_and_not_under_its_stored_word(change):
    line = explanations.against(run_record([made("failed", change=change)], baseline="main"))
    assert "1 " in line
    assert NOT_PROSE.isdisjoint(line.split())


def test_the_totals_of_tests_use_no_stored_word_that_is_not_english():
    record = run_record([made(outcome) for outcome in get_args(run.Outcome)] * 2)
    assert summary.totals(record) == (
        "2 passed, 2 flaky, 2 failed, 2 errors, 2 crashed, 2 timed out, 2 out of memory, "
        "2 leaked, 2 skipped, 2 xfailed, 2 xpassed, 2 not run"
    )
    assert summary.totals(run_record([])) == "no tests"


def test_the_totals_of_benchmarks_use_no_stored_word_that_is_not_english():
    results = [result("a", change=each) for each in get_args(bench.Change)]
    results += [result("a", status=each) for each in ("timeout", "out-of-memory")]
    record = bench_record(results, comparison=bench.Comparison(kind="ref", baseline="main"))
    assert bench_table.totals(record).partition(";")[0] == (
        "1 added, 1 removed, 1 newly failing, 1 newly running, 1 no longer running, "
        "1 not compared, 1 timed out, 1 out of memory"
    )


def test_one_test_is_not_counted_as_several():
    flaky = made("flaky", attempts=2, started_s=0.0, peak_bytes={"cpu": 1000})
    lines = list(summary.in_full(run_record([flaky, made("timeout")], workers_started=1)))
    wanted = [
        "Slowest test:",
        "1 test timed out; 1 worker started",
        "1 flaky test passed only on a retry:",
        "Hungriest test, by peak memory on cpu:",
    ]
    assert [line for line in lines if line in wanted] == wanted


@pytest.mark.parametrize("own", [[], [made()]])
def test_a_missing_shard_is_not_called_an_interruption(own):
    merged, _ = merging.merge_tests([run_record(own, shard=Shard(1, 2, ["b"]), exit_status=FINE)])
    assert merged.exit_status == INTERRUPTED
    lines = list(summary.in_full(merged))
    assert "1 shard missing: 2/2" in lines
    assert lines[-2] == "The run is incomplete."


def test_a_missing_shard_of_benchmarks_is_not_called_an_interruption():
    merged, _ = merging.merge_benchmarks([bench_record([result("a")], shard=Shard(1, 2))])
    assert bench_table.totals(merged).endswith("(not the whole run)")


def test_an_error_in_collection_is_not_called_an_interruption():
    errors = [run.CollectionError(id="test_b.py", failure=FAILURE)]
    record = run_record([made("not-run")], exit_status=INTERRUPTED, complete=False)
    assert summary.ending(record) == "The run was interrupted."
    record.collection_errors = errors
    assert account.verdict(record) == "collection failed"


@pytest.mark.parametrize("status", range(8))
def test_each_exit_status_is_told_in_a_sentence(status):
    ending = summary.ending(run_record([made()], exit_status=status))
    assert ending.startswith("The run ended with exit status") == (status > 5)
    assert ending.startswith("The run ended with") == (status == 3 or status > 5)
