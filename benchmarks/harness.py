"""Timing commands in turn, so that only ratios from one run are ever compared."""

import argparse
import contextlib
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import suites

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "torchrig-benchmarks"
MORE_SUITES = Path(__file__).with_name("more_suites.json")
# As on a developer's machine, every tool may cache its bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The first would shuffle each tool's tests differently. The others would take part in every test.
_QUIETLY = ["-q", "-pno:randomly", "-pno:flaky", "-pno:dependency"]
PYTEST = [sys.executable, "-m", "pytest", *_QUIETLY]
TORCHRIG = [sys.executable, "-m", "torchrig", "test", *_QUIETLY]


@dataclass(frozen=True)
class Suite:
    cwd: str
    env: dict[str, str]
    args: list[str]

    @classmethod
    def real(cls, name: str) -> "Suite":
        known = suites.load() | suites.load(MORE_SUITES)
        return cls(*suites.prepare(known[name], sys.executable, CACHE))

    @classmethod
    def made(cls, folder: Path, source: str) -> "Suite":
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "pytest.ini").write_text("[pytest]\n")
        (folder / "test_made.py").write_text(source)
        return cls(str(folder), {**os.environ, "OMP_NUM_THREADS": "1"}, [])

    def seconds(self, command: Sequence[str], status: int = 0) -> float:
        start = time.perf_counter()
        done = subprocess.run(
            [*command, *self.args], cwd=self.cwd, env=self.env, capture_output=True, text=True
        )
        if done.returncode != status:
            sys.exit(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return time.perf_counter() - start

    def outcomes(self, command: Sequence[str], status: int = 0) -> list[tuple[str, str, str]]:
        junit = CACHE / "junit.xml"
        self.seconds([*command, f"--junitxml={junit}"], status)
        return sorted(
            (case.attrib["classname"], case.attrib["name"], " ".join(part.tag for part in case))
            for case in ET.parse(junit).iter("testcase")
        )


@contextlib.contextmanager
def own_warm_servers(suite: Suite) -> Iterator[Suite]:
    """Keep its servers apart from the user's, and stop them afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        env = suite.env | {"XDG_RUNTIME_DIR": folder}
        try:
            yield replace(suite, env=env)
        finally:
            stop = [sys.executable, "-m", "torchrig", "warm", "stop"]
            subprocess.run(stop, env=env, capture_output=True)


def in_turn(rounds: int, *measures: Callable[[], float]) -> list[list[float]]:
    """Take each measure once a round, in an order that alternates."""
    times: list[list[float]] = [[] for _ in measures]
    for number in range(rounds):
        for position in sorted(range(len(measures)), reverse=number % 2 == 1):
            times[position].append(measures[position]())
    return times


def alternating(rounds: int, *measures: Callable[[], float]) -> list[float]:
    return list(map(statistics.median, in_turn(rounds, *measures)))


def medians(rounds: int, *runs: tuple[Suite, Sequence[str], int]) -> list[float]:
    return alternating(rounds, *(partial(Suite.seconds, *run) for run in runs))


def run_parts(description: str, *parts: Callable[[int], None]) -> None:
    """Be the command line of a script whose parts take a number of rounds."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=", ".join(by_name))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    describe_machine()
    for chosen in options.parts or by_name:
        by_name[chosen](options.rounds)


def describe_machine() -> None:
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"torch {version('torch')}, pytest {version('pytest')}"
    )


def report(label: str, ours: float, peer: float, unit: str = "s") -> float:
    print(f"{label:46} {ours:8.3g} {unit} / {peer:8.3g} {unit} = {ours / peer:.3g}", flush=True)
    return ours / peer
