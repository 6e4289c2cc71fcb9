"""What `--changed` misses, selects and costs under seeded edits, beside pytest-testmon.

breakages.py draws the edits, in code that the suite reaches. Each is made alone, starts from what
the tools recorded of the sound code, and is run once. Plain pytest says which tests it breaks, and
a miss is one of those that a tool did not run.

einops is the kind of suite that gains least. Its tests fill a registry of backends and share a
random generator, so a test that runs brings others with it.
"""

import os
import shutil
import sys
import tempfile
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import breakages
import suites
from harness import CACHE, MORE_SUITES, PYTEST, TORCHRIG, Suite, own_warm_servers, samples

EDITS = {"einops": 18, "pytorch_optimizer": 14, "torchkbnufft": 8}
TESTMON_REQUIREMENT = "pytest-testmon==2.4.2"
COMMON_FLAGS = ["--continue-on-collection-errors", "--tb=no", "--timeout=20"]
XDIST = [*PYTEST, "-n2", *COMMON_FLAGS]
WITHOUT_CHANGED = [*TORCHRIG, "-j2", *COMMON_FLAGS]
# testmon selects nothing beside -k unless it is forced to.
TESTMON = [*XDIST, "--testmon", "--testmon-forceselect"]
# This stands for the tests when an edit breaks a conftest, so that pytest reports none.
START_UP = "start-up"


@dataclass(frozen=True)
class Run:
    seconds: float
    ran: set[str]
    failed: set[str]


@dataclass(frozen=True)
class Tool:
    suite: Suite
    command: list[str]

    def run(self, *, may_fail_to_start: bool = False) -> Run:
        junit = Path(self.suite.cwd).with_name("junit.xml")
        junit.unlink(missing_ok=True)
        finished = self.suite.run([*self.command, f"--junitxml={junit}"])
        if not junit.exists():
            if not may_fail_to_start or finished.status == 0:
                sys.exit(f"{self.command} reported no tests:\n{finished.output}")
            return Run(finished.seconds, ran={START_UP}, failed={START_UP})
        run = Run(finished.seconds, ran=set(), failed=set())
        for case in ET.parse(junit).iter("testcase"):
            test = f"{case.get('classname')}.{case.get('name')}"
            run.ran.add(test)
            if any(part.tag in ("failure", "error") for part in case):
                run.failed.add(test)
        return run

    def seconds(self) -> float:
        return self.run().seconds


def _tools(suite: Suite, state: Path, flags: Sequence[str]) -> dict[str, Tool]:
    """Return the two tools, which keep what they record in `state`."""
    plugin = suites.install(TESTMON_REQUIREMENT, sys.executable, CACHE)
    with_testmon = suite.with_variables(
        PYTHONPATH=os.pathsep.join([suite.env["PYTHONPATH"], str(plugin)]),
        TESTMON_DATAFILE=str(state / "testmon"),
    )
    ours = [*WITHOUT_CHANGED, "--changed", f"--store={state / 'store.json'}", *flags]
    return {"torchrig": Tool(suite, ours), "testmon": Tool(with_testmon, TESTMON)}


def _unedited_times(tools: dict[str, Tool], state: Path, rounds: int) -> dict[str, list[float]]:
    suite = tools["torchrig"].suite

    def first_run() -> float:
        (state / "store.json").unlink()
        return tools["torchrig"].seconds()

    measures = {
        "xdist": Tool(suite, XDIST).seconds,
        "without": Tool(suite, WITHOUT_CHANGED).seconds,
        "first run": first_run,
        "torchrig": tools["torchrig"].seconds,
        "testmon": tools["testmon"].seconds,
    }
    return samples(rounds, measures)


def _failures(real: Suite, root: Path, drawn: list[breakages.Breakage]) -> list[set[str]]:
    """Return what plain pytest fails under each edit. These are not timed, so two go at once."""

    def under(breakage: breakages.Breakage) -> set[str]:
        with tempfile.TemporaryDirectory() as folder:
            suite = real.copied_to(Path(folder, root.name))
            Path(suite.cwd, breakage.path.relative_to(root)).write_bytes(breakage.content)
            return Tool(suite, [*PYTEST, *COMMON_FLAGS]).run(may_fail_to_start=True).failed

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(under, drawn))


def _under_edit(tools: dict[str, Tool], breakage: breakages.Breakage, failed: set[str]) -> dict:
    sound = breakage.path.read_bytes()
    breakage.path.write_bytes(breakage.content)
    found = {"kind": breakage.kind, "at": f"{breakage.path.name}:{breakage.line}"}
    found["failures"] = len(failed)
    for name, tool in tools.items():
        run = tool.run(may_fail_to_start=START_UP in failed)
        found[name] = {"seconds": run.seconds, "ran": len(run.ran), "missed": len(failed - run.ran)}
    breakage.path.write_bytes(sound)
    return found


def measure(
    name: str, rounds: int = 3, edits: int | None = None, flags: Sequence[str] = ()
) -> dict:
    """Make the first so many edits to the named suite. `flags` are added to `--changed`."""
    real = Suite.real(name)
    with (
        tempfile.TemporaryDirectory() as folder,
        own_warm_servers(real.copied_to(Path(folder, name))) as suite,
    ):
        root = Path(suite.cwd)
        state = root / "state"
        state.mkdir()
        lines = Path(folder, "lines.json")
        sound = Tool(suite, [*XDIST, f"--cov={name}", f"--cov-report=json:{lines}"]).run()
        tools = _tools(suite, state, flags)
        for tool_name, tool in tools.items():
            if tool.run().ran != sound.ran:
                sys.exit(f"The first run of {tool_name} did not have all of pytest's tests.")
        seconds = _unedited_times(tools, state, rounds)
        recorded = shutil.copytree(state, Path(folder, "recorded"))
        drawn = breakages.draw(root, lines, seed=0)
        drawn = [each for each in drawn if not each.path.is_relative_to(root / name / "tests")]
        drawn = drawn[: edits or EDITS[name]]
        results = []
        for breakage, failed in zip(drawn, _failures(real, root, drawn), strict=True):
            shutil.rmtree(state)
            shutil.copytree(recorded, state)
            results.append(_under_edit(tools, breakage, failed - sound.failed))
    known = suites.load() | suites.load(MORE_SUITES)
    return {
        "fetched": [known[name]["requirement"], TESTMON_REQUIREMENT],
        "rounds": rounds,
        "tests": len(sound.ran),
        "seconds": seconds,
        "edits": results,
    }
