"""What the dispatcher knows of tests, what it hears of them, and what it has a lane do."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from torchrig._records.devices import Usage
from torchrig._records.ending import Ending
from torchrig._records.status import Draws, StartMethod
from torchrig._schedule.bundles import Placement
from torchrig._schedule.findings import Check, Finding

PhaseName = Literal["setup", "call", "teardown"]


class Address(NamedTuple):
    """Finds a test in another process, whose collection may differ."""

    id: str
    occurrence: int
    file: str
    verdict_marks: tuple[str, ...]
    """Hooks add these, and may add others when they see fewer tests."""
    rig_marks: int = 0
    values: str = ""
    """A digest of its parameters, if their order may differ between processes."""


class Ranks(NamedTuple):
    """The processes that run a distributed test together."""

    size: int
    backend: str | None = None
    """Of the default group that they find ready, if any."""
    is_marked: bool = False
    """The test asks for them itself, and so they share their temporary folders."""


class Circumstances(NamedTuple):
    """What sets a rerun apart from the run's own. Only those alike in this share a worker."""

    seed: int
    imports_again: bool = False
    """Its worker imports its file afresh, and no other."""
    baseline: int | None = None
    """The number under which `Workers` knows it."""


class Test(NamedTuple):
    """One collected test, with the settings that hold for it."""

    address: Address
    location: tuple[str, int | None, str]
    placement: Placement
    timeout: float
    max_memory: int
    isolate: str
    crashes: bool
    gpus: int | None
    checks: tuple[Check, ...]
    seeded_by_suite: bool
    is_found_by_id: bool = True
    is_remembered: bool = False
    """A plugin decides by the results of such tests, so a fresh worker must be told them."""
    gpu_memory: int | None = None
    ranks: Ranks | None = None
    drawn_at_import: Draws = Draws.NOTHING
    rerun: Circumstances | None = None
    longest: float = 0
    """Where no limit was given, how long it may go on past `timeout` while it does some work."""
    details: tuple[object, ...] = ()
    """What features have noted of it as it was collected, for their parts in the controller."""

    @property
    def id(self) -> str:
        return self.address.id

    def with_check(self, check: Check) -> "Test":
        return self._replace(checks=(*self.checks, check))

    def with_detail(self, detail: object) -> "Test":
        return self._replace(details=(*self.details, detail))

    def unchecked(self) -> "Test":
        return self._replace(checks=())


class Run(NamedTuple):
    """The order that a worker gets for one attempt."""

    test: Address
    upcoming: Address | None
    max_memory: int
    checks: tuple[Check, ...] = ()
    keeps_fixtures: bool = False
    """Keep all shared fixtures until told to unwind, whatever the upcoming test needs."""
    unseen: bool = False
    """It is a rerun, and must leave no mark on what the run measures."""
    is_only: bool = False
    """The worker runs no other test, so what this one leaves behind does not matter."""
    is_early: bool = False
    """It was sent while the last test ran, and is void unless that one's Done `takes_early`."""


# Events.


class Memory(NamedTuple):
    """What a worker has used during one attempt, in bytes."""

    peaks: dict[str, int]
    """Under "resident" its own, and under each device's name its allocator's."""
    resident_before: int | None
    growth: int
    """What it has gained since it began to work."""


class Done(NamedTuple):
    """The worker's own word that it has finished, teardown included."""

    is_spoiled: bool
    """It is unfit for another test, by this one's pollution or otherwise."""
    takes_early: bool
    """It goes on to a test that was sent early."""
    pollution: Sequence[str] = ()
    imported: Sequence[str] = ()
    """The installed modules that it has loaded, which a fork server could load ahead."""
    memory: Memory = Memory({}, None, 0)
    fixtures_s: tuple[float, float] = (0, 0)
    """On shared fixtures: the file's, and the session's."""
    usage: Usage | None = None
    """Of the devices, where there are any."""
    findings: Sequence[Finding] = ()


class Stop(NamedTuple):
    """The suite asked to end the run."""

    how: Literal["exit", "shouldfail", "shouldstop"]
    reason: str
    status: int | None = None


class Attempted(NamedTuple):
    """How a worker got on with a test, or with tearing fixtures down."""

    done: Done | None
    ending: Ending | None
    phase: PhaseName | None
    failed: bool
    called: bool
    """The call passed, or failed as expected."""
    stop: Stop | None
    seconds: float
    start_method: StartMethod
    was_importing: bool = False
    had_company: bool = False
    """Another worker was on its devices."""
    has_hung: bool = False
    """pytest-timeout failed it, and its worker lives on."""
    posted: Sequence[Finding] = ()
    """The findings that were sent ahead of `done`."""


class Confirmed(NamedTuple):
    """What came of a suspicion."""

    finding: Finding
    fails_alone: bool = False
    """The test could not be repeated, perhaps for something that the lane's worker holds."""


class NodeLost(NamedTuple):
    why: str


# Actions.


class Step(Enum):
    """An action that needs no details. The lane answers None unless it says otherwise here."""

    PLACE = auto()  # Wait for a machine. Answer False if the run is over first.
    IDLE = auto()  # Wait until tests are given back, or the run is over.
    RETIRE = auto()  # End the worker. Answer True if its last hooks wait to clear something up.
    AWAIT_PAUSE = auto()  # Wait until every lane that has tests to run has paused.
    LET_CLEAR_UP = auto()  # Let those hooks go on, and the worker end.
    AWAIT_CLEARING = auto()  # Wait until no lane's worker is clearing up.
    TRY_WITHOUT_FORK = auto()  # Answer True if forking made the last attempt crash or hang.
    RETRY = auto()  # Report the last attempt as a rerun.
    RUN_AGAIN_ALONE = auto()  # Note that the last attempt ran out of device memory beside others.
    ACCEPT = auto()  # Take the last attempt for the test's result.
    CUT_SHORT = auto()  # The suite ended the run in the last attempt. Report what was heard.
    RECORD_FAULT = auto()  # The worker died between tests, which fails the run and no test.
    AWAIT_OTHERS = auto()  # Wait until no lane is running tests.
    CONFIRM = auto()  # Have a feature settle its suspicion in a fresh worker. Answer Confirmed.
    CLOSE = auto()  # Report the accepted result's teardown, which gives the test its verdict.
    WIND_UP = auto()  # There are no tests left for this lane just now.
    FINISH = auto()


class Sharing(Enum):
    """What an attempt lets go on beside it."""

    SHARES = auto()
    EXCLUDES = auto()  # No other test runs on its devices.
    EMPTIES = auto()  # No other worker is on them at all.
    ALONE = auto()  # No other test runs anywhere.


class Admit(NamedTuple):
    """Wait for room on the devices. Answer False if the lane's worker must first end."""

    test: int
    sharing: Sharing = Sharing.SHARES
    repeats: bool = False


class Wait(NamedTuple):
    until: float


class Begin(NamedTuple):
    test: int


class Attempt(NamedTuple):
    """Send these orders, to a new worker if there is none, and answer Attempted for `test`."""

    test: int
    orders: list[Run]
    alone: bool
    after: Sequence[int] = ()
    """In a replay, the tests that the new worker first runs unseen."""
    ahead: int = 0
    """How many tests the worker has been sent beyond this one."""


class TearDown(NamedTuple):
    """Tear down the fixtures that `upcoming` does not share, and answer Attempted."""

    upcoming: Address | None
    served_others: bool


class Publish(NamedTuple):
    """Report the accepted result as far as its teardown, which shared fixtures may yet fail."""

    confirmed: Finding | None


class Inquire(NamedTuple):
    """Let features look into a test that failed after these others."""

    test: int
    earlier: list[int]


class Move(NamedTuple):
    """Forget the worker and find another node. `condemned` has lost too many, and fails."""

    why: str
    condemned: int | None


Event = Attempted | Confirmed | NodeLost | bool | None
Action = Step | Admit | Wait | Begin | Attempt | TearDown | Publish | Inquire | Move
