"""The store of `--changed`: the inputs under which each test has passed, by their contents."""

import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from torchrig._records import reading
from torchrig._records.files import UnreadableError, replace_file
from torchrig._records.inputs import Input, Slot

FORMAT = "torchrig-store"
VERSION = 2
_MOST_RUNS_OF_A_TEST = 8
_MOST_LISTINGS = 3
_MOST_SECONDS = 90 * 24 * 3600
Group = frozenset[tuple[Input, str]]
"""Inputs with their digests. Many tests share one."""
_Value = TypeVar("_Value", bound=Hashable)


class Function(msgspec.Struct, array_like=True):
    """The digests of all of a file's functions that have one name."""

    digest: str
    signature: str
    words: str
    """The names that it could reach things by, with spaces between them."""
    imports: list[str]


class Outline(msgspec.Struct, array_like=True):
    """The digests of one Python file, which are kept to save parsing it again."""

    content: str
    source: str
    top: str
    """An entry for each statement of its top level, with spaces between them."""
    docstrings: str
    words: str
    imports: list[str]
    functions: dict[str, Function]
    lines: list[tuple[int, int, str]]


class Suite(msgspec.Struct, eq=False):
    """What one run's collection was asked for, and what it imported."""

    paths: list[str]
    ignores: list[str]
    files: frozenset[str]
    modules: dict[str, str]
    """The file of each of the project's. An installed package has none."""
    submodules: frozenset[str]
    """Those of installed packages, and of Python, that the project's modules import by name."""
    folders: frozenset[str]
    """The project's, on the import path."""
    left: frozenset[Slot]


class Leaving(NamedTuple):
    """One test's change to one slot."""

    test: str
    slot: Slot
    version: str
    """A digest of what the test ran."""


@dataclass(frozen=True, eq=False)
class Occasion:
    """Some tests that ran together."""

    at: float
    suite: Suite
    leavings: tuple[Leaving, ...] = ()
    """In the order of the tests."""


@dataclass(frozen=True, eq=False)
class Footprint:
    """Some inputs, and those of whatever filled the slots that were used with them."""

    groups: tuple[Group, ...]
    earlier: tuple["Footprint", ...] = ()


class Known(NamedTuple):
    """One run of one test."""

    occasion: Occasion
    footprint: Footprint
    leavings_before: int
    """How many of its occasion's came first."""
    left: tuple[Slot, ...]
    uses: tuple[str, ...]
    shape: str
    """A digest of the test's markers and fixtures."""
    has_passed: bool
    has_leak_check: bool


class Listing(NamedTuple):
    """The tests that one command collected, while some inputs were as they were."""

    occasion: Occasion
    groups: tuple[Group, ...]
    tests: dict[str, str]
    """Each one's shape."""


class Failure(NamedTuple):
    at: float
    sequence: tuple[str, ...] = ()
    """The tests of its worker, until a pass has been confirmed after them."""


@dataclass
class Store:
    """Each entry says what it depends on, so that stores can simply be put together."""

    tests: dict[str, list[Known]] = field(default_factory=dict)
    listings: dict[str, list[Listing]] = field(default_factory=dict)
    failed: dict[str, Failure] = field(default_factory=dict)
    """A failure voids the test's earlier passes."""
    outlines: dict[str, Outline] = field(default_factory=dict)
    outdated: list[str] = field(default_factory=list)
    """The tests that passed in a store of version 1, which saw too little to excuse them."""

    def add(self, other: "Store") -> None:
        oldest = time.time() - _MOST_SECONDS
        self.outlines |= other.outlines
        for name, failure in other.failed.items():
            self.failed[name] = max(failure, self.failed.get(name, failure))
        for name in {*other.tests, *(other.failed.keys() & self.tests.keys())}:
            since = max(oldest, self.failed.get(name, Failure(0)).at)
            entries = [*other.tests.get(name, ()), *self.tests.pop(name, ())]
            kept = _latest(entries, since, _what_was_tried)[:_MOST_RUNS_OF_A_TEST]
            if kept:
                self.tests[name] = kept
            if name in self.failed and any(each.has_passed for each in kept):
                self.failed[name] = Failure(self.failed[name].at)
        for name, listings in other.listings.items():
            both = [*listings, *self.listings.get(name, ())]
            self.listings[name] = _latest(both, oldest, lambda each: each.groups)[:_MOST_LISTINGS]


def _what_was_tried(known: Known) -> Hashable:
    suite = known.occasion.suite
    return known.footprint.groups, known.shape, known.has_leak_check, *suite.paths, *suite.ignores


def _latest(entries: list[Any], since: float, key: Callable[[Any], Hashable]) -> list[Any]:
    """Keep the newest of those with the same key, and put the newest first."""
    kept: dict[Hashable, Any] = {}
    for each in sorted(entries, key=lambda each: -each.occasion.at):
        if each.occasion.at >= since:
            kept.setdefault(key(each), each)
    return list(kept.values())


class _Version1(msgspec.Struct):
    """What is still of use in such a file."""

    known: dict[str, dict[str, list[Any]]]
    failed: dict[str, float]


class _File(msgspec.Struct, kw_only=True):
    """Version 2. A number stands for an entry of one of the earlier lists."""

    format: str = FORMAT
    version: int = VERSION
    inputs: list[tuple[Input, str]]
    groups: list[list[int]]
    suites: list[Suite]
    occasions: list[tuple[float, int, tuple[Leaving, ...]]]
    footprints: list[tuple[list[int], list[int]]]
    sequences: list[tuple[str, ...]]
    tests: dict[str, list[tuple[int, int, int, tuple[Slot, ...], tuple[str, ...], str, bool, bool]]]
    listings: dict[str, list[tuple[int, list[int], dict[str, str]]]]
    failed: dict[str, tuple[float, int]]
    outlines: dict[str, Outline]


def _from_version_1(file: _Version1) -> Store:
    failed = {name: Failure(at) for name, at in file.failed.items()}
    return Store(failed=failed, outdated=list(file.known["tests"]))


def _from_version_2(file: _File) -> Store:
    groups = [frozenset(map(file.inputs.__getitem__, each)) for each in file.groups]
    occasions = [Occasion(at, file.suites[suite], rest) for at, suite, rest in file.occasions]
    footprints: list[Footprint] = []
    for own, earlier in file.footprints:
        footprints.append(
            Footprint(tuple(groups[n] for n in own), tuple(footprints[n] for n in earlier))
        )
    store = Store(outlines=file.outlines)
    for name, entries in file.tests.items():
        store.tests[name] = [Known(occasions[e[0]], footprints[e[1]], *e[2:]) for e in entries]
    for name, listings in file.listings.items():
        store.listings[name] = [
            Listing(occasions[occasion], tuple(groups[n] for n in own), tests)
            for occasion, own, tests in listings
        ]
    store.failed = {name: Failure(at, file.sequences[n]) for name, (at, n) in file.failed.items()}
    return store


def read(path: Path) -> Store:
    text = reading.read_text(path)
    fields = reading.parse(text, path)
    name = fields.get("format") if isinstance(fields, dict) else None
    if name != FORMAT:
        raise reading.ForeignFormatError(f"{path} holds {name or 'other JSON'}, and is no store")
    reading.refuse_newer(fields.get("version"), FORMAT, path, VERSION)
    if "\\u0000" in text.replace("\\\\", ""):
        raise UnreadableError(f"{path} is damaged: it holds a null character")
    try:
        if fields.get("version") == 1:
            return _from_version_1(msgspec.convert(fields, _Version1))
        return _from_version_2(msgspec.convert(fields, _File))
    except (msgspec.ValidationError, LookupError) as error:
        raise UnreadableError(f"{path} is damaged: {error}") from None


class _Numbers(dict[_Value, int], Generic[_Value]):
    """Gives each new key the next number."""

    def __missing__(self, key: _Value) -> int:
        self[key] = len(self)
        return self[key]

    def of(self, keys: Iterable[_Value]) -> list[int]:
        return list(map(self.__getitem__, keys))


def _numbered_footprints(store: Store) -> _Numbers[Footprint]:
    """Each comes after those that it refers to. A chain of them may be as long as a suite."""
    numbers = _Numbers[Footprint]()
    pending = [known.footprint for entries in store.tests.values() for known in entries]
    while pending:
        unnumbered = [each for each in pending[-1].earlier if each not in numbers]
        if unnumbered:
            pending += unnumbered
        else:
            numbers.of([pending.pop()])
    return numbers


def write(store: Store, path: Path) -> None:
    inputs = _Numbers[tuple[Input, str]]()
    groups = _Numbers[Group]()
    occasions = _Numbers[Occasion]()
    suites = _Numbers[Suite]()
    sequences = _Numbers[tuple[str, ...]]()
    footprints = _numbered_footprints(store)
    tests = {
        name: [(occasions[each.occasion], footprints[each.footprint], *each[2:]) for each in known]
        for name, known in store.tests.items()
    }
    listings = {
        name: [(occasions[each.occasion], groups.of(each.groups), each.tests) for each in found]
        for name, found in store.listings.items()
    }
    file = _File(  # Each list is taken only after all that adds to it.
        tests=tests,
        listings=listings,
        failed={name: (each.at, sequences[each.sequence]) for name, each in store.failed.items()},
        sequences=list(sequences),
        footprints=[(groups.of(each.groups), footprints.of(each.earlier)) for each in footprints],
        occasions=[(each.at, suites[each.suite], each.leavings) for each in occasions],
        suites=list(suites),
        groups=[sorted(inputs.of(group)) for group in groups],
        inputs=list(inputs),
        outlines=store.outlines,
    )
    replace_file(path, msgspec.json.encode(file) + b"\n")


def add_to(path: Path, latest: Store) -> None:
    """Another run may have written meanwhile. A later torchrig's file, or a foreign one, stays."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        try:
            store = read(path)
        except (reading.NewerFormatError, reading.ForeignFormatError):
            return
        except UnreadableError:
            store = Store()
        store.add(latest)
        write(store, path)
