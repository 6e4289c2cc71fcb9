"""Reading a failed report, or a process's last stack, as something that can be compared."""

import linecache
import re
from collections.abc import Iterable
from typing import Any

import pytest

from torchrig._records.ending import Ending
from torchrig._records.files import printable
from torchrig._records.run import Outcome
from torchrig._schedule.reruns.alike import without_numbers
from torchrig._schedule.reruns.rerun import Frame, Symptom

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+) in (\S+)$', re.MULTILINE)
_ONLY_A_COUNT = re.compile(r"contains \d+ failed subtests?")


def subtest_of(report: Any) -> str:
    """Return what pytest's terminal prints after the test's name, such as "(dtype='bf16')"."""
    if type(report) in (pytest.TestReport, pytest.CollectReport):
        return ""
    return printable(str(report.head_line or "").removeprefix(report.location[2]).strip())


def _frames(places: Iterable[tuple[str, int, str]]) -> list[Frame]:
    frames = []
    for file, number, function in places:
        linecache.checkcache(file)
        lines = linecache.getlines(file)[:number] or [""]
        starts = [n for n, line in enumerate(lines) if f"def {function}(" in line]
        own = lines[max(starts, default=0) :]
        *above, text = (without_numbers(line.strip()) for line in own)
        frames.append(Frame(file, function, text, above.count(text)))
    return frames


def _of_stacks(symptom: Symptom, stacks: str, test_file: str) -> Symptom:
    """Add the frames of the thread that ran the test."""
    threads = [_FRAME.findall(each) for each in re.split(r"(?i)thread 0x", stacks)]
    own = (each for each in threads if any(file.endswith(test_file) for file, *_ in each))
    innermost_first = next(own, None) or next(filter(None, threads), [])
    places = [(file, int(number), function) for file, number, function in innermost_first]
    lines = (f"{test_file}:{number}" for file, number, _ in places if file.endswith(test_file))
    return symptom._replace(frames=_frames(reversed(places)), line=next(lines, ""))


def of_ending(ending: Ending, phase: str, test_file: str, rank: int) -> Symptom:
    headline = ending.headline(phase)
    symptom = Symptom(ending.outcome, phase, headline, rank=rank, headline=headline)
    return _of_stacks(symptom, ending.users_stacks(), test_file)


def of_report(report: Any, test_file: str, rank: int | None = None) -> list[Symptom]:
    """Return none for a test that has failed only in its subtests, which have their own."""
    longrepr = report.longrepr
    if isinstance(longrepr, str) and _ONLY_A_COUNT.fullmatch(longrepr):
        return []
    ordinary: Outcome = "failed" if report.when == "call" else "error"
    said = getattr(getattr(longrepr, "reprcrash", None), "message", None)
    symptom = Symptom(
        outcome=getattr(longrepr, "outcome", ordinary),
        phase=report.when,
        message=said or report.longreprtext,
        subtest=subtest_of(report),
        rank=getattr(longrepr, "rank", rank),
        headline=printable(said or report.longreprtext.rpartition("\n")[2]),
        output="".join(text for _, text in report.sections),
    )
    details = getattr(longrepr, "details", None)
    if details is not None:  # It is torchrig's own verdict.
        evidence = next(iter(details), "")
        if _FRAME.search(evidence):
            return [_of_stacks(symptom, evidence, test_file)]
        return [symptom._replace(message=f"{symptom.message}\n{evidence}")]
    cause = getattr(report, "rig_cause", None)
    if cause is not None:
        exception, message, places, line = cause
        symptom = symptom._replace(
            exception=exception, message=message, frames=_frames(places), line=line
        )
    return [symptom]
