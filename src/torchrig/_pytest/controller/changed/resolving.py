"""From what processes have reported to the groups of inputs that are stored."""

import bisect
import contextlib
import functools
import os
import re
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torchrig
from torchrig._pytest.controller.changed.digests import BUILT, Digests
from torchrig._records.files import printable
from torchrig._records.inputs import Input, Kind, Recorded
from torchrig._records.store import Group

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib", "/run/", "/bin/", "/sbin/")
_OF_TOOLS = re.compile(
    r"(^|/)(__pycache__|\.(pytest_cache|hypothesis|triton|coverage(\.[^/]*)?))(/|$)"
    r"|^/.*/torchinductor_"
)
# These are on the import path, and lie elsewhere on another machine.
_OF_PYTHON = (
    *(os.path.join(each, "") for each in (sysconfig.get_path("scripts"), *torchrig.__path__)),
    *(each for each in sys.path if re.search(r"python\d+t?\.zip$", each)),
)
_READ_NATIVELY = (
    *(".pt", ".pth", ".safetensors", ".onnx", ".bin", ".h5", ".hdf5", ".parquet", ".arrow", ".db"),
    *(".png", ".jpg", ".jpeg", ".wav", ".flac", ".mp3", ".mp4", ".model", ".csv", ".json"),
)
_ABOUT_FILES = (Kind.FILE, Kind.PATH, Kind.FOLDER)


class UnseenError(Exception):
    """Some inputs cannot be kept, for the reason given."""


def _loaded(file: str) -> Input:
    return Input(Kind.MODULE if file.endswith(".py") else Kind.FILE, file)


class Resolver:
    """It refuses an input that has changed since the run `started`: tests may not have seen it."""

    def __init__(
        self, digests: Digests, recorded: Iterable[Recorded], started: float, facts: Iterable[str]
    ) -> None:
        self._digests, self._root, self._started = digests, digests.root, started
        self._by_file: dict[str, set[Input]] = defaultdict(set)
        self._files: dict[str, str] = {}
        self._folders: set[str] = set()
        self._name = functools.cache(self._name_of)
        for by_file, modules, folders in recorded:
            for file, inputs in by_file.items():
                self._by_file[file and self._name(file)] |= inputs
            self._files |= {name: self._name(file) for name, file in modules.items()}
            self._folders.update(map(self._name, folders))
        self._names = {file: name for name, file in self._files.items()}
        self._inside: dict[str, list[str]] = defaultdict(list)
        for name, file in self._files.items():
            if "." in name and not os.path.basename(file).startswith("test"):
                self._inside[name.rpartition(".")[0]].append(file)
        self._everywhere = frozenset(
            {*self._by_file.pop("", ()), BUILT, *(Input(Kind.RUN, each) for each in facts)}
        )
        self._stored = functools.cache(self._store)
        self._module = functools.cache(self._of_module)
        self._closure = functools.cache(self._of_closure)
        self._group = functools.cache(self._of_inputs)
        self._alike: dict[Group, Group] = {}

    def _name_of(self, path: str) -> str:
        full = Path(os.path.normpath(self._root / path))
        return printable(
            (full.relative_to(self._root) if full.is_relative_to(self._root) else full).as_posix()
        )

    def _is_new(self, name: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return (self._root / name).stat().st_ctime >= self._started
        return False

    def _is_of_no_account(self, name: str, kind: Kind) -> bool:
        if _OF_TOOLS.search(name) or str(self._root / name).startswith(_OF_PYTHON):
            return True
        if not os.path.isabs(name):
            return False
        is_temporary = "pytest-of-" in name or Path(name).is_relative_to(tempfile.gettempdir())
        if is_temporary and not self._root.is_relative_to(name):
            was_made = self._is_new(name) and name not in self._digests.known
            return was_made or not os.path.exists(name)
        return name.startswith(_OF_THE_SYSTEM) or (
            kind is Kind.PATH and self._root.is_relative_to(name)
        )

    def _resolve(self, what: Input) -> Iterator[Input]:
        kind, name, within = what
        if kind in (Kind.VARIABLE, Kind.RUN, Kind.NAMED, Kind.UNSEEN):
            yield what._replace(name=printable(name))
        elif kind is Kind.IMPORT:
            for each in self._importing(name.split(".")):
                yield from self._resolve(each)
        elif kind in _ABOUT_FILES:
            if not self._is_of_no_account(name := self._name(name), kind):
                yield Input(kind, name)
                found = (
                    [f"{name}/{each}" for each in self._digests.listed(name)]
                    if kind is Kind.FOLDER
                    else [name]
                )
                # Native code may go on to read what Python has only looked for.
                yield from (
                    Input(Kind.FILE, self._name(each))
                    for each in found
                    if each.endswith(_READ_NATIVELY)
                )
        elif os.path.isabs(name := self._name(name)) and self._is_of_no_account(name, kind):
            return
        elif (outline := self._digests.outline(name)) is not None:
            yield Input(Kind.MODULE if kind is not Kind.SOURCE else kind, name)
            if isinstance(within, int):
                before = outline.lines[
                    : bisect.bisect(outline.lines, within, key=lambda each: each[0])
                ]
                within = next((each[2] for each in before[-1:] if within <= each[1]), "")
            if within:
                yield Input(kind, name, within)
                yield from self._named(outline.functions.get(within, ("", "", []))[2])

    def _named(self, names: Iterable[str]) -> Iterator[Input]:
        return (Input(Kind.NAMED, name) for name in names if name in self._digests.by_name)

    def _store(self, what: Input) -> list[tuple[Input, str]]:
        return [(each, self._digests.of(each)) for each in map(self._settled, self._resolve(what))]

    def _settled(self, what: Input) -> Input:
        kind, name, _ = what
        paths = [] if kind in (Kind.VARIABLE, Kind.RUN, Kind.UNSEEN) else [name]
        if kind is Kind.FOLDER:
            paths = [
                f"{name}/{each}"
                for each in self._digests.listed(name)
                if not (self._root / name / each).is_dir()
            ]
        elif kind is Kind.NAMED:
            paths = self._digests.by_name.get(name, [])
        elif kind in (Kind.PATH, Kind.FILE) and (self._root / name).is_dir():
            paths = []
        new = next(filter(self._is_new, paths), None)
        return (
            what
            if new is None
            else Input(Kind.UNSEEN, f"{new} changed while the run was under way")
        )

    def _of_inputs(self, inputs: frozenset[Input]) -> tuple[Group, frozenset[str]]:
        """Return them apart from the modules that they lie in."""
        pairs = {pair for each in inputs for pair in self._stored(each)}
        modules = frozenset(what.name for what, _ in pairs if what.kind is Kind.MODULE)
        group = frozenset(pair for pair in pairs if pair[0].kind is not Kind.MODULE)
        return self._alike.setdefault(group, group), modules

    def _importing(self, parts: list[str]) -> Iterator[Input]:
        folders = self._folders
        for depth, part in enumerate(parts, start=1):
            # A file that appears here later would be imported.
            yield from (
                Input(Kind.PATH, f"{folder}/{part}{end}")
                for folder in folders
                for end in ("", ".py")
                if part.isidentifier()
            )
            found = self._files.get(".".join(parts[:depth]))
            if part == "*":  # `__all__` may name modules.
                yield from map(_loaded, self._inside.get(".".join(parts[:-1]), ()))
            elif found is not None:
                yield _loaded(found)
            folders = {os.path.dirname(found)} if found and found.endswith("__init__.py") else set()

    def _imports(self, file: str) -> Iterator[Input]:
        """Python runs a module once, so what else imports it can be told only from the source."""
        outline, own = self._digests.outline(file), self._names.get(file, "")
        package = (own if file.endswith("__init__.py") else own.rpartition(".")[0]).split(".")
        for written in (*(outline.imports if outline else ()), own):
            level = len(written) - len(rest := written.lstrip("."))
            parts = [*(package[: len(package) + 1 - level] if level else ()), *rest.split(".")]
            yield from self._importing(parts)
        if outline is not None and outline.imports_by_name:
            yield from (
                Input(Kind.MODULE, each)
                for each in self._names
                if not os.path.basename(each).startswith("test") and each.endswith(".py")
            )
        yield from self._named(outline.file_names if outline else ())

    def _of_module(self, file: str) -> tuple[Group, frozenset[str]]:
        group, modules = self._group(
            frozenset({*self._by_file.get(file, ()), *self._imports(file)})
        )
        return group | {*self._stored(Input(Kind.MODULE, file))}, modules

    def _of_closure(self, roots: frozenset[str]) -> Group:
        seen, pending = set(roots), list(roots)
        while pending:
            pending += (new := self._module(pending.pop())[1] - seen)
            seen |= new
        group: Group = frozenset().union(*(self._module(each)[0] for each in seen))
        return self._alike.setdefault(group, group)

    def groups(self, file: str, inputs: frozenset[Input]) -> tuple[Group, ...]:
        """Those of a test, or of a listing, in this file."""
        folders = [Path(file).parent, *Path(file).parent.parents]
        around = frozenset(
            Input(Kind.PATH, (folder / name).as_posix())
            for folder in folders
            for name in ("conftest.py", "__init__.py")
        )
        parts = [self._group(each) for each in (inputs, around, self._everywhere)]
        conftests = {each.name for each in around} & self._by_file.keys()
        shared = parts[2][1]
        groups = (
            *(group for group, _ in parts),
            self._closure(frozenset({file, *conftests, *parts[0][1], *shared})),
        )
        for group in groups:
            if why := _why_unseen(group):
                raise UnseenError(why)
        return groups


@functools.lru_cache(maxsize=4096)
def _why_unseen(group: Group) -> str | None:
    return min((what.name for what, _ in group if what.kind is Kind.UNSEEN), default=None)
