"""A no-op `Worker.call` beside an execnet round trip, and `isolated` beside a fresh interpreter.

python benchmarks/worker.py
"""

import statistics
import subprocess
import sys
import timeit
from functools import partial

import execnet
from harness import alternating, describe_machine, report

import torchrig

CALLS = 2_000


def main() -> None:
    describe_machine()
    gateway = execnet.makegateway()
    channel = gateway.remote_exec("for item in channel: channel.send(item)")

    def round_trip() -> None:
        channel.send(None)
        channel.receive()

    with torchrig.Worker(timeout=30) as worker:
        calls = (lambda: worker.call(int), round_trip)
        rounds = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(15)]
    gateway.exit()
    ours, peer = (statistics.median(times) / CALLS * 1e6 for times in zip(*rounds, strict=True))
    report("Worker.call / execnet", ours, peer, unit="us")

    warm = torchrig.isolated(preload=["torch"])(lambda: None)
    cold = partial(
        subprocess.run, [sys.executable, "-c", "import torch, os; os._exit(0)"], check=True
    )
    for _ in range(2):  # The first start is cold, and the second makes the fork server.
        warm()
    times = alternating(9, *(partial(timeit.timeit, call, number=1) for call in (warm, cold)))
    report("isolated, with torch / a fresh interpreter", *times)


if __name__ == "__main__":
    main()
