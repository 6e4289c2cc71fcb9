"""Whether `torchrig replay` repeats a failure that depends on the schedule, and names its cause.

python benchmarks/replaying.py [--red-runs N]

Each failing run's record is replayed in another folder, as one from CI would be.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from harness import TORCHRIG

FILE = """
import random, time, pytest, state

@pytest.mark.parametrize("n", range(25))
def test_it(n):
    time.sleep(random.SystemRandom().random() * 0.004)
    if ({number}, n) == {culprit}:
        state.REGISTRY.append("engine")
    assert ({number}, n) != {victim} or not state.REGISTRY
"""


def write(folder: Path, seed: int) -> str:
    """Make 500 tests, one of which fails only in a worker that has run a certain other."""
    draw = Random(seed)
    culprit, victim = ((number, draw.randrange(25)) for number in draw.sample(range(20), 2))
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "state.py").write_text("REGISTRY = []\n")
    for number in range(20):
        source = FILE.format(number=number, culprit=culprit, victim=victim)
        (folder / f"test_{number}.py").write_text(source)
    return "test_{}.py::test_it[{}]".format(*culprit)


def main(wanted: int) -> None:
    red, named, seconds = 0, 0, []
    for seed in itertools.count():
        with tempfile.TemporaryDirectory() as base:
            culprit = write(there := Path(base, "ci"), seed)
            command = [*TORCHRIG, "-j2", "--json=run.json", str(there)]
            if subprocess.run(command, cwd=there, capture_output=True).returncode == 0:
                continue
            write(here := Path(base, "laptop"), seed)  # Only the record comes from CI.
            shutil.move(there / "run.json", here)
            shutil.rmtree(there)
            assert json.loads((here / "run.json").read_text())["exit_status"] == 1
            start, command = time.perf_counter(), [sys.executable, "-m", "torchrig", "replay"]
            done = subprocess.run([*command, "run.json"], cwd=here, capture_output=True, text=True)
            seconds.append(time.perf_counter() - start)
            named += done.returncode == 1 and f"but fails after {culprit}\n" in done.stdout
            if (red := red + 1) == wanted:
                break
    print(f"{red} of {seed + 1} runs were red; replay repeated the failure and named its cause")
    print(f"in {named} of them, in a median of {statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--red-runs", type=int, default=20)
    main(parser.parse_args().red_runs)
