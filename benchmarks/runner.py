"""`torchrig test` beside plain pytest, xdist and pytest-forked.

python benchmarks/runner.py [outcomes] [xdist] [forked] [single] [crash] [--rounds N]
"""

import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import suites
from harness import CACHE, PYTEST, TORCHRIG, Suite, alternating, medians, report, run_parts

TINY = """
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


def _beside_floor(
    label: str, rounds: int, suite: Suite, ours: list[str], peer: list[str], kind: str
) -> tuple[float, float]:
    """Return our time and the floor, each over the peer's."""

    def floor() -> float:
        suite.seconds([sys.executable, str(Path(__file__).with_name("floor.py")), str(file), kind])
        return float(file.read_text())

    file = CACHE / "floor"
    suite.seconds([*TORCHRIG, "-j2"])  # This records timings, and caches bytecode for all sides.
    sides = (partial(suite.seconds, command) for command in (ours, peer))
    own, theirs, least = alternating(rounds, *sides, floor)
    return report(label, own, theirs), report("  the floor", least, theirs)


def xdist(rounds: int) -> None:
    ours, peer = [*TORCHRIG, "-j2"], [*PYTEST, "-n2"]
    ratios = [
        _beside_floor(f"-j2 / -n2, {name}", rounds, Suite.real(name), ours, peer, "warm")
        for name in suites.load()
    ]
    mean, floor = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean {mean:.3g}; of the floors, {floor:.3g}")


def forked(rounds: int) -> None:
    """pytest-forked fails on pytest 9.2, so both sides run on 9.1."""
    older = CACHE / "pytest-9.1"
    if not older.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(older)]
        packages = ["pytest==9.1.*", "pytest-forked==1.7.5", "py"]
        subprocess.run([sys.executable, "-m", *install, *packages], check=True)
    ours, peer = [*TORCHRIG, "-j2", "--isolate", "test"], [*PYTEST, "-n2", "--forked"]
    for name, suite in {
        "pytorch_optimizer": Suite.real("pytorch_optimizer"),
        "500 tiny tests": Suite.made(CACHE / "tiny", TINY.format(tests=500, crashes=0)),
    }.items():
        path = os.pathsep.join(filter(None, [str(older), suite.env.get("PYTHONPATH")]))
        on_older = replace(suite, env=suite.env | {"PYTHONPATH": path})
        _beside_floor(f"--isolate test / --forked, {name}", rounds, on_older, ours, peer, "forks")


def single(rounds: int) -> None:
    for name, source in {
        "one torch test": TINY.format(tests=1, crashes=0),
        "one test with no torch": "def test_it(): pass",
    }.items():
        suite = Suite.made(CACHE / "single", source)
        suite.seconds(TORCHRIG)
        times = medians(3 * rounds, (suite, TORCHRIG, 0), (suite, PYTEST, 0))
        report(f"torchrig test / pytest, {name}", *times)


def crash(rounds: int) -> None:
    """The time that one more crash adds, with one worker so that none of it is hidden."""
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for command, crashes in (
            ([*TORCHRIG, "-j1"], 100),
            ([*PYTEST, "-n1", "--max-worker-restart=99"], 8),
        ):
            faulty, healthy = (
                Suite.made(Path(folder, str(n)), TINY.format(tests=2 * crashes, crashes=n))
                for n in (crashes, 0)
            )
            slow, fast = medians(rounds, (faulty, command, 1), (healthy, command, 0))
            costs.append((slow - fast) / crashes)
    print(f"that is 1/{1 / report('a crash / a crash under xdist', *costs):.0f}")


if __name__ == "__main__":
    run_parts(__doc__, outcomes, xdist, forked, single, crash)
