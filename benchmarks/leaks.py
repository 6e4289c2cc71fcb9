"""What `--leaks` costs on suites that are made to be hard for it. steps/checks.py has real ones.

python benchmarks/leaks.py [--rounds N]

One suite's longest test fills a cache, and so looks like a leak. Another is slow to start and has
many such tests. The last shows whether a check costs more in a larger suite.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import TORCHRIG, Suite, describe_machine, medians, report

TINY = """
import pytest, torch

@pytest.mark.parametrize("n", range({count}))
def test_it(n):
    assert torch.ones(3).sum() == 3
"""
CACHED = """
import functools, pytest, torch

@functools.lru_cache(maxsize=None)
def basis(n, dtype, device):
    return torch.linalg.qr(torch.ones(n, n, dtype=dtype, device=device) + torch.eye(n))[0]

def test_longest():
    x = torch.ones(512, 512)
    for _ in range(1000):
        x = basis(512, x.dtype, x.device) @ x

@pytest.mark.parametrize("n", range(2, 202))
def test_short(n):
    assert basis(n % 10 + 2, torch.float32, torch.device("cpu")).isfinite().all()
"""
SLOW_START = """
import threading, pytest, torch, gpytorch

threading.Thread(target=threading.Event().wait, daemon=True).start()
KERNELS = {}

@pytest.mark.parametrize("n", range(200))
def test_it(n):
    kernel = gpytorch.kernels.RBFKernel()
    if n % 10 == 0:
        kernel = KERNELS.setdefault(n, kernel)
    x = torch.ones(300, 3).cumsum(0)
    for _ in range(10):
        kernel(x).to_dense().sum().backward()
"""
"""It rules out a fork after collection, imports scikit-learn, and has 20 suspects."""


def main(rounds: int) -> None:
    describe_machine()
    plain, checked = [*TORCHRIG, "-j2"], [*TORCHRIG, "-j2", "--leaks"]
    with tempfile.TemporaryDirectory() as folder:
        cached = Suite.made(Path(folder, "cached"), CACHED)
        times = medians(rounds, (cached, checked, 0), (cached, plain, 0))
        report("--leaks / without, filling an lru_cache", *times)
        slow = Suite.made(Path(folder, "slow"), SLOW_START)
        slow = replace(slow, env=Suite.real("gpytorch").env)
        for start in ("auto", "spawn"):
            flags = [f"--start={start}"]
            times = medians(rounds, (slow, checked + flags, 0), (slow, plain + flags, 0))
            report(f"--leaks / without, 20 suspects, --start={start}", *times)
        sizes = (1, 1_000, 10_000)
        suites = [Suite.made(Path(folder, str(n)), TINY.format(count=n)) for n in sizes]
        one, few, many = medians(rounds, *((suite, checked, 0) for suite in suites))
    costs = (many - one) / (sizes[2] - 1) * 1e3, (few - one) / (sizes[1] - 1) * 1e3
    report("a checked test among 10,000 / among 1,000", *costs, unit="ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args().rounds)
