"""`torchrig test --warm` beside cold runs, and beside pytest-hot-reloading.

python benchmarks/warm.py [single] [whole] [alike] [lasting] [--rounds N]

`python benchmarks/changed.py warm_misses` has the edits with `--changed`.
"""

import json
import re
import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial

import psutil
import suites
from harness import (
    CACHE,
    MORE_SUITES,
    PYTEST,
    TORCHRIG,
    Suite,
    alternating,
    own_warm_servers,
    report,
    run_parts,
)

WARM = [*TORCHRIG, "--warm"]
ONE_TEST = "import torch\n\ndef test_it():\n    assert torch.ones(3).sum() == 3\n"
RUNS = 500


def _status(suite: Suite) -> str:
    """The server answers this only once it has done its imports."""
    command = [sys.executable, "-m", "torchrig", "warm", "status"]
    return subprocess.run(command, env=suite.env, capture_output=True, text=True).stdout


def _warm_up(suite: Suite, command: list[str]) -> None:
    for _ in range(3):
        suite.seconds(command)
        _status(suite)


def single(rounds: int) -> None:
    with own_warm_servers(Suite.made(CACHE / "one-warm", ONE_TEST)) as suite:
        _warm_up(suite, WARM)
        plugin = suites.install("pytest-hot-reloading==0.1.0a19", sys.executable, CACHE)
        hot = replace(suite, env=suite.env | {"PYTHONPATH": str(plugin)})
        options = {"cwd": hot.cwd, "env": hot.env, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-u", *PYTEST[1:], "--daemon"], **options) as daemon:
            try:
                daemon.stdout.readline()
                hot.seconds(PYTEST)
                ours, theirs, cold = alternating(
                    5 * rounds,
                    partial(suite.seconds, WARM),
                    partial(hot.seconds, PYTEST),
                    partial(suite.seconds, PYTEST),
                )
            finally:
                daemon.terminate()
    report("one torch test, --warm / pytest", ours, cold)
    report("  pytest-hot-reloading / pytest", theirs, cold)


def whole(rounds: int) -> None:
    ratios = []
    for name in suites.load():
        with own_warm_servers(Suite.real(name)) as suite:
            _warm_up(suite, [*WARM, "-j2"])
            commands = [*WARM, "-j2"], [*PYTEST, "-n2"]
            times = alternating(rounds, *(partial(suite.seconds, each) for each in commands))
        ratios.append(report(f"--warm -j2 / -n2, {name}", *times))
    print(f"geometric mean {statistics.geometric_mean(ratios):.3g}")


def _outcomes_and_warnings(suite: Suite, command: list[str]) -> tuple[list, set[str], bool]:
    """With one worker, since the order of the tests decides which of them warns."""
    record = CACHE / "alike.json"
    words = [*command, "-j1", "--seed=999000001", f"--json={record}", *suite.args]
    done = subprocess.run(words, cwd=suite.cwd, env=suite.env, capture_output=True, text=True)
    tests = json.loads(record.read_text())["tests"]
    lines = re.findall(r"^\s*\S+:\d+: \w*Warning: .*", done.stdout + done.stderr, re.MULTILINE)
    warnings = {re.sub(r"0x\w+", "", line.strip()) for line in lines}
    outcomes = sorted((test["id"], test["outcome"]) for test in tests)
    return outcomes, warnings, "this run is cold" in done.stderr


def alike(rounds: int) -> None:
    more = [name for name, suite in suites.load(MORE_SUITES).items() if "plain" in suite]
    for name in [*suites.load(), *more]:
        with own_warm_servers(Suite.real(name)) as suite:
            cold = _outcomes_and_warnings(suite, TORCHRIG)
            for _ in range(4):
                warm = _outcomes_and_warnings(suite, WARM)
                if not warm[2]:
                    break
        differences = sorted(set(cold[0]) ^ set(warm[0])), sorted(cold[1] ^ warm[1])
        verdict = f"DIFFERENT: {differences}" if any(differences) else "the same"
        verdict += "; it never ran warm" if warm[2] else ""
        print(f"{name}: {len(cold[0])} outcomes and {len(cold[1])} warnings, {verdict}", flush=True)


def lasting(rounds: int) -> None:
    with own_warm_servers(Suite.made(CACHE / "one-warm", ONE_TEST)) as suite:

        def held() -> tuple[int, int, int]:
            server = psutil.Process(int(re.search(r"pid (\d+)", _status(suite))[1]))
            return server.pid, server.memory_info().rss, server.num_fds()

        _warm_up(suite, WARM)
        before = held()
        for _ in range(RUNS):
            suite.seconds(WARM)
        print(f"the server's id, bytes and descriptors: {before}, and after {RUNS} runs {held()}")


if __name__ == "__main__":
    run_parts(str(__doc__), single, whole, alike, lasting)
