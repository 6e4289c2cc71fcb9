"""What the controller and its pytest processes say to each other.

The collector is the first such process. It collects for the controller, and then becomes the
fork server or, where forking it is unsafe, the first worker.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torchrig._process.fork.packages import ImportedPackages
from torchrig._pytest.options import Settings
from torchrig._records.devices import Room
from torchrig._records.ending import Cause
from torchrig._records.inputs import Recorded
from torchrig._records.leaks import Place
from torchrig._schedule.events import Address, Ranks, Test

if TYPE_CHECKING:
    from torchrig._baseline.imports import CodePaths

WORKER_VARIABLE = "PYTEST_XDIST_WORKER"
STORE_VARIABLE = "TORCHRIG_RANKS_STORE"


class Role(Enum):
    """What a pytest process is for. A lazy worker imports only the files whose tests it gets."""

    COLLECTOR = auto()
    WORKER = auto()
    LAZY_WORKER = auto()


# From the controller.


class Launch(NamedTuple):
    """Enough to parse the arguments and load the plugins."""

    args: list[str]
    argv: list[str]
    plugins: list[str]
    seed: int
    broken: dict[str, str]
    """Files that ended an earlier collector, with the report to give in their place."""
    role: Role
    watched: bool = False
    """The run is one of a watch: failures go first, and the collector notes what it imports."""
    cwd: str | None = None
    code: "CodePaths | None" = None
    """These two are a baseline's."""


class Prepare(NamedTuple):
    """Enough to import torch and the conftests."""

    settings: Settings
    env: dict[str, str]


class Rank(NamedTuple):
    """A worker's place in a group."""

    number: int
    of: Ranks


class Identity(NamedTuple):
    """What sets one worker apart from the others. Sent alone, it is the order to be a worker."""

    workerinput: dict[str, Any]
    env: dict[str, str]
    basetemp: Path | None
    keep_floods_in: Path | None
    settings: Settings
    """The number of jobs may have been raised since collection."""
    rooms: dict[str, Room]
    unspread: list[str]
    """The order of devices to go back to, should the suite turn out to pick its own."""
    rank: Rank | None = None
    seed: int | None = None
    """If it is not the run's."""


class Configure(NamedTuple):
    """Enough to go on and collect."""

    identity: Identity
    env: dict[str, str]
    """What the controller's own hooks have added."""
    varying: frozenset[str]
    """The keys of `workerinput` that differ between lanes."""
    left_out: frozenset[Address] = frozenset()
    """The tests that the collector was made to deselect."""
    controller_selects: bool = False
    """The controller will run only some of the tests, and answers `Candidates`."""


class Serve(NamedTuple):
    """Be the fork server."""


class Confirm(NamedTuple):
    """Repeat a test, unseen, to learn whether it leaks."""

    test: Address
    leaks: tuple[Place, ...]
    outcomes: tuple[str, ...]
    """Of its phases, when it came under suspicion."""


class Recall(NamedTuple):
    """How some tests went in other workers, phase by phase, for a plugin that goes by that."""

    outcomes: list[tuple[Address, dict[str, str]]]


class Import(NamedTuple):
    """For a lazy worker: import these test files, in this order."""

    files: list[str]


class Unwind(NamedTuple):
    """The guess at the next test was wrong: tear down what this one does not share."""

    upcoming: Address | None


class Retire(NamedTuple):
    """End the session."""

    is_heard: bool = False
    """The controller will answer `AskResults` and `ClearsUp`."""
    is_rerun: bool = False
    """The worker's tests were not the run's own."""


# To the controller. A phase's name and a packed report come bare, since that is quickest.


class Collecting(NamedTuple):
    id: str | None


class Candidates(NamedTuple):
    """The collected tests. The answer is the addresses of those that may run."""

    tests: list[Test]
    files: list[str]


class Warned(NamedTuple):
    text: str
    category: tuple[str, str]
    filename: str
    lineno: int
    when: str
    nodeid: str


@dataclass
class Collected:
    """The collector's account of the suite, and of whether it can be forked."""

    tests: list[Test] = field(default_factory=list)
    deselected: list[str] = field(default_factory=list)
    reports: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    listing: str = ""
    hazard: str | None = None
    needs_spawn: bool = False
    devices: list[str] = field(default_factory=list)
    rooms: dict[str, Room] = field(default_factory=dict)
    """Measured only if workers need them."""
    reads_worker_id: bool = False
    reads_devices: bool = False
    sets_devices: bool = False
    """These two speak of the variable that lists them."""
    env: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    torch: str | None = None
    leak_caveat: str | None = None
    elsewhere: list[str] = field(default_factory=list)
    """The tests of other shards."""
    import_seconds: dict[str, float] = field(default_factory=dict)
    packages: ImportedPackages | None = None
    has_end_hooks: bool = False
    """Some plugin acts as a session ends."""
    has_prepared: bool = False
    """The session's start asked for something that its end could clear away."""
    needs_every_file: bool = False
    may_read_items: bool = False
    """These two are reasons for each worker to import all the test files."""
    left_out: frozenset[Address] = frozenset()
    files: list[str] = field(default_factory=list)
    """The test files, in the order of their import."""
    parameters: str = ""
    """See `Shard.parameters`."""
    is_in_order: bool = False
    """The likeliest to fail have been put first."""


class Again(NamedTuple):
    """A rank says whether it wants another repeat, and is told whether any of them does."""

    is_wanted: bool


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


class Fatal(NamedTuple):
    """The worker cannot go on, and is about to exit."""

    cause: Cause
    detail: str
    traceback: str = ""


class Remark(NamedTuple):
    """For the summary. A fault also fails the run."""

    text: str
    is_fault: bool = False


class HasLoaded(NamedTuple):
    """The modules and libraries in another commit's worker, some of which may be today's."""

    files: list[str]


class Missing(NamedTuple):
    why: str


class AskResults(NamedTuple):
    """Answered by the run's results in one category or, for None, by the count of each."""

    category: str | None


class ClearsUp(NamedTuple):
    """A hook at the session's end is about to do this, and waits for any answer."""

    deed: str


class Summary(NamedTuple):
    """What a hook wrote for the terminal, of things that only this worker knows."""

    text: str


class Finished(NamedTuple):
    workeroutput: dict[str, Any]
    status: int
    """What a hook changed the exit status to, or 0."""
    remembering: list[str]
    """The project's plugins that follow tests, and whose variables have changed."""
    partly_informed: list[str]
    """The project's plugins whose `pytest_sessionfinish` saw what no other process will."""
    forgiven: int = 0
    """How many failures it had, if a hook then changed the exit status to 0."""
    recorded: Recorded | None = None
    """Under `--changed`, what its last hooks depended on."""


class Building(NamedTuple):
    """A watched run has begun to build the project."""


class WatchedRun(NamedTuple):
    """What one run tells its watch."""

    imported: ImportedPackages | None
    """None if the suite could not be collected."""
    roots: set[Path]
    was_stale: bool
    """The suite now sets other variables than the fork server's packages saw, so nothing ran."""
    was_misused: bool = False
    has_built: bool = False
    """It built the project, and ran nothing."""
