"""What reading a trace costs beside json.load, and whether a long traced run grows.

python benchmarks/traces.py

Reading is the median of five whole commands. `--steps` should take the same peak memory however
long the run is. steps/traces.py has the cost of recording.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import torch
from steps.traces import training_step

import torchrig

READS = 5


def cost(*command):
    """Return seconds and peak bytes."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", MEASURE, *map(str, command)], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start, int(done.stdout.split()[-1]) * 1024


# From a small process, since a child's peak starts at its parent's size.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def reading(file):
    _, step = training_step(32, 16)
    steps, ours = 2, {}
    for target in (None, 20e6, 200e6):
        steps = round(steps * target / file.stat().st_size) if target else steps
        with torch.profiler.profile(profile_memory=True) as profile:
            for _ in range(steps):
                step()
        profile.export_chrome_trace(str(file))
        if target is None:
            continue
        load = f"import json; json.load(open({str(file)!r}))"
        sides = ([sys.executable, "-m", "torchrig", "show", file], [sys.executable, "-c", load])
        rounds = [[cost(*side) for side in sides] for _ in range(READS)]
        ours[target], peer = (
            [statistics.median(each[side][kind] for each in rounds) for kind in (0, 1)]
            for side in (0, 1)
        )
        size = f"{file.stat().st_size / 1e6:.0f} MB"
        harness.report(f"show / json.load, {size}", ours[target][0], peer[0])
        harness.report(f"their memory, {size}", ours[target][1] / 1e6, peer[1] / 1e6, "MB")
    harness.report("show, the larger / the smaller", ours[200e6][0], ours[20e6][0])
    harness.report("its memory", ours[200e6][1] / 1e6, ours[20e6][1] / 1e6, "MB")


LOOP = """
import sys, torch
layer = torch.nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
optimizer = torch.optim.AdamW(layer.parameters())
for _ in range(int(sys.argv[1])):
    layer(torch.randn(8, 16, 32)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def long_runs(file):
    script = file.with_name("loop.py")
    script.write_text(LOOP)
    command = [sys.executable, "-m", "torchrig", "trace", "--steps=10:13", "-o", file, script]
    peaks = [cost(*command, steps)[1] / 1e6 for steps in (2000, 200)]
    harness.report("--steps 10:13, 2,000 steps / 200", *peaks, "MB")


def idle_backend():
    backend = torchrig.Backend("idle")
    start = time.perf_counter()
    for _ in range(100_000):
        with backend.op("conv"):
            pass
    print(f"Backend.op with nothing listening: {(time.perf_counter() - start) * 10:.2f} us")


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    harness.describe_machine()
    idle_backend()
    with tempfile.TemporaryDirectory() as folder:
        reading(Path(folder, "trace.json"))
        long_runs(Path(folder, "steps.json"))
