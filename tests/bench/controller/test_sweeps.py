"""Which cases there are, and what one going wrong costs."""

import csv
import importlib.util
import json
import signal
import sys
import xml.etree.ElementTree as ET

import pytest

from torchrig import grid
from torchrig._bench.plan import BadInputError, keyword_matcher


def test_grids_are_lazy_and_samples_repeat():
    assert list(grid(a=[1, 2], b=["x", "y"])) == [{"a": a, "b": b} for a in (1, 2) for b in "xy"]
    vast = grid(a=range(10**12), b=range(10**12))
    assert next(iter(vast)) == {"a": 0, "b": 0}
    assert vast.sample(5, seed=1) == vast.sample(5, seed=1) != vast.sample(5, seed=2)
    assert grid(a=[1, 2]).sample(9) == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("expression", "matches"),
    [("", True), ("N=64", True), ("conv and not n=64", False), ("(add or conv) and (3,3)", True)],
)
def test_keywords(expression, matches):
    assert keyword_matcher(expression)("conv[n=64,kernel=(3,3)]") is matches


@pytest.mark.parametrize("expression", ["a b", "a and", "(a", "a (b or c)"])
def test_a_wrong_keyword_expression_is_refused(expression):
    with pytest.raises(BadInputError, match="join words"):
        keyword_matcher(expression)


def test_listing_and_filtering_set_nothing_up(project):
    project.benchmarks("""
        @benchmark(grid(n=[1, 2], op=[abs], shape=[(2, 3)]), tags=["short"], modes=["forward", "backward"])
        def sweep(n, op, shape): note("set up")
        @benchmark(devices=["cpu", "cuda:1"], compilers=["eager", "inductor"], tags="long")
        def placed(device): note("set up")
        @benchmark
        def open_to_flags(device): note("set up")
    """)

    def listed(*flags):
        return project.bench(".", "--list", *flags).output.splitlines()

    assert len(listed()) == 9
    assert listed("--tag=short", "-k", "n=2") == [
        "sweep[n=2,op=abs,shape=(2,3)]",
        "sweep[n=2,op=abs,shape=(2,3)] backward",
    ]
    assert listed("--device=cuda", "--compiler=inductor") == [
        "placed cuda:1 inductor",
        "open_to_flags cuda inductor",
    ]
    assert project.notes() == []


def test_an_endless_source_lists_its_first_case_before_making_the_next(project):
    project.benchmarks("""
        def rows():
            yield {"n": 0}
            meet("seen")
            while True: yield {"n": 1}
        @benchmark(rows())
        def endless(n): pass
    """)
    process = project.start_bench(".", "--list")
    assert process.stdout.readline() == b"endless[n=0]\n"
    project.wait_for("seen")
    process.stdout.close()
    assert process.wait(60) == 1


@pytest.mark.parametrize(
    "at_import", ["", "import threading; threading.Thread(target=hang, daemon=True).start()"]
)
def test_each_fault_gets_its_status_and_the_sweep_goes_on(project, at_import):
    project.benchmarks(f"""
        {at_import}
        def skip(): raise NotImplementedError("no kernel yet")
        FAULTS = dict(
            raises=lambda: 1 / 0, crashes=segfault, exits=lambda: os._exit(0), hangs=hang, skips=skip,
            hogs=lambda: (b"x" * 900_000_000, hang()), refused=lambda: b"x" * 2**50,
        )
        @benchmark({{"fault": name}} for name in FAULTS)
        def case(fault): return FAULTS[fault]
        @benchmark(devices=["cuda:63"])
        def elsewhere(device): note("set up")
        @benchmark()
        def dies_in_set_up(): print("last words", 6 * 7, flush=True); segfault()
    """)
    run = project.bench(".", "--timeout=2", "--max-memory=200MB", "--junitxml=out.xml")
    assert list(run.statuses.values()) == [
        *("failed", "crashed", "crashed", "timeout", "skipped", "out-of-memory", "out-of-memory"),
        *("skipped", "crashed"),
    ]
    assert (run.status, project.notes()) == (1, [])
    for text in ("no kernel yet", "no cuda:63 device", "last words 42", "in dies_in_set_up"):
        assert text in run.output
    suite = ET.parse(project.path / "out.xml").getroot()[0]
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("9", "7", "2")


@pytest.mark.parametrize(
    ("source", "flags", "status", "message"),
    [
        ("import no_such_module", [], 1, "bench_it.py:4: ModuleNotFoundError"),
        ("def broken(:", [], 1, "bench_it.py:4: SyntaxError"),
        ("segfault()", [], 1, "bench_it.py: crashed in import"),
        ("@benchmark()\ndef f(): pass", [], 1, "bench_it.py:4: f() returned None, and nothing callable"),
        ("@benchmark(grid(m=[1]))\ndef f(n=1): pass", [], 1, "bench_it.py:4: f() does not take the axis 'm'"),
        ("@benchmark()\ndef f(n): pass", [], 1, "bench_it.py:4: f(): missing a required argument: 'n'"),
        ("@benchmark(grid(n=[1, '1']))\ndef f(n): note(1)", [], 1, "bench_it.py:4: two cases have the id f[n=1]"),
        ("@benchmark(iter([{}, {}]))\ndef f(): return id", [], 1, "bench_it.py:4: two cases have the id f"),
        ("@benchmark(grid(n=5))\ndef f(n): pass", [], 1, "bench_it.py:4: TypeError: grid axis n"),
        ("@benchmark()\ndef f(): pass", ["-k", "other"], 5, "-k other"),
        ("", ["--mode=sideways"], 4, "'sideways' is not one of"),
        ("", ["--timeout=soon"], 4, "'soon' is not a duration"),
        ("", ["missing.py"], 4, "no such file or folder: missing.py"),
    ],
)  # fmt: skip
def test_bad_input_names_its_place_and_cause(project, source, flags, status, message):
    project.benchmarks(source)
    (project.path / "kept.csv").write_text("earlier results")
    run = project.bench("bench_it.py", "--csv=kept.csv", *flags)
    assert (run.status, project.notes()) == (status, [])
    # Python 3.10 puts a decorator's call on the line of its `def`.
    assert message in (
        run.output if sys.version_info >= (3, 11) else run.output.replace(":5:", ":4:")
    )
    assert run.record or (project.path / "kept.csv").read_text() == "earlier results"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 2), (signal.SIGKILL, -9)])
def test_finished_cases_are_on_disk_as_the_run_goes(project, number, status):
    project.benchmarks("""
        @benchmark(grid(n=range(4)))
        def case(n):
            if n == 2:
                meet("third")
                hang()
            return int
    """)
    process = project.start_bench(".", "--csv=out.csv")
    project.wait_for("third")
    process.send_signal(number)
    run = project.finish(process)
    assert (run.status, run.record["complete"]) == (status, False)
    assert list(run.statuses) == ["case[n=0]", "case[n=1]"]
    assert len((project.path / "out.csv").read_text().splitlines()) == 3


def test_formats(project):
    project.benchmarks("""
        @benchmark(grid(text=['[red]a,"b"']))
        def case(text): return {"=1+1": int, "-x": Workload(int, flops=10, bytes=4)}
    """)
    run = project.bench(".", "--csv=out.csv")
    assert (run.record["format"], run.record["version"]) == ("torchrig-bench-run", 1)
    assert 'case[text=[red]a,"b"]  =1+1' in run.output
    result = run.record["results"][1]
    assert result["flops_per_s"] * result["median_s"] == pytest.approx(10)
    assert [len(each["times_s"]) >= 3 for each in result["processes"]] == [True] * 4
    with (project.path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert ",".join(rows[0]).startswith(
        "id,variant,device,mode,compiler,status,median_s,low_s,high_s,peak_bytes,ratio,ratio_low,ratio_high,verdict"
    )
    assert [(row["id"], row["variant"]) for row in rows] == [
        (result["id"], "'=1+1"),
        (result["id"], "'-x"),
    ]
    assert float(rows[1]["median_s"]) == result["median_s"]

    entries = project.bench(".", "--format=github-action-benchmark").record
    assert [(each["name"][-2:], each["unit"]) for each in entries] == [("+1", "us"), ("-x", "us")]
    last = json.loads((project.path / ".pytest_cache/torchrig/last-bench.json").read_text())
    assert entries[0]["value"] == last["results"][0]["median_s"] * 1e6
    metrics = [
        each["metric"]["name"] for each in project.bench(".", "--format=pytorch-dashboard").record
    ]
    assert metrics == ["latency", "peak memory"] * 2 + ["memory bandwidth"]


def test_an_id_that_the_terminal_cannot_show_is_spelled_out(project):
    project.benchmarks("@benchmark(grid(word=['caf\\xe9\\x1b']))\ndef case(word): return int")
    project.env["PYTHONIOENCODING"] = "ascii"
    assert project.bench(".", "--list").output == "case[word=caf\\xe9\\x1b]\n"


@pytest.mark.parametrize(
    ("before_torch", "is_warm"),
    [
        ("", True),
        ("assert 'torch' not in sys.modules", False),
        ("sys.path.insert(0, 'own')", False),
    ],
)
def test_a_file_that_cannot_be_forked_starts_after_torch_where_that_is_safe(
    project, before_torch, is_warm
):
    (project.path / "own").mkdir()
    installed = importlib.util.find_spec("torch").submodule_search_locations[0]
    (project.path / "own" / "torch").symlink_to(installed)
    project.benchmarks(f"""
        import threading
        os.environ["OMP_NUM_THREADS"] = "1"
        was_warm = "torch" in sys.modules
        {before_torch}
        import torch
        threading.Thread(target=hang, daemon=True).start()
        note([was_warm, torch.get_num_threads()])
        @benchmark
        def case(): return int
    """)
    assert project.bench(".").statuses == {"case": "ok"}
    assert project.notes() == [[False, 1], *[[is_warm, 1]] * 4]
