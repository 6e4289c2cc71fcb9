"""A no-op `Worker.call`, with a timeout set, beside an execnet round trip.

python benchmarks/worker.py
"""

import statistics
import timeit

import execnet
from harness import describe_machine, report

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
        sides = (lambda: worker.call(int), round_trip)
        rounds = [[timeit.timeit(side, number=CALLS) for side in sides] for _ in range(15)]
    gateway.exit()
    ours, peer = (statistics.median(times) / CALLS * 1e6 for times in zip(*rounds, strict=True))
    report("Worker.call / execnet", ours, peer, unit="us")


if __name__ == "__main__":
    main()
