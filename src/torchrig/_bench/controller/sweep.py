"""One file's cases, each timed in fresh processes, one at a time."""

from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING

from torchrig._baseline.versions import Side
from torchrig._bench import cases
from torchrig._bench.child import collector
from torchrig._bench.controller.handles import Host
from torchrig._process.hub import Hub
from torchrig._records.bench import BenchRecord, CaseInfo, Result

if TYPE_CHECKING:
    from torchrig._bench.stats.looks import Purse

_LISTED_AT_ONCE = 2_000


def listing(hub: Hub, source: collector.Source, side: Side) -> Iterator[list[CaseInfo]]:
    lister = Host(hub, source, side, survey=False)
    lister.open(to_run=False)
    count = 1  # The first at once, however slowly the file makes them.
    while infos := lister.advance(count):
        yield infos
        count = min(4 * count, _LISTED_AT_ONCE)
    lister.close()


class FileSweep:
    def __init__(self, hub: Hub, source: collector.Source, side: Side, record: BenchRecord) -> None:
        self._method = source.method
        self._machine = record.machine
        self._host = Host(hub, source, side, survey=True)

    def close(self) -> None:
        self._host.close()

    def open(self) -> int | None:
        """Import the file, and return the number of its cases if that is known."""
        return self._host.open(to_run=True)

    def cases(self) -> Iterator[CaseInfo]:
        while infos := self._host.advance(1):
            self._key = cases.key(infos[0])
            self._host.look_for_hazard()
            yield infos[0]

    def measure(self, info: CaseInfo, share: float, purse: "Purse") -> Iterator[Result]:
        """Measure the case that `cases` has just given."""
        from torchrig._bench.stats.gathered import Gathered  # Listing needs no SciPy.

        modes = [info.mode]
        for mode in modes:
            gathered, spent = Gathered(info, self._method), 0.0
            while gathered.wants_more(spent, share / len(modes), purse):
                self._host.preload()
                started = monotonic()
                trial = self._host.start(self._key, gathered.order(mode))
                trial.hear()
                spent += monotonic() - started
                if (tried := gathered.take(trial, mode)) is not None:
                    self._machine.torch = self._machine.torch or tried.torch
                    self._machine.devices |= tried.devices
                    self._host.note_imports(tried.imported)
                if gathered.also_trains and "train" not in modes:
                    modes.append("train")
            if gathered.rivals:
                purse.pay(spent)
            yield from gathered.results(share / len(modes))
