"""`torchrig replay`: running a recorded failure again, after what its worker had run."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from torchrig._pytest.controller.command import options_of
from torchrig._pytest.options import REPLAY
from torchrig._records.files import printable
from torchrig._records.run import FAILURES, RunRecord
from torchrig._records.shards import steady
from torchrig._records.units import counted, some_of
from torchrig._schedule.events import Address, Test

# These name places on the machine that made the record, and pytest empties the first.
_OF_THAT_MACHINE = ("--basetemp", "--rootdir", "--log-file", "--rig-ray", "--report-log", "--html")
_SPLITS = ("--splits", "--group")
_CONFIGURATION = ("-c", "--config-file")


def _keys(ids: Sequence[str]) -> list[tuple[str, int]]:
    """Ids can repeat, and can hold an address."""
    seen, keys = Counter[str](), []
    for name in map(steady, ids):
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _is_here(argument: str) -> bool:
    path = Path(argument.partition("::")[0])
    return path.exists() and (not path.is_absolute() or path.is_relative_to(Path.cwd()))


def _sequences(record: RunRecord) -> list[list[int]]:
    """An early record has only each test's lane and time, and what ended a worker."""
    if record.sequences:
        return record.sequences
    ran = [index for index, test in enumerate(record.tests) if test.started_s is not None]
    sequences, latest = [], dict[str | None, list[int]]()
    for index in sorted(ran, key=lambda each: record.tests[each].started_s or 0):
        if (test := record.tests[index]).worker not in latest:
            sequences.append(latest.setdefault(test.worker, []))
        latest[test.worker].append(index)
        has_died = test.outcome in ("crashed", "timeout", "out-of-memory")
        if has_died or test.pollution or test.attempts > 1 or record.isolate == "test":
            del latest[test.worker]
    return sequences


class Replay:
    """A plugin that tells the controller which tests to run, and which to run before each."""

    __name__ = REPLAY

    def __init__(self, record: RunRecord, only: str | None) -> None:
        self._record = record
        failed = [i for i, test in enumerate(record.tests) if test.outcome in (*FAILURES, "flaky")]
        self._earlier = {i: list[int]() for i in failed if only in (None, record.tests[i].id)}
        for sequence in reversed(_sequences(record)):  # A first attempt's comes before a retry's.
            for position, index in enumerate(sequence):
                if index in self._earlier:
                    self._earlier[index] = sequence[:position]
        self.earlier: dict[int, list[int]] = {}
        self.names: dict[int, int] = {}
        self.gone: list[str] = []
        self._remarks: list[str] = []

    @property
    def has_failures(self) -> bool:
        return bool(self._earlier)

    def arguments(self) -> list[str]:
        """Collect as the run did, since an import may be the cause."""
        record = self._record
        dropped = [*_OF_THAT_MACHINE, *_SPLITS]
        pieces = [piece for word in record.arguments for piece in word.split("=", 1)]
        for flag, value in pairwise(pieces):
            dropped += [flag] * (flag in _CONFIGURATION and not Path(value).exists())
        words = options_of(record.arguments, record.paths, dropped)
        words += ["--maxfail=0", *["--no-cov"] * any(word.startswith("--cov") for word in words)]
        found = (
            next(filter(_is_here, filter(None, (typed, from_root))), None)
            for typed, from_root in record.paths.items()
        )
        paths = list(filter(None, found))
        ours = ["-ptorchrig", "--rig", "--rig-blame", f"--rig-seed={record.seed}"]
        if seeds := max((test.seeds.run for test in record.tests if test.seeds), default=0):
            ours.append(f"--rig-seeds={seeds}")
        return [*ours, "--continue-on-collection-errors", *words, *paths]

    def wanted(self, collected: Sequence[Test]) -> set[Address]:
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
            if gone := [
                recorded[each].id
                for each in before
                if 0 <= each < len(now) and each not in positions
            ]:
                lost = f"{counted(len(gone), 'test')} that ran before {recorded[index].id}"
                self._remarks.append(f"warning: {lost} cannot be found: {some_of(gone)}")
            if (lane := re.search(r"gw(\d+)$", recorded[index].worker or "")) and int(
                lane[1]
            ) < jobs:
                self.names[number] = int(lane[1])
        return tests[: len(failures)], tests

    def remarks(self, record: RunRecord) -> Iterator[str]:
        """Say what the new run's `record` has not shown."""
        yield from self._remarks
        if self.gone:
            yield f"Not replayed, since it cannot be found from {os.getcwd()}: {some_of(self.gone)}"
        for number, test in enumerate(record.tests):
            if test.outcome not in (*FAILURES, "not-run"):
                after = counted(len(self.earlier[number]), "earlier test")
                how = f"after {after} its outcome was {test.outcome}"
                yield f"The failure of {test.id} did not come back: {how}."
        if self._record.torch != record.torch:
            yield f"The record is of torch {self._record.torch}, and this is {record.torch}."

    def __str__(self) -> str:
        return shlex.join(["pytest", *self.arguments()])
