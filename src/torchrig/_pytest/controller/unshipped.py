"""Finding the tests that a cluster cannot collect, for want of files that git ignores."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from torchrig._process import tasks
from torchrig._process.process import CannotStartError
from torchrig._pytest.compat import xdist
from torchrig._pytest.controller.collector_handle import Listener
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.controller.workers import Workers
from torchrig._pytest.messages import Collected
from torchrig._pytest.settings import Settings
from torchrig._records.files import printable
from torchrig._records.run import RunRecord
from torchrig._records.shards import steady
from torchrig._records.timings import file_of
from torchrig._records.units import counted, some_of


def _runnable(collected: Collected) -> Counter[str]:
    """An empty list of parameters leaves one test, which pytest skips."""
    ids = [test.id for test in collected.tests if "skip" not in test.address.verdict_marks]
    return Counter(map(steady, ids))


def _by_file(ids: Iterable[str]) -> Counter[str]:
    return Counter(map(file_of, ids))


def vanished(here: Collected, there: Collected) -> list[str]:
    """List what only this machine has, in the files that have more tests here.

    Ids alone would not do, since they may hold a path or the name of a device.
    """
    of_other_shards = Counter(
        steady(name) for name in there.other_shards.tests if "NOTSET" not in name
    )
    only_here = _runnable(here) - _runnable(there) - of_other_shards
    only_there = _runnable(there) + of_other_shards - Counter(steady(t.id) for t in here.tests)
    short = _by_file(only_here.elements()) - _by_file(only_there.elements())
    broken = set(there.reports.failed_ids)
    return [name for name in only_here if file_of(name) in short.keys() - broken]


class LocalCollection:
    """A collector on this machine, which has every file. It works while the nodes start."""

    def __init__(self, launcher: Launcher, left_behind: list[str]) -> None:
        self._launcher = launcher
        self._left_behind = left_behind

    def begin(
        self, settings: Settings, record: RunRecord, env: dict[str, str], nodes: xdist.Nodes
    ) -> None:
        unheard = msgspec.structs.replace(record, notes=[])
        whole = replace(settings, shard=None)
        self._workers = Workers(self._launcher, whole, unheard, [], Listener())
        self._workers.configure(env, nodes, None)

    async def _collect(self) -> None:
        await self._workers.get_ready(to_run=False)
        await self._workers.collector.finish()

    def compare(self, there: Collected, record: RunRecord) -> None:
        left = some_of(self._left_behind)
        unknown = f"warning: tests may be missing, since git ignores {left}, which was not shipped"
        try:
            tasks.run(self._launcher.site.hub, self._collect())
        except CannotStartError:
            record.notes.append(printable(f"{unknown}, and this machine cannot collect the suite."))
            return
        finally:
            self._launcher.close()
        here = self._workers.collected
        broken = here.reports.failed_ids
        if broken:
            why = f"this machine cannot collect {some_of(broken)}"
            record.notes.append(printable(f"{unknown}, and {why}."))
        missing = vanished(here, there)
        if missing:
            record.faults.append(
                printable(
                    f"The cluster did not collect {counted(len(missing), 'test')} that this "
                    f"machine has: {some_of(missing)}. What git ignores is not shipped: {left}. "
                    "Track what the tests need, as with `git add --force`."
                )
            )
