"""Longer checks of `--changed` than the published figures have.

python benchmarks/changed.py [misses] [warm_misses] [small_tests] [elsewhere] [scale] [--rounds N]

`misses` is the benchmark of steps/changed.py with 100 edits, and `warm_misses` adds `--warm`. Each
takes about 25 minutes, and fails if torchrig misses a failure.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import steps.changed
from harness import TORCHRIG, Suite, alternating, report, run_parts

MORE_EDITS = {"einops": 45, "pytorch_optimizer": 35, "torchkbnufft": 20}
MANY = """
import pytest, mylib

@pytest.mark.parametrize("n", range(100))
def test_it(n):
    mylib.work()
"""


def misses(rounds: int, flags: Sequence[str] = ()) -> None:
    missed = 0
    for name, count in MORE_EDITS.items():
        for edit in steps.changed.measure(name, rounds, count, flags)["edits"]:
            print(name, edit, flush=True)
            missed += edit["torchrig"]["missed"]
    if missed:
        sys.exit(f"torchrig missed {missed} failures.")


def warm_misses(rounds: int) -> None:
    misses(rounds, ["--warm"])


def small_tests(rounds: int) -> None:
    """What recording adds to each of 16,000 tests that do next to nothing."""
    with tempfile.TemporaryDirectory() as folder:
        suite = _many_tests(Path(folder), files=160)
        plain = [*TORCHRIG, "-j2"]

        def afresh() -> float:
            Path(folder, "store.json").unlink(missing_ok=True)
            return suite.seconds([*plain, "--changed", "--store=store.json"])

        suite.seconds(plain)
        times = alternating(rounds, afresh, partial(suite.seconds, plain))
    report("recording / not, each of 16,000 small tests", *(each / 16 for each in times), "ms")


def elsewhere(rounds: int) -> None:
    """The manual's recipe for CI: main saves a store, and another job in another folder uses it."""
    command = [*TORCHRIG, "--changed", "--store=store.json", "--json=../record.json"]
    for name in os.environ.get("SUITES", "gpytorch ignite accelerate transformers").split():
        with tempfile.TemporaryDirectory() as base:
            jobs = [_as_a_job(name, Path(base), number) for number in (4101, 4102)]
            first = jobs[0].seconds(command)
            shutil.copy(Path(jobs[0].cwd, "store.json"), jobs[1].cwd)
            for folder in (Path(jobs[0].cwd).parent, Path(base, "cache")):
                shutil.rmtree(folder, ignore_errors=True)
            second = jobs[1].seconds(command)
            record = json.loads(Path(jobs[1].cwd, "../record.json").read_text())
        left_out = len(record.get("unchanged", ()))
        report(f"{name}: left out / all", left_out, left_out + len(record["tests"]), "tests")
        report(f"{name}: second job / first", second, first)
        print(*record["notes"], sep="\n")


def _as_a_job(name: str, base: Path, number: int) -> Suite:
    folder = base / f"job-{number}"
    suite = Suite.real(name).copied_to(folder / name)
    for cached in list(folder.rglob("__pycache__")):
        shutil.rmtree(cached)
    variables = {
        "CI": "true",
        "XDG_CACHE_HOME": str(base / "cache"),
        "GITHUB_WORKSPACE": suite.cwd,
        **dict.fromkeys(["GITHUB_RUN_ID", "CI_JOB_ID", "BUILD_NUMBER", "MY_JOB_ID"], str(number)),
        "DEPLOY_TOKEN": f"secret-{number}",
    }
    return replace(suite, env=suite.env | variables)


def _many_tests(folder: Path, files: int) -> Suite:
    """Make files of 100 tests."""
    suite = Suite.made(folder, "")
    (folder / "mylib.py").write_text("def work(): pass\n")
    for number in range(files):
        (folder / f"test_{number}.py").write_text(MANY)
    return suite


def scale(rounds: int) -> None:
    """How the store, and the time of a run with no edit, grow with the number of tests."""
    figures = []
    for files in (1, 100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            suite = _many_tests(Path(folder), files)
            command = [*TORCHRIG, "-j2", "--changed", "--store=store.json"]
            suite.seconds(command)
            (seconds,) = alternating(rounds, partial(suite.seconds, command))
            figures.append((seconds, Path(folder, "store.json").stat().st_size / 1e6))
    least, small, large = figures
    report("a run with no edit, 100,000 / 10,000 tests", large[0], small[0])
    report("less that of 100 tests", large[0] - least[0], small[0] - least[0])
    report("the store", large[1], small[1], "MB")


if __name__ == "__main__":
    run_parts(str(__doc__), misses, warm_misses, small_tests, elsewhere, scale)
