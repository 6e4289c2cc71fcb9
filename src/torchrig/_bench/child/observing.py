"""What one call allocates and which path it takes, seen outside any timed loop."""

import sys
from collections.abc import Callable
from itertools import accumulate

from torchrig._bench.messages import Sample
from torchrig._probes import devices
from torchrig._probes.profiling import reported
from torchrig._probes.profiling.counting import Counts
from torchrig._probes.profiling.profiler import Listener

_NOT_A_PATH = ("cuda.", "compile.frames", "compile.graph_breaks", "inductor.cache_hits")


def _is_path(name: str) -> bool:
    """ATen's own operators are too many, and change with every edit."""
    if "::" in name:
        return not name.startswith(("aten::", "prim::", "autograd::", "torch::", "profiler::"))
    return not name.startswith(_NOT_A_PATH) and not name.endswith(".created")


def observe(call: Callable[[], object], sample: Sample) -> str | None:
    """Fill in the sample's peaks and path, and say why if those of the CPU were not seen."""
    accelerator = devices.current
    before = {index: accelerator.allocated(index) for index in accelerator.used()}
    for index in before:
        accelerator.reset_peak(index)
    peaks, path, missed = {"cpu": 0}, {}, None
    if "torch" not in sys.modules:
        totals = reported.totals()
        call()
        path = {name: n - totals.get(name, 0) for name, n in reported.totals().items()}
    else:
        memory = Listener(memory=True, yields=True)
        with Counts(yields=True) as ran:
            memory.start()
            call()
            memory.stop()
        changes = [size for stretch in memory.take() for _, size in stretch.cpu_memory]
        peaks = {} if (missed := memory.lost) else {"cpu": max(accumulate(changes, initial=0))}
        path = {} if missed else {name: ran[name] for name in sorted(filter(_is_path, ran))}
    for index, size in before.items() if before and accelerator.has_statistics() else ():
        peaks[f"{accelerator.kind}:{index}"] = accelerator.peak(index) - size
    sample.peak_bytes, sample.path = peaks, {name: n for name, n in path.items() if n}
    return missed
