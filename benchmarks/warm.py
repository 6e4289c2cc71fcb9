"""Whether `torchrig test --warm` behaves as a cold run does, and whether its server grows.

python benchmarks/warm.py [alike] [lasting]

`alike` compares the ids, outcomes and warnings of real suites, warm and cold. `lasting` reads the
server's resident size and descriptors before and after many runs.
"""

import json
import re
import subprocess

import psutil
import suites
from harness import (
    CACHE,
    MORE_SUITES,
    TORCHRIG,
    WARM,
    Suite,
    own_warm_servers,
    run_parts,
    warm_status,
    warm_up,
)

ONE_TEST = "import torch\n\ndef test_it():\n    assert torch.ones(3).sum() == 3\n"
RUNS = 500


def _outcomes_and_warnings(suite: Suite, command: list[str]) -> tuple[list, set[str], bool]:
    """With one worker, since the order of the tests decides which of them warns."""
    record = CACHE / "alike.json"
    words = [*command, "-j1", "--seed=999000001", f"--json={record}", *suite.args]
    done = subprocess.run(words, cwd=suite.cwd, env=suite.env, capture_output=True, text=True)
    tests = json.loads(record.read_text())["tests"]
    lines = re.findall(r"^\s*\S+:\d+: \w*Warning: .*", done.stdout + done.stderr, re.MULTILINE)
    warnings = {re.sub(r"0x\w+", "", line.strip()) for line in lines}
    outcomes = sorted((test["id"], test["outcome"]) for test in tests)
    return outcomes, warnings, "this run is cold" in done.stderr


def alike(rounds: int) -> None:
    more = [name for name, suite in suites.load(MORE_SUITES).items() if "plain" in suite]
    for name in [*suites.load(), *more]:
        with own_warm_servers(Suite.real(name)) as suite:
            cold = _outcomes_and_warnings(suite, TORCHRIG)
            for _ in range(4):
                warm = _outcomes_and_warnings(suite, WARM)
                if not warm[2]:
                    break
        differences = sorted(set(cold[0]) ^ set(warm[0])), sorted(cold[1] ^ warm[1])
        verdict = f"DIFFERENT: {differences}" if any(differences) else "the same"
        verdict += "; it never ran warm" if warm[2] else ""
        print(f"{name}: {len(cold[0])} outcomes and {len(cold[1])} warnings, {verdict}", flush=True)


def lasting(rounds: int) -> None:
    with own_warm_servers(Suite.made(CACHE / "one-warm", ONE_TEST)) as suite:

        def held() -> tuple[int, int, int]:
            server = psutil.Process(int(re.search(r"pid (\d+)", warm_status(suite))[1]))
            return server.pid, server.memory_info().rss, server.num_fds()

        warm_up(suite, WARM)
        before = held()
        for _ in range(RUNS):
            suite.seconds(WARM)
        print(f"the server's id, bytes and descriptors: {before}, and after {RUNS} runs {held()}")


if __name__ == "__main__":
    run_parts(str(__doc__), alike, lasting)
