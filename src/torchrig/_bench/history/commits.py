"""Sorting records by the commit that they measured, and putting those commits in order."""

import contextlib
import graphlib
import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec import UNSET

from torchrig._records import merging
from torchrig._records.bench import BenchRecord, Result
from torchrig._records.history import Commit
from torchrig._records.units import counted, some_of

_DIRTY = "-dirty"


class Measured(NamedTuple):
    """One result, with what its record says of how it was taken."""

    position: int
    commit: Commit
    result: Result
    baseline: str | None
    """The commit that it was paired with."""
    machine: object
    """It is equal for machines whose times can be compared."""
    margin: float

    @property
    def yardstick_s(self) -> float:
        return statistics.median([each.yardstick_s for each in self.result.processes] or [0])

    def reaches_back_past(self, earlier: "Measured") -> bool:
        """Say whether this one's comparison takes in that one's change too, as with a release."""
        parents = self.commit.parents or ()
        if self.baseline is None or self.baseline in (*parents, earlier.commit.hash):
            return False
        return self.baseline == earlier.baseline or earlier.commit.hash in parents

    def since(self, earlier: str) -> str | None:
        """Return an earlier commit, unless it is known or likely to be this one's parent."""
        parents = self.commit.parents
        return None if parents is None or earlier in parents else earlier


def commit_of(record: BenchRecord) -> str | None:
    return record.commit and record.commit.removesuffix(_DIRTY)


def without_samples(record: BenchRecord) -> BenchRecord:
    """Drop what a history does not need, which is nearly all of a record's size."""
    for result in record.results:
        for process in result.processes:
            process.times_s = process.device_times_s = []
        if result.baseline is not None:
            result.baseline.processes = []
    return record


def _baseline_of(record: BenchRecord) -> str | None:
    comparison = record.comparison
    if comparison is None or comparison.kind != "ref" or comparison.commit == commit_of(record):
        return None
    return comparison.commit


def _started(record: BenchRecord) -> float:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(record.started.replace("Z", "+00:00")).timestamp()
    return -math.inf


def _describe(name: str, records: Sequence[BenchRecord]) -> Commit:
    for record in records:
        facts = record.commit_facts
        if facts is not UNSET:
            return Commit(name, facts.title, tuple(facts.parents), facts.time)
    return Commit(name, "", None, _started(records[0]))


def _in_order(commits: dict[str, Commit], runs: dict[str, list[BenchRecord]]) -> list[Commit]:
    """A commit comes after its parents and its baselines. Otherwise the older comes first."""

    def age(name: str) -> tuple[float, float, str]:
        return commits[name].time, _started(runs[name][0]), name

    earlier = {
        name: commits.keys() & {*(commit.parents or ()), *map(_baseline_of, runs[name])}
        for name, commit in commits.items()
    }
    graph = graphlib.TopologicalSorter(earlier)
    try:
        graph.prepare()
    except graphlib.CycleError:  # Some commit was compared with a later one.
        return [commits[name] for name in sorted(commits, key=age)]
    ordered = []
    ready: list[tuple[float, float, str]] = []
    while graph.is_active():
        for name in graph.get_ready():
            heapq.heappush(ready, age(name))
        *_, name = heapq.heappop(ready)
        ordered.append(commits[name])
        graph.done(name)
    return ordered


def _machine_of(record: BenchRecord) -> object:
    machine = record.machine
    threads = machine.torch and machine.torch.threads
    return machine.processor, machine.cores, threads, frozenset(machine.devices.values())


def _worth(measured: Measured) -> tuple[bool, bool]:
    return measured.result.status != "skipped", measured.baseline is not None


def _says_something(measured: Measured) -> bool:
    return measured.result.status != "skipped" or measured.result.change == "newly-skips"


class Runs:
    """The records of each commit. Where a case was run again, its latest comparison counts."""

    def __init__(self, records: Sequence[BenchRecord]) -> None:
        self._left_out: dict[str, int] = defaultdict(int)
        self._runs: dict[str, list[BenchRecord]] = defaultdict(list)
        clean = {record.commit for record in records if not record.check}
        for record in sorted(records, key=_started):
            name = commit_of(record)
            if name is None:
                self._left_out["made outside git"] += 1
            elif record.check:
                self._left_out["from --check"] += 1
            elif name != record.commit and name in clean and record.shard is None:
                self._left_out["of uncommitted changes"] += 1
            else:
                self._runs[name].append(record)
        described = {name: _describe(name, runs) for name, runs in self._runs.items()}
        self.commits = _in_order(described, self._runs)

    def by_case(self) -> list[list[Measured]]:
        cases: dict[object, dict[int, Measured]] = defaultdict(dict)
        for position, commit in enumerate(self.commits):
            for record in self._runs[commit.hash]:
                how = _baseline_of(record), _machine_of(record), record.margin
                for result in record.results:
                    if result.change != "removed":
                        measured = Measured(position, commit, result, *how)
                        known = cases[result.identity].setdefault(position, measured)
                        cases[result.identity][position] = max(measured, known, key=_worth)
        series = (list(each.values()) for each in cases.values())
        return [each for each in series if any(map(_says_something, each))]

    def lacks_a_shard(self, commit: Commit) -> bool:
        return bool(merging.missing_shards([each.shard for each in self._runs[commit.hash]]))

    def notes(self) -> Iterator[str]:
        for why, count in self._left_out.items():
            yield f"Left out: {counted(count, 'record')} {why}."
        partial = [each.hash[:9] for each in self.commits if self.lacks_a_shard(each)]
        if partial:
            yield f"warning: a shard is missing for {some_of(partial)}"
        cut = [
            commit.hash[:9] for commit in self.commits if not self._runs[commit.hash][-1].complete
        ]
        if cut:
            yield f"warning: the run is not whole for {some_of(cut)}"
        dirty = [name[:9] for name, runs in self._runs.items() if runs[-1].commit != name]
        if dirty:
            yield f"warning: uncommitted changes were measured with {some_of(dirty)}"
        troubled = [each.hash for each in self.commits if self._runs[each.hash][-1].errors]
        if troubled:
            latest = self._runs[troubled[-1]][-1].errors[0].strip().partition("\n")[0]
            names = some_of([name[:9] for name in troubled])
            yield f"warning: some benchmarks could not be run at {names}: {latest}"
