"""Turning some tests that have run together into entries for the store."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchrig._pytest.features.changed.controller.neighbours import Seeing, version_of
from torchrig._pytest.features.changed.controller.reading.facts import CHOICE_OF_TESTS
from torchrig._pytest.features.changed.controller.resolving import Imports, Resolver
from torchrig._pytest.features.changed.controller.sight import OWN, Sights
from torchrig._pytest.features.changed.findings import shape_of
from torchrig._pytest.features.leaks.findings import LookForLeaks
from torchrig._records.files import printable
from torchrig._records.inputs import Input, Kind, Observed, Slot
from torchrig._records.run import FAILURES, TestRecord
from torchrig._records.shards import steady
from torchrig._records.store import (
    Failure,
    Footprint,
    Group,
    Known,
    Leaving,
    Occasion,
    Suite,
)
from torchrig._schedule.events import Address, Test
from torchrig._schedule.findings import first_of

_UNREPORTED = Input(Kind.UNSEEN, "its process ends before it can report its inputs")


class Tried(NamedTuple):
    """One test of a run."""

    test: Test
    record: TestRecord
    observed: Observed | None


def key(address: Address) -> str:
    return printable(steady(address.id)) + (f"\n{address.occurrence}" if address.occurrence else "")


def has_failed(test: TestRecord) -> bool:
    return test.outcome in (*FAILURES, "flaky")


def failures(
    tests: Sequence[Test], records: Sequence[TestRecord], sequences: Iterable[Sequence[int]]
) -> dict[str, Failure]:
    """Give each the tests of the first worker that it ran in."""
    now = time.time()
    keys = [key(each.address) for each in tests]
    failed = {index for index, each in enumerate(records[: len(keys)]) if has_failed(each)}
    found = {keys[index]: Failure(now) for index in failed}
    for sequence in reversed(list(sequences)):
        places = [place for place, index in enumerate(sequence) if index in failed]
        if places:
            names = tuple(keys[index] for index in sequence[: places[-1] + 1])
            found |= {names[place]: Failure(now, names) for place in places}
    return found


def _has_leak_check(tried: Tried) -> bool:
    check = tried.record.leak_check
    if check is None or check.verdict == "not-confirmed":
        return False
    return check.verdict != "not-checked" or first_of(LookForLeaks, tried.test.checks) is None


class Learner:
    """It links each test to the earlier ones of its worker that filled what it could see."""

    def __init__(self, resolver: Resolver, imports: Imports, sights: Sights, suite: Suite) -> None:
        self._resolver = resolver
        self._imports = imports
        self._sights = sights
        self._suite = suite

    def _groups(self, tried: Tried) -> tuple[Group, ...]:
        observed = tried.observed or Observed(inputs=frozenset([_UNREPORTED]))
        if tried.record.outcome in ("skipped", "xfailed", "xpassed"):
            observed = observed._replace(inputs=observed.inputs | {CHOICE_OF_TESTS})
        return self._resolver.groups(tried.test.address.file, observed)

    def _left(self, tried: Tried) -> tuple[Slot, ...]:
        if tried.observed is None or tried.test.isolate == "test":
            return ()
        slots = list(map(self._imports.stored, tried.observed.left))
        if tried.test.isolate == "file":  # Only the tests of its own file can see them.
            slots = [each._replace(file=tried.test.address.file) for each in slots]
        return tuple(sorted(set(slots)))

    def learn(
        self, tried: Sequence[Tried], sequences: Sequence[Sequence[int]]
    ) -> dict[str, list[Known]]:
        """`tried` is in the order of the run, and `sequences` has each worker's part of it."""
        ran = [index for index, each in enumerate(tried) if each.record.outcome != "not-run"]
        keys = {index: key(tried[index].test.address) for index in ran}
        groups = {index: self._groups(tried[index]) for index in ran}
        uses = {
            i: tuple(sorted(map(printable, (tried[i].observed or Observed()).uses))) for i in ran
        }
        left = {index: self._left(tried[index]) for index in ran}
        seeing = Seeing(self._sights, {slot for slots in left.values() for slot in slots})
        footprints: dict[int, Footprint] = {}
        alike: dict[object, Footprint] = {}
        alone = set(ran).difference(*sequences)
        for sequence in (*sequences, *([index] for index in alone)):
            fillers: dict[Slot, Footprint] = {}
            for index in filter(keys.__contains__, sequence):
                seen = seeing.by(keys[index], groups[index], uses[index], left[index])
                parts = groups[index], tuple(fillers[slot] for slot in seen if slot in fillers)
                footprints[index] = own = alike.setdefault(parts, Footprint(*parts))
                for slot in left[index]:
                    fillers[slot] = _filled(slot, own, fillers.get(slot))
        leavings: list[Leaving] = []
        before = {}
        for index in ran:
            before[index] = len(leavings)
            lasting = [slot for slot in left[index] if not slot.is_cache]
            leavings += [Leaving(keys[index], slot, version_of(groups[index])) for slot in lasting]
        occasion = Occasion(time.time(), self._suite, tuple(leavings))
        return {
            keys[index]: [
                Known(
                    occasion=occasion,
                    footprint=footprints[index],
                    leavings_before=before[index],
                    left=left[index],
                    uses=uses[index],
                    shape=shape_of(tried[index].test),
                    has_passed=not has_failed(tried[index].record),
                    has_leak_check=_has_leak_check(tried[index]),
                )
            ]
            for index in ran
        }


def _filled(slot: Slot, filler: Footprint, earlier: Footprint | None) -> Footprint:
    """Return the inputs of a slot's value. A test's own function has no part in a cached result."""
    if slot.is_cache:
        filler = Footprint((frozenset(), *filler.groups[OWN.stop :]), filler.earlier)
    return filler if earlier is None else Footprint((), (filler, earlier))
