"""Whether `torchrig test` gives plain pytest's outcomes, and how near it is to the least time.

python benchmarks/runner.py [outcomes] [more] [xdist] [forked] [--rounds N]

`outcomes` and `more` compare ids and outcomes on real suites. `xdist` and `forked` time torchrig
beside a peer and beside the floor, which floor.py describes. Above the floor, each worker repeats
the imports that its tests make, and each test costs some messages and reports. A fork for each
test also costs page faults, since Python writes to every object that it touches.

With BESIDE set to another checkout of torchrig, each time is also taken with that code, in the
same rounds.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import suites
from harness import (
    CACHE,
    MORE_SUITES,
    PYTEST,
    TINY_TESTS,
    TORCHRIG,
    Suite,
    in_turn,
    report,
    run_parts,
)


def _from(checkout: Path, command: list[str]) -> list[str]:
    """Both versions start in the same way, in this environment."""
    start = f"import sys; sys.path.insert(0, {str(checkout / 'src')!r})\n"
    start += "from torchrig._cli.main import main; main()"
    return [sys.executable, "-c", start, *command[3:]]


def _measure(
    label: str,
    rounds: int,
    seconds: Callable[[list[str]], float],
    ours: list[str],
    *others: Callable[[], float],
) -> list[float]:
    """Return our median and the others', and print ours over the first of those."""
    commands = [ours]
    if beside := os.environ.get("BESIDE"):
        commands = [
            _from(Path(each).resolve(), ours) for each in (Path(__file__).parents[1], beside)
        ]
    for command in commands:
        seconds(command)  # This records timings, and caches bytecode.
    times = in_turn(rounds, *(partial(seconds, command) for command in commands), *others)
    own, *rest = map(statistics.median, times)
    report(label, own, rest[-len(others)])
    if beside:
        report("  this checkout / the other", own, rest[0])
        print("  round by round:", *(f"{a / b:.2f}" for a, b in zip(*times[:2], strict=True)))
    return [own, *rest[-len(others) :]]


def outcomes(rounds: int) -> None:
    _compare_outcomes(suites.load(), ["--isolate", "file"])


def more(rounds: int) -> None:
    plain = [name for name, suite in suites.load(MORE_SUITES).items() if "plain" in suite]
    _compare_outcomes(plain, ["--leaks"])


def _compare_outcomes(names: Iterable[str], other_flags: list[str]) -> None:
    for name in names:
        suite = Suite.real(name)
        plain = suite.outcomes(PYTEST)
        for flags in ([], other_flags):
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
    own, theirs, least = _measure(
        label, rounds, suite.seconds, ours, partial(suite.seconds, peer), floor
    )
    return own / theirs, report("  the floor", least, theirs)


def xdist(rounds: int) -> None:
    ours, peer = [*TORCHRIG, "-j2"], [*PYTEST, "-n2"]
    ratios = [
        _beside_floor(f"-j2 / -n2, {name}", rounds, Suite.real(name), ours, peer, "warm")
        for name in suites.load()
    ]
    mean, floor = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean {mean:.3g}; of the floors, {floor:.3g}")


def forked(rounds: int) -> None:
    """pytest-forked fails on pytest 9.2, so both tools run on 9.1."""
    older = CACHE / "pytest-9.1"
    if not older.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(older)]
        packages = ["pytest==9.1.*", "pytest-forked==1.7.5", "py"]
        subprocess.run([sys.executable, "-m", *install, *packages], check=True)
    ours, peer = [*TORCHRIG, "-j2", "--isolate", "test"], [*PYTEST, "-n2", "--forked"]
    for name, suite in {
        "pytorch_optimizer": Suite.real("pytorch_optimizer"),
        "500 tiny tests": Suite.made(CACHE / "tiny", TINY_TESTS.format(tests=500, crashes=0)),
    }.items():
        path = os.pathsep.join(filter(None, [str(older), suite.env.get("PYTHONPATH")]))
        on_older = replace(suite, env=suite.env | {"PYTHONPATH": path})
        _beside_floor(f"--isolate test / --forked, {name}", rounds, on_older, ours, peer, "forks")


if __name__ == "__main__":
    run_parts(__doc__, outcomes, more, xdist, forked)
