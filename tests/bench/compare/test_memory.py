"""What a case holds and gains, and the gate on those."""

import csv
import json

import pytest
from repositories import commit

QUICK = "--budget=0", "--threads=1", "--margin=5000"
LIBRARY = """
    import collections, torch
    KEPT = []
    def case():
        x = torch.ones(1000)
        {set_up}
        def call():
            {call}
            return x + 1
        return call
"""


def with_a_change(project, set_up="pass", call="pass"):
    project.write("lib.py", LIBRARY.format(set_up="pass", call="pass"))
    project.benchmarks("import lib\n@benchmark\ndef case(): return lib.case()")
    commit(project)
    project.write("lib.py", LIBRARY.format(set_up=set_up, call=call))


def test_what_cases_hold_and_gain(project):
    project.benchmarks("""
        import collections, itertools, threading, torch
        KEPT = []
        @benchmark
        def graph():  # Only C++ holds the product.
            loss = (torch.ones(1000, requires_grad=True) * 2).sin().sum()
            return lambda: loss.dim()
        @benchmark
        def leaks(): return lambda: KEPT.append(torch.ones(10))
        @benchmark
        def leaks_now_and_then():
            calls = itertools.count()
            return lambda: next(calls) % 4 or KEPT.append(torch.ones(10))
        @benchmark
        def ring():
            latest = collections.deque(maxlen=50)
            return lambda: latest.append(torch.ones(10))
        @benchmark
        def rivals():
            x, cache = torch.ones(100), {}
            def cached(): return cache.setdefault("y", x + 1)
            return {"cached": cached, "plain": lambda: x + 1}
    """)
    run = project.bench("bench_it.py", "--budget=0", "--threads=1")
    found = {
        (each["id"], each["variant"]): (each["held_bytes"], each["gain_bytes"])
        for each in run.record["results"]
    }
    assert found.pop(("graph", ""))[0] in range(8000, 8100), run.output
    assert found == {
        ("leaks", ""): (40, 40),
        ("leaks_now_and_then", ""): (40, 10),
        ("ring", ""): (2000, 0),
        ("rivals", "cached"): (800, 0),
        ("rivals", "plain"): (400, 0),
    }
    assert "held  gain a call" in run.output


@pytest.mark.parametrize(
    ("change", "figure", "said"),
    [
        ({"set_up": "KEPT.append(torch.ones(25_000))"}, "held", "memory held 4 kB -> 104 kB"),
        ({"call": "KEPT.append(torch.ones(1))"}, "gain", "gained with each call 0 B -> 4 B"),
        ({"call": "torch.empty(25_000)"}, "peak", "peak memory 4.01 kB -> 100 kB"),
    ],
)
def test_more_memory_fails_only_with_a_margin_for_it(project, change, figure, said):
    with_a_change(project, **change)
    flags = "bench_it.py", "--against=HEAD", *QUICK
    run = project.bench(*flags, "--memory-margin=10", "--junitxml=j.xml", "--csv=rows.csv")
    assert (run.status, run.results["case"]["memory_moves"]) == (1, {figure: "more"}), run.output
    assert said in run.output
    assert said.replace(">", "&gt;") in (project.path / "j.xml").read_text()
    (row,) = csv.DictReader((project.path / "rows.csv").read_text().splitlines())
    assert int(row[f"{figure}_bytes"]) > int(row[f"baseline_{figure}_bytes"])
    if figure == "held":
        assert project.bench(*flags).status == 0


def test_calls_that_differ_from_each_other_give_both_versions_the_same_figures(project):
    project.write("lib.py", "import torch\ndef ones(size): return torch.ones(size)\n")
    project.benchmarks("""
        import itertools, lib
        @benchmark
        def case():
            calls, state = itertools.count(1), {}
            def call():
                number = next(calls)
                lib.ones(1000 * (number % 7))
                if number % 4 == 0:
                    state["late"] = lib.ones(500)
            return call
    """)
    commit(project)
    project.write("lib.py", "import torch\ndef ones(size): return torch.ones([size])\n")
    run = project.bench("bench_it.py", "--against=HEAD", *QUICK, "--memory-margin=0")
    new = run.results["case"]
    figures = [(each["peak_bytes"], each["held_bytes"]) for each in (new, new["baseline"])]
    assert [(peak // 1000, held) for peak, held in figures] == [(24, 2000)] * 2
    assert run.status == 0, run.output


def test_a_scalar_more_is_no_more_memory(project):
    with_a_change(project, set_up="KEPT.append(torch.tensor(1.0))")
    run = project.bench("bench_it.py", "--against=HEAD", *QUICK, "--memory-margin=0")
    assert (run.status, run.results["case"]["held_bytes"]) == (0, 4004), run.output


def test_saved_runs_are_gated_too_and_an_uncounted_figure_does_not_pass(project):
    project.benchmarks("import torch\n@benchmark\ndef case(): return torch.ones(9).neg")
    record = project.bench("bench_it.py", *QUICK).record
    (result,) = record["results"]
    for name, held in (("old", 36_000), ("close", 38_000), ("more", 72_000), ("uncounted", None)):
        result["held_bytes"] = held
        project.write(f"{name}.json", json.dumps(record))

    def compared(name):
        return project.run("torchrig", "compare", "old.json", f"{name}.json", "--memory-margin=10")

    assert [compared(name).status for name in ("close", "more")] == [0, 1]
    run = compared("uncounted")
    assert (run.status, "--memory-margin cannot be judged" in run.output) == (1, True)


def test_a_pytest_file_is_weighed_whatever_it_asserts_of_its_times(project):
    project.tests("""
        import torch
        def test_it(benchmark):
            x = torch.ones(1000)
            benchmark(x.neg_)
            assert benchmark.stats.stats.rounds > 1
    """)
    (result,) = project.bench("test_it.py", *QUICK).record["results"]
    assert (result["held_bytes"], result["gain_bytes"]) == (4000, 0)


def test_the_gate_needs_a_baseline(project):
    run = project.bench(project.benchmarks(""), "--memory-margin=5")
    assert (run.status, "--memory-margin needs a baseline" in run.output) == (4, True)
