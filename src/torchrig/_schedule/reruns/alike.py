"""Whether a test has failed in the same way twice."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from torchrig._records.run import Change
from torchrig._schedule.reruns.rerun import ABSENT, RerunResult, Symptom

_CUT = "\0"
_CUT_SHORT = re.compile(r"(?<![^\s,()\[\]])[^\s,()\[\]]*\.\.\.(?=\S)[^\s,()\[\]]*")
_ENVIRONMENT = re.compile(r"environ\(\{.*\}\)")
"""pytest shows all of it beside a variable, and each version has some of its own."""
_NOT_FINITE = re.compile(r"(?<![a-z])-?(?:nan|inf)(?![a-z])", re.IGNORECASE)
_BY_CHANCE = re.compile(
    r"\b0x[0-9a-fA-F]+\b|\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{8,}\b|\btmp[a-z0-9_]{8}\b|\bgw\d+\b"
)
_RANKS_OR_NUMBER = re.compile(
    r"(?P<ranks>\b[Rr]anks? \d+((, | and )\d+)*)|(?<!\w)[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?(?!\d)"
)
_MARKS_OF_A_DIFF = re.compile(r"\s*\?[ ^+-]*")
_OF_A_ROW_OF_NUMBERS = re.compile(r"[#,.\[\]()]")


def without_numbers(line: str) -> str:
    """Keep `nan`, `inf`, ranks, and the digits of names such as `float16`."""
    return _RANKS_OR_NUMBER.sub(lambda found: found["ranks"] or "#", line)


def _is_same_line(first: str, second: str) -> bool:
    """pytest cuts the middle out of a long value, at a place that a path or a digit can move."""
    if _CUT not in first + second:
        return first == second
    if set(_NOT_FINITE.findall(first)) != set(_NOT_FINITE.findall(second)):
        return False
    parts = [_OF_A_ROW_OF_NUMBERS.sub("", line).split(_CUT) for line in (first, second)]
    starts = sorted((each[0] for each in parts), key=len)
    ends = sorted((each[-1] for each in parts), key=len)
    return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])


class Likeness:
    """Compares failures by their phase, subtest, rank, lines of code and whole message."""

    def __init__(self, projects: Iterable[str], roots: Iterable[str], temporary: str) -> None:
        """`projects` hold some version's code. A path below one of `roots` counts from there."""
        self._projects = tuple(projects)
        # A message may have the `repr` of a Windows path.
        spellings = {each for root in roots for each in (root, root.replace("\\", "\\\\"))}
        longest_first = sorted(spellings, key=len, reverse=True)
        self._roots = re.compile("|".join(rf"{re.escape(each)}\b" for each in longest_first))
        self._temporary = re.compile(rf"{re.escape(temporary)}[/\\]([^\s'\"]*[/\\])?([^\s'\"]*)")

    def _steady(self, text: str) -> str:
        """Leave out what differs between any two runs."""

        def name_alone(path: re.Match[str]) -> str:
            return re.sub(r"\d", "", _BY_CHANCE.sub("?", path[2]))

        return _BY_CHANCE.sub("?", self._temporary.sub(name_alone, self._roots.sub("", text)))

    def _message(self, symptom: Symptom, *, is_exact: bool) -> list[str]:
        def mark(cut: re.Match[str]) -> str:
            return "".join(_NOT_FINITE.findall(cut[0])) + _CUT

        text = _CUT_SHORT.sub(mark, _ENVIRONMENT.sub(_CUT, symptom.message))
        lines = self._steady(text).splitlines()
        lines = [line for line in lines if line.strip() and not _MARKS_OF_A_DIFF.fullmatch(line)]
        return ["".join((line if is_exact else without_numbers(line)).split()) for line in lines]

    def _place(self, symptom: Symptom) -> object:
        """Go by the test's own lines, and the project's innermost. A hang is caught at any."""
        own = [
            frame
            for frame in symptom.frames
            if any(map(PurePath(frame.file).is_relative_to, self._projects))
        ]
        if symptom.outcome in ("timeout", "out-of-memory"):
            own = own[:1]
        lines = [
            (frame.function, frame.text, frame.occurrence)
            for frame in own
            if frame is own[-1] or frame.file == own[0].file or frame.file.endswith("conftest.py")
        ]
        return symptom.outcome, symptom.phase, symptom.rank, self._steady(symptom.subtest), *lines

    def new_symptoms(
        self, failed: RerunResult, other: RerunResult, *, is_exact: bool = False
    ) -> list[Symptom]:
        """Return its failures that the other lacks. Digits count only if this `is_exact`."""
        unmatched: dict[object, list[list[str]]] = {}
        for each in other.symptoms:
            message = self._message(each, is_exact=is_exact)
            unmatched.setdefault(self._place(each), []).append(message)
        new = []
        for each in failed.symptoms:
            own = self._message(each, is_exact=is_exact)
            messages = unmatched.get(self._place(each), [])
            alike = (m for m in messages if len(m) == len(own) and all(map(_is_same_line, m, own)))
            match = next(alike, None)
            if match is None:
                new.append(each)
            else:
                messages.remove(match)
        return new

    def is_among(self, failed: RerunResult, other: RerunResult, *, is_exact: bool = False) -> bool:
        """Say whether it has failed, and the other has each of its failures."""
        return bool(failed.symptoms) and not self.new_symptoms(failed, other, is_exact=is_exact)

    def differing_line(self, old: Symptom, new: Symptom, *, is_exact: bool = False) -> str | None:
        """Return the first line of the old message that the new one lacks."""
        known = self._message(new, is_exact=is_exact)
        for line in old.message.splitlines():
            for steady in self._message(old._replace(message=line), is_exact=is_exact):
                if not any(_is_same_line(steady, each) for each in known):
                    return line.strip()
        return None

    def change(self, today: RerunResult, baseline: RerunResult) -> Change:
        if baseline.why_not_run:
            return "added" if baseline.why_not_run == ABSENT else "unknown"
        if baseline.has_passed:
            return "newly-fails"
        return "fails-alike" if self.is_among(today, baseline) else "fails-differently"
