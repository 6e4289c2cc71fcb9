"""Timings, plans and shards, through the real commands."""

import json

import pytest

from torchrig._records import timings

HISTORY = ".pytest_cache/d/torchrig/timings.json"


def test_history_keeps_fixtures_and_imports_apart_and_is_smoothed(project):
    project.tests("""
        time.sleep(0.1)
        @pytest.fixture(scope="module")
        def shared():
            time.sleep(0.2)
            yield
            time.sleep(0.2)
        def test_first(shared): pass
        def test_last(shared): pass
    """)
    old = timings.Timings(tests={"test_it.py::test_last": 1000.0, "test_it.py::test_gone": 1.0})
    timings.write(old, project.path / HISTORY)
    run = project.rig("-j1")
    history = timings.read(project.path / HISTORY)
    first, cost = run.tests["test_first"], history.files["test_it.py"]
    assert list(history.tests) == ["test_it.py::test_first", "test_it.py::test_last"]
    assert (cost.import_s >= 0.1, cost.fixtures_s >= 0.4) == (True, True)
    assert history.tests["test_it.py::test_first"] == pytest.approx(
        first["duration_s"] - first["fixtures_s"], abs=1e-5
    )
    assert 500 <= history.tests["test_it.py::test_last"] < 600
    (project.path / HISTORY).write_text('{"format": "torchrig-timi')
    runs = [project.start("torchrig", "test", "-j2") for _ in range(3)]
    assert [project.finish(each).status for each in runs] == [0] * 3
    assert len(timings.read(project.path / HISTORY).tests) == 2


def test_slow_tests_start_first_and_a_plan_runs_nothing(project):
    project.tests("""
        @pytest.mark.parametrize("n", range(4))
        def test_quick(n): note("quick")
        def test_measured(): note("measured")
        @pytest.mark.rig(slow=True)
        def test_marked(): note("marked")
    """)
    known = {
        "test_it.py::test_measured": 60,
        "test_it.py::test_marked": 2,
        "test_it.py::test_quick[0]": 0.5,
        "gone.py::x": 999,
    }
    project.write(".test_durations", json.dumps(known))
    run = project.rig(
        "-j2",
        "--plan",
        "--timings=.test_durations",
        "-q",
        "-p",
        "pytest_cov",
        "--cov=.",
        "--cov-fail-under=99",
    )
    assert (run.status, project.notes()) == (0, [])
    assert [" ".join(line.split()) for line in run.output.splitlines()[:4]] == [
        "slow 60.00 s test_it.py::test_measured",
        "slow 2.00 s test_it.py::test_marked",
        "bundle 2.00 s 4 tests in test_it.py",
        "3 bundles, 2 of them slow and started first; predicted 60.00 s after collection, with 2 jobs; 3 tests with no timing, estimated",
    ]
    run = project.rig("-j2", "--timings=.test_durations")
    latest_first = sorted(run.tests.items(), key=lambda each: -each[1]["started_s"])
    firsts = {test["worker"]: name for name, test in latest_first}
    assert firsts == {"gw0": "test_measured", "gw1": "test_marked"}
    project.notes()
    project.rig("-j1", "--timings=.test_durations")
    assert project.notes() == ["marked", *["quick"] * 4, "measured"]


def test_shards_partition_the_suite_and_show_merges_them(project):
    for name in "ab":
        project.tests(
            """
            import random, uuid
            @pytest.mark.parametrize("word", {"one", "two", "three", "four", "five", str(random.random())})
            def test_words(word): pass
            @pytest.mark.rig(group="g")
            @pytest.mark.parametrize("n", [object(), uuid.uuid4()], ids=str)
            def test_grouped(n): pass
        """,
            f"test_{name}.py",
        )
    project.write(
        "conftest.py",
        "import random\ndef pytest_collection_modifyitems(items): random.SystemRandom().shuffle(items)",
    )
    ids = []
    for index in (1, 2, 3):
        project.env["PYTHONHASHSEED"] = str(index)
        run = project.rig(f"--shard={index}/3")
        ids.append([test["id"] for test in run.record["tests"]])
        (project.scratch / "record.json").rename(project.path / f"{index}.json")
    assert (sorted(map(len, ids)), len(set().union(*ids))) == ([5, 5, 6], 16)
    assert sorted(sum("grouped" in name for name in each) for each in ids) == [0, 0, 4]
    shown = project.run("torchrig", "show", "1.json", "2.json", "3.json", "--timings=t.json")
    assert (shown.status, shown.last_line) == (0, "16 passed"), shown.output
    assert set(timings.read(project.path / "t.json").tests) == set().union(*ids)
    shown = project.run("torchrig", "show", "1.json", "1.json", "3.json")
    assert shown.status == 1
    for text in (
        "1 shard missing: 2/3",
        "1 shard doubled: 1/3",
        f"{len(ids[1])} tests missing: ",
        f"{len(ids[0])} tests doubled: ",
    ):
        assert text in shown.output
    assert project.run("torchrig", "show", "1.json").status == 1
    assert project.rig("--shard=40/40", "--timings=t.json").status == 0
    assert project.rig("--shard=1/2", "-k", "nothing").status == 5


def test_benchmark_shards(project):
    project.benchmarks("@benchmark(grid(n=range(3)))\ndef case(n): return int")
    project.benchmarks("@benchmark()\ndef other(): return int", "bench_other.py")
    project.write(
        "t.json",
        json.dumps(
            {
                "format": "torchrig-timings",
                "version": 1,
                "benchmarks": {
                    "bench_it.py::case[n=1] cpu eager": 9,
                    "bench_it.py::case[n=2] cpu eager": 0,
                    "bench_other.py::other cpu eager": 0,
                },
            }
        ),
    )
    parts = []
    for index in (1, 2):
        parts.append(list(project.bench(".", f"--shard={index}/2", "--timings=t.json").results))
        (project.scratch / "record.json").rename(project.path / f"{index}.json")
    assert parts == [["case[n=1]"], ["case[n=0]", "case[n=2]", "other"]]
    assert project.run("torchrig", "show", "1.json", "2.json", "--timings=out.json").status == 0
    assert len(timings.read(project.path / "out.json").benchmarks) == 4
    assert (
        "3 cases missing" in project.run("torchrig", "show", "1.json", "--timings=out.json").output
    )
    empty = project.bench(".", "--shard=9/9")
    assert (empty.status, empty.results) == (0, {})


@pytest.mark.parametrize(
    ("args", "text", "cause"),
    [
        (["--shard=0/4"], "", "'0/4' is not I/N"),
        (["--shard=5/4"], "", "'5/4' is not I/N"),
        (["--timings=t.json"], '{"a": 1', "t.json is cut short"),
        (["--timings=t.json"], '{"a": "slow"}', "does not hold timings in seconds"),
        (["--timings=t.json"], '{"a": -1}', "does not hold timings in seconds"),
        (
            ["--timings=t.json"],
            '{"format": "torchrig-test-run"}',
            "holds torchrig-test-run, not timings",
        ),
        (["--timings=t.json"], '{"format": "torchrig-timings", "version": 2}', "version 2"),
        (["--timings=none.json"], "", "there is no"),
    ],
)
def test_bad_input_gets_one_line(project, args, text, cause):
    project.write("t.json", text)
    for run in (project.rig(*args), project.bench(project.benchmarks(""), *args)):
        assert (run.status, len(run.output.strip().splitlines()), cause in run.output) == (
            4,
            1,
            True,
        ), run.output
