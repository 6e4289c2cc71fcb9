"""How often `torchrig bench --against` is wrong, beside pytest-benchmark on the same cases.

A throwaway repository holds ten operators, which take from microseconds to milliseconds. Its
working tree leaves some copies of each as the commit has them. One copy spins for an extra 5% of
its own time, which only a timing can show. Another makes one more operator call, sized for this
machine to add about 5%.

pytest-benchmark has no verdict but a threshold. It gets torchrig's default margin, on the medians
of one run of each version.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import PYTEST, Suite

MARGIN = 0.02
PERCENT = 5
COPIES = {"unchanged": 2, "spin": 1, "operator": 1}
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
    dict(name=name, change=change, copy=copy)
    for copy in range(max(COPIES.values()))
    for change in COPIES if copy < COPIES[change]
    for name in list(OPERATORS)[:OPERATOR_COUNT]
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

def make(name, change, copy):
    if change == "operator":
        return with_one_more_call(name)
    operator, *arguments = OPERATORS[name]()
    extra = owed = 0.0
    if PLANTED and change == "spin":
        extra = PERCENT / 100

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
def case(name, change, copy):
    return make(name, change, copy)
"""
PEERS = """
import pytest
from library import CASES, make

@pytest.mark.parametrize("case", CASES)
def test_case(benchmark, case):
    benchmark(make(**case))
"""


def _write_library(suite: Suite, operators: int, *, is_planted: bool) -> None:
    settings = {
        "PLANTED": is_planted,
        "PERCENT": PERCENT,
        "COPIES": COPIES,
        "OPERATOR_COUNT": operators,
    }
    lines = [f"{name} = {value}" for name, value in settings.items()]
    Path(suite.cwd, "library.py").write_text("\n".join([*lines, LIBRARY]))


def _repository(folder: Path, operators: int) -> Suite:
    # The library is rewritten between runs, so none may find its old bytecode.
    suite = Suite.made(folder, PEERS).with_variables(PYTHONDONTWRITEBYTECODE="1")
    (folder / "bench_cases.py").write_text(OURS)
    _write_library(suite, operators, is_planted=False)
    git = ["git", "-c", "user.name=benchmark", "-c", "user.email=none"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Unchanged"]):
        suite.seconds([*git, *words])
    return suite


def _calibrated(suite: Suite, threads: int) -> Suite:
    """Size the extra calls for this machine and this number of threads."""
    suite = suite.with_variables(OMP_NUM_THREADS=str(threads))
    source = "from library import *; print(json.dumps({n: calibrate(n) for n in OPERATORS}))"
    command = [sys.executable, "-c", source]
    sizes = subprocess.check_output(command, cwd=suite.cwd, env=suite.env, text=True)
    return suite.with_variables(SIZES=sizes)


def _with_torchrig(suite: Suite, operators: int, threads: int) -> dict:
    _write_library(suite, operators, is_planted=True)
    bench = [sys.executable, "-m", "torchrig", "bench", "bench_cases.py"]
    seconds, record = suite.recorded([*bench, "--against=HEAD", f"--threads={threads}"])
    verdicts = defaultdict(Counter)
    for result in record["results"]:
        if result["status"] != "ok" or not result["verdict"]:
            sys.exit(f"{result['id']} has no verdict: {result.get('message')}")
        verdicts[result["params"]["change"]][result["verdict"]] += 1
    return {"seconds": seconds, "verdicts": verdicts}


def _verdict(ratio: float) -> str:
    if ratio > 1 + MARGIN:
        return "slower"
    if ratio < 1 / (1 + MARGIN):
        return "faster"
    return "same"


def _with_pytest_benchmark(suite: Suite, operators: int) -> dict:
    runs = []
    total_seconds = 0.0
    for is_planted in (False, True):
        _write_library(suite, operators, is_planted=is_planted)
        seconds, record = suite.recorded(PYTEST, "--benchmark-json")
        total_seconds += seconds
        runs.append(record["benchmarks"])
    verdicts = defaultdict(Counter)
    for old, new in zip(*runs, strict=True):
        ratio = new["stats"]["median"] / old["stats"]["median"]
        verdicts[new["params"]["case"]["change"]][_verdict(ratio)] += 1
    return {"seconds": total_seconds, "verdicts": verdicts}


@contextlib.contextmanager
def _neighbour(is_busy: bool) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", f"while {is_busy}: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure(load: str, thread_counts: Sequence[int] = (1, 2), operators: int = 10) -> dict:
    """Count each tool's verdicts, with a `load` of "quiet", or "busy" for a spinning neighbour."""
    by_threads = {}
    with tempfile.TemporaryDirectory() as folder:
        repository = _repository(Path(folder), operators)
        for threads in thread_counts:
            suite = _calibrated(repository, threads)
            with _neighbour(is_busy=load == "busy"):
                by_threads[str(threads)] = {
                    "torchrig": _with_torchrig(suite, operators, threads),
                    "pytest-benchmark": _with_pytest_benchmark(suite, operators),
                }
    for tools in by_threads.values():
        for tool, found in tools.items():
            counts = {change: each.total() for change, each in found["verdicts"].items()}
            if counts != {change: copies * operators for change, copies in COPIES.items()}:
                sys.exit(f"{tool} did not judge every case, but only {counts}")
    return {"percent": PERCENT, "threads": by_threads}
