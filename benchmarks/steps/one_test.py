"""The time to the result of one test, cold and warm, beside pytest and pytest-hot-reloading."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import suites
from harness import (
    CACHE,
    PYTEST,
    TORCHRIG,
    WARM,
    Suite,
    own_warm_servers,
    samples,
    warm_seconds,
    warm_up,
)

SOURCES = {
    "with torch": "import torch\n\ndef test_it():\n    assert torch.ones(3).sum() == 3\n",
    "without torch": "def test_it(): pass\n",
}
HOT_RELOADING = (
    *("pytest-hot-reloading==0.1.0a19", "cachetools==5.5.2", "jurigged==0.5.8", "codefind==0.1.7"),
    *("ovld==0.3.9", "watchdog==7.1.1", "blessed==1.53.0", "jinxed==2.1.1", "wcwidth==0.9.7"),
)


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


def _times(made: Suite, rounds: int) -> dict[str, list[float]]:
    with own_warm_servers(made) as suite, _under_hot_reloading(suite) as hot:
        suite.seconds(TORCHRIG)
        suite.seconds(PYTEST)
        warm_up(suite, WARM)
        measures = {
            "torchrig": partial(suite.seconds, TORCHRIG),
            "warm": partial(warm_seconds, suite, WARM),
            "pytest": partial(suite.seconds, PYTEST),
            "hot reloading": partial(hot.seconds, PYTEST),
        }
        return samples(rounds, measures)


def measure(rounds: int = 9) -> dict:
    seconds = {}
    for name, source in SOURCES.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds[name] = _times(Suite.made(Path(folder), source), rounds)
    return {"fetched": [HOT_RELOADING[0]], "rounds": rounds, "seconds": seconds}
