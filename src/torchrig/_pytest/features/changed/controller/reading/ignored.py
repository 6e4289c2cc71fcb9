"""What the user has said is no input, and the files that the run itself writes."""

import functools
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torchrig._records.inputs import ABOUT_CODE, ABOUT_FILES, Input, Kind


class Ignored:
    """The patterns of `--changed-ignore`. A path is from the root folder."""

    def __init__(self, patterns: Iterable[str], outputs: Iterable[str]) -> None:
        self._patterns = [each.removeprefix("./").rstrip("/") for each in patterns]
        self.outputs = frozenset(outputs)
        self.covers = functools.cache(self._covers)

    def covers_variable(self, name: str) -> bool:
        return any(fnmatchcase(f"${name}", each) for each in self._patterns if each[:1] == "$")

    def _covers(self, what: Input) -> bool:
        """A wildcard never rules out code that runs, only the reading of its text."""
        if what.kind in ABOUT_CODE:
            return what.name in self._patterns
        if what.kind in ABOUT_FILES:
            forms = (form for each in self._patterns for form in (each, f"{each}/*"))
            return any(fnmatchcase(what.name, form) for form in forms)
        if what.kind in (Kind.PROGRAM, Kind.COMMAND):
            return any(fnmatchcase(what.name, each) for each in self._patterns)
        return False
