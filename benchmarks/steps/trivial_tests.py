"""Very many tests that do nothing, where all the time is the runner's own."""

import tempfile
from functools import partial
from pathlib import Path

from harness import PYTEST, TORCHRIG, Suite, samples

TESTS_IN_A_FILE = 100
SOURCE = f"""
import pytest

@pytest.mark.parametrize("n", range({TESTS_IN_A_FILE}))
def test_it(n): pass
"""
COMMANDS = {"torchrig": [*TORCHRIG, "-j2"], "xdist": [*PYTEST, "-n2"], "pytest": PYTEST}


def measure(rounds: int = 3, files: int = 100) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite.made(Path(folder), SOURCE)
        for number in range(1, files):
            Path(folder, f"test_{number}.py").write_text(SOURCE)
        suite.seconds(COMMANDS["torchrig"])  # This records timings, and caches bytecode.
        measures = {tool: partial(suite.seconds, command) for tool, command in COMMANDS.items()}
        seconds = samples(rounds, measures)
    return {"rounds": rounds, "tests": files * TESTS_IN_A_FILE, "seconds": seconds}
