"""What `--changed` misses and costs, beside the full run and pytest-testmon.

python benchmarks/changed.py [PART...] [--rounds N]
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import breakages
import suites
from harness import CACHE, PYTEST, TORCHRIG, Suite, alternating, own_warm_servers, report, run_parts

Shares = tuple[float, float]
COUNTS = {"einops": 45, "pytorch_optimizer": 35, "torchkbnufft": 20}
ALIKE = ["--continue-on-collection-errors", "--tb=no", "--timeout=20"]
FULL = [*PYTEST, "-n2", *ALIKE]
OURS = [*TORCHRIG, "-j2", "--changed", "--store=state/store.json", *ALIKE]
# It selects nothing beside -k unless it is forced to.
TESTMON = [*FULL, "--testmon", "--testmon-forceselect"]
MEASURES = ("time over pytest -n2", "share of the tests")
MANY = """
import pytest, mylib

@pytest.mark.parametrize("n", range(100))
def test_it(n):
    mylib.work()
"""


def _copy(name: str, folder: str) -> Suite:
    real = Suite.real(name)
    root = shutil.copytree(real.cwd, Path(folder, name))
    env = {key: value.replace(real.cwd, str(root)) for key, value in real.env.items()}
    (root / "state").mkdir()
    return Suite(str(root), env | {"TESTMON_DATAFILE": str(root / "state/testmon")}, real.args)


def _run(suite: Suite, command: list[str]) -> tuple[float, set[str], set[str]]:
    """Return the seconds taken, the tests that ran, and those that failed."""
    (junit := Path(suite.cwd).with_name("junit.xml")).unlink(missing_ok=True)
    start = time.perf_counter()
    words = [*command, f"--junitxml={junit}", *suite.args]
    subprocess.run(words, cwd=suite.cwd, env=suite.env, capture_output=True)
    seconds = time.perf_counter() - start
    cases = {
        f"{case.get('classname')}.{case.get('name')}": {part.tag for part in case}
        for case in (ET.parse(junit).iter("testcase") if junit.exists() else ())
    }
    return (
        seconds,
        set(cases),
        {name for name, tags in cases.items() if tags & {"failure", "error"}},
    )


def _failures(name: str, root: Path, drawn: list[breakages.Breakage]) -> list[set[str]]:
    """What plain pytest fails under each edit. These runs are not timed, so two go at once."""

    def under(breakage: breakages.Breakage) -> set[str]:
        with tempfile.TemporaryDirectory() as folder:
            suite = _copy(name, folder)
            Path(suite.cwd, breakage.path.relative_to(root)).write_bytes(breakage.content)
            return _run(suite, [*PYTEST, *ALIKE])[2]

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(under, drawn))


def _break(name: str, suite: Suite, count: int, names: list[str]) -> list[list[Shares]]:
    folder, totals, ratios = Path(suite.cwd).parent, Counter[str](), []
    plugin = suites.install("pytest-testmon==2.4.2", sys.executable, CACHE)
    path = os.pathsep.join([suite.env["PYTHONPATH"], str(plugin)])
    tools = {
        "torchrig": (suite, OURS),
        "warm": (suite, [*OURS, "--warm"]),
        "testmon": (replace(suite, env=suite.env | {"PYTHONPATH": path}), TESTMON),
    }
    tools = {each: tools[each] for each in names}
    root, lines, recorded = Path(suite.cwd), Path(folder, "lines.json"), Path(folder, "recorded")
    _, every, always = _run(suite, [*FULL, f"--cov={name}", f"--cov-report=json:{lines}"])
    for tool in tools.values():
        _run(*tool)
    whole, *idle = alternating(
        3, *(lambda t=t: _run(*t)[0] for t in [(suite, FULL), *tools.values()])
    )
    for label, seconds in zip(tools, idle, strict=True):
        report(f"{name}, no edit: {label} / pytest -n2", seconds, whole)
    shutil.copytree(root / "state", recorded)
    source = root / name
    drawn = breakages.draw(root, lines, seed=0)
    drawn = [each for each in drawn if not each.path.is_relative_to(source / "tests")][:count]
    for (kind, file, line, content), failed in zip(
        drawn, _failures(name, root, drawn), strict=True
    ):
        shutil.rmtree(root / "state")
        shutil.copytree(recorded, root / "state")
        sound = file.read_bytes()
        file.write_bytes(content)
        failed, times = failed - always, []
        totals.update({kind: 1, "broke a test": bool(failed), "failures": len(failed)})
        for label, tool in tools.items():
            seconds, ran, _ = _run(*tool)
            times.append((seconds / whole, len(ran) / len(every)))
            if missed := failed - ran:
                totals.update({f"{label} missed edits": 1, f"{label} missed tests": len(missed)})
                where = f"{file.relative_to(root)}:{line}"
                print(f"  {label} missed {len(missed)} for a {kind} at {where}: {min(missed)}")
        ratios.append(times)
        print(f"  {kind} at {file.name}:{line} selected {times[0][1]:.3f}", flush=True)
        file.write_bytes(sound)
    print(f"{name}: {dict(totals)}", flush=True)
    return ratios


def misses(rounds: int, names: tuple[str, ...] = ("torchrig", "testmon")) -> None:
    """Each edit starts from what the tools recorded of the sound code, and is run once."""
    ratios: dict[str, list[list[Shares]]] = {}
    for name, count in COUNTS.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            own_warm_servers(_copy(name, folder)) as suite,
        ):
            ratios[name] = _break(name, suite, count, list(names))
    for name, pairs in (ratios | {"all": [p for each in ratios.values() for p in each]}).items():
        for tool, each in zip(names, zip(*pairs, strict=True), strict=True):
            for what, values in zip(MEASURES, zip(*each, strict=True), strict=True):
                quartiles = ", ".join(f"{value:.2f}" for value in statistics.quantiles(values))
                print(f"{name}, quartiles of {tool}'s {what}: {quartiles}")


def own_misses(rounds: int) -> None:
    misses(rounds, ("torchrig",))


def warm_misses(rounds: int) -> None:
    misses(rounds, ("warm",))


def recording(rounds: int) -> None:
    plain = [*TORCHRIG, "-j2", "--seed=0"]
    recorded = [*plain, "--changed", "--store=state/store.json"]
    for name in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            suite = _copy(name, folder)
            is_same = suite.outcomes(plain) == suite.outcomes(recorded)

            def afresh(suite: Suite = suite) -> float:
                Path(suite.cwd, "state/store.json").unlink()
                return suite.seconds(recorded)

            times = alternating(rounds, afresh, partial(suite.seconds, plain))
        report(f"recording / not, {name}, the same outcomes: {is_same}", *times)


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
    suite = _copy(name, str(folder))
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
    run_parts(
        str(__doc__), misses, own_misses, warm_misses, recording, small_tests, elsewhere, scale
    )
