"""What `--leaks` and `--sanitize` add to real suites, and how many outcomes they change.

The repeats that confirm a leak are in the time. pytorch_optimizer has a real one: LOMO registers a
tensor hook whose closure holds the optimizer, and so the tensor.
"""

import sys
from collections.abc import Sequence
from functools import partial

import suites
from harness import TORCHRIG, Suite, samples

COMMAND = [*TORCHRIG, "-j2", "--seed=0"]
FLAGS = {"plain": [], "leaks": ["--leaks"], "sanitize": ["--sanitize"]}


def _outcomes(record: dict) -> dict[str, str]:
    if not record["complete"] or record.get("faults"):
        sys.exit(f"{record['arguments']} did not end well: {record.get('faults')}")
    return {test["id"]: test["outcome"] for test in record["tests"]}


def _one_suite(name: str, rounds: int) -> dict:
    suite = Suite.real(name)
    _, first = suite.recorded(COMMAND)  # This also records timings, and caches bytecode.
    expected = _outcomes(first)
    changed = {check: set() for check in FLAGS}

    def timed(check: str) -> float:
        seconds, record = suite.recorded([*COMMAND, *FLAGS[check]])
        found = _outcomes(record)
        changed[check] |= {test for test in expected if found[test] != expected[test]}
        return seconds

    seconds = samples(rounds, {check: partial(timed, check) for check in FLAGS})
    return {"seconds": seconds, "changed": {check: sorted(changed[check]) for check in FLAGS}}


def measure(rounds: int = 3, names: Sequence[str] = tuple(suites.load())) -> dict:
    return {
        "fetched": [suites.load()[name]["requirement"] for name in names],
        "rounds": rounds,
        "suites": {name: _one_suite(name, rounds) for name in names},
    }
