"""What a feature may ask of the core, and what the core tells it.

A feature has a part in the controller, a part in the collector and the workers, or both. Each is
a subclass of a class below, and overrides the hooks that it needs. They stand in the order that
they are called in. The core calls each hook of every part in the order of `features.NAMES`, so
among hooks named `around`, an earlier feature's encloses a later one's.

A part that needs pytest's own hooks registers itself as a pytest plugin.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from torchrig._baseline.imports import CodePaths
    from torchrig._probes.seeds import Seeds
    from torchrig._process.link import Link
    from torchrig._pytest.child.catalogue import Catalogue
    from torchrig._pytest.child.device_watch import DeviceWatch
    from torchrig._pytest.child.ranks.rank import Rank
    from torchrig._pytest.controller.attempt import Attempt
    from torchrig._pytest.controller.live_run import LiveRun
    from torchrig._pytest.controller.machines import Local, OnCluster
    from torchrig._pytest.controller.results import Result
    from torchrig._pytest.controller.worker_handle import LaneContext
    from torchrig._pytest.messages import Collected, Confirm, Shipment
    from torchrig._pytest.settings import Settings
    from torchrig._records.run import RunRecord
    from torchrig._schedule.events import Address, Confirmed, Run, Test
    from torchrig._schedule.findings import Finding

Around = contextlib.AbstractContextManager[object]
_NOTHING_AROUND = contextlib.nullcontext()


@dataclass(frozen=True, kw_only=True)
class ChildContext:
    """What a feature's part gets in a collector or a worker."""

    config: pytest.Config
    settings: "Settings"
    link: "Link"
    """To the controller. Post `News`, a `Remark`, or a `Finding` that must outlive a crash."""
    seeds: "Seeds"
    catalogue: "Catalogue"
    is_collector: bool
    baseline: "CodePaths | None"
    """Where the project's code is, if this process runs another version than today's."""


class ChildPart:
    """A feature's part in the collector and the workers. It is made before any conftest loads.

    A worker may be a fork of the collector, and then has the collector's part.
    """

    own_variables: Sequence[str] = ()
    """The environment variables that it sets for this process, and that no other should copy."""

    def __init__(self, context: ChildContext) -> None:
        self.context = context

    # In the collector.

    def rig_describe(self, item: pytest.Item, marked: Mapping[str, Any], test: "Test") -> "Test":
        """Return the test, with any checks or details. `marked` has its marker's arguments."""
        return test

    def rig_end_collection(self) -> None:
        """Every file has been imported. This may be called twice."""

    def rig_before_forks(self, tests: Sequence["Test"]) -> None:
        """Import what workers will need for these tests, so that forks inherit it."""

    # In each process that may run tests, or fork those that do.

    def rig_save(self) -> None:
        """Write out what a crash would lose. It is called after collection and each test."""

    def rig_before_tests(self) -> None:
        """Collection is over. Register any plugin that goes round tests."""

    def rig_before_serving(self) -> None:
        """This process is about to become the fork server."""

    # In a worker.

    def rig_begin_work(self, devices: "DeviceWatch | None", rank: "Rank | None") -> None:
        """This process has become a worker, on these devices and as this rank."""

    def rig_around_import(self) -> Around:
        """A worker that was not forked after collection is importing a test file."""
        return _NOTHING_AROUND

    def rig_before_test(self, item: pytest.Item, order: "Run | Confirm") -> None:
        """The worker is about to run a test, or to repeat it."""

    def rig_around_test(self, item: pytest.Item, order: "Run") -> Around:
        """Go round a test's setup, call and teardown."""
        return _NOTHING_AROUND

    def rig_confirm(
        self, item: pytest.Item, order: "Confirm", repeat: Callable[[], list[pytest.TestReport]]
    ) -> None:
        """Look into a suspicion of this feature's. `repeat` runs the test once, unseen."""

    def rig_around_late_teardown(self, item: pytest.Item) -> Around:
        """Go round the teardown of the shared fixtures that were kept after this test."""
        return _NOTHING_AROUND

    def rig_before_thaw(self) -> None:
        """The suite has called `gc.collect`, which is about to free objects that were frozen."""

    def rig_findings(self, item: pytest.Item, *, has_raised: bool) -> Iterable["Finding"]:
        """Return what has been learnt of a test, of its repeats or of its late teardown.

        These are lost if the worker dies, or if another rank must be ended. Post to the link a
        finding that must count even then.
        """
        return ()

    def rig_end_work(self) -> None:
        """The last test has run, and the session's last hooks are about to."""

    def rig_end_session(self) -> None:
        """Those hooks have run. This is the last chance to post anything."""


class LanePart:
    """A feature's part in one lane, where it may start workers of its own between tests."""

    async def rig_confirm(self, first: "Attempt", *, is_beside: bool) -> "Confirmed | None":
        """Settle a suspicion among the attempt's findings, or return None if none is its own.

        The lane's own worker is still alive if this `is_beside` it.
        """
        return None

    async def rig_inquire(self, index: int, earlier: list[int]) -> None:
        """Look into a test that failed after these others. The lane has no more tests to run."""

    async def rig_retire(self) -> None:
        """End any worker of its own, since the lane is ending its worker."""

    def rig_forget(self) -> None:
        """The lane's node has been lost, with all its workers."""


@dataclass(frozen=True, kw_only=True)
class ControllerContext:
    """What a feature's part gets in the controller."""

    config: pytest.Config
    settings: "Settings"
    """The number of jobs may yet change. `LiveRun.settings` has the last word on it."""
    record: "RunRecord"
    machines: "Local | OnCluster"
    heeding_interrupts: Callable[[], Around]
    """For long work as the part is made. Within it, Ctrl-C and SIGTERM end the run in order."""

    @property
    def only_looks(self) -> bool:
        """Say whether the run lists tests or sets them up, and calls none."""
        # Before pytest 9, `option` is empty until the conftests have been loaded.
        given = vars(self.config.known_args_namespace) | vars(self.config.option)
        return bool(self.settings.plan or given["collectonly"] or given.get("setuponly"))


class ControllerPart:
    """A feature's part in the controller. It is made before any conftest loads."""

    changes_the_project = False
    """It may write the project's files as it is made, so it is made before the other parts."""
    selects = False
    """It leaves tests out, so the collector must ask `rig_wanted` before its hooks see them."""

    def __init__(self, context: ControllerContext) -> None:
        self.context = context

    def rig_values(self) -> Mapping[str, object]:
        """Return values to add to every process's settings, by the names of their `Key`s."""
        return {}

    def rig_has_nothing_to_run(self) -> bool:
        """Return True on proof that no test need run. Then nothing is imported or collected."""
        return False

    def rig_started(self) -> None:
        """The collector has all that it needs to import the conftests, and is at work."""

    def rig_before_collection(self) -> None:
        """The controller's own hooks have started the session."""

    def rig_hear(self, news: object) -> None:
        """Take the value of any `News` that a collector or a worker has posted."""

    def rig_wanted(self, tests: Sequence["Test"], files: Sequence[str]) -> set["Address"]:
        """Return the tests that may run, if it `selects`."""
        return {test.address for test in tests}

    def rig_select(self, collected: "Collected") -> "Collected":
        """Return the collection with the tests to run, in their order."""
        return collected

    def rig_around_tests(self, run: "LiveRun") -> Around:
        """Go round the running of all tests. Afterwards, `run` can rerun some."""
        return _NOTHING_AROUND

    def rig_in_lane(self, context: "LaneContext", lane: int) -> LanePart | None:
        """Return its part in this lane, if it has one."""
        return None

    def rig_credit(self, index: int, findings: Sequence["Finding"]) -> None:
        """Take findings that count for the run's test with this index. More may follow."""

    def rig_judge(self, result: "Result", confirmed: "Finding | None") -> None:
        """Add to a test's record or fail it, after any retries. A rerun is judged too."""

    def rig_worker_ended(self, unsaved_tests: int) -> None:
        """A worker is gone. If it died, `rig_save` may have been too late for this many tests."""

    def rig_shipment(self, shipment: "Shipment", their_root: str) -> None:
        """Take a file from a worker on another machine, where the project is in `their_root`."""

    def rig_leave_node(self, node: Any) -> None:
        """Fetch what is wanted from a node of the cluster, whose workers have ended."""

    def rig_settle(self, session: pytest.Session) -> None:
        """Add notes or faults to the record. The exit status is about to be decided by it."""

    def rig_around_last_hooks(self) -> Around:
        """Go round the other plugins' `pytest_sessionfinish` in the controller."""
        return _NOTHING_AROUND

    def rig_finish(self, status: int) -> Iterable[str]:
        """Write its own files, and return any warnings. An interrupted run comes here too."""
        return ()
