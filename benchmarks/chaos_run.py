"""A long chaos run. The test suite has a short one.

python benchmarks/chaos_run.py [--faults N] [--seed N]

Workers, fork servers and supervisors are killed or stopped, at times in mid-message, or starved of
processor time, memory or descriptors. Each test must be reported once, and none may pass that did
not live to its end. No more healthy tests may fail than there were faults, and no process,
descriptor or temporary file may be left.

Faults begin with the first result, and at most three come between two results. Supervisors are
struck only in the runs whose tests start no daemons.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import chaos
from projects import Project

A_THREAD = "threading.Thread(target=hang, daemon=True).start()"
SETTINGS = {
    "warm workers": {},
    "a process per test": {"flags": ["--rig-isolate=test"]},
    "retries": {"flags": ["--rig-retries=1", "--rig-isolate=file"]},
    "torch and leak checks": {"flags": ["--rig-leaks", "--rig-timeout=5"], "torch": True},
    "a fork after importing torch": {"imports": A_THREAD},
    "spawned workers": {"flags": ["--rig-start=spawn"]},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    made, failed = Counter(), 0
    for seed in itertools.count(options.seed):
        name, setting = list(SETTINGS.items())[seed // 2 % len(SETTINGS)]
        with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as temporary:
            faults, problems, output = chaos.run(
                Project(Path(base), temporary), seed, faults=50, **setting
            )
        made += faults
        failed += bool(problems)
        print(f"seed {seed}, {name}: {faults.total()} faults; {problems or 'sound'}", flush=True)
        print(output[-3000:] if problems else "", end="")
        if made.total() >= options.faults:
            break
    print(f"{made.total()} faults: {dict(made.most_common())}; {failed} unsound runs")
    sys.exit(bool(failed))
