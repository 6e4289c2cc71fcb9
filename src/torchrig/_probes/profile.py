"""What one call allocates and compiles, seen from outside any timed loop."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from torchrig._probes import devices


@dataclass(frozen=True)
class Observed:
    peak_bytes: dict[str, int]
    """By device, above what was allocated when the call began."""
    compiled_regions: int


def observe(call: Callable[[], object]) -> Observed:
    accelerator, torch = devices.current, sys.modules.get("torch")
    before = {index: accelerator.allocated(index) for index in accelerator.used()}
    for index in before:
        accelerator.reset_peak(index)
    events, changes = [], []
    if torch is None:
        call()
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each start and stop prints a line.
        with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as profile:
            call()
        events = sorted(profile.kineto_results.events(), key=lambda each: each.start_ns())
        memory_on_cpu = ("[memory]", torch.autograd.DeviceType.CPU)
        changes = [
            each.nbytes() for each in events if (each.name(), each.device_type()) == memory_on_cpu
        ]
    peaks = {"cpu": max(accumulate(changes, initial=0))}
    for index, size in before.items():
        peaks[f"{accelerator.kind}:{index}"] = accelerator.peak(index) - size
    return Observed(peaks, sum(each.name().startswith("Torch-Compiled Region") for each in events))


def compilations() -> int:
    """Count the frames that torch.compile has compiled in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return 0 if utils is None else int(utils.counters["frames"]["total"])


def graphs() -> int:
    """Count the graphs that it has captured: a frame can be compiled and hold none."""
    utils = sys.modules.get("torch._dynamo.utils")
    return 0 if utils is None else int(utils.counters["stats"]["unique_graphs"])


def recompile_limit_hits() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    reasons = {} if utils is None else utils.counters["unimplemented"]
    return sum(count for text, count in reasons.items() if "recompile" in text.lower())
