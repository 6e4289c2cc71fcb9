"""Whether many distributed tests leave anything behind, and whether a real library's pass.

python benchmarks/ranks.py [many] [library]

`many` runs 500 tests of two ranks beside a busy process. In one test of ten, a rank raises, crashes
or leaves the other waiting. Each must be reported once and with the right cause, and no process,
port or file may be left. `library` compares torch-harmonics' outcomes with those under torchrun.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
import xml.etree.ElementTree as ET
from collections import Counter
from pathlib import Path

import psutil
from harness import PYTEST, TORCHRIG, Suite, report, run_parts

MIXED = """
import ctypes, os, time, pytest, torch, torch.distributed as dist

@pytest.mark.rig(ranks=2)
@pytest.mark.parametrize("n", range(500))
def test_it(n):
    x, is_odd = torch.ones(100_000), dist.get_rank() == n // 10 % 2
    if n % 50 == 7 and is_odd:  # Only slow.
        time.sleep(1)
    if n % 30 == 0 and is_odd:
        raise ValueError("planted")
    if n % 30 == 10 and is_odd:
        ctypes.string_at(0)
    if n % 30 == 20 and is_odd:
        return
    dist.all_reduce(x)
    assert x[0] == 2
"""


def _listening() -> set[object]:
    return {each.laddr for each in psutil.net_connections() if each.status == "LISTEN"}


def _has_tag(process: psutil.Process, tag: str) -> bool:
    try:
        return tag in process.environ()
    except psutil.Error:
        return False


def many(rounds: int) -> None:
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as temporary:
            suite, tag, ports = Suite.made(Path(folder), MIXED), uuid.uuid4().hex, _listening()
            suite.env.update({tag: "1", "TMPDIR": temporary})
            flags = "-j2", "--json=run.json", "--junitxml=run.xml", f"--basetemp={folder}/base"
            seconds = suite.seconds([*TORCHRIG, *flags], status=1)
            tests = json.loads(Path(folder, "run.json").read_text())["tests"]
            reported = Counter(
                c.get("name") for c in ET.parse(f"{folder}/run.xml").iter("testcase")
            )
            files = os.listdir(temporary)
    finally:
        busy.kill()
        busy.wait()
    expected, wrong = {0: "planted", 10: "SIGSEGV", 20: "deadlock"}, 0
    for n, test in enumerate(tests):
        said = [failure["message"] for failure in test.get("failures", [])]
        wrong += [expected.get(n % 30, "none") in each for each in said] != [True] * (n % 10 == 0)
    left = sum(_has_tag(each, tag) for each in psutil.process_iter())
    print(f"{dict(Counter(test['outcome'] for test in tests))} in {seconds:.0f} s; {wrong} wrong")
    print(f"{sum(count == 1 for count in reported.values())} reported once")
    print(f"left: {left} processes, {len(_listening() - ports)} ports, {len(files)} files")


def library(rounds: int) -> None:
    suite = Suite.real("torch_harmonics")  # Two tests fail: gloo has no uneven all_to_all.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", *PYTEST[1:]]
    suite.env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)
    suite.args.append("-pworld_rank")
    suite.env["GLOO_SOCKET_IFNAME"], found = "lo", []
    for command in ([*TORCHRIG, "--ranks=2"], torchrun):
        start = time.perf_counter()
        found.append((suite.outcomes(command, status=1), time.perf_counter() - start))
    (ours, our_seconds), (theirs, their_seconds) = found
    outcomes = dict(Counter(each[2] or "passed" for each in ours))
    print(f"{outcomes}; as under torchrun: {ours == theirs}")
    report("--ranks 2 / torchrun", our_seconds, their_seconds)


if __name__ == "__main__":
    run_parts(str(__doc__), many, library)
