"""Putting each case's times, memory and failures over many commits together."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torchrig._bench.compare.changes import memory_verdicts
from torchrig._bench.history import levels
from torchrig._bench.history.chaining import Chain, is_paired
from torchrig._bench.history.commits import Measured, Runs
from torchrig._records.bench import MEMORY_FIGURES, Baseline, BenchRecord, Result, memory_figure
from torchrig._records.history import CaseHistory, History, Mark, Point
from torchrig._records.units import counted, some_of

_UNLINKED = (
    "warning: no ratio links {} to the record before, so a change in between is not seen; "
    "compare each commit with the last one that has a record"
)
_UNPAIRED = (
    "Some times are not paired, so only large steps are marked in them, and only between like "
    "machines. For small ones, make the records with torchrig bench --against."
)


def _is_timed(measured: Measured) -> bool:
    return measured.result.status == "ok" and (measured.result.median_s or 0) > 0


def _by_machine(timed: Sequence[Measured]) -> list[list[Measured]]:
    series = defaultdict(list)
    for measured in timed:
        series[measured.machine].append(measured)
    return list(series.values())


def _earlier_memory(timed: Sequence[Measured]) -> Iterator[tuple[Measured, Result | Baseline]]:
    """Yield what to set each one's memory against. A peak may depend on the machine."""
    previous: dict[object, Measured] = {}
    latest = None
    for measured in timed:
        own = measured.result.baseline if measured.baseline is not None else None
        like = previous.get(measured.machine)
        if like is not None and (own is None or like is latest):
            yield measured, like.result
        elif own is not None and (latest is None or latest.baseline != measured.baseline):
            yield measured, own
        previous[measured.machine] = latest = measured


def _add_memory(timed: Sequence[Measured], marks: dict[int, Mark]) -> None:
    for measured, earlier in _earlier_memory(timed):
        result = measured.result
        for name, verdict in memory_verdicts(result, earlier, measured.margin).items():
            if verdict != "same":
                mark = marks.setdefault(measured.position, Mark(measured.position))
                before = memory_figure(earlier, name) or 0
                mark.memory[name] = before, memory_figure(result, name) or 0


def _add_failures(every: Sequence[Measured], marks: dict[int, Mark]) -> None:
    for earlier, measured in itertools.pairwise(every):
        if measured.result.is_failure and not earlier.result.is_failure:
            since = measured.since(earlier.commit.hash)
            failure = measured.result.status
            marks[measured.position] = Mark(measured.position, since, failure=failure)


def _point(measured: Measured, time: tuple[float, float, float] | None) -> Point:
    result = measured.result
    if time is None and _is_timed(measured) and result.median_s:
        time = result.median_s, result.low_s or result.median_s, result.high_s or result.median_s
    sizes = {name: memory_figure(result, name) for name in MEMORY_FIGURES}
    memory = {name: size for name, size in sizes.items() if size is not None}
    return Point(measured.position, result.status, time, memory)


def _of_a_case(every: Sequence[Measured], share: float, unlinked: set[int]) -> CaseHistory:
    """Add to `unlinked` the positions of the commits at which its chain is broken."""
    timed = list(filter(_is_timed, every))
    is_chained = bool(timed) and 2 * sum(map(is_paired, timed)) >= len(timed)
    times = {}
    if is_chained:
        chain = Chain(timed)
        found = chain.marks
        times = {each.position: time for each, time in zip(timed, chain.times, strict=True)}
        unlinked.update(each.position for each in chain.unlinked)
    else:
        series = _by_machine(timed)
        found = [mark for each in series for mark in levels.marks(each, share / len(series))]
    marks = {mark.position: mark for mark in found}
    _add_memory(timed, marks)
    _add_failures(every, marks)
    return CaseHistory(
        every[-1].result.label,
        is_chained,
        [_point(each, times.get(each.position)) for each in every],
        [marks[position] for position in sorted(marks) if marks[position].is_a_step],
    )


def history(records: Sequence[BenchRecord]) -> History:
    runs = Runs(records)
    by_case = runs.by_case()
    unlinked: set[int] = set()
    cases = [_of_a_case(each, 1 / len(by_case), unlinked) for each in by_case]
    notes = list(runs.notes())
    if unlinked:
        names = some_of([runs.commits[position].hash[:9] for position in sorted(unlinked)])
        notes.append(_UNLINKED.format(f"{counted(len(unlinked), 'commit')} ({names})"))
    if any(len(case.points) > 1 and not case.is_chained for case in cases):
        notes.append(_UNPAIRED)
    lacks_a_shard = any(map(runs.lacks_a_shard, runs.commits[-1:]))
    return History(runs.commits, cases, notes, lacks_a_shard)
