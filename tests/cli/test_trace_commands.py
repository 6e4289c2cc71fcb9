import gzip
import json

import pytest

from torchrig._records.reading import UnreadableError
from torchrig._records.traces import trace_file, trace_memory
from torchrig._records.traces.trace_spans import Spans


def span(name, ts, dur, cat="cpu_op", pid=1):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": 1, "ts": ts, "dur": dur}


def memory(ts, address, size, pid=1):
    args = {"Addr": address, "Bytes": size, "Device Type": 0, "Device Id": -1}
    return {
        "ph": "i",
        "cat": "cpu_instant_event",
        "name": "[memory]",
        "pid": pid,
        "tid": 1,
        "ts": ts,
        "args": args,
    }


EVENTS = [
    memory(9, 99, -7000),
    memory(12, 1, 1000),
    span("aten::empty", 12, 1),
    span("aten::linear", 12, 5),
    span("nn.Module: Caf\u00e9_0", 11, 8, "python_function"),
    span("nn.Module: Net_0", 10, 20, "python_function"),
    {"ph": "B", "name": "aten::relu", "pid": 1, "tid": 1, "ts": "20"},
    memory(21.5, 2, 500),
    {"ph": "E", "pid": 1, "tid": 1, "ts": 22},
    memory(40, 1, -1000),
    span("set back", 50, -3),
    {"ph": "M", "name": "process_name", "pid": "Spans", "args": {"name": "x"}},
]
TEXT = json.dumps({"traceEvents": EVENTS}, ensure_ascii=False, indent=1)
FORMS = {
    "object": TEXT.encode(),
    "array": json.dumps(EVENTS).encode(),
    "open array": json.dumps(EVENTS).encode()[:-1] + b",\n",
    "gzip": gzip.compress(TEXT.encode()),
    "gzip, mostly blank": gzip.compress(TEXT.encode() + b" " * 10**6),
    "edited": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
}


def pools_of(tmp_path, data):
    (path := tmp_path / "trace").write_bytes(data)
    return trace_memory.replay(Spans(trace_file.read(path, print)))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_trace_reads_the_same(tmp_path, form):
    (pool,) = pools_of(tmp_path, FORMS[form])
    assert (pool.name, pool.peak, pool.level, pool.unmatched_frees) == ("cpu", 1500, 500, 1)
    assert [(each.module, each.operator) for each in pool.alive_at_peak()] == [
        ("Net_0.Caf\u00e9_0", "aten::linear"),
        ("Net_0", "aten::relu"),
    ]


def test_processes_keep_their_memory_apart(tmp_path):
    pools = pools_of(
        tmp_path,
        json.dumps([memory(1, 1, 10), memory(2, 1, 20, pid=2), memory(3, 1, -10)]).encode(),
    )
    assert [(pool.name, pool.peak, pool.level) for pool in pools] == [
        ("cpu in process 1", 10, 0),
        ("cpu in process 2", 20, 20),
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (FORMS["object"][:300], "is a trace that is cut short"),
        (FORMS["gzip"][:-20], "is cut short"),
        (b'{"traceEvents": []}', "holds no trace events"),
        (b"[1, 2]", "is not a PyTorch trace"),
        (b'{"traceEvents": [], "torchrigVersion": 2}', "version 2"),
        (b'{"cells": []}', "holds other JSON"),
        (b"\x80\x04pickle", "not JSON"),
        (b"", "is empty"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file_gets_one_line(project, data, cause):
    (project.path / "t.json").write_bytes(data)
    run = project.run("torchrig", "show", "t.json")
    assert (run.status, run.output.count("\n"), cause in run.output) == (4, 1, True), run.output


@pytest.mark.parametrize("form", ["object", "gzip, mostly blank"])
def test_the_limit_applies_after_decompression(tmp_path, monkeypatch, form):
    monkeypatch.setattr(trace_file, "LARGEST_TRACE", 500_000 if "gzip" in form else 500)
    with pytest.raises(UnreadableError, match="more than the limit"):
        pools_of(tmp_path, FORMS[form])


def test_tracing_a_script_and_showing_pytorchs_own_traces(project):
    project.write("models.py", "import torch\nnet = torch.nn.Sequential(torch.nn.Linear(500, 500))")
    project.write(
        "train.py",
        """
        import os, sys
        assert "torch" not in sys.modules and __name__ == "__main__" and os.path.isabs(__file__)
        from models import net, torch
        kept = net(torch.ones(1, 500))
        print(sys.argv[1:])
        sys.exit(7)
    """,
    )
    run = project.run(
        "torchrig", "trace", "train.py", "--lr", "1", "-o", "out.json.gz", "--", "-o", "x"
    )
    assert (run.status, run.output.splitlines()[0]) == (7, "['--lr', '1', '-o', 'x']"), run.output
    shown = project.run("torchrig", "show", "out.json.gz")
    assert shown.output in run.output
    assert "Peak on cpu: 1.01 MB" in shown.output
    project.python("""
        from models import net, torch
        for name, on in (("full", True), ("bare", False)):
            with torch.autograd.profiler.profile(use_kineto=True, profile_memory=on, with_stack=on) as profile:
                net(torch.ones(1, 500)).sum().backward()
            profile.export_chrome_trace(f"{name}.json")
    """)
    assert "1 MB 2 gradient Sequential_0.Linear_0 AddmmBackward0" in " ".join(
        project.run("torchrig", "show", "full.json").output.split()
    )
    assert "profile_memory=True" in project.run("torchrig", "show", "bare.json").output
    run = project.run("torchrig", "trace", project.write("none.py", "raise ValueError('early')"))
    assert (
        run.status,
        "ValueError: early" in run.output,
        "torch was not imported" in run.output,
    ) == (1, True, True)


def test_traces_of_tests(project):
    project.tests("""
        import torchrig
        def test_imports_it_late():
            import torch
            torch.ones(1000)
        @pytest.mark.parametrize("name", ["../../up", "UP", "up", "x" * 500])
        def test_named(name):
            import torch
            with torchrig.count() as ran: torch.ones(1)
            assert ran["aten::ones"] == 1
        def test_profiles():
            import torch
            with torch.autograd.profiler.profile() as profile: torch.ones(1)
            assert "aten::ones" in str(profile.key_averages())
        BACKEND = torchrig.Backend("npu")
        def test_leaks(addresses=iter(range(99))): BACKEND.allocated(next(addresses), 2000)
    """)
    run = project.rig("--traces=out", "-j1", "--leaks")
    assert list(run.outcomes.values()) == ["passed"] * 6 + ["leaked"], run.output
    assert "2 kB on npu: memory\n  allocated at test_it.py:" in run.output
    assert "No trace of test_it.py::test_profiles: another profiler was started" in run.output
    assert not any(test.get("pollution") for test in run.tests.values())
    assert len({file.name.lower() for file in (project.path / "out").iterdir()}) == 6
    assert (
        "Peak on cpu: 4 kB"
        in project.run("torchrig", "show", run.tests["test_imports_it_late"]["trace"]).output
    )


def test_benchmarks_show_their_path_and_leave_traces(project):
    project.benchmarks("""
        import torch
        @benchmark()
        def attention():
            q = torch.ones(1, 1, 4, 8)
            return lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=float(os.environ["P"]))
    """)
    for name, dropout in (("old", "0"), ("new", "0.5")):
        project.env["P"] = dropout
        project.run("torchrig", "bench", ".", "--budget=0", f"--json={name}.json", "--traces=out")
    (trace,) = (project.path / "out").iterdir()
    assert "aten::scaled_dot_product_attention" in project.run("torchrig", "show", trace).output
    assert (
        "attention: the path changed: sdpa.flash -> sdpa.math"
        in project.run("torchrig", "compare", "old.json", "new.json").output
    )


def test_a_trace_says_when_the_work_was_in_child_processes(project):
    work = "subprocess.run([sys.executable, '-c', 'sum(range(10**7))'])"
    project.write("train.py", f"import subprocess, sys, torch\n{work}")
    for words in (["trace", "train.py"], ["show", "trace.json"]):
        output = project.run("torchrig", *words).output
        assert ("Child processes worked for" in output, "profile_memory" in output) == (True, False)
