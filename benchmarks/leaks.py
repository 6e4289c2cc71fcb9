"""What `--leaks` costs.

python benchmarks/leaks.py [--rounds N]
"""

import argparse
import tempfile
from pathlib import Path

from harness import TORCHRIG, Suite, describe_machine, medians, report

TINY = """
import pytest, torch

@pytest.mark.parametrize("n", range({count}))
def test_it(n):
    assert torch.ones(3).sum() == 3
"""


def main(rounds: int) -> None:
    describe_machine()
    plain, checked = [*TORCHRIG, "-j2"], [*TORCHRIG, "-j2", "--leaks"]
    for name, status in (("linear_operator", 0), ("pytorch_optimizer", 1)):  # It has a leak.
        suite = Suite.real(name)
        times = medians(rounds, (suite, checked, status), (suite, plain, 0))
        report(f"--leaks / without, {name}", *times)
    with tempfile.TemporaryDirectory() as folder:
        sizes = (1, 1_000, 10_000)
        suites = [Suite.made(Path(folder, str(n)), TINY.format(count=n)) for n in sizes]
        one, few, many = medians(rounds, *((suite, checked, 0) for suite in suites))
    costs = (many - one) / (sizes[2] - 1) * 1e3, (few - one) / (sizes[1] - 1) * 1e3
    report("a checked test among 10,000 / among 1,000", *costs, unit="ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args().rounds)
