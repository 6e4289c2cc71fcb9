"""`torchrig bench`: its memory, its accuracy, and operator_benchmark's own files.

python benchmarks/sweeps.py [memory] [listing] [accuracy]
python benchmarks/sweeps.py [upstream-time] [upstream-files] --upstream FOLDER

FOLDER is benchmarks/operator_benchmark in PyTorch's source. Memory is the sum of proportional set
sizes over the process tree. Accuracy is the median of five runs, and the rest are one run.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import psutil
from harness import Suite, describe_machine, medians, report

BENCH = [sys.executable, "-m", "torchrig", "bench"]
LARGE_CASES = """
import torch, torchrig

@torchrig.benchmark(torchrig.grid(n=range({count})))
def large(n):
    x = torch.ones(25_000_000)
    return x[:1000].sum
"""
GRID = """
import torchrig

@torchrig.benchmark(torchrig.grid(a=range(1000), b=range({rows})))
def case(a, b):
    return int
"""
KNOWN = """
import time, torchrig

def spin():
    end = time.perf_counter() + 200e-6
    while time.perf_counter() < end:
        pass

@torchrig.benchmark
def spinning():
    return spin

@torchrig.benchmark
def empty():
    return lambda: None
"""


def watched(folder: Path, source: str, *flags: str) -> tuple[float, float, float]:
    """Return the process tree's peak megabytes, and the seconds to its first line and its end."""
    (folder / "bench_made.py").write_text(source)
    peak, first_line, started = 0, None, time.perf_counter()
    with (folder / "output").open("wb") as output:
        process = psutil.Popen([*BENCH, ".", *flags], cwd=folder, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            if first_line is None and os.fstat(output.fileno()).st_size:
                first_line = time.perf_counter() - started
            time.sleep(0.01)
    if process.returncode:
        sys.exit(f"torchrig bench exited with {process.returncode}")
    total = time.perf_counter() - started
    return peak / 1e6, first_line or total, total


def memory(folder: Path, upstream: Path) -> None:
    many, two = (watched(folder, LARGE_CASES.format(count=n), "--budget=0")[0] for n in (200, 2))
    report("peak of 200 cases of 100 MB / of 2", many, two, unit="MB")


def listing(folder: Path, upstream: Path) -> None:
    large, small = (watched(folder, GRID.format(rows=rows), "--list") for rows in (1000, 10))
    report("--list: peak for 1,000,000 cases / for 10,000", large[0], small[0], unit="MB")
    report("--list of 1,000,000: first line / last line", large[1], large[2])


def accuracy(folder: Path, upstream: Path) -> None:
    (folder / "bench_made.py").write_text(KNOWN)
    rounds = []
    for _ in range(5):
        subprocess.run(
            [*BENCH, ".", "--json=run.json"], cwd=folder, check=True, capture_output=True
        )
        results = json.loads((folder / "run.json").read_text())["results"]
        peer = statistics.median(timeit.repeat(lambda: None, number=50_000, repeat=25)) / 50_000
        rounds.append([*(each["median_s"] for each in results), peer])
    spinning, empty, peer = map(statistics.median, zip(*rounds, strict=True))
    report("a 200 us spin / 200 us", spinning * 1e6, 200, unit="us")
    report("an empty callable / timeit", empty * 1e9, peer * 1e9, unit="ns")


def upstream_time(folder: Path, upstream: Path) -> None:
    suite = Suite(str(upstream), dict(os.environ), [])
    ours, peer = [*BENCH, "pt/add_test.py"], [sys.executable, "-m", "pt.add_test"]
    report("add_test.py, short / upstream", *medians(1, (suite, ours, 0), (suite, peer, 0)))


def upstream_files(folder: Path, upstream: Path) -> None:

    def names_from(*command: str) -> list[str] | None:
        done = subprocess.run(command, cwd=upstream, capture_output=True, text=True)
        names = re.findall(r"^# Name: (.*)", done.stdout, re.MULTILINE)
        # Status 5: the file has no short cases, for which upstream prints nothing.
        return (
            [re.sub("0x[0-9a-f]+", "", each) for each in names]
            if done.returncode in (0, 5)
            else None
        )

    files, working, matching, cases = sorted(upstream.glob("pt/*_test.py")), 0, 0, 0
    for file in files:
        once = ["--iterations=1", "--warmup-iterations=1"]
        theirs = names_from(sys.executable, "-m", f"pt.{file.stem}", *once)
        if theirs is None:
            print(f"{file.name}: fails under its own runner", flush=True)
            continue
        ours = names_from(*BENCH, str(file), "--check", "--format=operator-benchmark")
        working, matching, cases = working + 1, matching + (ours == theirs), cases + len(theirs)
        if ours != theirs:
            print(f"{file.name}: {'FAILS --check' if ours is None else 'OTHER NAMES'}", flush=True)
    print(f"{working} of {len(files)} files work upstream, with {cases} short cases")
    print(f"{matching} of those pass --check with the same case names")


if __name__ == "__main__":
    parts = (memory, listing, accuracy, upstream_time, upstream_files)
    by_name = {part.__name__.replace("_", "-"): part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(by_name))
    parser.add_argument("--upstream", type=Path, default=Path())
    options = parser.parse_args()
    describe_machine()
    for chosen in options.parts or list(by_name)[:3]:
        with tempfile.TemporaryDirectory() as scratch:
            by_name[chosen](Path(scratch), options.upstream.resolve())
