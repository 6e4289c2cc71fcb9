"""Two simulated accelerators. Load this as a plugin, and they stand in for CUDA.

Like CUDA, they are ordered by a variable that is read once, start on first use, are lost to
forks once started, and stay broken after a fault.
"""

import itertools
import os
import time
import weakref

from torchrig._probes import devices
from torchrig._probes.devices.cuda import visible_among

VARIABLE = "SIM_VISIBLE_DEVICES"


class Buffer:
    pass


class Simulated:
    kind = "sim"

    def __init__(self):
        self.started_in = None
        self.order = []
        self.contexts = {}
        self.last_seed = None
        self.shows_hazard = True
        self.live = {0: {}, 1: {}}
        self.peaks = {0: 0, 1: 0}
        self.raw = {0: 0, 1: 0}
        self.workspaces = []
        self.busy_until = self.launched = 0.0
        self._addresses = itertools.count(1)

    def use(self, index=0):
        """Do some work on a device, and return its physical name."""
        if self.started_in is None:
            self.started_in, self.order = os.getpid(), self.visible()
        if self.spoiled_by_fork():
            raise RuntimeError("cannot re-initialise the device in a forked process")
        self.contexts.setdefault(index, "healthy")
        self.synchronize(index)
        return self.order[index]

    def launch_faulty_kernel(self, index=0):
        """Return at once: the fault shows only at the next synchronisation."""
        self.use(index)
        self.contexts[index] = "dead"

    def allocate(self, index, size):
        """Return a buffer, whose block is freed when it is."""
        self.use(index)
        buffer, address = Buffer(), next(self._addresses)
        self.live[index][address] = size
        self.peaks[index] = max(self.peaks[index], self.allocated(index))
        weakref.finalize(buffer, self.live[index].pop, address).atexit = False
        return buffer

    def raw_malloc(self, index, size):
        self.use(index)
        self.raw[index] += size

    def matmul(self, index):
        """Take a workspace that is never given back unasked, as cuBLAS does."""
        self.workspaces.append(self.allocate(index, 8_000_000))

    def settle(self, index):
        self.synchronize(index)
        self.workspaces.clear()

    def allocated(self, index):
        return sum(self.blocks(index).values())

    def blocks(self, index):
        assert index in self.contexts, "this would initialise the device"
        return dict(self.live[index])

    def outside_allocator(self, index):
        assert index in self.contexts, "this would initialise the device"
        return 400_000_000 + self.raw[index]

    def reset_peak(self, index):
        self.peaks[index] = self.allocated(index)

    def peak(self, index):
        return self.peaks[index]

    def launch(self, seconds, index=0):
        """Queue work and return at once, as a kernel launch does."""
        self.use(index)
        self.busy_until = max(self.busy_until, time.perf_counter()) + seconds
        self.launched += seconds

    def name(self, index):
        return "Simulated 9000"

    def cold_timer(self, index):
        def time_calls(call, count):
            times = []
            for _ in range(count):
                before = self.launched
                call()
                times.append(self.launched - before)
            self.synchronize(index)
            return times

        return time_calls

    def visible(self):
        return visible_among(os.environ.get(VARIABLE, "0,1"), 2)

    def environment(self, order):
        return {VARIABLE: ",".join(order)} if order else {}

    def fork_hazard(self):
        return "SIM was initialised" if self.started_in and self.shows_hazard else None

    def spoiled_by_fork(self):
        return self.started_in not in (None, os.getpid())

    def seed(self, seed):
        self.last_seed = seed

    def used(self):
        return sorted(self.contexts)

    def synchronize(self, index):
        if self.contexts[index] == "dead":
            raise RuntimeError("an unheard-of error")
        time.sleep(max(0, self.busy_until - time.perf_counter()))


sim = devices.current = Simulated()
