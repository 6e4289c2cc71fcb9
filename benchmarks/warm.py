"""`torchrig test --warm` beside cold runs, and beside pytest-hot-reloading.

python benchmarks/warm.py [single] [whole] [alike] [lasting] [--rounds N]

`python benchmarks/changed.py warm_misses` has the edits with `--changed`.
"""

import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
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
HOT_RELOADING = (
    *("pytest-hot-reloading==0.1.0a19", "cachetools==5.5.2", "jurigged==0.5.8", "codefind==0.1.7"),
    *("ovld==0.3.9", "watchdog==7.1.1", "blessed==1.53.0", "jinxed==2.1.1", "wcwidth==0.9.7"),
)


def _status(suite: Suite) -> str:
    """The server answers this only once it has done its imports."""
    command = [sys.executable, "-m", "torchrig", "warm", "status"]
    return subprocess.run(command, env=suite.env, capture_output=True, text=True).stdout


def _warm_up(suite: Suite, command: list[str]) -> None:
    for _ in range(3):
        suite.seconds(command)
        _status(suite)


@contextlib.contextmanager
def _under_hot_reloading(suite: Suite) -> Iterator[Suite]:
    """Start that plugin's daemon, on a free port: it would kill one that had the usual port."""
    folders = [str(suites.install(each, sys.executable, CACHE)) for each in HOT_RELOADING]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {
        "PYTHONPATH": os.pathsep.join(folders),
        "PYTEST_PLUGINS": "pytest_hot_reloading.plugin",
        "PYTEST_DAEMON_PORT": str(port),
    }
    hot = replace(suite, env=suite.env | variables)
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([*PYTEST, "--daemon"], cwd=hot.cwd, env=hot.env, **silent) as daemon:
        try:
            while not daemon.net_connections():
                if daemon.poll() is not None:
                    sys.exit("pytest-hot-reloading's daemon did not start")
                time.sleep(0.1)
            hot.seconds(PYTEST)
            yield hot
        finally:
            daemon.terminate()


def single(rounds: int) -> None:
    made = Suite.made(CACHE / "one-warm", ONE_TEST)
    with own_warm_servers(made) as suite, _under_hot_reloading(suite) as hot:
        _warm_up(suite, WARM)
        ours, theirs, cold = alternating(
            5 * rounds,
            partial(suite.seconds, WARM),
            partial(hot.seconds, PYTEST),
            partial(suite.seconds, PYTEST),
        )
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
