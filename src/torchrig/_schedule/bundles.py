"""Sorting tests into bundles: slow tests, which start first, and then whole files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

_LEAST_SLOW_SECONDS = 1.0
_SLOW_SHARE_OF_A_LANE = 1 / 20
_SLOW_OVER_SETUP = 10
_BUNDLES_FOR_A_LANE = 8


class Bond(NamedTuple):
    """Keeps tests in one lane: a `group` that they name, or a `scope` that must not be split."""

    kind: Literal["group", "scope"]
    name: str


class Placement(NamedTuple):
    """What the scheduler knows of a test."""

    file: str
    scope: str = ""
    """Its class or module. Splits fall between scopes where that is about as even."""
    bonds: tuple[Bond, ...] = ()
    slow: bool | None = None
    """What its marker says."""


@dataclass(frozen=True)
class Costs:
    """The seconds that tests and files are expected to take."""

    seconds: Sequence[float]
    """For each test."""
    setups: dict[str, float]
    """For each file: what one more worker that enters it would pay."""

    def of(self, tests: Sequence[Placement], indices: Sequence[int]) -> float:
        setups = (self.setups.get(file, 0.0) for file in {tests[index].file for index in indices})
        return math.fsum([*setups, *(self.seconds[index] for index in indices)])


@dataclass
class Bundle:
    """Tests that are scheduled together."""

    units: list[list[int]]
    """Each is the tests of one file, or of one cluster."""
    seconds: float = 0.0
    is_slow: bool = False


def clusters(tests: Sequence[Placement]) -> list[Bond | None]:
    """Give each test one name for all the bonds that reach it, however indirectly."""
    merged: dict[Bond, Bond] = {}

    def root(bond: Bond) -> Bond:
        while merged.setdefault(bond, bond) != bond:
            merged[bond] = merged[merged[bond]]
            bond = merged[bond]
        return bond

    for test in tests:
        for bond in test.bonds[1:]:
            merged[root(bond)] = root(test.bonds[0])
    return [root(test.bonds[0]) if test.bonds else None for test in tests]


def _units(
    tests: Sequence[Placement], cluster: Sequence[Bond | None], apart: set[int]
) -> Iterator[list[int]]:
    """Yield in collection order. A cluster's list fills up as its later tests are reached."""
    clustered: dict[Bond, list[int]] = {}
    for _, run in groupby(range(len(tests)), lambda index: tests[index].file):
        loose: list[int] = []
        for index in run:
            name = cluster[index]
            unit = [] if index in apart else loose
            unit = unit if name is None else clustered.setdefault(name, [])
            unit.append(index)
            if len(unit) == 1:
                yield unit


def _slow(tests: Sequence[Placement], costs: Costs, lanes: int) -> set[int]:
    slow = {index for index, test in enumerate(tests) if test.slow}
    if lanes > 1:  # One lane gains nothing from another order.
        least = max(_LEAST_SLOW_SECONDS, sum(costs.seconds) / lanes * _SLOW_SHARE_OF_A_LANE)
        for index, (test, seconds) in enumerate(zip(tests, costs.seconds, strict=True)):
            worth_a_setup = seconds >= _SLOW_OVER_SETUP * costs.setups.get(test.file, 0.0)
            if test.slow is None and seconds >= least and worth_a_setup:
                slow.add(index)
    return slow


def pack(
    tests: Sequence[Placement], costs: Costs, lanes: int, *, reorders: bool = True
) -> list[Bundle]:
    """Return the work in the order that it starts: slow bundles, then the rest, longest first."""
    slow = _slow(tests, costs, lanes) if reorders else set()
    cluster = clusters(tests) if lanes > 1 or slow else [None] * len(tests)
    units = [(unit, costs.of(tests, unit)) for unit in list(_units(tests, cluster, slow))]
    first = [Bundle([unit], seconds, True) for unit, seconds in units if not slow.isdisjoint(unit)]
    rest = [(unit, seconds) for unit, seconds in units if slow.isdisjoint(unit)]
    room = sum(seconds for _, seconds in rest) / (lanes * _BUNDLES_FOR_A_LANE) if reorders else -1
    bundles: list[Bundle] = []
    for unit, seconds in rest:  # Neighbours go together, since they share packages' fixtures.
        if not bundles or (lanes > 1 and bundles[-1].seconds + seconds > room):
            bundles.append(Bundle([]))
        bundles[-1].units.append(unit)
        bundles[-1].seconds += seconds
    if reorders:
        for each in (first, bundles):
            each.sort(key=lambda bundle: -bundle.seconds)
    return first + bundles
