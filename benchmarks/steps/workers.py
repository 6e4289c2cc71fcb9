"""A no-op `Worker.call` beside an execnet round trip, and `isolated` beside a fresh interpreter.

The first needs a free core for each of its two processes.
"""

import subprocess
import sys
import timeit
from functools import partial

import execnet
from harness import samples

import torchrig

CALLS = 2_000


def _calls(rounds: int) -> dict[str, list[float]]:
    gateway = execnet.makegateway()
    channel = gateway.remote_exec("for item in channel: channel.send(item)")

    def round_trip() -> None:
        channel.send(None)
        channel.receive()

    with torchrig.Worker(timeout=30) as worker:
        measures = {
            "torchrig": lambda: timeit.timeit(lambda: worker.call(int), number=CALLS) / CALLS,
            "peer": lambda: timeit.timeit(round_trip, number=CALLS) / CALLS,
        }
        seconds = samples(rounds, measures)
    gateway.exit()
    return seconds


def _starts(rounds: int) -> dict[str, list[float]]:
    isolated = torchrig.isolated(preload=["torch"])(lambda: None)
    command = [sys.executable, "-c", "import torch, os; os._exit(0)"]
    for _ in range(2):  # The first start is cold, and the second makes the fork server.
        isolated()
    measures = {
        "torchrig": partial(timeit.timeit, isolated, number=1),
        "peer": partial(timeit.timeit, partial(subprocess.run, command, check=True), number=1),
    }
    return samples(rounds, measures)


def measure(rounds: int = 11) -> dict:
    return {"rounds": rounds, "call": _calls(rounds), "isolated": _starts(rounds)}
