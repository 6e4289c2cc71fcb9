"""What a leak check found."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import UNSET, UnsetType

from torchrig._records.units import counted, format_size

Place = Literal["cpu", "devices"]
EVERYWHERE: tuple[Place, ...] = ("cpu", "devices")
LeakVerdict = Literal[
    "clean",
    "retained-once",
    "leaked",
    "allowed",
    "kept-by-torch",
    "not-confirmed",
    "not-checked",
]
_MOST_SHOWN = 6
OUTSIDE_TENSORS = "outside tensors"
"""It stands where a device's name would, for the rest of the process's memory."""


def _size_in(place: str, size: int) -> str:
    where = place if place == OUTSIDE_TENSORS else f"on {place}"
    return f"{format_size(size)} {where}"


@dataclass(frozen=True)
class Kept:
    """Blocks of memory that one run left behind, alike in kind, line and holder."""

    device: str
    bytes: int
    count: int
    holder: str
    keeper: Literal["code", "torch", "pytest"] = "code"
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    line: str | None = None

    def __str__(self) -> str:
        kind = "memory" if self.shape is None else f"{self.dtype}{list(self.shape)}"
        times = f"{self.count} x " if self.count > 1 else ""
        lines = [f"{_size_in(self.device, self.bytes)}: {times}{kind}"]
        if self.line is not None:
            lines.append(f"  allocated at {self.line}")
        lines.append(f"  held by {self.holder}")
        return "\n".join(lines)


@dataclass(frozen=True)
class LeakCheck:
    verdict: LeakVerdict
    bytes: dict[str, int] = field(default_factory=dict)
    """By device: what each run adds or, where growth stops, all that was retained."""
    runs: int = 0
    kept: list[Kept] = field(default_factory=list)
    reason: str = ""
    caveat: str | None = None
    """What was less exact than usual."""
    rank: int | UnsetType = UNSET
    period: int | UnsetType = UNSET
    """It grows only once in so many runs, and its sizes are of that many."""


def by_device(sizes: dict[str, int]) -> str:
    return " and ".join(_size_in(device, size) for device, size in sizes.items())


def total_by_device(kept: list[Kept]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for each in kept:
        totals[each.device] = totals.get(each.device, 0) + each.bytes
    return totals


def explanation(kept: list[Kept]) -> str:
    lines = list(map(str, kept[:_MOST_SHOWN]))
    rest = kept[_MOST_SHOWN:]
    if rest:
        lines.append(
            f"and {by_device(total_by_device(rest))} in {counted(len(rest), 'smaller group')}"
        )
    return "\n".join(lines)


_DRIVER_ONLY = " (driver only)"


def outside_allocator(device: str) -> str:
    """Name the place of what a device's driver has given out, but not through torch."""
    return device + _DRIVER_ONLY


def is_outside_allocator(place: str) -> bool:
    return place.endswith(_DRIVER_ONLY)
