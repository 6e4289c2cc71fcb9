"""What the dispatcher knows of tests, what it hears of them, and what it has a lane do."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from torchrig._records.devices import Usage
from torchrig._records.ending import Ending
from torchrig._records.inputs import Observed, Recorded
from torchrig._records.leaks import LeakCheck, Place
from torchrig._records.status import Draws, StartMethod
from torchrig._schedule.bundles import Placement
from torchrig._schedule.tolerances import Share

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
    looks_for_draws: bool = False
    """No test may follow one that has drawn, since it could find that one's numbers in a cache."""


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
    leaks: tuple[Place, ...]
    """Where it is checked for leaks."""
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
    shape: str = ""
    """Under `--changed`, a digest of its markers and fixtures."""

    @property
    def id(self) -> str:
        return self.address.id


class Run(NamedTuple):
    """The order that a worker gets for one attempt."""

    test: Address
    upcoming: Address | None
    max_memory: int
    leaks: tuple[Place, ...] = ()
    keeps_fixtures: bool = False
    """Keep all shared fixtures until told to unwind, whatever the upcoming test needs."""
    unseen: bool = False
    """It is only a repeat, so take no coverage or trace of it."""
    is_only: bool = False
    """The worker runs no other test, so what this one leaves behind does not matter."""
    is_early: bool = False
    """It was sent while the last test ran, and is void unless that one's Done `takes_early`."""


# Events.


class Done(NamedTuple):
    """The worker's own word that it has finished, teardown included."""

    pollution: list[str]
    is_spoiled: bool
    """It is unfit for another test, by this one's pollution or otherwise."""
    takes_early: bool
    imported: list[str]
    peaks: dict[str, int]
    resident_before: int | None
    growth: int
    """Resident bytes that the worker has gained since it began."""
    fixtures_s: tuple[float, float]
    """On shared fixtures: the file's, and the session's."""
    leak: LeakCheck | None
    fails_alone: bool
    usage: Usage | None = None
    """Of the devices, where there are any."""
    draws: Draws | None = None
    shares: Sequence[Share] = ()
    inputs: Observed | None = None
    recorded: Sequence[Recorded] = ()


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


class Confirmed(NamedTuple):
    check: LeakCheck
    fails_alone: bool = False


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
    CONFIRM_LEAK = auto()  # Repeat the test in a fresh worker. Answer Confirmed.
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

    leak: LeakCheck | None


class Blame(NamedTuple):
    test: int
    earlier: list[int]


class Move(NamedTuple):
    """Forget the worker and find another node. `condemned` has lost too many, and fails."""

    why: str
    condemned: int | None


Event = Attempted | Confirmed | NodeLost | bool | None
Action = Step | Admit | Wait | Begin | Attempt | TearDown | Publish | Blame | Move
