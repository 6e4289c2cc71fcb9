"""The collector's account: the tests, the reports, and whether it can be forked."""

import os
import sys
import warnings
import zlib
from collections.abc import Generator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import pytest

from torchrig._probes import devices, forking
from torchrig._probes.imports import before_import
from torchrig._probes.installed import project_folders
from torchrig._probes.seeds import Seeds
from torchrig._process import tree
from torchrig._process.fork.preload import TorchImport, preloadable
from torchrig._process.link import Link
from torchrig._pytest import marker, wire
from torchrig._pytest.child.catalogue import Catalogue
from torchrig._pytest.child.hooks.start import SessionStart
from torchrig._pytest.child.identity_watch import IdentityWatch
from torchrig._pytest.compat import dependency, end_hooks, peers, private, xdist
from torchrig._pytest.core_options import DEFAULT_TIMEOUT
from torchrig._pytest.hooks import ChildPart
from torchrig._pytest.messages import (
    Candidates,
    Collected,
    CollectionReports,
    Configure,
    Devices,
    EndHooks,
    Forking,
    OtherShards,
    Warned,
)
from torchrig._pytest.settings import Settings
from torchrig._records.shards import steady
from torchrig._schedule.bundles import Bond, Placement
from torchrig._schedule.events import Address, Ranks, Stop, Test


def _is_found_by_id(item: pytest.Item) -> bool:
    """pytest splits an argument at its first `[`, and what is before that at each `::`."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::" not in item.name.partition("[")[0] and not any(
        "::" in n or "[" in n for n in classes
    )


def _needs_device_sizes(test: Test) -> bool:
    return bool(test.gpu_memory) or any(check.needs_device_sizes for check in test.checks)


def _digest(values: object) -> str:
    return f"{zlib.crc32(ascii(values).encode()):x}"


class Collector:
    """Gives the controller its account of the suite. Make it before any conftest loads."""

    def __init__(
        self,
        link: Link,
        catalogue: Catalogue,
        seeds: Seeds,
        start: SessionStart,
        parts: Sequence[ChildPart],
        *,
        watched: bool,
    ) -> None:
        self._link = link
        self._catalogue = catalogue
        self._seeds = seeds
        self._start = start
        self._parts = parts
        self._is_watched = watched
        self._descriptions: dict[pytest.Item, Test] = {}
        self._candidates: list[pytest.Item] = []
        self._left_by_controller: set[pytest.Item] = set()
        self._tests: list[Test] = []
        self._packed_reports: list[dict[str, Any]] = []
        self._deselected: list[str] = []
        self._warnings: list[Warned] = []
        self._other_shards = OtherShards()
        self._reads_devices = False
        self._reported = False
        self._scopes: dict[object, str] = {}
        self._identity_read = self._identity_read_before_torch = False
        self._streams = forking.open_streams() if tree.LINUX else {}
        self.watch = IdentityWatch(self._on_identity_read, self._on_devices_read)
        self._inherited = devices.current.chosen()
        self._inherited_choices = devices.current.choices()
        before_import("torch", self._on_torch)

    def _on_torch(self) -> None:
        if not self._reported:
            self._link.send(TorchImport.now())

    def _on_identity_read(self) -> None:
        self._identity_read = True
        self._identity_read_before_torch |= "torch" not in sys.modules

    def _on_devices_read(self) -> None:
        self._reads_devices = True

    def begin(self, config: pytest.Config, settings: Settings, order: Configure) -> None:
        self._settings = settings
        self._config = config
        self._keep_floods_in = order.identity.keep_floods_in
        self._controller_selects = order.controller_selects
        if settings.shard is not None or order.controller_selects:
            self._catalogue.choose_left_out = self._choose_left_out

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
            self._list_tests(session.items)
        except pytest.UsageError as error:
            self._link.send(pytest.UsageError(*map(str, error.args)))
            raise
        except pytest.exit.Exception as stop:
            self._link.send(Stop("exit", stop.msg, stop.returncode))
            raise
        return result

    def _describe_all(self, items: list[pytest.Item]) -> list[Test]:
        new = [item for item in items if item not in self._descriptions]
        if new:
            self._remembered = set(filter(dependency.is_remembered, items))
            self._spans_files = bool(self._remembered) and dependency.spans_files(items)
            self._descriptions |= {item: self._describe(item) for item in new}
        return [self._descriptions[item] for item in items]

    def _choose_left_out(self, items: list[pytest.Item]) -> frozenset[Address]:
        """Return the tests of other shards, and those that the controller will not run."""
        tests = self._describe_all(items)
        self._candidates = list(compress(items, self._are_in_shard(tests)))
        wanted = {self._descriptions[item].address for item in self._candidates}
        if self._controller_selects and end_hooks.may_hear_of_selection(self._config):
            self._end_collection()
            candidates = self._describe_all(self._candidates)
            self._link.send(Candidates(candidates, list(self._catalogue.files)))
            wanted = self._link.receive()
            self._left_by_controller = {
                item for item in self._candidates if self._descriptions[item].address not in wanted
            }
        return frozenset(test.address for test in tests if test.address not in wanted)

    def _end_collection(self) -> None:
        for part in self._parts:
            part.rig_end_collection()

    def _are_in_shard(self, tests: list[Test]) -> list[bool]:
        shard = self._settings.shard
        if shard is None:
            return [True] * len(tests)
        from torchrig._schedule import costs

        are_ours = list(costs.in_shard(tests, shard, self._settings.timings))
        others = [test.id for test, is_ours in zip(tests, are_ours, strict=True) if not is_ours]
        pairs = sorted((steady(t.id), t.address.values) for t in tests if t.address.values)
        values = sorted(value for _, value in pairs)
        parameters = f"{_digest(values)}:{_digest(pairs)}" if pairs else ""
        self._other_shards = OtherShards(others, parameters)
        return are_ours

    def _list_tests(self, selected: list[pytest.Item]) -> None:
        """List those that the controller has left out too, since it accounts for them itself."""
        items = selected
        if self._left_by_controller:
            listed = {*selected, *self._left_by_controller}
            in_order = [item for item in self._candidates if item in listed]
            items = list(dict.fromkeys([*in_order, *selected]))
        self._tests = self._describe_all(items)
        self._descriptions = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._packed_reports.append(wire.pack_report(self._config, report, self._keep_floods_in))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += [item.nodeid for item in items if item not in self._left_by_controller]

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        if when == "collect":  # The controller has the earlier ones itself.
            self._warnings.append(wire.pack_warning(warning_message, when, nodeid))

    def _time_limits(self, item: pytest.Item, marked: dict[str, Any]) -> tuple[float, float]:
        """Return a test's timeout, and how long it may go on past that while it works."""
        settings = self._settings
        of_pytest_timeout = peers.marked_timeout(item)
        if "timeout" in marked:
            return marked["timeout"], 0
        if of_pytest_timeout is None:
            return settings.timeout, settings.longest
        if not (of_pytest_timeout and item.config.pluginmanager.has_plugin("timeout")):
            return of_pytest_timeout, 0
        # That plugin keeps its own limit, and ours only stands behind it. See TimeoutBridge.
        if not settings.timeout:
            return 0, settings.longest
        timeout = max(of_pytest_timeout, settings.timeout)
        if peers.times_only_the_call(item):
            timeout = max(timeout, DEFAULT_TIMEOUT)
        return timeout, settings.longest

    def _isolation(self, item: pytest.Item, marked: dict[str, Any], ranks: Ranks | None) -> str:
        # A planned crash must not take other tests' fixtures down with it.
        if marked.get("crashes") or (ranks and ranks.is_marked):
            return "test"
        by_default = "test" if peers.is_forked(item) else self._settings.isolate
        return str(marked.get("isolate", by_default))

    def _placement(self, item: pytest.Item, marked: dict[str, Any], *, seeded: bool) -> Placement:
        file = self._catalogue.addresses[item].file
        parent = item.parent or item
        scope = self._scopes.setdefault(parent, str(len(self._scopes)))  # Ids can repeat.
        bonds = xdist.bonds(item, file, parent.nodeid)
        if "group" in marked:
            bonds.append(Bond("group", marked["group"]))
        if seeded:  # Its tests draw from one stream, which a split would change.
            bonds.append(Bond("scope", file))
        if item in self._remembered:
            bonds.append(dependency.bond(file, across_files=self._spans_files))
        return Placement(file, scope, tuple(bonds), marked.get("slow"))

    def _describe(self, item: pytest.Item) -> Test:
        settings = self._settings
        address = self._catalogue.addresses[item]
        marked = marker.arguments(item)
        seeded = self._seeds.suite_seeds(address.file) and not peers.seeds_each_test(item.config)
        timeout, longest = self._time_limits(item, marked)
        ranks = marker.ranks(item, marked, settings.ranks) if settings.ray is None else None
        test = Test(
            address=address,
            location=item.location,
            placement=self._placement(item, marked, seeded=seeded),
            timeout=timeout,
            max_memory=marked.get("max_memory", settings.max_memory),
            isolate=self._isolation(item, marked, ranks),
            crashes=marked.get("crashes", False),
            gpus=marked.get("gpus", self._gpus_for(ranks)),
            checks=(),
            seeded_by_suite=seeded,
            is_found_by_id=_is_found_by_id(item),
            is_remembered=item in self._remembered,
            gpu_memory=marked.get("gpu_memory"),
            ranks=ranks,
            longest=longest,
            drawn_at_import=self._seeds.drawn_at_import(address.file),
        )
        for part in self._parts:
            test = part.rig_describe(item, marked, test)
        return test

    @cached_property
    def _visible(self) -> int:
        return len(devices.current.visible())

    def _gpus_for(self, ranks: Ranks | None) -> int | None:
        """Give each rank a GPU where there are enough, unless its backend has no use for one."""
        if ranks and ranks.backend != "gloo" and ranks.size <= self._visible:
            return ranks.size
        return None

    def report(self, session: pytest.Session, reporter: Any) -> None:
        """Send the account, and forget it, since every fork would inherit it."""
        config = session.config
        self._end_collection()
        self.watch.stop()
        seen_devices = self._devices(session)
        if self._settings.jobs == 1:
            self._identity_read = self._identity_read_before_torch = False
        config.pluginmanager.unregister(self)
        reports = self._reports(session, reporter)
        hazard = self._hazard()
        hooks = EndHooks(
            are_present=bool(self._start.acting_at_the_end(config)),
            may_undo_the_start=self._start.has_prepared(config),
            may_read_items=end_hooks.may_read_items(config),
        )
        torch = sys.modules.get("torch")
        self._import_for_forks()
        collected = Collected(
            tests=self._tests,
            left_out=self._catalogue.left_out,
            files=list(self._catalogue.files),
            import_seconds=self._catalogue.import_seconds,
            needs_every_file=end_hooks.needs_every_file(config),
            torch=wire.plain(getattr(torch, "__version__", None)),
            reports=reports,
            forking=self._forking(hazard, has_torch=torch is not None),
            devices=seen_devices,
            end_hooks=hooks,
            other_shards=self._other_shards,
        )
        self._link.send(collected)
        self._tests = []
        self._packed_reports = []
        self._deselected = []
        self._warnings = []
        self._other_shards = OtherShards()
        self._reported = True

    def _reports(self, session: pytest.Session, reporter: Any) -> CollectionReports:
        config = session.config
        said = config.hook.pytest_report_collectionfinish(
            config=config, start_path=session.startpath, items=session.items
        )
        lines: list[str] = []
        for each in reversed(said):
            lines += [each] if isinstance(each, str) else each
        listing = ""
        if config.option.collectonly and reporter is not None:
            listing = private.listing(reporter, session.items)
        return CollectionReports(
            packed=self._packed_reports,
            deselected=self._deselected,
            warnings=self._warnings,
            lines=lines,
            listing=listing,
        )

    def _import_for_forks(self) -> None:
        for part in self._parts:
            part.rig_before_forks(self._tests)
        if any(test.ranks for test in self._tests):
            from torchrig._pytest.child.ranks import rank  # noqa: F401

    def _forking(self, hazard: str | None, *, has_torch: bool) -> Forking:
        not_to_copy = {name for part in self._parts for name in part.own_variables}
        return Forking(
            hazard=hazard,
            # torch reads its variables once, and these may differ from worker to worker.
            needs_spawn=self._identity_read_before_torch and has_torch,
            env={name: value for name, value in os.environ.items() if name not in not_to_copy},
            modules=preloadable(list(sys.modules)),
            project_folders=list(project_folders()) if self._is_watched else [],
        )

    def _devices(self, session: pytest.Session) -> Devices:
        names = devices.current.visible()
        if not names or session.config.option.collectonly:
            return Devices(names, reads_variable=self._reads_devices)
        devices.current.leave_exclusive_devices()
        sets_variable = devices.current.choices() != self._inherited_choices
        reads_worker_id = self._identity_read or any(
            "worker_id" in getattr(item, "fixturenames", ()) for item in session.items
        )
        rooms = {}
        if any(map(_needs_device_sizes, self._tests)):
            # Other workers may pick others of those that this process inherited.
            others = devices.current.among(self._inherited) if reads_worker_id else []
            rooms = devices.current.rooms(list(dict.fromkeys(names + others)))
        return Devices(
            names=names,
            rooms=rooms,
            reads_worker_id=reads_worker_id,
            reads_variable=self._reads_devices,
            sets_variable=sets_variable,
        )

    def _hazard(self) -> str | None:
        if self._settings.ranks:
            return "each rank imports the suite with its own variables"
        if self._identity_read:
            return "the suite reads its xdist worker id before any test runs"
        reason = self._start.why_unshareable(self._config)
        if reason:
            return reason
        if not tree.LINUX:
            return None
        reason = forking.hazard_of_suite()
        if reason:
            return f"{reason} during collection"
        known = {
            *self._streams,
            *peers.own_descriptors(self._config),
            *private.own_descriptors(self._config),
        }
        forking.suspect({n: name for n, name in forking.open_streams().items() if n not in known})
        return None
