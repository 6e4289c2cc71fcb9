"""What the controller and a benchmark file's processes say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchrig._baseline.imports import CodePaths
from torchrig._baseline.loaded import Loaded
from torchrig._bench.plan import Method, Selection
from torchrig._records.bench import OperatorUse, ProcessSamples, Status, Torch


class BenchFile(NamedTuple):
    path: str
    selection: Selection
    method: Method
    code: CodePaths


class Order(NamedTuple):
    mode: str
    first: bool
    """The first process also compares the variants, and measures the peak of memory."""
    left_out: frozenset[str]
    paced: bool = False
    """It says when it is Ready, and then times a block for each Turn that it is sent."""
    settling_s: Mapping[str, float] | None = None
    """How long each variant took to settle in the last process. With None, it finds that out."""
    profiles: bool = False
    """It lists the operators of each block, and times nothing."""
    weighs: int = 0
    """It counts each variant's memory over this many calls, and times nothing."""


class Ready(NamedTuple):
    blocks: dict[str, tuple[int, float]]
    """For each variant: the calls in a block, and the seconds of a call."""
    core: "Core"


class Core(NamedTuple):
    number: int | None


class Turn(NamedTuple):
    variant: str
    length: int
    core: Core
    """Where the other version ran. The cores of a shared machine differ from moment to moment."""


class Profile(NamedTuple):
    """The outermost operators and the kernels of one block, by name."""

    operators: dict[str, OperatorUse]
    outside_s: float | None
    """None where a device does the work, and the time outside operators is its own."""


class Trying(NamedTuple):
    """Sent before a variant's own work, so that a crash is put down to it alone."""

    variant: str | None
    variants: list[str]
    mode: str


@dataclass
class Sample:
    """What one worker found of one variant."""

    status: Status = "ok"
    message: str = ""
    details: str = ""
    timings: ProcessSamples = field(default_factory=lambda: ProcessSamples(0, [], []))
    first_call: float = 0.0
    compiled: bool = False
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """By device, above what was allocated when the call began."""
    held_bytes: int | None = None
    gain_bytes: int | None = None
    path: dict[str, int] = field(default_factory=dict)
    flops: float | None = None
    bytes: float | None = None
    warnings: list[str] = field(default_factory=list)
    settling_s: float = 0.0
    held_up: list[float] = field(default_factory=list)
    """For each block, the share of its time that its threads waited for a core."""
    profiles: list[Profile] = field(default_factory=list)
    extra_info: dict[str, Any] = field(default_factory=dict)


class Tried(NamedTuple):
    """A worker's last word."""

    also_trains: bool
    samples: dict[str, Sample]
    imported: list[str]
    torch: Torch | None
    devices: dict[str, str]
    loaded: Loaded | None
    gpus: list[str]
    """The devices that it used, as the driver's variable names them."""
    set_up_s: float

    @property
    def ran_out_of_memory(self) -> bool:
        return any(each.status == "out-of-memory" for each in self.samples.values())
