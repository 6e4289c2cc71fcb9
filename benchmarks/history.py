"""Whether a history marks the commits that stepped, and what opening a long one costs.

python benchmarks/history.py

Three of 60 commits slow one case by 10%. Each commit is compared with the one before, beside up to
two busy processes. If asv is installed, its step detection is given the same runs' medians. All
runs are on one machine, so this says nothing of a history across unlike machines.
"""

import contextlib
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness

COMMITS = 60
STEPS = (14, 33, 47)
TORCHRIG = [sys.executable, "-m", "torchrig"]
LIBRARY = """
from time import perf_counter
import torch

x = torch.randn(128, 128)

def steady():
    return x.softmax(1)

def stepping():  # The operators stay the same, so only the time can show a step.
    start = perf_counter()
    x @ x
    end = start + (perf_counter() - start) * FACTOR
    while perf_counter() < end:
        pass
"""
CASES = """
import library, torchrig

@torchrig.benchmark(torchrig.grid(name=["steady", "stepping"]))
def case(name):
    return getattr(library, name)
"""
LOAD = """
import sys, time
share, data = float(sys.argv[1]), bytearray(int(sys.argv[2]))
while True:
    end = time.perf_counter() + 0.02 * share
    while time.perf_counter() < end:
        bytes(data)
    time.sleep(0.02 * (1 - share))
"""


@contextlib.contextmanager
def added_load(draw):
    """Run up to two processes, each busy for its own share of the time, on its own size."""
    processes = [
        subprocess.Popen([sys.executable, "-c", LOAD, str(draw.random()), str(size)])
        for size in draw.choices([1, 1 << 20, 1 << 24], k=draw.randrange(3))
    ]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def commit(folder, number):
    factor = 1.1 ** sum(number >= step for step in STEPS)
    (folder / "library.py").write_text(f"# {number}\nFACTOR = {factor}\n{LIBRARY}")
    git = ["git", "-C", folder, "-c", "user.name=benchmark", "-c", "user.email=none"]
    for words in (["init", "-q"], ["add", "*.py"], ["commit", "-qm", f"Commit {number}"]):
        subprocess.run([*git, *words], check=True)


def measure(folder, number):
    flags = "--against=HEAD~1", "--threads=1", f"--json={number}.json"
    command = [*TORCHRIG, "bench", "bench_cases.py", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return folder / f"{number}.json"


def with_asv(files):
    from asv.step_detect import detect_steps

    results = [json.loads(file.read_text())["results"] for file in files]
    for case in zip(*results, strict=True):
        weights = [1 / (each["high_s"] - each["low_s"]) for each in case]
        levels = detect_steps([each["median_s"] for each in case], weights)
        print(f"asv marks {case[0]['id']} at {[start + 1 for start, *_ in levels[1:]]}")


def marks(folder):
    (folder / "bench_cases.py").write_text(CASES)
    commit(folder, 0)
    draw = random.Random(0)
    files = []
    for number in range(1, COMMITS + 1):
        commit(folder, number)
        with added_load(draw):
            files.append(measure(folder, number))
    print(f"The planted steps are at commits {STEPS}.", flush=True)
    subprocess.run([*TORCHRIG, "show", *files], check=True)
    if importlib.util.find_spec("asv"):
        with_asv(files)
    return files


def opening(folder, real):
    """Repeat the real records under new commits, each with ten times the cases."""
    files = []
    for number in range(1000):
        record = json.loads(real[number % len(real)].read_text())
        record["commit"], parent = f"{number + 1:040x}", f"{number:040x}"
        record["comparison"]["commit"] = parent
        record["commit_facts"] |= {"parents": [parent], "time": number}
        record["results"] = [
            each | {"id": f"{each['id']}{copy}"} for each in record["results"] for copy in range(10)
        ]
        files.append(folder / f"copy-{number}.json")
        files[-1].write_text(json.dumps(record))

    def seconds(count):
        start = time.perf_counter()
        command = [*TORCHRIG, "show", *files[:count], f"--html={folder / 'page.html'}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    times = harness.alternating(3, partial(seconds, 1000), partial(seconds, 100))
    harness.report("1,000 records / 100, with the page", *times)


if __name__ == "__main__":
    harness.describe_machine()
    with tempfile.TemporaryDirectory() as name:
        opening(Path(name), marks(Path(name)))
