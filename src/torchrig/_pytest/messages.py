"""What the controller and its pytest processes say to each other.

The lead is the first such process. It collects for the controller, and then becomes the
template or, where forking it is unsafe, the first worker.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torchrig._process.fork.packages import Lesson
from torchrig._pytest.options import Settings
from torchrig._records.ending import Cause
from torchrig._records.leaks import LeakCheck, Place
from torchrig._schedule.bundles import Placement

PhaseName = Literal["setup", "call", "teardown"]
Role = Literal["lead", "worker", "lazy worker"]


class Address(NamedTuple):
    """Finds a test in another process, whose collection may differ."""

    id: str
    occurrence: int
    file: str
    verdict_marks: tuple[str, ...]
    """Hooks add these, and may add others when they see fewer tests."""


@dataclass(frozen=True, slots=True)
class Test:
    address: Address
    location: tuple[str, int | None, str]
    placement: Placement
    timeout: float
    max_memory: int
    isolate: str
    crashes: bool
    gpus: int | None
    leaks: tuple[Place, ...]
    """Where it is checked for leaks."""
    seeded_by_suite: bool

    @property
    def id(self) -> str:
        return self.address.id


# From the controller.


@dataclass(frozen=True)
class Launch:
    """Enough to parse the arguments and load the plugins."""

    args: list[str]
    argv: list[str]
    plugins: list[str]
    seed: int
    broken: dict[str, str]
    """Collectors that ended an earlier lead, with the report to give in their place."""
    role: Role
    env: dict[str, str]
    watched: bool = False
    """The run is one of a watch: failures go first, and the lead notes what it imports."""


@dataclass(frozen=True)
class Prepare:
    """Enough to import torch and the conftests."""

    settings: Settings
    env: dict[str, str]


@dataclass(frozen=True)
class Identity:
    """What sets one worker apart from the others."""

    workerinput: dict[str, Any]
    env: dict[str, str]
    basetemp: Path | None
    keep_floods_in: Path | None


@dataclass(frozen=True)
class Configure:
    """Enough to go on and collect."""

    identity: Identity
    env: dict[str, str]
    """What the controller's own hooks have added."""
    varying: frozenset[str]
    """The keys of `workerinput` that differ between lanes."""


@dataclass(frozen=True)
class Serve:
    pass


@dataclass(frozen=True)
class Work:
    identity: Identity


class Run(NamedTuple):
    test: Address
    upcoming: Address | None
    max_memory: int
    leaks: tuple[Place, ...] = ()
    keeps_fixtures: bool = False
    """Keep all wide fixtures until told to unwind, whatever the upcoming test needs."""
    unseen: bool = False
    """Keep it from the reporting hooks."""
    is_only: bool = False
    """The worker runs no other test, so what this one leaves behind does not matter."""
    is_early: bool = False
    """It was sent while the last test ran, and is void unless that one's Done `takes_early`."""


@dataclass(frozen=True)
class Confirm:
    """Repeat a test, unseen, to learn whether it leaks."""

    test: Address
    leaks: tuple[Place, ...]
    outcomes: tuple[str, ...]
    """Of its phases, when it came under suspicion."""


@dataclass(frozen=True)
class Unwind:
    """The guess at the next test was wrong: tear down what this one does not share."""

    upcoming: Address | None


@dataclass(frozen=True)
class Retire:
    pass


# To the controller.


class Collecting(NamedTuple):
    id: str | None


@dataclass(frozen=True)
class ImportingTorch:
    env: dict[str, str]
    path: list[str]


class Warned(NamedTuple):
    text: str
    category: tuple[str, str]
    filename: str
    lineno: int
    when: str
    nodeid: str


@dataclass
class Collected:
    tests: list[Test] = field(default_factory=list)
    deselected: list[str] = field(default_factory=list)
    reports: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    listing: str = ""
    hazard: str | None = None
    needs_spawn: bool = False
    devices: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    torch: str | None = None
    leak_caveat: str | None = None
    elsewhere: list[str] = field(default_factory=list)
    """The tests of other shards."""
    import_seconds: dict[str, float] = field(default_factory=dict)
    lesson: Lesson | None = None


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Misused:
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Stop:
    """The suite asked to end the run."""

    how: Literal["exit", "shouldfail", "shouldstop"]
    reason: str
    status: int | None = None


class Phase(NamedTuple):
    name: PhaseName


class Deadline(NamedTuple):
    """pytest-timeout has started its timer, or with None stopped it."""

    seconds: float | None
    grace: float = 0


class ForJunit(NamedTuple):
    """What `record_xml_attribute` or, with no test id, `record_testsuite_property` was given."""

    test_id: str | None
    name: str
    value: str


class Traced(NamedTuple):
    file: str | None
    why_not: str = ""


class Shipment(NamedTuple):
    """A file for a controller on another machine."""

    kind: Literal["coverage", "trace"]
    name: str
    data: bytes


class Reported(NamedTuple):
    data: dict[str, Any]


@dataclass(frozen=True)
class Fatal:
    """The worker cannot go on, and is about to exit."""

    cause: Cause
    detail: str
    traceback: str = ""


@dataclass(frozen=True)
class Missing:
    why: str


class Done(NamedTuple):
    pollution: list[str]
    stale: bool
    """It is unfit for another test, through no fault of this one's."""
    imported: list[str]
    growth: int
    """Resident bytes that the worker has gained since it began."""
    peaks: dict[str, int]
    resident_before: int | None
    leak: LeakCheck | None
    fixtures_s: tuple[float, float]
    """On wide fixtures: the file's, and the session's."""
    has_saved_coverage: bool
    takes_early: bool


@dataclass(frozen=True)
class Finished:
    workeroutput: dict[str, Any]
    status: int
    """What a pytest_sessionfinish hook changed the exit status to, or 0."""
