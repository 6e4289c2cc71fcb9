"""The history of benchmark cases in the terminal."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from torchrig._records.bench import MemoryFigure
from torchrig._records.history import CaseHistory, History, Mark
from torchrig._records.units import counted, format_duration, format_size
from torchrig._report import wording
from torchrig._report.terminal.causes import MEMORY_WORDS
from torchrig._report.text import aligned, harmless

_MEMORY_TITLES: dict[str, MemoryFigure] = {"peak": "peak", "held": "held", "gain a call": "gain"}
FIGURES = ("commits", "first", "last", "change", *_MEMORY_TITLES)
_HEIGHTS = "_.-=^"
_WIDTH_OF_A_CURVE = 30
_LEAST_HEIGHT_OF_A_CURVE = math.log(1.2)
"""So that noise does not fill it."""


def _times(case: CaseHistory) -> list[float]:
    return [point.time_s[0] for point in case.points if point.time_s]


def _opening_step(case: CaseHistory) -> float:
    """Return the ratio by which its first timed commit stepped from a baseline with no record."""
    position = next(point.position for point in case.points if point.time_s)
    marks = (each for each in case.marks if each.position == position)
    return next((each.ratio or 1.0 for each in marks if not each.is_of_device_time), 1.0)


def figures(case: CaseHistory) -> dict[str, float | None]:
    """Return the number under each of `FIGURES`. Those of memory are the latest."""
    times = _times(case)
    found: dict[str, float | None] = dict.fromkeys(FIGURES)
    found["commits"] = len(case.points)
    if times:
        first = times[0] / _opening_step(case)
        found |= {"first": first, "last": times[-1], "change": times[-1] / first}
        memory = next(point.memory for point in reversed(case.points) if point.time_s)
        found |= {title: memory.get(name) for title, name in _MEMORY_TITLES.items()}
    return found


def _spelled(title: str, value: float | None) -> str:
    if value is None:
        return ""
    if title in _MEMORY_TITLES:
        return format_size(value)
    if title == "change":
        return f"{value:.2f}x"
    return str(value) if title == "commits" else format_duration(value)


def _curve(case: CaseHistory, commits: int) -> str:
    """Draw its time from left to right, with a space where it has none."""
    width = min(commits, _WIDTH_OF_A_CURVE)
    columns = defaultdict(list)
    for point in case.points:
        if point.time_s:
            columns[point.position * width // commits].append(math.log(point.time_s[0]))
    levels = {column: statistics.median(logs) for column, logs in columns.items()}
    lowest = min(levels.values(), default=0)
    height = max(max(levels.values(), default=0) - lowest, _LEAST_HEIGHT_OF_A_CURVE)
    top = len(_HEIGHTS) - 1
    return "".join(
        _HEIGHTS[round((levels[column] - lowest) / height * top)] if column in levels else " "
        for column in range(width)
    )


def columns(history: History) -> dict[str, list[str]]:
    """Return the cells under each title, for the columns that have something to say."""
    found = defaultdict(list)
    for case in history.cases:
        found["case"].append(harmless(case.label).replace("\n", " "))
        for title, value in figures(case).items():
            found[title].append(_spelled(title, value))
    return {title: cells for title, cells in found.items() if set(cells) - {"", "0 B"}}


def what_stepped(mark: Mark) -> str:
    parts = []
    if mark.failure is not None:
        parts.append(f"newly {wording.verb(mark.failure)}")
    if mark.ratio is not None:
        doubt = "perhaps " if mark.is_inconclusive else ""
        way = "slower" if mark.ratio > 1 else "faster"
        where = " on the device" if mark.is_of_device_time else ""
        parts.append(f"{doubt}{way}{where}, {mark.ratio:.3f}x")
    if mark.work is not None:
        parts.append(f"{mark.work} work")
    for name, sizes in mark.memory.items():
        parts.append(f"{MEMORY_WORDS[name]} {' -> '.join(map(format_size, sizes))}")
    since = f" (since {mark.since[:9]})" if mark.since else ""
    return "; ".join(parts) + since


def steps(history: History, case: CaseHistory) -> Iterator[str]:
    for mark in case.marks:
        yield f"{history.commits[mark.position].label}: {what_stepped(mark)}"


def heading(history: History) -> str:
    return f"History of {counted(len(history.commits), 'commit')}"


def totals(history: History) -> str:
    count = sum(len(case.marks) for case in history.cases)
    stepped = sum(bool(case.marks) for case in history.cases)
    cases = counted(len(history.cases), "case")
    if not count:
        return f"no step in {cases}"
    return f"{counted(count, 'step')} in {stepped} of {cases}"


def span(history: History) -> str:
    ends = history.commits[:1] + history.commits[-1:]
    return " to ".join(commit.hash[:9] for commit in ends)


def _lines(history: History) -> Iterator[str]:
    curves = [_curve(case, len(history.commits)) for case in history.cases]
    if history.cases:
        yield from aligned(columns(history) | {"time": curves}, FIGURES)
    for case in history.cases:
        if case.marks:
            yield f"\n{case.label} stepped at:"
            yield from (f"  {line}" for line in steps(history, case))
    yield ""
    yield from history.notes
    yield f"{heading(history)}, {span(history)}: {totals(history)}"


def text(history: History) -> str:
    return harmless("\n".join(_lines(history)))
