"""Records made by hand, for what reads and shows them."""

import hashlib
import statistics

import msgspec

from torchrig._records import bench, run


def result(name, times=(1.0, 1.01, 0.99), yardstick=1.0, params=None, **fields):
    inside = ",".join(f"{key}={value}" for key, value in (params or {}).items())
    usual = {
        "id": f"{name}[{inside}]" if params else name,
        "name": name,
        "params": params or {},
        "tags": (),
        "device": "cpu",
        "mode": "forward",
        "compiler": "eager",
        "location": "bench_it.py:1",
        "variant": "",
        "status": "ok",
    }
    if times:
        usual |= {"median_s": statistics.median(times), "low_s": min(times), "high_s": max(times)}
        usual["processes"] = [
            bench.ProcessSamples(1, [t, t * 1.01, t / 1.01], [], yardstick) for t in times
        ]
    return bench.Result(**usual | fields)


def bench_record(results, threads=1, **fields):
    torch = bench.Torch("2.13.0", "0" * 40, None, threads)
    machine = bench.Machine(
        platform="Linux", processor="x", cores=2, memory_bytes=1, python="3", torch=torch
    )
    usual = {
        "torchrig": "0",
        "arguments": [],
        "started": "",
        "commit": None,
        "check": False,
        "complete": True,
    }
    return bench.BenchRecord(**usual | fields, machine=machine, results=results)


def commit_name(number):
    return hashlib.sha1(str(number).encode()).hexdigest()


def at_commit(number, ratio=None, seconds=1.0, baseline=None, threads=1, results=None, **fields):
    """Make the record of one in a row of commits. With a `ratio`, it is a comparison."""
    parent = commit_name(number - 1)
    facts = bench.CommitFacts(time=number, parents=[parent], title=f"Change {number}")
    comparison = None
    if ratio is not None:
        verdict = "slower" if ratio > 1.02 else "faster" if ratio < 0.98 else "same"
        interval = {"ratio_low": ratio / 1.01, "ratio_high": ratio * 1.01}
        fields = {"ratio": ratio, "verdict": verdict, **interval} | fields
        against = parent if baseline is None else commit_name(baseline)
        comparison = bench.Comparison(kind="ref", baseline="HEAD~1", commit=against)
    results = results or [result("case", times=[seconds] * 3, **fields)]
    return bench_record(
        results, threads, commit=commit_name(number), commit_facts=facts, comparison=comparison
    )


def run_record(tests, **fields):
    usual = {
        "torchrig": "0",
        "python": "3",
        "arguments": [],
        "started": "",
        "seed": 0,
        "jobs": 2,
        "complete": True,
    }
    return run.RunRecord(**usual | fields, isolate="worker", tests=tests)


def save(record, path):
    path.write_bytes(msgspec.json.encode(record))
    return path
