"""Putting each case's times, memory and failures over many commits together."""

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


def _with_forerunners(
    series: Sequence[Measured],
) -> Iterator[tuple[Measured, Measured | None]]:
    """Yield each with its first parent's result, or else the one before. Branches interleave."""
    by_commit = {each.commit.hash: each for each in series}
    for previous, measured in zip([None, *series], series, strict=False):
        parents = measured.commit.parents
        yield measured, by_commit.get(parents[0], previous) if parents else previous


def _own_baseline(measured: Measured, forerunner: Measured | None) -> Baseline | None:
    """Return it unless a step since that baseline may have been marked already.

    It ran today's benchmark on today's machine, so nothing else compares as well.
    """
    if measured.baseline is None:
        return None
    if forerunner is not None and measured.reaches_back_past(forerunner):
        return None
    return measured.result.baseline


def _add_memory(timed: Sequence[Measured], marks: dict[int, Mark]) -> None:
    """A peak may depend on the machine, so figures from unlike ones are never compared."""
    like = {
        measured.position: forerunner
        for series in _by_machine(timed)
        for measured, forerunner in _with_forerunners(series)
    }
    for measured, forerunner in _with_forerunners(timed):
        result = measured.result
        earlier: Result | Baseline | None = _own_baseline(measured, forerunner)
        on_a_like_machine = like[measured.position]
        if earlier is None and on_a_like_machine is not None:
            earlier = on_a_like_machine.result
        if earlier is None:
            continue
        for name, verdict in memory_verdicts(result, earlier, measured.margin).items():
            if verdict != "same":
                mark = marks.setdefault(measured.position, Mark(measured.position))
                before = memory_figure(earlier, name) or 0
                mark.memory[name] = before, memory_figure(result, name) or 0


def _add_failures(every: Sequence[Measured], marks: dict[int, Mark]) -> None:
    """Mark where a case began to fail, or to skip on a machine where it ran."""
    for measured, forerunner in _with_forerunners(every):
        result = measured.result
        baseline = _own_baseline(measured, forerunner)
        if baseline is not None:
            before, commit, is_like = baseline.status, measured.baseline, True
        elif forerunner is not None:
            before, commit = forerunner.result.status, forerunner.commit.hash
            is_like = forerunner.machine == measured.machine
        else:
            continue
        newly_fails = result.is_failure and before in ("ok", "skipped")
        newly_skips = result.status == "skipped" and before == "ok" and is_like
        if commit is not None and (newly_fails or newly_skips):
            since = measured.since(commit)
            marks[measured.position] = Mark(measured.position, since, failure=result.status)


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
    shown = [each for each in every if each.result.status != "skipped" or each.position in marks]
    return CaseHistory(
        every[-1].result.label,
        is_chained,
        [_point(each, times.get(each.position)) for each in shown],
        [marks[position] for position in sorted(marks) if marks[position].is_a_step],
    )


def _untimed_at_the_end(by_case: Sequence[Sequence[Measured]], last: int) -> Iterator[str]:
    """Name the cases whose figures in the table are older than the latest commit."""
    labels = defaultdict(list)
    for *_, latest in by_case:
        if latest.position != last:
            labels["did not run"].append(latest.result.label)
        elif latest.result.status != "ok":
            labels["failed" if latest.result.is_failure else "skipped"].append(latest.result.label)
    for state, names in labels.items():
        yield f"At the latest commit, {counted(len(names), 'case')} {state}: {some_of(names)}"


def history(records: Sequence[BenchRecord]) -> History:
    runs = Runs(records)
    by_case = runs.by_case()
    unlinked: set[int] = set()
    cases = [_of_a_case(each, 1 / len(by_case), unlinked) for each in by_case]
    notes = [*runs.notes(), *_untimed_at_the_end(by_case, len(runs.commits) - 1)]
    if unlinked:
        names = some_of([runs.commits[position].hash[:9] for position in sorted(unlinked)])
        notes.append(_UNLINKED.format(f"{counted(len(unlinked), 'commit')} ({names})"))
    if any(len(case.points) > 1 and not case.is_chained for case in cases):
        notes.append(_UNPAIRED)
    lacks_a_shard = any(map(runs.lacks_a_shard, runs.commits[-1:]))
    return History(runs.commits, cases, notes, lacks_a_shard)
