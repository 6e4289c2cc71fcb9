"""`torchrig test` beside plain pytest, xdist and pytest-forked.

python benchmarks/runner.py [outcomes] [xdist] [forked] [crash] [--rounds N]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import suites
from harness import CACHE, PYTEST, TORCHRIG, Suite, describe_machine, medians, report

CRASHES = """
import ctypes, pytest, torch

@pytest.mark.parametrize("n", range({tests}))
def test_it(n):
    assert torch.ones(3).sum() == 3
    if n % 2 == 0 and n < 2 * {crashes}:
        ctypes.string_at(0)
"""


def outcomes(rounds: int) -> None:
    for name in suites.load():
        suite = Suite.real(name)
        plain = suite.outcomes(PYTEST)
        for flags in ([], ["--isolate", "file"]):
            differences = set(plain) ^ set(ours := suite.outcomes([*TORCHRIG, *flags]))
            verdict = "the same" if ours == plain else f"DIFFERENT: {sorted(differences)}"
            print(f"{name} {' '.join(flags)}: {len(plain)} ids and outcomes, {verdict}", flush=True)


def xdist(rounds: int) -> None:
    ratios = []
    for name in suites.load():
        suite = Suite.real(name)
        times = medians(rounds, (suite, [*TORCHRIG, "-j2"], 0), (suite, [*PYTEST, "-n2"], 0))
        ratios.append(report(f"-j2 / -n2, {name}", *times))
    print(f"geometric mean {statistics.geometric_mean(ratios):.3g}")


def forked(rounds: int) -> None:
    """pytest-forked fails on pytest 9.2, so both sides run on 9.1."""
    older = CACHE / "pytest-9.1"
    if not older.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(older)]
        packages = ["pytest==9.1.*", "pytest-forked==1.7.5", "py"]
        subprocess.run([sys.executable, "-m", *install, *packages], check=True)
    suite = Suite.real("pytorch_optimizer")
    suite = replace(suite, env=suite.env | {"PYTHONPATH": f"{older}:{suite.env['PYTHONPATH']}"})
    ours, peer = [*TORCHRIG, "-j2", "--isolate", "test"], [*PYTEST, "-n2", "--forked"]
    report("--isolate test / --forked", *medians(rounds, (suite, ours, 0), (suite, peer, 0)))


def crash(rounds: int) -> None:
    """The time that one more crash adds, with one worker so that none of it is hidden."""
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for command, crashes in (
            ([*TORCHRIG, "-j1"], 100),
            ([*PYTEST, "-n1", "--max-worker-restart=99"], 8),
        ):
            faulty, healthy = (
                Suite.made(Path(folder, str(n)), CRASHES.format(tests=2 * crashes, crashes=n))
                for n in (crashes, 0)
            )
            slow, fast = medians(rounds, (faulty, command, 1), (healthy, command, 0))
            costs.append((slow - fast) / crashes)
    print(f"that is 1/{1 / report('a crash / a crash under xdist', *costs):.0f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (outcomes, xdist, forked, crash)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    describe_machine()
    for chosen in options.parts or parts:
        parts[chosen](options.rounds)
