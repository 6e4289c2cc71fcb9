"""Timing commands in turn, so that only ratios from one run are ever compared."""

import argparse
import contextlib
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import suites

import torchrig

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "torchrig-benchmarks"
MORE_SUITES = Path(__file__).with_name("more_suites.json")
# As on a developer's machine, every tool may cache its bytecode.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The first would shuffle each tool's tests differently. The others would take part in every test.
_QUIETLY = ["-q", "-pno:randomly", "-pno:flaky", "-pno:dependency"]
PYTEST = [sys.executable, "-m", "pytest", *_QUIETLY]
TORCHRIG = [sys.executable, "-m", "torchrig", "test", *_QUIETLY]
WARM = [*TORCHRIG, "--warm"]
# Every second test reads address 8 inside torch, until there have been enough crashes.
TINY_TESTS = """
import ctypes, pytest, torch

@pytest.mark.parametrize("n", range({tests}))
def test_it(n):
    assert torch.ones(3).sum() == 3
    if n % 2 == 0 and n < 2 * {crashes}:
        torch.frombuffer((ctypes.c_float * 3).from_address(8), dtype=torch.float32).sum()
"""


@dataclass(frozen=True)
class Finished:
    command: Sequence[str]
    seconds: float
    status: int
    output: str

    def end_the_benchmark(self) -> NoReturn:
        sys.exit(f"{self.command} exited with {self.status}:\n{self.output}")

    def require(self, status: int) -> None:
        if self.status != status:
            self.end_the_benchmark()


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

    def copied_to(self, folder: Path) -> "Suite":
        """Return the same suite in a new folder, where it may be edited."""
        shutil.copytree(self.cwd, folder)
        env = {key: value.replace(self.cwd, str(folder)) for key, value in self.env.items()}
        return Suite(str(folder), env, self.args)

    def with_variables(self, **variables: str) -> "Suite":
        return replace(self, env=self.env | variables)

    def run(self, command: Sequence[str]) -> Finished:
        start = time.perf_counter()
        done = subprocess.run(
            [*command, *self.args], cwd=self.cwd, env=self.env, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
        return Finished(command, seconds, done.returncode, done.stdout + done.stderr)

    def seconds(self, command: Sequence[str], status: int = 0) -> float:
        """Time the command, and end the benchmark unless it exits with this status."""
        finished = self.run(command)
        finished.require(status)
        return finished.seconds

    def outcomes(self, command: Sequence[str], status: int = 0) -> list[tuple[str, str, str]]:
        """Return each test's class, name and JUnit tags, of which a pass has none."""
        with tempfile.TemporaryDirectory() as folder:
            junit = Path(folder, "junit.xml")
            self.seconds([*command, f"--junitxml={junit}"], status)
            cases = list(ET.parse(junit).iter("testcase"))
        return sorted(
            (case.attrib["classname"], case.attrib["name"], " ".join(part.tag for part in case))
            for case in cases
        )

    def recorded(self, command: Sequence[str], flag: str = "--json") -> tuple[float, dict]:
        """Return the seconds and the JSON record of a run whose tests or cases may fail."""
        with tempfile.TemporaryDirectory() as folder:
            record = Path(folder, "record.json")
            finished = self.run([*command, f"{flag}={record}"])
            if finished.status not in (0, 1) or not record.exists():
                finished.end_the_benchmark()
            return finished.seconds, json.loads(record.read_text())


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


def warm_status(suite: Suite) -> str:
    """Ask the suite's warm server how it is. It answers only once it has done its imports."""
    command = [sys.executable, "-m", "torchrig", "warm", "status"]
    return subprocess.run(command, env=suite.env, capture_output=True, text=True).stdout


def warm_up(suite: Suite, command: Sequence[str]) -> None:
    """Run a `--warm` command until its server holds all that it is going to."""
    for _ in range(3):
        suite.seconds(command)
        warm_status(suite)


def warm_seconds(suite: Suite, command: Sequence[str]) -> float:
    """Time a `--warm` command. A run that had to start cold counts too, and its reason is shown."""
    finished = suite.run(command)
    finished.require(status=0)
    for line in finished.output.splitlines():
        if "this run is cold" in line:
            print(line, flush=True)
    return finished.seconds


def in_turn(rounds: int, *measures: Callable[[], float]) -> list[list[float]]:
    """Take each measure once a round, in an order that alternates."""
    times: list[list[float]] = [[] for _ in measures]
    for number in range(rounds):
        for position in sorted(range(len(measures)), reverse=number % 2 == 1):
            times[position].append(measures[position]())
    return times


def samples(rounds: int, measures: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Take the measures in turn, and return every round's value under the measure's name."""
    return dict(zip(measures, in_turn(rounds, *measures.values()), strict=True))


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


def machine() -> dict[str, str | int | None]:
    """Describe this machine in terms that do not identify it."""
    return {
        "system": platform.system(),
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
    }


def versions(*packages: str) -> dict[str, str]:
    """Return the versions of Python, of what every benchmark uses, and of these packages."""
    installed = {name: version(name) for name in ("torch", "pytest", *packages)}
    # An editable install's metadata keeps the version that it was installed with.
    return {"torchrig": torchrig.__version__, "Python": platform.python_version(), **installed}


def describe_machine() -> None:
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"torch {version('torch')}, pytest {version('pytest')}"
    )


def report(label: str, ours: float, peer: float, unit: str = "s") -> float:
    print(f"{label:46} {ours:8.3g} {unit} / {peer:8.3g} {unit} = {ours / peer:.3g}", flush=True)
    return ours / peer
