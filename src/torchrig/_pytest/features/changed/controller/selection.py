"""Choosing what a run leaves out, and adding what it has learnt to the store."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from torchrig._baseline.sources import is_native_source
from torchrig._pytest import registry
from torchrig._pytest.compat import covering
from torchrig._pytest.features.changed import IGNORE
from torchrig._pytest.features.changed.controller import choosing, gates, judging, learning
from torchrig._pytest.features.changed.controller.differences import Differences
from torchrig._pytest.features.changed.controller.judging import Judgement, id_of
from torchrig._pytest.features.changed.controller.learning import Learner, Tried, key
from torchrig._pytest.features.changed.controller.neighbours import Seeing
from torchrig._pytest.features.changed.controller.reading.digests import (
    ALL_FILES,
    MAY_HOLD_TESTS,
    TEST_FILES,
    Digests,
)
from torchrig._pytest.features.changed.controller.reading.words import digest
from torchrig._pytest.features.changed.controller.resolving import Imports, Resolver
from torchrig._pytest.features.changed.controller.selecting import Reason, Urgency
from torchrig._pytest.features.changed.controller.sight import Sights
from torchrig._pytest.features.changed.findings import shape_of
from torchrig._pytest.features.leaks import LEAKS
from torchrig._pytest.messages import Collected
from torchrig._pytest.plugin_names import WATCHER
from torchrig._pytest.settings import Settings
from torchrig._records import store
from torchrig._records.files import UnreadableError, printable
from torchrig._records.inputs import Observed, Recorded, Slot
from torchrig._records.run import RunRecord
from torchrig._records.shards import steady
from torchrig._records.status import FINE, NOTHING_RAN
from torchrig._records.store import Listing, Occasion, Store, Suite
from torchrig._schedule.events import Address, Test

CLOCKS_GRAIN = 0.02
"""The seconds by which a file's time may lag behind the clock."""


def add_failures(path: Path, tests: Sequence[Test], record: RunRecord) -> None:
    """A run without `--changed` must void the passes of what it has seen fail."""
    failed = learning.failures(tests, record.tests, record.sequences)
    if failed:
        with contextlib.suppress(OSError):
            store.add_to(path, Store(failed=failed))


def _read(path: Path) -> tuple[Store, str]:
    """Return the store, and why it can excuse no test if that is so."""
    try:
        found = store.read(path)
    except UnreadableError as error:
        return Store(), str(error) if path.exists() else f"there is no store at {path} yet"
    if found.outdated:
        return found, f"{path} is a store of version 1, which recorded too little to excuse a test"
    return found, ""


def _outputs(config: pytest.Config, settings: Settings, store_path: Path) -> list[Path]:
    """List the files that this run writes, which are no test's inputs."""
    paths = [store_path]
    paths += [getattr(config.known_args_namespace, name, "") for name in ("xmlpath", "log_file")]
    for option in registry.all_options():
        if option.path == "output" and option.metavar == "FILE":
            paths.append(settings[option])
    return [config.invocation_params.dir / path for path in paths if path]


class Selection:
    """Make it before any conftest is imported."""

    def __init__(self, config: pytest.Config, settings: Settings, path: Path) -> None:
        self._config = config
        self._path = path
        self._wants_leaks = settings[LEAKS]
        self._started = time.time() - CLOCKS_GRAIN
        self._store, self._trouble = _read(path)
        self._latest = Store()
        outputs = _outputs(config, settings, path)
        self._digests = Digests(config, self._store.outlines, settings[IGNORE], outputs)
        self._sights = Sights(self._digests.files)
        self.recorded: list[Recorded] = []
        """Whoever hears from a process adds to this."""
        self.tests: list[Test] = []
        """All that were collected."""
        self.reasons: list[Reason] = []
        self._collected = Collected()
        self._suite: Suite | None = None
        self._gate: str | None = None
        self._first_judgement: Judgement | None = None
        self._deselected: set[str] = set()
        invocation = self._digests.invocation
        words = invocation.filters, invocation.ignores, invocation.paths, invocation.folder
        self._command = digest(ascii(words))
        # Shards must split the same tests, and a watch learns from the imports what to keep warm.
        is_watched = config.pluginmanager.has_plugin(WATCHER)
        self._can_be_listed = invocation.can_be_listed and settings.shard is None
        is_measured = getattr(config.known_args_namespace, "cov_source", None)  # It may be a gate.
        may_be_idle = self._can_be_listed and not (is_watched or settings.plan or is_measured)
        self._idle = self._listing_with_nothing_to_run() if may_be_idle else None

    @property
    def has_nothing_to_run(self) -> bool:
        return self._idle is not None

    @property
    def file_names(self) -> list[str]:
        return self._digests.files.unhidden

    def _listing_with_nothing_to_run(self) -> Listing | None:
        strict = Differences(self._digests, self._sights, None)
        for listing in self._store.listings.get(self._command, ()):
            if not strict.is_any_in(listing.groups):
                judgement = self._judge(listing.tests, listing.occasion.suite)
                return None if any(judgement.reasons) else listing
        return None

    def warning_of_old_extension(self) -> str | None:
        if not any(map(is_native_source, self.file_names)):
            return None
        from torchrig._baseline.building import in_place

        return in_place.warning_of_old_extension(self._digests.files.root, self.file_names)

    def read_ahead(self) -> Iterator[str]:
        """A first run has every source to outline, and a free core while torch is imported."""
        return iter(()) if self._store.outlines else self._digests.files.read_ahead()

    def _judge(self, shapes: dict[str, str], suite: Suite) -> Judgement:
        differences = Differences(self._digests, self._sights, suite)
        return Judgement(
            self._store, differences, self._sights, shapes, wants_leaks=self._wants_leaks
        )

    def judge(self) -> Judgement:
        """Judge the collected tests by all that is known, what has been learnt so far included."""
        assert self._suite is not None
        return self._judge({key(test.address): shape_of(test) for test in self.tests}, self._suite)

    def _survey(self, tests: Sequence[Test], files: Sequence[str]) -> None:
        imports = Imports(self._digests, self.recorded)
        invocation = self._digests.invocation
        self.tests = list(tests)
        self._suite = Suite(
            paths=[printable(each) for each in invocation.paths or [invocation.folder]],
            ignores=list(map(printable, invocation.ignores)),
            files=frozenset(map(printable, files)),
            modules=dict.fromkeys(sorted(imports.installed), "") | imports.files,
            submodules=frozenset(imports.submodules & self._named_in_imports(imports)),
            folders=frozenset(imports.folders),
            left=frozenset(imports.left),
        )

    def _named_in_imports(self, imports: Imports) -> set[str]:
        """Return each dotted name that a top level imports, with the packages that it is in."""
        sources = [file for file in imports.files.values() if file.endswith(".py")]
        outlines = filter(None, map(self._digests.files.outline, sources))
        written = {name for outline in outlines for name in outline.imports}
        return {name.rsplit(".", cut)[0] for name in written for cut in range(name.count("."))}

    def _choose(self) -> tuple[Judgement, dict[int, Reason]]:
        assert self._suite is not None
        judgement = self.judge()
        self._gate = gates.hook_that_judges(self._digests.files, self._suite.modules.values())
        if gates.has_coverage_gate(self._config):
            self._gate = self._gate or "the least coverage that is asked for"
        if self._gate is None:
            return judgement, choosing.choose(self.tests, judgement)
        reason = Reason(Urgency.OTHER, f"{self._gate} judges the whole run")
        own = (each and each._replace(urgency=Urgency.OTHER) for each in judgement.reasons)
        return judgement, {index: each or reason for index, each in enumerate(own)}

    def wanted(self, tests: Sequence[Test], files: Sequence[str]) -> set[Address]:
        self._survey(tests, files)
        return {tests[index].address for index in self._choose()[1]}

    def choose(self, collected: Collected, record: RunRecord) -> Collected:
        if self._idle is not None:
            record.unchanged = list(map(id_of, self._idle.tests))
            return collected
        self._collected = collected
        self._deselected = {printable(steady(each)) for each in collected.reports.deselected}
        self._survey(collected.tests, collected.files)
        judgement, chosen = self._choose()
        self._first_judgement = judgement
        self.reasons = list(chosen.values())
        left_out = (test for index, test in enumerate(self.tests) if index not in chosen)
        record.unchanged = [printable(test.id) for test in left_out]
        lines = list(collected.reports.lines)
        if self._trouble:
            lines.append(f"torchrig: every test runs, because {self._trouble}")
        elif self._config.option.verbose > 0:
            lines += [f"{self.tests[index].id}: {why.text}" for index, why in chosen.items()]
        chosen_tests = (self.tests[index] for index in chosen)
        return replace(
            collected,
            tests=choosing.kept_together(self.tests, judgement, list(chosen)),
            reports=collected.reports._replace(lines=lines),
            needs_every_file=collected.needs_every_file or self._needs_every_file(chosen_tests),
            is_in_order=len({reason.urgency for reason in self.reasons}) > 1,
        )

    def _resolver(self) -> tuple[Resolver, Imports]:
        imports = Imports(self._digests, self.recorded)
        return Resolver(self._digests, self._sights, imports, self._started), imports

    def _needs_every_file(self, tests: Iterator[Test]) -> bool:
        """Say whether one test file's import changes what the tests of another could see."""
        assert self._suite is not None
        if self._collected.forking.hazard is None:  # Forks have every file anyway.
            return False
        slots = [each for each in self._suite.left if not each.is_cache]
        resolver, _ = self._resolver()
        files = {test.address.file for test in tests}
        return any(
            resolver.lacks_a_module(file) or resolver.lacks_a_maker(file, slots) for file in files
        )

    def _seen(self, seeing: Seeing, index: int, observed: Observed | None) -> list[Slot]:
        """List those of some slots that a test which has just run could see."""
        resolver, _ = self._resolver_during_the_run
        observed = observed or Observed()
        address = self.tests[index].address
        groups = resolver.groups(address.file, observed)
        return seeing.by(key(address), groups, sorted(observed.uses), ())

    @functools.cached_property
    def _resolver_during_the_run(self) -> tuple[Resolver, Imports]:
        return self._resolver()

    def could_see(self, index: int, observed: Observed | None, slots: Collection[Slot]) -> bool:
        """Say whether a test that has just run could see any of some slots."""
        _, imports = self._resolver_during_the_run
        seeing = Seeing(self._sights, map(imports.stored, slots))
        return bool(self._seen(seeing, index, observed))

    def looking_for_absent_neighbours(
        self, chosen: Collection[int]
    ) -> Callable[[int, Observed | None], bool] | None:
        """Return what says whether a test could see what an earlier one leaves, if left out."""
        assert self._first_judgement is not None
        leavers = self._first_judgement.neighbours.leavers
        is_chosen = set(chosen)
        absent = {slot: [n for n in leavers[slot] if n not in is_chosen] for slot in leavers}
        seeing = Seeing(self._sights, filter(absent.get, absent))

        def could_miss(index: int, observed: Observed | None) -> bool:
            return any(absent[slot][0] < index for slot in self._seen(seeing, index, observed))

        return could_miss if any(absent.values()) else None

    def could_be_mended_by(self, index: int, pending: Iterable[int]) -> bool:
        """Say whether one of some tests might now prepare the way for a test that failed before.

        That is the only remedy for a failure that no change reaches.
        """
        judgement = self._first_judgement
        assert judgement is not None
        if judgement.reasons[index] != judging.FAILED or judgement.is_reached(index):
            return False
        return any(judgement.reasons[each] not in (None, judging.FAILED) for each in pending)

    def notes(self, record: RunRecord) -> Iterator[str]:
        if self.reasons and not self._trouble:
            yield "\n".join(choosing.tally(self.reasons))
        if covering.is_measured(self._config) and record.unchanged:
            yield "The coverage is partial, since --changed left tests out."

    def learn(
        self, tried: Sequence[Tried], sequences: list[list[int]], company: list[list[int]]
    ) -> None:
        """`sequences` has each worker's tests, and `company` those to repeat a failure after."""
        assert self._suite is not None
        failed = learning.failures([t.test for t in tried], [t.record for t in tried], company)
        learnt = Store(failed=failed)
        learnt.tests = Learner(*self._resolver(), self._sights, self._suite).learn(tried, sequences)
        self._latest.add(learnt)
        self._store.add(learnt)

    def forget(self, name: str) -> None:
        """Do not store a pass that has not been shown to stand."""
        if name not in self._latest.failed:
            self._latest.tests.pop(name, None)

    def earlier_failures(self) -> dict[str, tuple[str, ...]]:
        """For each test whose last failure had company, the tests of its worker."""
        return {name: each.sequence for name, each in self._store.failed.items() if each.sequence}

    def is_only_unselected(self, name: str) -> bool:
        """Say whether a test that is not among this run's would be in a larger one."""
        test_id = id_of(name)
        if test_id in self._deselected:
            return True
        file = test_id.partition("::")[0]
        is_whole = file in self._collected.files and self._digests.invocation.can_be_listed
        return not is_whole and os.path.exists(self._digests.files.root / file)

    def save(self, record: RunRecord, status: int) -> Iterator[str]:
        """Yield notes for the summary."""
        if self._suite is None:
            return
        latest = self._latest
        is_unexplained = status not in (FINE, NOTHING_RAN) and self._gate is not None
        if record.faults or is_unexplained:  # No test is known to be at fault, so any may be.
            latest.tests = {k: v for k, v in latest.tests.items() if k in latest.failed}
        elif self._can_be_listed and status in (FINE, NOTHING_RAN):
            self._add_listing()
        latest.outlines = {
            name: each for name, each in self._digests.files.outlines.items() if each
        }
        try:
            store.add_to(self._path, latest)
        except OSError as error:
            yield f"warning: --changed could not write {self._path}: {error.strerror}"

    def _add_listing(self) -> None:
        assert self._suite is not None
        files = self._collected.files
        outlines = self._digests.files.outlines.values()
        takes_any_file = not all(each.endswith(MAY_HOLD_TESTS) for each in files)
        takes_any_file |= any(each and "pytest_collect_file" in each.functions for each in outlines)
        resolver, _ = self._resolver()
        groups = resolver.of_collection(files, [ALL_FILES if takes_any_file else TEST_FILES])
        shapes = {key(test.address): shape_of(test) for test in self.tests}
        if shapes:
            occasion = Occasion(time.time(), self._suite)
            self._latest.listings[self._command] = [Listing(occasion, groups, shapes)]
