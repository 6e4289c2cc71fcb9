"""How often `torchrig bench --against` is wrong, beside pytest-benchmark on the same cases.

A throwaway repository holds ten operators. Its working tree slows some copies of each by 5% and
some by 20%, and leaves the rest as the commit has them.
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

import harness

MARGIN = 0.02
COPIES = {0: 5, 5: 2, 20: 1}
LIBRARY = """
from time import perf_counter
import torch
from torch import nn, randn
from torch.nn import functional as F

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
    dict(name=name, percent=percent, copy=copy)
    for copy in range(max(COPIES.values()))
    for percent in COPIES if copy < COPIES[percent]
    for name in OPERATORS
]

def make(name, percent, copy):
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
def case(name, percent, copy):
    return make(name, percent, copy)
"""
PEERS = """
import pytest
from library import CASES, make

@pytest.mark.parametrize("case", CASES)
def test_case(benchmark, case):
    benchmark(make(**case))
"""


def write_library(folder, planted):
    (folder / "library.py").write_text(f"PLANTED = {planted}\nCOPIES = {COPIES}\n{LIBRARY}")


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
        (int(each["params"]["percent"]), each["verdict"], each["ratio"], each["params"]["name"])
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
        rows.append((case["percent"], word, ratio, case["name"]))
    return rows


@contextlib.contextmanager
def neighbour(is_busy):
    with subprocess.Popen([sys.executable, "-c", f"while {is_busy}: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def report(label, rows, seconds):
    unchanged = [word for percent, word, *_ in rows if not percent]
    wrong = sum(word in ("slower", "faster") for word in unchanged)
    parts = [f"{wrong} of {len(unchanged)} false, {unchanged.count('same')} same"]
    for planted in list(COPIES)[1:]:
        slowed = [row for row in rows if row[0] == planted]
        missed = sorted({name for _, word, _, name in slowed if word != "slower"})
        parts.append(
            f"{planted}%: {sum(row[1] == 'slower' for row in slowed)} of {len(slowed)} caught, "
            f"{sum(row[1] == 'same' for row in slowed)} called same, "
            f"median ratio {statistics.median(row[2] for row in slowed):.3f}, missed in {missed}"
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
