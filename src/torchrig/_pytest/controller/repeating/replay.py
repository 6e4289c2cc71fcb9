"""`torchrig replay`: running a recorded failure again, after what its worker had run."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from torchrig._pytest import registry
from torchrig._pytest.controller.repeating.arguments import (
    is_in_the_project,
    options_of,
    sort_by_harm,
)
from torchrig._pytest.options import typed_flags
from torchrig._pytest.plugin_names import REPLAY
from torchrig._records import credentials, shell
from torchrig._records.files import printable
from torchrig._records.run import FAILURES, RunRecord
from torchrig._records.shards import steady
from torchrig._records.units import counted, some_of
from torchrig._report import wording
from torchrig._schedule.events import Address, Test

_WORTH_REPLAYING = (*FAILURES, "flaky")


def failures_in(record: RunRecord) -> list[str]:
    """List the ids of the files that could not be collected, and of the tests that failed."""
    files = [error.id for error in record.collection_errors]
    return files + [test.id for test in record.tests if test.outcome in _WORTH_REPLAYING]


def _keys(ids: Sequence[str]) -> list[tuple[str, int]]:
    """Ids can repeat, and can hold an address."""
    seen: Counter[str] = Counter()
    keys = []
    for name in map(steady, ids):
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _sequences(record: RunRecord) -> list[list[int]]:
    """An early record has only each test's lane and time, and what ended a worker."""
    if record.sequences:
        return record.sequences
    ran = [index for index, test in enumerate(record.tests) if test.started_s is not None]
    sequences = []
    latest: dict[str | None, list[int]] = {}
    for index in sorted(ran, key=lambda each: record.tests[each].started_s or 0):
        test = record.tests[index]
        if test.worker not in latest:
            sequences.append(latest.setdefault(test.worker, []))
        latest[test.worker].append(index)
        has_died = test.outcome in ("crashed", "timeout", "out-of-memory")
        if has_died or test.pollution or test.attempts > 1 or record.isolate == "test":
            del latest[test.worker]
    return sequences


class Replay:
    """A plugin that tells the controller which tests to run, and which to run before each."""

    __name__ = REPLAY

    def __init__(
        self, record: RunRecord, path: Path, ids: Collection[str], given: list[str]
    ) -> None:
        """Replay the failures with these `ids`. The user has `given` some options again."""
        self._record = record
        self.path = path
        self._files = [error.id for error in record.collection_errors if error.id in ids]
        self._earlier: dict[int, list[int]] = {
            index: []
            for index, test in enumerate(record.tests)
            if test.outcome in _WORTH_REPLAYING and test.id in ids
        }
        for sequence in reversed(_sequences(record)):  # A first attempt's comes before a retry's.
            for position, index in enumerate(sequence):
                if index in self._earlier:
                    self._earlier[index] = sequence[:position]
        self.earlier: dict[int, list[int]] = {}
        self.names: dict[int, int] = {}
        self.gone: list[str] = []
        self._remarks: list[str] = []
        harmless, left_out = sort_by_harm(options_of(record.arguments, record.paths))
        flags_given = typed_flags(given) - {"-o", "-p", "-W"}
        self._left_out = [each for each in left_out if each[0].partition("=")[0] not in flags_given]
        self.arguments = self._arguments([word for word in harmless if word not in given], given)

    def _arguments(self, harmless: list[str], given: list[str]) -> list[str]:
        """Collect as the run did, since an import may be the cause."""
        record = self._record
        ours = ["-ptorchrig", "--rig"]
        for feature in registry.features().values():
            ours += feature.replay_arguments(record)
        ours.append(f"--rig-seed={record.seed}")
        paths = []
        for spellings in record.paths.items():
            paths += [each for each in spellings if each and is_in_the_project(each)][:1]
        return [*ours, "--continue-on-collection-errors", *harmless, *given, "--maxfail=0", *paths]

    def announcement(self) -> Iterator[str]:
        yield f"replaying {self.path} with pytest {credentials.for_a_shell(self.arguments)}"
        if self._left_out:
            options = ", ".join(shell.join(credentials.masked(each)) for each in self._left_out)
            yield f"left out, since it is not known to be harmless: {options}"
            yield "to use any of that, give it after the record and the ids"

    def wanted(self, collected: Sequence[Test], files: Sequence[str]) -> set[Address]:
        """Return the failures, which are the only tests that are reported."""
        keys = _keys([test.id for test in self._record.tests])
        failures = {keys[index] for index in self._earlier}
        present = zip(_keys([printable(test.id) for test in collected]), collected, strict=True)
        return {test.address for key, test in present if key in failures}

    def choose(self, collected: Sequence[Test], jobs: int) -> tuple[list[Test], list[Test]]:
        """Return the failures that still exist, and then all tests, with those failures first."""
        recorded = self._record.tests
        present = dict(
            zip(_keys([printable(test.id) for test in collected]), collected, strict=True)
        )
        now = [present.get(key) for key in _keys([test.id for test in recorded])]
        failures = [index for index in self._earlier if now[index] is not None]
        self.gone = [recorded[index].id for index in self._earlier if now[index] is None]
        # A failure may come before another, so each test is listed again for that use.
        tests = [test for index in failures if (test := now[index])]
        positions: dict[int, int] = {}
        for index, test in enumerate(now):
            if test is not None:
                positions[index] = len(tests)
                tests.append(test._replace())  # A copy, since attempts are told apart by identity.
        for number, index in enumerate(failures):
            before = self._earlier[index]
            self.earlier[number] = [positions[each] for each in before if each in positions]
            gone = [
                recorded[each].id
                for each in before
                if 0 <= each < len(now) and each not in positions
            ]
            if gone:
                lost = f"{counted(len(gone), 'test')} that ran before {recorded[index].id}"
                self._remarks.append(f"warning: {lost} cannot be found: {some_of(gone)}")
            lane = re.search(r"gw(\d+)$", recorded[index].worker or "")
            if lane and int(lane[1]) < jobs:
                self.names[number] = int(lane[1])
        return tests[: len(failures)], tests

    def remarks(self, record: RunRecord) -> Iterator[str]:
        """Say what the new run's `record` has not shown."""
        yield from self._remarks
        if self.gone:
            yield f"Not replayed, since it cannot be found from {os.getcwd()}: {some_of(self.gone)}"
        for number, test in enumerate(record.tests):
            if test.outcome not in (*FAILURES, "not-run"):
                earlier = len(self.earlier[number])
                when = f"after {counted(earlier, 'earlier test')}" if earlier else "by itself"
                how = f"it {wording.verb(test.outcome)} {when}"
                yield f"The failure of {test.id} did not come back: {how}."
        broken = {error.id for error in record.collection_errors}
        for file in self._files:
            if file not in broken:
                yield f"The error in collecting {file} did not come back."
        if self._record.torch != record.torch:
            yield f"The record is of torch {self._record.torch}, and this is {record.torch}."
