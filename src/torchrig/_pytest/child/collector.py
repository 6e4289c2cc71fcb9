"""The collector's account: the tests, the reports, and whether it can be forked."""

import os
import sys
import warnings
import zlib
from collections.abc import Generator, Sequence
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import pytest

from torchrig._probes import devices, forking
from torchrig._probes.imports import before_import
from torchrig._probes.seeds import Seeds
from torchrig._process import tree
from torchrig._process.fork.packages import ImportLog
from torchrig._process.fork.preload import TorchImport, preloadable
from torchrig._process.link import Link
from torchrig._pytest import marker, wire
from torchrig._pytest.child.catalogue import Catalogue
from torchrig._pytest.child.hooks.start import SessionStart
from torchrig._pytest.child.identity_watch import IdentityWatch
from torchrig._pytest.compat import dependency, end_hooks, peers, private, xdist
from torchrig._pytest.messages import Candidates, Collected, Configure
from torchrig._pytest.options import DEFAULT_TIMEOUT, Settings
from torchrig._records.shards import steady
from torchrig._schedule.bundles import Bond, Placement
from torchrig._schedule.events import Address, Ranks, Stop, Test

if TYPE_CHECKING:
    from torchrig._pytest.child.inputs import Inputs


def _is_found_by_id(item: pytest.Item) -> bool:
    """pytest splits an argument at its first `[`, and what is before that at each `::`."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::" not in item.name.partition("[")[0] and not any(
        "::" in n or "[" in n for n in classes
    )


class Collector:
    """A plugin, made before the first conftest is imported."""

    def __init__(
        self, link: Link, catalogue: Catalogue, seeds: Seeds, start: SessionStart, *, watched: bool
    ) -> None:
        self._start = start
        self.inputs: Inputs | None = None
        self._descriptions: dict[pytest.Item, Test] = {}
        self._candidates: list[pytest.Item] = []
        self._left_by_controller: set[pytest.Item] = set()
        self._imports = ImportLog() if watched else None
        self._link = link
        self._catalogue = catalogue
        self._seeds = seeds
        self._collected = Collected()
        self._reported = False
        self._scopes: dict[object, str] = {}
        self._identity_read = self._identity_read_before_torch = False
        self._streams = forking.open_streams() if tree.LINUX else {}
        self.watch = IdentityWatch(self._on_identity_read, self._on_devices_read)
        self._inherited = devices.current.chosen()
        before_import("torch", self._on_torch)

    def _on_torch(self) -> None:
        if not self._reported:
            self._link.send(TorchImport.now())

    def _on_identity_read(self) -> None:
        self._identity_read = True
        self._identity_read_before_torch |= "torch" not in sys.modules

    def _on_devices_read(self) -> None:
        self._collected.reads_devices = True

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
        if new := [item for item in items if item not in self._descriptions]:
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
            self._send_recorded()
            candidates = self._describe_all(self._candidates)
            self._link.send(Candidates(candidates, list(self._catalogue.files)))
            wanted = self._link.receive()
            self._left_by_controller = {
                item for item in self._candidates if self._descriptions[item].address not in wanted
            }
        return frozenset(test.address for test in tests if test.address not in wanted)

    def _send_recorded(self) -> None:
        if self.inputs is not None and (recorded := self.inputs.end_collection()) is not None:
            self._link.post(recorded)

    def _are_in_shard(self, tests: list[Test]) -> list[bool]:
        if (shard := self._settings.shard) is None:
            return [True] * len(tests)
        from torchrig._schedule import costs

        if pairs := sorted((steady(t.id), t.address.values) for t in tests if t.address.values):
            values = sorted(value for _, value in pairs)
            digests = (zlib.crc32(ascii(each).encode()) for each in (values, pairs))
            self._collected.parameters = ":".join(f"{each:x}" for each in digests)
        are_ours = list(costs.in_shard(tests, shard, self._settings.timings))
        self._collected.elsewhere = [
            test.id for test, is_ours in zip(tests, are_ours, strict=True) if not is_ours
        ]
        return are_ours

    def _list_tests(self, selected: list[pytest.Item]) -> None:
        """List those that the controller has left out too, since it accounts for them itself."""
        items = selected
        if self._left_by_controller:
            listed = {*selected, *self._left_by_controller}
            in_order = [item for item in self._candidates if item in listed]
            items = list(dict.fromkeys([*in_order, *selected]))
        collected, catalogue = self._collected, self._catalogue
        collected.tests = self._describe_all(items)
        collected.left_out = catalogue.left_out
        self._descriptions = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collected.reports.append(wire.pack_report(self._config, report, self._keep_floods_in))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._collected.deselected += [
            item.nodeid for item in items if item not in self._left_by_controller
        ]

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        if when == "collect":  # The controller has the earlier ones itself.
            self._collected.warnings.append(wire.pack_warning(warning_message, when, nodeid))

    def _describe(self, item: pytest.Item) -> Test:
        settings, address = self._settings, self._catalogue.addresses[item]
        marked = marker.arguments(item)
        parent = item.parent or item
        scope = self._scopes.setdefault(parent, str(len(self._scopes)))  # Ids can repeat.
        bonds = xdist.bonds(item, address.file, parent.nodeid)
        if "group" in marked:
            bonds.append(Bond("group", marked["group"]))
        seeded = self._seeds.suite_seeds(address.file) and not peers.seeds_each_test(item.config)
        if seeded:  # Its tests draw from one stream, which a split would change.
            bonds.append(Bond("scope", address.file))
        if is_remembered := item in self._remembered:
            bonds.append(dependency.bond(address.file, across_files=self._spans_files))
        timeout = marked.get("timeout", peers.marked_timeout(item))
        longest = settings.longest if timeout is None else 0
        if "timeout" not in marked and timeout and item.config.pluginmanager.has_plugin("timeout"):
            longest = settings.longest
            timeout = settings.timeout and max(timeout, settings.timeout)  # See TimeoutBridge.
            if peers.times_only_the_call(item):
                timeout = timeout and max(timeout, DEFAULT_TIMEOUT)
        isolate = marked.get("isolate", "test" if peers.is_forked(item) else settings.isolate)
        crashes = marked.get("crashes", False)
        ranks = marker.ranks(item, marked, settings.ranks) if settings.ray is None else None
        return Test(
            address=address,
            location=item.location,
            placement=Placement(address.file, scope, tuple(bonds), marked.get("slow")),
            timeout=settings.timeout if timeout is None else timeout,
            max_memory=marked.get("max_memory", settings.max_memory),
            # A planned crash must not take other tests' fixtures down with it.
            isolate="test" if crashes or (ranks and ranks.is_marked) else isolate,
            crashes=crashes,
            gpus=marked.get("gpus", self._gpus_for(ranks)),
            leaks=marker.leak_places(item, marked.get("leaks"), settings.leaks),
            seeded_by_suite=seeded,
            is_found_by_id=_is_found_by_id(item),
            is_remembered=is_remembered,
            gpu_memory=marked.get("gpu_memory"),
            ranks=ranks,
            longest=longest,
            drawn_at_import=self._seeds.drawn_at_import(address.file),
            shape="" if self.inputs is None else self.inputs.shape_of(item),
        )

    @cached_property
    def _visible(self) -> int:
        return len(devices.current.visible())

    def _gpus_for(self, ranks: Ranks | None) -> int | None:
        """Each rank gets one of its own where there are enough, unless it has no use for one."""
        return (
            ranks.size
            if ranks and ranks.backend != "gloo" and ranks.size <= self._visible
            else None
        )

    def report(self, session: pytest.Session, reporter: Any) -> None:
        config, collected = session.config, self._collected
        self._send_recorded()
        self.watch.stop()
        self._describe_devices(session)
        if self._settings.jobs == 1:
            self._identity_read = self._identity_read_before_torch = False
        config.pluginmanager.unregister(self)
        for lines in reversed(
            config.hook.pytest_report_collectionfinish(
                config=config, start_path=session.startpath, items=session.items
            )
        ):
            collected.lines += [lines] if isinstance(lines, str) else lines
        if config.option.collectonly and reporter is not None:
            collected.listing = private.listing(reporter, session.items)
        collected.hazard = self._hazard()
        collected.has_end_hooks = bool(self._start.acting_at_the_end(config))
        collected.has_prepared = self._start.has_prepared(config)
        collected.needs_every_file = end_hooks.needs_every_file(config)
        collected.may_read_items = end_hooks.may_read_items(config)
        collected.files = list(self._catalogue.files)
        collected.torch = wire.plain(getattr(sys.modules.get("torch"), "__version__", None))
        # torch reads its variables once, and these may differ from worker to worker.
        collected.needs_spawn = self._identity_read_before_torch and "torch" in sys.modules
        if any("cpu" in test.leaks for test in collected.tests):
            from torchrig._probes.leaks import census
            from torchrig._pytest.child import leak_watch  # noqa: F401 (for forks to inherit)

            collected.leak_caveat = census.caveat()
        if any(test.ranks for test in collected.tests):
            from torchrig._pytest.child.ranks import rank  # noqa: F401 (for forks to inherit)
        collected.env = dict(os.environ) if self.inputs is None else self.inputs.variables()
        collected.modules = preloadable(list(sys.modules))
        collected.import_seconds = self._catalogue.import_seconds
        collected.packages = self._imports.finish() if self._imports else None
        self._link.send(collected)
        self._collected = Collected()  # Every fork would inherit it.
        self._reported = True

    def _describe_devices(self, session: pytest.Session) -> None:
        collected = self._collected
        collected.devices = devices.current.visible()
        if not collected.devices or session.config.option.collectonly:
            return
        collected.sets_devices = devices.current.chosen() != self._inherited
        collected.reads_worker_id = self._identity_read or any(
            "worker_id" in getattr(item, "fixturenames", ()) for item in session.items
        )
        if any(test.gpu_memory or "devices" in test.leaks for test in collected.tests):
            # Other workers may pick others of those that this process inherited.
            others = devices.current.among(self._inherited) if collected.reads_worker_id else []
            collected.rooms = devices.current.rooms([*dict.fromkeys(collected.devices + others)])

    def _hazard(self) -> str | None:
        if self._settings.ranks:
            return "each rank imports the suite with its own variables"
        if self._identity_read:
            return "the suite reads its xdist worker id before any test runs"
        if reason := self._start.why_unshareable(self._config):
            return reason
        if not tree.LINUX:
            return None
        if reason := forking.hazard_of_suite():
            return f"{reason} during collection"
        known = {
            *self._streams,
            *peers.own_descriptors(self._config),
            *private.own_descriptors(self._config),
        }
        forking.suspect({n: name for n, name in forking.open_streams().items() if n not in known})
        return None
