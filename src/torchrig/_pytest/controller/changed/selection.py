"""Choosing what a run leaves out, and adding what it has learnt to the store."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from torchrig._baseline.sources import is_native_source
from torchrig._pytest.controller.changed import facts
from torchrig._pytest.controller.changed.digests import (
    ALL_FILES,
    BUILT,
    MAY_HOLD_TESTS,
    MISSING,
    TEST_FILES,
    Digests,
)
from torchrig._pytest.controller.changed.outlines import digest
from torchrig._pytest.controller.changed.resolving import Resolver, UnseenError
from torchrig._pytest.messages import Collected
from torchrig._pytest.options import Settings
from torchrig._records import store
from torchrig._records.files import UnreadableError, printable
from torchrig._records.inputs import ALL_VARIABLES, Input, Kind, Recorded
from torchrig._records.run import FAILURES, RunRecord, TestRecord
from torchrig._records.shards import steady
from torchrig._records.store import Known, Store
from torchrig._schedule import selecting
from torchrig._schedule.events import Address, Test
from torchrig._schedule.selecting import Reason, Urgency

_CLOCKS_GRAIN = 0.02


def key(address: Address) -> str:
    return printable(steady(address.id)) + (f"\n{address.occurrence}" if address.occurrence else "")


def _in_words(what: Input, is_gone: bool) -> str:
    kind, name, within = what
    if kind is Kind.VARIABLE:
        return "the environment changed" if name == ALL_VARIABLES else f"${name} changed"
    if kind is Kind.PATH:
        return f"{name} {'is gone' if is_gone else 'has appeared'}"
    subject = {Kind.MODULE: f"the top level of {name}", Kind.FOLDER: f"the listing of {name}"}
    return f"{f'{within} in {name}' if within else subject.get(kind, name)} changed"


def add_failures(path: Path, tests: Iterable[Test], record: RunRecord) -> None:
    """A run without `--changed` must void the passes of what it has seen fail."""
    pairs = zip(tests, record.tests, strict=False)
    if failed := {key(test.address): time.time() for test, each in pairs if _has_failed(each)}:
        with contextlib.suppress(OSError):
            store.add_to(path, Store(failed=failed))


def _has_failed(test: TestRecord) -> bool:
    return test.outcome in (*FAILURES, "flaky")


class Selection:
    """Make it before any conftest is imported."""

    def __init__(
        self, config: pytest.Config, settings: Settings, path: Path, *, is_watched: bool
    ) -> None:
        self._path, self._wants_leaks = path, settings.leaks
        self._started, variables = time.time() - _CLOCKS_GRAIN, dict(os.environ)
        self._facts, invocation = facts.of_run(config, variables)
        self._store, self.trouble = Store(), ""
        try:
            self._store = store.read(path)
        except UnreadableError as error:
            self.trouble = str(error) if path.exists() else f"there is no store at {path} yet"
        self._digests = Digests(config.rootpath, self._facts, variables, self._store.outlines)
        for name in self._store.outlines:
            self._digests.outline(name)
        self._digests.of(BUILT)  # So that the files are listed before the collection.
        self._filters = digest(ascii(invocation.filters))
        self._run = digest(ascii((invocation.filters, invocation.paths)))
        self._lists_files = invocation.takes_whole_files
        # Shards must split the same tests, and a watch learns from the imports what to keep warm.
        may_skip = self._lists_files and not (settings.shard or is_watched or settings.plan)
        self._skipped = self._unchanged_files() if may_skip else {}
        whole = self._valid(self._store.runs.get(self._run, ()))
        self.has_nothing_to_run = may_skip and any(
            self._skipped.keys() >= {*each.names} for each in whole
        )
        self._files = next((k.names for k in whole if self._skipped.keys() >= {*k.names}), ())
        self.reasons: list[tuple[str, Reason]] = []

    @property
    def unchanged_files(self) -> frozenset[str]:
        return frozenset(self._skipped)

    def warning_of_old_extension(self) -> str | None:
        names = [name for paths in self._digests.by_name.values() for name in paths]
        if not any(map(is_native_source, names)):
            return None
        from torchrig._baseline.building import in_place

        return in_place.warning_of_old_extension(self._digests.root, names)

    def read_ahead(self) -> Iterator[str]:
        """A first run has every source to outline, and a free core while torch is imported."""
        return iter(()) if self._store.outlines else self._digests.read_ahead()

    def _valid(self, entries: Iterable[Known]) -> list[Known]:
        return [each for each in entries if not any(map(self._digests.first_change, each.groups))]

    def _unchanged_files(self) -> dict[str, tuple[str, ...]]:
        return {
            file: known.names
            for name, entries in self._store.files.items()
            if name.startswith(self._filters) and (file := name.removeprefix(self._filters))
            for known in self._valid(entries)
            if not any(self._reason(each, self._wants_leaks) for each in known.names)
        }

    def _reason(self, name: str, wants_leaks: bool) -> Reason | None:
        entries = self._store.tests.get(name, ())
        if valid := self._valid(entries):
            is_enough = not wants_leaks or any(each.has_leak_check for each in valid)
            return None if is_enough else Reason(Urgency.OTHER, "it has not been checked for leaks")
        if name in self._store.unseen:
            return Reason(Urgency.OTHER, f"it always runs, since {self._store.unseen[name]}")
        if not entries and name in self._store.failed:
            return Reason(Urgency.FAILED, "it failed, or was flaky, last time")
        if not entries:
            return Reason(Urgency.NEW, "it has no recorded pass")
        what = next(filter(None, map(self._digests.first_change, entries[0].groups)))
        urgency = Urgency.REACHED if what.kind in (Kind.FUNCTION, Kind.FILE) else Urgency.OTHER
        return Reason(urgency, _in_words(what, self._digests.of(what) == MISSING))

    def _choose(self, tests: Sequence[Test]) -> dict[int, Reason]:
        reasons = [self._reason(key(test.address), self._wants_leaks) for test in tests]
        return selecting.choose([test.placement for test in tests], reasons)

    def wanted(self, tests: Sequence[Test]) -> set[Address]:
        return {tests[index].address for index in self._choose(tests)}

    def choose(self, collected: Collected, record: RunRecord) -> Collected:
        self._collected = collected
        tests = collected.tests
        chosen = self._choose(tests)
        self.reasons = [(tests[index].id, reason) for index, reason in chosen.items()]
        skipped = tuple(file for file in collected.files if file in collected.skipped_files)
        files = self._files if self.has_nothing_to_run else skipped
        record.unchanged = [
            name.partition("\n")[0] for file in files for name in self._skipped.get(file, ())
        ]
        record.unchanged += [
            printable(test.id) for index, test in enumerate(tests) if index not in chosen
        ]
        is_in_order = len({reason.urgency for reason in chosen.values()}) > 1
        return replace(collected, tests=[tests[index] for index in chosen], is_in_order=is_in_order)

    def save(
        self,
        tests: Sequence[Test],
        record: RunRecord,
        inputs: Mapping[int, frozenset[Input]],
        recorded: list[Recorded],
    ) -> Iterator[str]:
        """Yield notes for the summary."""
        collected, now, latest = self._collected, time.time(), Store()
        if self.has_nothing_to_run:
            return
        parts = [*filter(None, [collected.recorded]), *recorded]
        resolver = Resolver(self._digests, parts, self._started, self._facts)
        for index, (test, result) in enumerate(zip(tests, record.tests, strict=False)):
            name, check = key(test.address), result.leak_check
            is_checked = check is not None and check.verdict != "not-confirmed"
            is_checked &= check is not None and (check.verdict != "not-checked" or not test.leaks)
            if _has_failed(result):
                latest.failed[name] = now
            elif result.outcome != "not-run" and index not in inputs:
                latest.unseen[name] = "its process ends before it can report its inputs"
            elif result.outcome != "not-run" and not record.faults:  # A fault has no known test.
                try:
                    latest.tests[name] = [
                        Known(
                            now, resolver.groups(test.address.file, inputs[index]), (), is_checked
                        )
                    ]
                except UnseenError as error:
                    latest.unseen[name] = str(error)
        if self._lists_files:
            self._add_listings(latest, resolver, now)
        latest.outlines = {name: each for name, each in self._digests.outlines.items() if each}
        try:
            store.add_to(self._path, latest)
        except OSError as error:
            yield f"warning: --changed could not write {self._path}: {error.strerror}"
        if latest.unseen:
            (name, why), count = min(latest.unseen.items()), len(latest.unseen)
            yield f"--changed will run {count} of these again each time. For {name}, {why}."

    def _add_listings(self, latest: Store, resolver: Resolver, now: float) -> None:
        collected = self._collected
        for file, addresses in collected.by_file.items():
            whole = Input(Kind.SOURCE if file.endswith(".py") else Kind.FILE, file)
            with contextlib.suppress(UnseenError):
                groups = resolver.groups(file, frozenset([whole]))
                latest.files[self._filters + file] = [
                    Known(now, groups, tuple(map(key, addresses)))
                ]
        if collected.files and not any(each["outcome"] == "failed" for each in collected.reports):
            takes_any_file = not all(
                each.endswith(MAY_HOLD_TESTS) for each in collected.files
            ) or any(
                each and "pytest_collect_file" in each.functions
                for each in self._digests.outlines.values()
            )
            files = ALL_FILES if takes_any_file else TEST_FILES
            listing = frozenset([(files, self._digests.of(files))])
            with contextlib.suppress(UnseenError):
                groups = (listing, *resolver.groups(collected.files[0], frozenset())[2:3])
                latest.runs[self._run] = [Known(now, groups, tuple(collected.files))]
