"""How often `torchrig bench --against` is wrong, beside pytest-benchmark on the same cases.

A throwaway repository holds ten operators. Its working tree slows some copies of each by 5% and
some by 20%, and leaves the rest as the commit has them. Those spin for the extra time. Other
copies are slowed by about 5% with one more operator call.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import harness

MARGIN = 0.02
COPIES = {(0, "spin"): 5, (5, "spin"): 2, (20, "spin"): 1, (5, "operator"): 2}
LIBRARY = """
import json, os
from time import perf_counter
import torch
from torch import nn, randn
from torch.nn import functional as F

SIZES = json.loads(os.environ.get("SIZES", "null"))
OPERATORS = {
    "add": lambda: (torch.add, randn(16), randn(16)),
    "softmax": lambda: (torch.softmax, randn(64, 64), 1),
    "layer_norm": lambda: (F.layer_norm, randn(64, 256), (256,)),
    "mlp": lambda: (nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), randn(8, 64)),
    "matmul_128": lambda: (torch.mm, randn(128, 128), randn(128, 128)),
    "gelu": lambda: (F.gelu, randn(512, 512)),
    "conv": lambda: (F.conv2d, randn(4, 16, 32, 32), randn(32, 16, 3, 3)),
    "attention": lambda: (F.scaled_dot_product_attention, *randn(3, 2, 4, 128, 64)),
    "sort": lambda: (torch.sort, randn(64, 512)),
    "matmul_600": lambda: (torch.mm, randn(600, 600), randn(600, 600)),
}
CASES = [
    dict(name=name, percent=percent, by=by, copy=copy)
    for copy in range(max(COPIES.values()))
    for percent, by in COPIES if copy < COPIES[percent, by]
    for name in OPERATORS
]

def seconds(function, *arguments):
    times = []
    for _ in range(30):
        start = perf_counter()
        function(*arguments)
        times.append(perf_counter() - start)
    return sorted(times)[10]

def calibrate(name):
    # Return how often to repeat the operator, and the size whose cumsum takes 5% of that.
    own = seconds(*OPERATORS[name]())
    repeats = -int(-100e-6 // own)
    sizes = (int(1.2**power) for power in range(80))
    return repeats, next(n for n in sizes if seconds(randn(n).cumsum, 0) >= 0.045 * own * repeats)

def with_one_more_call(name):
    operator, *arguments = OPERATORS[name]()
    repeats, size = SIZES[name]
    x = randn(size)

    def call():
        for _ in range(repeats):
            operator(*arguments)
        if PLANTED:
            x.cumsum(0)

    return call

def make(name, percent, by, copy):
    if by == "operator":
        return with_one_more_call(name)
    operator, *arguments = OPERATORS[name]()
    extra, owed = percent / 100 * PLANTED, 0.0

    def call():
        nonlocal owed
        start = perf_counter()
        operator(*arguments)
        now = end = perf_counter()
        owed += (end - start) * extra
        while now - end < owed:
            now = perf_counter()
        owed -= now - end

    return call
"""
OURS = """
import torchrig
from library import CASES, make

@torchrig.benchmark(CASES)
def case(name, percent, by, copy):
    return make(name, percent, by, copy)
"""
PEERS = """
import pytest
from library import CASES, make

@pytest.mark.parametrize("case", CASES)
def test_case(benchmark, case):
    benchmark(make(**case))
"""


class Row(NamedTuple):
    case: dict
    verdict: str
    ratio: float
    work: str | None = None

    @property
    def planted(self):
        return int(self.case["percent"]), self.case["by"]


def write_library(folder, planted):
    (folder / "library.py").write_text(f"PLANTED = {planted}\nCOPIES = {COPIES}\n{LIBRARY}")


def calibrate(folder, threads):
    """Size the extra calls for this machine, in the environment that the runs inherit."""
    source = "from library import *; print(json.dumps({n: calibrate(n) for n in OPERATORS}))"
    env = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-Bc", source]
    os.environ["SIZES"] = subprocess.check_output(command, cwd=folder, env=env, text=True)


def run(folder, threads, *command):
    env = {**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return json.loads((folder / "out.json").read_text())


def with_torchrig(folder, threads):
    write_library(folder, True)
    bench = [sys.executable, "-m", "torchrig", "bench", "bench_cases.py", "--json=out.json"]
    record = run(folder, threads, *bench, "--against=HEAD", f"--threads={threads}")
    return [
        Row(each["params"], each["verdict"], each["ratio"], each.get("work"))
        for each in record["results"]
    ]


def with_pytest_benchmark(folder, threads):
    """It has no verdict but a threshold, so give it the same margin, on medians."""
    runs = []
    for planted in (False, True):
        write_library(folder, planted)
        record = run(folder, threads, *harness.PYTEST, "--benchmark-json=out.json")
        runs.append(record["benchmarks"])
    rows = []
    for old, new in zip(*runs, strict=True):
        ratio, case = new["stats"]["median"] / old["stats"]["median"], new["params"]["case"]
        word = "slower" if ratio > 1 + MARGIN else "faster" if ratio < 1 / (1 + MARGIN) else "same"
        rows.append(Row(case, word, ratio))
    return rows


@contextlib.contextmanager
def neighbour(is_busy):
    with subprocess.Popen([sys.executable, "-c", f"while {is_busy}: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def report(label, rows, seconds):
    unchanged = [row.verdict for row in rows if not row.planted[0]]
    wrong = sum(word in ("slower", "faster") for word in unchanged)
    named = sum(bool(row.work) for row in rows if row.planted[1] == "spin")
    parts = [f"{wrong} of {len(unchanged)} false, {unchanged.count('same')} same"]
    parts.append(f"{named} wrongly named as changed work")
    for percent, by in list(COPIES)[1:]:
        slowed = [row for row in rows if row.planted == (percent, by)]
        verdicts = [row.verdict for row in slowed]
        missed = [row for row in slowed if row.verdict != "slower"]
        parts.append(
            f"{percent}% by {by}: {verdicts.count('slower')} of {len(slowed)} caught, "
            f"{sum(row.work == 'more' for row in missed)} more named as more work, "
            f"{verdicts.count('same')} called same, "
            f"median ratio {statistics.median(row.ratio for row in slowed):.3f}, "
            f"missed in {sorted({row.case['name'] for row in missed})}"
        )
    print(f"{label}: {'; '.join(parts)}; {seconds / len(rows):.2f} s a case", flush=True)


def main():
    tools = {"torchrig": with_torchrig, "pytest-benchmark": with_pytest_benchmark}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=tools, default=list(tools))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--load", nargs="+", choices=["quiet", "busy"], default=["quiet", "busy"])
    options = parser.parse_args()
    harness.describe_machine()
    rows, seconds = defaultdict(list), defaultdict(float)
    with tempfile.TemporaryDirectory() as name:
        write_library(folder := Path(name), False)
        (folder / "bench_cases.py").write_text(OURS)
        (folder / "test_cases.py").write_text(PEERS)
        git = ["git", "-C", name, "-c", "user.name=benchmark", "-c", "user.email=none"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Unchanged"]):
            subprocess.run([*git, *words], check=True)
        for load in options.load:
            for threads in options.threads:
                calibrate(folder, threads)
                for tool in options.tools:
                    with neighbour(load == "busy"):
                        start = time.perf_counter()
                        found = tools[tool](folder, threads)
                        spent = time.perf_counter() - start
                    report(f"{tool}, {load}, {threads} threads", found, spent)
                    rows[tool] += found
                    seconds[tool] += spent
    for tool in rows:
        report(f"{tool}, in all", rows[tool], seconds[tool])


if __name__ == "__main__":
    main()
