"""Shards, coverage, the watch and very many tests, beside pytest-split, xdist and plain pytest.

python benchmarks/large_suites.py [shards] [coverage] [watch] [many] [--rounds N]

`shards` gives the longest of four shards over the best possible. `coverage` also compares the lines
and branches with plain pytest's. `many` shows how the time and the controller's memory grow from
10,000 tests to 100,000, in one first run of each with no timings or bytecode.
"""

import contextlib
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import suites
from harness import CACHE, PYTEST, TORCHRIG, Suite, medians, report, run_parts

SHARDS = 4
ONE_TEST = "import torch\n\ndef test_it():\n    assert torch.ones({0}).sum() == {0}\n"
MANY = "import pytest\n\n@pytest.mark.parametrize('n', range(100))\ndef test_it(n): pass\n"


def listed(suite, command):
    done = subprocess.run(
        [*command, "--collect-only", *suite.args],
        cwd=suite.cwd,
        env=suite.env,
        capture_output=True,
        text=True,
    )
    return [line for line in done.stdout.splitlines() if "::" in line and line[0] != " "]


def shards(rounds):
    """Every tool gets the same durations, in pytest-split's format, and is judged by them."""
    file, record = CACHE / "durations.json", CACHE / "record.json"
    for name in suites.load():
        suite = Suite.real(name)
        suite.seconds([*TORCHRIG, "-j1", f"--json={record}"])
        seconds = {
            each["id"]: each["duration_s"] for each in json.loads(record.read_text())["tests"]
        }
        file.write_text(json.dumps(seconds))
        best = max(sum(seconds.values()) / SHARDS, *seconds.values())
        split = [*PYTEST, f"--splits={SHARDS}", f"--durations-path={file}", "--group={}"]
        for tool, command in {
            "torchrig": [*TORCHRIG, f"--timings={file}", f"--shard={{}}/{SHARDS}"],
            "pytest-split": split,
            "pytest-split, least_duration": [*split, "--splitting-algorithm=least_duration"],
        }.items():
            parts = [listed(suite, [word.format(n + 1) for word in command]) for n in range(SHARDS)]
            assert sorted(each for part in parts for each in part) == sorted(seconds), tool
            report(f"{name}: {tool}", max(sum(map(seconds.get, part)) for part in parts), best)


def coverage(rounds):
    for name in ("linear_operator", "pytorch_optimizer"):
        suite, flags = Suite.real(name), [f"--cov={name}", "--cov-branch"]
        sides = {
            "ours": [*TORCHRIG, "-j2", "--seed=0", *flags],
            "xdist": [*PYTEST, "-n2", *flags],
            "apart": [*TORCHRIG, "-j2", "--seed=0", "--isolate=test", *flags],
            "plain": [*PYTEST, *flags],
        }
        sides = {k: [*v, f"--cov-report=json:{CACHE / k}.json"] for k, v in sides.items()}
        ours, xdist = medians(rounds, *((suite, sides[each], 0) for each in ("ours", "xdist")))
        report(f"-j2 --cov / -n2 --cov, {name}", ours, xdist)
        report("  in bundles / a process per test", ours, suite.seconds(sides["apart"]))
        suite.seconds(sides["plain"])
        found = {}
        for side in sides:
            files = json.loads((CACHE / f"{side}.json").read_text())["files"]
            found[side] = {
                (file, str(each))
                for file, data in files.items()
                for each in data["executed_lines"] + data["executed_branches"]
            }
        differences = {side: sorted(each ^ found["plain"]) for side, each in found.items()}
        print(f"  {len(found['plain'])} lines and branches; unlike plain pytest's: {differences}")


def watch(rounds):
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite.made(Path(folder), ONE_TEST.format(1))
        options = {"cwd": folder, "env": suite.env, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*TORCHRIG, "--watch"], **options) as process:
            warm, cold = [], []
            for number in range(2, 3 + 5 * rounds):
                next(line for line in process.stdout if "waiting for a save" in line)
                cold.append(suite.seconds([*PYTEST, "-p", "no:cacheprovider"]))
                start = time.perf_counter()
                Path(folder, "test_made.py").write_text(ONE_TEST.format(number))
                next(line for line in process.stdout if "1 passed" in line)
                warm.append(time.perf_counter() - start)
            process.send_signal(signal.SIGINT)
    report("a save to its result / cold pytest", statistics.median(warm), statistics.median(cold))


def cost(command, folder):
    """Return the seconds, and the peak resident bytes of the command's own process."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(OSError, StopIteration):
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = int(next(line for line in status if "VmHWM" in line).split()[1]) * 1024
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command} exited with {process.returncode}")
    return time.perf_counter() - start, peak / 1e6


def many(rounds):
    ours = {}
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pytest.ini").write_text("[pytest]\n")
            for number in range(count // 100):
                Path(folder, f"test_{number}.py").write_text(MANY)
            ours[count], peer = (
                cost(each, folder) for each in ([*TORCHRIG, "-j2"], [*PYTEST, "-n2"])
            )
        report(f"-j2 / -n2, {count} tests", ours[count][0], peer[0])
        report("  the controllers' memory", ours[count][1], peer[1], "MB")
    report("100,000 tests / 10,000", ours[100_000][0], ours[10_000][0])
    report("  the controller's memory", ours[100_000][1], ours[10_000][1], "MB")


if __name__ == "__main__":
    run_parts(__doc__, shards, coverage, watch, many)
