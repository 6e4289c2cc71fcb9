"""The store of `--changed`: the inputs under which each test has passed, by their contents."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from torchrig._records import reading
from torchrig._records.files import UnreadableError, replace_file
from torchrig._records.inputs import Input

FORMAT = "torchrig-store"
_MOST_VERSIONS = 8
_MOST_SECONDS = 90 * 24 * 3600
Group = frozenset[tuple[Input, str]]
"""Inputs with their digests. Many tests share one."""


class Known(NamedTuple):
    """What held while some inputs were as they were."""

    at: float
    groups: tuple[Group, ...]
    names: tuple[str, ...] = ()
    """The tests of a file, or the files of a run."""
    has_leak_check: bool = False


class Outline(msgspec.Struct, array_like=True):
    """The digests of one Python file, which are kept to save parsing it again."""

    content: str
    source: str
    module: str
    functions: dict[str, tuple[str, str, list[str]]]
    """Each one's digest, that of its signature, and the file names in it."""
    lines: list[tuple[int, int, str]]
    imports: list[str]
    file_names: list[str]
    imports_by_name: bool


class _File(msgspec.Struct, kw_only=True):
    format: Literal["torchrig-store"]
    version: int
    inputs: list[tuple[Input, str]]
    groups: list[list[int]]
    known: dict[str, dict[str, list[tuple[float, list[int], tuple[str, ...], bool]]]]
    failed: dict[str, float]
    unseen: dict[str, str]
    outlines: dict[str, Outline]


@dataclass
class Store:
    """Each entry says what it depends on, so that stores can simply be put together."""

    tests: dict[str, list[Known]] = field(default_factory=dict)
    files: dict[str, list[Known]] = field(default_factory=dict)
    runs: dict[str, list[Known]] = field(default_factory=dict)
    failed: dict[str, float] = field(default_factory=dict)
    """When each test last failed, which voids its earlier passes."""
    unseen: dict[str, str] = field(default_factory=dict)
    """Why a test's inputs could not be kept."""
    outlines: dict[str, Outline] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, dict[str, list[Known]]]:
        return {"tests": self.tests, "files": self.files, "runs": self.runs}

    def add(self, other: "Store") -> None:
        for name, at in other.failed.items():
            self.failed[name] = max(at, self.failed.get(name, 0))
        self.unseen = {k: v for k, v in self.unseen.items() if k not in other.tests} | other.unseen
        self.outlines |= other.outlines
        oldest = time.time() - _MOST_SECONDS
        for ours, theirs in zip(self.parts.values(), other.parts.values(), strict=True):
            for name in {*theirs, *(self.failed.keys() & ours.keys())}:
                since, kept = max(oldest, self.failed.get(name, 0)), dict[object, Known]()
                for each in sorted(
                    (*ours.pop(name, ()), *theirs.get(name, ())), key=lambda k: -k.at
                ):
                    if each.at > since:
                        kept.setdefault(each[1:], each)
                if kept:
                    ours[name] = list(kept.values())[:_MOST_VERSIONS]


def read(path: Path) -> Store:
    fields = reading.parse(reading.read_text(path), path)
    name = fields.get("format") if isinstance(fields, dict) else None
    if name != FORMAT:
        raise reading.ForeignFormatError(f"{path} holds {name or 'other JSON'}, and is no store")
    reading.refuse_newer(fields.get("version"), FORMAT, path)
    try:
        file = msgspec.convert(fields, _File)
        groups = [frozenset(map(file.inputs.__getitem__, each)) for each in file.groups]
        tests, files, runs = (
            {
                name: [
                    Known(at, tuple(map(groups.__getitem__, numbers)), names, is_checked)
                    for at, numbers, names, is_checked in entries
                ]
                for name, entries in file.known[part].items()
            }
            for part in Store().parts
        )
    except (msgspec.ValidationError, LookupError) as error:
        raise UnreadableError(f"{path} is damaged: {error}") from None
    return Store(tests, files, runs, file.failed, file.unseen, file.outlines)


def write(store: Store, path: Path) -> None:
    numbers: dict[Group, int] = {}

    def numbered(groups: Iterable[Group]) -> list[int]:
        return [numbers.setdefault(group, len(numbers)) for group in groups]

    known = {
        part: {
            name: [(k.at, numbered(k.groups), k.names, k.has_leak_check) for k in entries]
            for name, entries in each.items()
        }
        for part, each in store.parts.items()
    }
    inputs: dict[tuple[Input, str], int] = {}
    groups = [sorted(inputs.setdefault(each, len(inputs)) for each in group) for group in numbers]
    rest = {"failed": store.failed, "unseen": store.unseen, "outlines": store.outlines}
    whole = {
        "format": FORMAT,
        "version": 1,
        "inputs": list(inputs),
        "groups": groups,
        "known": known,
    }
    replace_file(path, msgspec.json.encode(whole | rest) + b"\n")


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
