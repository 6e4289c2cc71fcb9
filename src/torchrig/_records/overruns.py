"""A write out of a tensor's bounds, and how it is told."""

from collections.abc import Sequence
from typing import NamedTuple

from torchrig._records.units import counted

_MOST_SHOWN = 4


class Allocation(NamedTuple):
    size: int
    device: str
    tensor: str | None = None
    """Its dtype and shape, such as `float32[2, 3]`, if it was seen as a tensor."""
    line: str | None = None

    def __str__(self) -> str:
        what = self.tensor or f"a block of {counted(self.size, 'byte')}"
        return f"{what} on {self.device}" if self.device else what


class Overrun(NamedTuple):
    allocation: Allocation
    is_past_the_end: bool
    bytes: int
    gap: int
    """The bytes between the tensor and the first that was written."""
    may_be_longer: bool
    broken_by: str | None = None

    @property
    def headline(self) -> str:
        amount = ("at least " if self.may_be_longer else "") + counted(self.bytes, "byte")
        side = "past the end" if self.is_past_the_end else "before the start"
        gap = f", {counted(self.gap, 'byte')} away from it" if self.gap else ""
        return f"wrote {amount} {side} of {self.allocation}{gap}"

    def __str__(self) -> str:
        lines = [self.headline]
        if self.allocation.line is not None:
            lines.append(f"  allocated at {self.allocation.line}")
        if self.broken_by is not None:
            lines.append(f"  its guard was first broken by {self.broken_by}")
        return "\n".join(lines)


def explanation(overruns: Sequence[Overrun]) -> str:
    more = ["and more"] if len(overruns) > _MOST_SHOWN else []
    return "\n".join([*map(str, overruns[:_MOST_SHOWN]), *more])
