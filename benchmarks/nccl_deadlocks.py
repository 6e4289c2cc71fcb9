"""Seeded programs of NCCL's calls: no healthy one may be called a deadlock, nor a broken one pass.

tests/cuda/standin/run .venv-cuda/bin/python benchmarks/nccl_deadlocks.py [--healthy N] [--broken N]

A program has collectives, sends and batches for three ranks, and runs on the stand-in's mock of
NCCL. A healthy one has a long delay. A broken one has one call removed or changed, and must end as
a proved deadlock, or as a timeout that names the ranks.
"""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import nccl_programs
from projects import Project

IN_A_RUN = 5
RIGHT = {False: {"passed"}, True: {"a deadlock", "a timeout that names the ranks"}}


def one_run(first, *, is_broken):
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as temporary:
        project = Project(Path(base), temporary)
        project.env["STANDIN_LEDGER"] = f"{base}/ledger"
        return nccl_programs.fates(project, range(first, first + IN_A_RUN), is_broken=is_broken)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=200)
    parser.add_argument("--broken", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=3)
    options = parser.parse_args()
    is_right = True
    for is_broken, count in ((False, options.healthy), (True, options.broken)):
        firsts = range(options.seed, options.seed + count, IN_A_RUN)
        with ThreadPoolExecutor(options.jobs) as pool:
            fates = sum(pool.map(partial(one_run, is_broken=is_broken), firsts), Counter())
        print(f"{'broken' if is_broken else 'healthy'}: {dict(fates)}", flush=True)
        is_right &= fates.keys() <= RIGHT[is_broken]
    sys.exit(not is_right)
