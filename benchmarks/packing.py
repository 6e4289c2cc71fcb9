"""200 tests of mixed sizes on one device. They hold memory and wait, so this measures scheduling.

tests/cuda/standin/run .venv-cuda/bin/python benchmarks/packing.py [--rounds N]

torchrig's first run learns the tests' sizes, and its later ones pack them. The peers are plain
pytest, and xdist with eight workers that know nothing of the device's memory.
"""

import os
import subprocess
import tempfile
import time
import xml.etree.ElementTree as ET
from collections import Counter
from functools import partial
from pathlib import Path

from harness import PYTEST, TORCHRIG, Suite, alternating, report, run_parts

TESTS = """
import random, time, pytest, torch

draw = random.Random(0)
# Shares of the device: most tests are small, one in five is middling and one in twenty is large.
RANGES = [(0.002, 0.03)] * 15 + [(0.05, 0.15)] * 4 + [(0.3, 0.6)]
SHARES = [draw.uniform(*RANGES[n % 20]) for n in draw.sample(range(200), 200)]

@pytest.mark.parametrize("n", range(200))
def test_it(n):
    with open("ran", "a") as file:
        file.write(f"{n}\\n")
    size = SHARES[n] * torch.cuda.get_device_properties(0).total_memory
    x = torch.empty(int(size), dtype=torch.int8, device="cuda")
    time.sleep(0.25)
"""


def packing(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite.made(Path(folder), TESTS)
        suite.env["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

        def run(label: str, *command: str) -> float:
            Path(folder, "ran").write_text("")
            start, words = time.perf_counter(), [*command, "--junitxml=junit.xml"]
            subprocess.run(words, cwd=folder, env=suite.env, capture_output=True)
            seconds = time.perf_counter() - start
            cases = list(ET.parse(Path(folder, "junit.xml")).iter("testcase"))
            passed = sum(len(case) == 0 for case in cases)
            twice = sum(n > 1 for n in Counter(Path(folder, "ran").read_text().split()).values())
            print(f"  {label:24} {seconds:6.1f} s, {200 - passed} failed, {twice} ran twice")
            return seconds

        run("torchrig, first run", *TORCHRIG)
        ours, plain, xdist = alternating(
            rounds,
            partial(run, "torchrig, sizes known", *TORCHRIG),
            partial(run, "pytest", *PYTEST),
            partial(run, "pytest -n 8", *PYTEST, "-n8"),
        )
    report("torchrig with sizes known / pytest", ours, plain)
    report("pytest -n 8 / pytest", xdist, plain)


if __name__ == "__main__":
    run_parts(str(__doc__), packing)
