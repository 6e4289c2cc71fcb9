"""Many generated suites under plain pytest and under torchrig. The test suite runs a few dozen.

python benchmarks/against_pytest.py [--changes | --edits] [--suites N] [--seed N] [--jobs N]

A suite's fixtures, hooks, threads and tests may raise, exit, crash or stop the session. torchrig
runs it with some start method, and some of --leaks, --retries, --isolate and --shard. A healthy
suite must get pytest's ids and outcomes. One that pytest fails must fail, and so must each
failure's printed command. The generator has no hook that needs all the tests' variables at once.

With --changes, each is a project with two commits, and --against is set beside plain pytest in two
separate clones. A new failure must exit with 1, and only old ones with 0. No proof is expected of a
project that reads a changed file by a fixed path, or that lacks --build.

With --edits, each is a project with registries, caches and the like that gets ten edits. After
each, --changed must miss no failure of plain pytest's.
"""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import differential
import edit_series
import two_commits
from projects import Project


def one(seed):
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as temporary:
        suite, status, wrong = differential.compare(Project(Path(base), temporary), seed)
    if wrong:
        print(f"seed {seed}: {wrong}", flush=True)
    kind = "red under pytest" if status else "green despite a fault" if suite.faults else "healthy"
    return Counter([kind]), bool(wrong)


def one_change(seed):
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as temporary:
        kind, wrong = two_commits.compare(Project(Path(base), temporary), seed)
    if wrong:
        print(f"seed {seed}: {wrong}", flush=True)
    return Counter([kind]), bool(wrong)


def one_series(seed):
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as temporary:
        tally, wrong = edit_series.compare(Project(Path(base), temporary), seed, edits=10)
    for kind, evidence in wrong[:1]:
        print(f"seed {seed}: {kind}: {evidence}", flush=True)
    return tally, bool(wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changes", dest="one", action="store_const", const=one_change)
    parser.add_argument("--edits", dest="one", action="store_const", const=one_series)
    parser.add_argument("--suites", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs) as pool:
        seeds = range(options.seed, options.seed + options.suites)
        found = list(pool.map(options.one or one, seeds))
    wrong = sum(is_wrong for _, is_wrong in found)
    print(f"{dict(sum((tally for tally, _ in found), Counter()))}; torchrig was wrong in {wrong}")
    sys.exit(bool(wrong))
