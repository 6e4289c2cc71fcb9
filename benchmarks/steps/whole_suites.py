"""Real libraries' suites under torchrig, cold and warm, beside xdist and plain pytest.

A suite is timed only if torchrig gives it plain pytest's ids and outcomes, both cold and warm. The
runs that check this also record timings and cache bytecode, as on a developer's machine.
"""

import sys
from collections.abc import Sequence
from functools import partial

import suites
from harness import PYTEST, TORCHRIG, WARM, Suite, own_warm_servers, samples, warm_seconds, warm_up

COMMANDS = {
    "torchrig": [*TORCHRIG, "-j2"],
    "warm": [*WARM, "-j2"],
    "xdist": [*PYTEST, "-n2"],
    "pytest": PYTEST,
}


def _one_suite(name: str, rounds: int) -> dict:
    with own_warm_servers(Suite.real(name)) as suite:
        expected = suite.outcomes(PYTEST)
        warm_up(suite, COMMANDS["warm"])
        for tool in ("torchrig", "warm"):
            found = suite.outcomes(COMMANDS[tool])
            if found != expected:
                differences = sorted(set(found) ^ set(expected))
                sys.exit(f"{name}: the outcomes of {tool} are not pytest's: {differences}")
        measures = {tool: partial(suite.seconds, command) for tool, command in COMMANDS.items()}
        measures["warm"] = partial(warm_seconds, suite, COMMANDS["warm"])
        return {"tests": len(expected), "seconds": samples(rounds, measures)}


def measure(rounds: int = 3, names: Sequence[str] = tuple(suites.load())) -> dict:
    return {
        "fetched": [suites.load()[name]["requirement"] for name in names],
        "rounds": rounds,
        "suites": {name: _one_suite(name, rounds) for name in names},
    }
