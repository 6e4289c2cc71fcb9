"""What the controller and a trial say to each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torchrig._records.bench import Status


@dataclass(frozen=True)
class Order:
    mode: str
    first: bool
    """The first process also compares the variants, and measures memory."""
    left_out: frozenset[str]
    paced: bool = False
    """It says when it is Ready, and then times a block for each Turn that it is sent."""


class Ready(NamedTuple):
    blocks: dict[str, tuple[int, float]]
    """For each variant: the calls in a block, and the seconds of a call."""
    core: "Core"
    crowded: bool
    """Its threads had to share their cores while it warmed up."""


class Core(NamedTuple):
    number: int | None


class Turn(NamedTuple):
    variant: str
    length: int
    core: Core
    """Where the other side ran. The cores of a shared machine differ from moment to moment."""
    crowded: bool


@dataclass(frozen=True)
class Trying:
    """Sent before a variant's own work, so that a crash is put down to it alone."""

    variant: str | None
    variants: list[str]
    mode: str


@dataclass
class Sample:
    status: Status = "ok"
    message: str = ""
    details: str = ""
    times: list[float] = field(default_factory=list)
    device_times: list[float] = field(default_factory=list)
    block_length: int = 0
    yardstick: float = 0.0
    first_call: float = 0.0
    compiled: bool = False
    peak_bytes: dict[str, int] = field(default_factory=dict)
    path: dict[str, int] = field(default_factory=dict)
    flops: float | None = None
    bytes: float | None = None
    warnings: list[str] = field(default_factory=list)
