"""The time that one more crash inside torch adds to a run, beside xdist.

It is the difference between a file in which every second test crashes and the same file with no
crash, over the number of crashes. There is one worker, so that none of the cost is hidden. It
includes a share of the one fresh interpreter that shows that forking is not the crashes' cause.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import PYTEST, TINY_TESTS, TORCHRIG, Suite, samples


def _cost_of_a_crash(folder: Path, command: list[str], crashes: int) -> Callable[[], float]:
    faulty = Suite.made(folder / "faulty", TINY_TESTS.format(tests=2 * crashes, crashes=crashes))
    healthy = Suite.made(folder / "healthy", TINY_TESTS.format(tests=2 * crashes, crashes=0))
    healthy.seconds(command)
    passed = [name for _, name, tags in faulty.outcomes(command, status=1) if not tags]
    if len(passed) != crashes:
        sys.exit(f"{command} passed {len(passed)} tests, and {crashes} are healthy")
    return lambda: (faulty.seconds(command, status=1) - healthy.seconds(command)) / crashes


def measure(rounds: int = 3, ours: int = 100, peers: int = 8) -> dict:
    xdist = [*PYTEST, "-n1", "--max-worker-restart=99"]
    with tempfile.TemporaryDirectory() as folder:
        measures = {
            "torchrig": _cost_of_a_crash(Path(folder, "ours"), [*TORCHRIG, "-j1"], ours),
            "xdist": _cost_of_a_crash(Path(folder, "peers"), xdist, peers),
        }
        seconds = samples(rounds, measures)
    return {"rounds": rounds, "crashes": {"torchrig": ours, "xdist": peers}, "seconds": seconds}
