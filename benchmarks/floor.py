"""The least that any runner could take: pytest's own work, with no reports and no teardown.

python floor.py FILE warm|forks PYTEST_ARGS writes the seconds to FILE.

warm: one start-up, plus the tests' time divided by the cores, or the longest test if that is more.
forks: one start-up, and then a bare fork for each test, as many at a time as there are cores.
"""

import gc
import os
import sys
import time
from pathlib import Path

import psutil

gc.disable()  # For the start-up alone.
CORES = 2


def since_start() -> float:
    # create_time() counts from a boot time in whole seconds.
    since_boot = psutil.Process().create_time() - psutil.boot_time()
    return time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot


class Floor:
    def pytest_runtestloop(self, session) -> None:
        gc.freeze()
        gc.enable()
        Path(sys.argv[1]).write_text(str(getattr(self, sys.argv[2])(session.items)))
        os._exit(0)

    def warm(self, items) -> float:
        from _pytest.runner import runtestprotocol

        start_up, times = since_start(), []
        for item, upcoming in zip(items, [*items[1:], None], strict=True):
            began = time.perf_counter()
            runtestprotocol(item, log=False, nextitem=upcoming)
            times.append(time.perf_counter() - began)
        return start_up + max(sum(times) / CORES, *times)

    def forks(self, items) -> float:
        from _pytest.runner import runtestprotocol

        from torchrig._probes.forking import use_huge_pages

        use_huge_pages()
        for number, item in enumerate(items):
            if number >= CORES:
                os.wait()
            if not os.fork():
                runtestprotocol(item, log=False, nextitem=None)
                os._exit(0)
        for _ in items[:CORES]:
            os.wait()
        return since_start()


if __name__ == "__main__":
    import pytest

    sys.path[0] = os.getcwd()
    sys.exit(pytest.main(["-q", "-p", "no:randomly", *sys.argv[3:]], plugins=[Floor()]) or 1)
