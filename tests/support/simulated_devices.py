"""Two simulated accelerators. Load this as a plugin, and they stand in for CUDA.

Like CUDA, they are ordered by a variable that is read once, start on first use, are lost to
forks once started, and stay broken after a fault.
"""

import os

from torchrig._probes import devices

VARIABLE = "SIM_VISIBLE_DEVICES"


class Simulated:
    kind = "sim"

    def __init__(self):
        self.started_in = None
        self.order = []
        self.contexts = {}
        self.last_seed = None
        self.shows_hazard = True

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

    def visible(self):
        return devices.visible_among(os.environ.get(VARIABLE, "0,1"), 2)

    def environment(self, order):
        return {VARIABLE: ",".join(order)}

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


sim = devices.current = Simulated()
