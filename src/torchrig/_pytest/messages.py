"""What the controller and its pytest processes say to each other.

The collector is the first such process. It collects for the controller, and then becomes the
fork server or, where forking it is unsafe, the first worker.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torchrig._pytest.settings import Settings
from torchrig._records.devices import Room
from torchrig._records.ending import Cause
from torchrig._schedule.events import Address, Ranks, Test
from torchrig._schedule.findings import Check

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
    rooms: Mapping[str, Room]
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
    """Repeat a test, unseen, to settle a suspicion that one of its checks has raised."""

    test: Address
    checks: tuple[Check, ...]
    outcomes: tuple[str, ...]
    """Of its phases, when it came under suspicion."""

    @property
    def unseen(self) -> bool:
        return True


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


class CollectionReports(NamedTuple):
    """What pytest's hooks and terminal were told of the collection."""

    packed: Sequence[dict[str, Any]] = ()
    """The report of each folder, file and class."""
    deselected: Sequence[str] = ()
    warnings: Sequence[Warned] = ()
    lines: Sequence[str] = ()
    """What plugins have added after the count of tests."""
    listing: str = ""
    """What `--collect-only` prints."""

    @property
    def failed_ids(self) -> list[str]:
        return [report["nodeid"] for report in self.packed if report["outcome"] == "failed"]


class Forking(NamedTuple):
    """Whether the collector can be forked, and what another fork server would need."""

    hazard: str | None = None
    """Why it cannot."""
    needs_spawn: bool = False
    """No process that has imported torch can be forked either."""
    env: Mapping[str, str] = {}
    modules: Sequence[str] = ()
    """The installed modules that the suite has imported."""
    project_folders: Sequence[str] = ()
    """In a watch, where the project's own code was found or looked for."""


class Devices(NamedTuple):
    """The GPUs that the suite sees, and how it chooses among them."""

    names: Sequence[str] = ()
    rooms: Mapping[str, Room] = {}
    """Measured only if workers need them."""
    reads_worker_id: bool = False
    reads_variable: bool = False
    sets_variable: bool = False
    """These two speak of the variable that lists the devices."""


class EndHooks(NamedTuple):
    """What the suite's plugins do as a session ends."""

    are_present: bool = False
    may_undo_the_start: bool = False
    """The session's start asked for something that its end could clear away."""
    may_read_items: bool = False


class OtherShards(NamedTuple):
    """What this shard must record, so that a merge can tell whether the shards fit together."""

    tests: Sequence[str] = ()
    parameters: str = ""
    """See `Shard.parameters`."""


@dataclass(frozen=True, kw_only=True)
class Collected:
    """The collector's account of the suite."""

    tests: list[Test] = field(default_factory=list)
    left_out: frozenset[Address] = frozenset()
    """The tests that it was made to deselect."""
    files: list[str] = field(default_factory=list)
    """The test files, in the order of their import."""
    import_seconds: dict[str, float] = field(default_factory=dict)
    needs_every_file: bool = False
    """Each worker must import all the test files, and not only those of its own tests."""
    is_in_order: bool = False
    """The likeliest to fail have been put first."""
    torch: str | None = None
    reports: CollectionReports = field(default_factory=CollectionReports)
    forking: Forking = field(default_factory=Forking)
    devices: Devices = field(default_factory=Devices)
    end_hooks: EndHooks = field(default_factory=EndHooks)
    other_shards: OtherShards = field(default_factory=OtherShards)


class News(NamedTuple):
    """What a feature tells its part in the controller, of no single attempt."""

    value: object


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


class Shipment(NamedTuple):
    """A file for a controller on another machine."""

    kind: str
    """Tells the feature that sent it."""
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


class Building(NamedTuple):
    """A watched run has begun to build the project."""


class WatchedRun(NamedTuple):
    """What one run tells its watch."""

    was_collected: bool
    roots: set[Path]
    was_misused: bool = False
    has_built: bool = False
    """It built the project, and ran nothing."""
