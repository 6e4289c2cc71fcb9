"""Whether two failures are the same one."""

import re
from typing import NamedTuple

from torchrig._records.run import Change, Failure

ABSENT = "it was not collected"
_NOISE = re.compile(
    r"0x[0-9a-f]+|[^\s'\"(]*[/\\][^\s'\")]*|\b(nan|inf)\b|\b[0-9a-f]{8,}\b|\btmp\w+|\d[\d.]*(e[-+]?\d+)?j?|[\W_]",
    re.IGNORECASE,
)


class Cause(NamedTuple):
    exception: str = ""
    line: str = ""
    """The test's own, as `path:number`."""
    raising: str = ""
    """The text of the project's innermost line, whose number may differ between commits."""
    cannot_import: bool = False


class Tried(NamedTuple):
    """How a test went under another seed or on a baseline."""

    failure: Failure | None = None
    cause: Cause = Cause()
    why_not_run: str = ""

    @property
    def signature(self) -> object:
        """It leaves out addresses, paths and numbers."""
        assert self.failure is not None
        said = "" if self.failure.outcome == "leaked" else self.failure.message.partition("\n")[0]
        if said.startswith("assert ") and "..." in said:  # pytest cuts long values where they fall.
            said = ""
        return self.failure.outcome, self.failure.phase, self.cause, _NOISE.sub("", said)


def change(today: Tried, baseline: Tried) -> Change:
    if baseline.why_not_run:
        return "added" if baseline.why_not_run == ABSENT else "unknown"
    if baseline.failure is None:
        return "newly-fails"
    return "fails-alike" if baseline.signature == today.signature else "fails-differently"
