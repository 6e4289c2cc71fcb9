"""From what processes have reported to the groups of inputs that are stored."""

import bisect
import functools
import os
import re
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torchrig
from torchrig._pytest.features.changed.controller.reading import words
from torchrig._pytest.features.changed.controller.reading.digests import Digests
from torchrig._pytest.features.changed.controller.sight import Sights
from torchrig._records.files import printable
from torchrig._records.inputs import (
    ABOUT_CODE,
    ABOUT_FILES,
    AT_THE_END,
    BY_THE_KERNEL,
    EVERY_TEST,
    EXTENSIONS,
    Input,
    Kind,
    Observed,
    Place,
    Recorded,
    Slot,
    is_a_tools,
)
from torchrig._records.store import Group, Outline

UNSETTLED = "unsettled"
"""The digest of an input that changed while the run was under way, which no later one equals."""
# These are on the import path, and lie elsewhere on another machine.
_OF_PYTHON = (
    *(os.path.join(each, "") for each in (sysconfig.get_path("scripts"), *torchrig.__path__)),
    *(each for each in sys.path if re.search(r"python\d+t?\.zip$", each)),
)
_READ_NATIVELY = (
    *(".pt", ".pth", ".safetensors", ".onnx", ".bin", ".h5", ".hdf5", ".parquet", ".arrow", ".db"),
    *(".png", ".jpg", ".jpeg", ".wav", ".flac", ".mp3", ".mp4", ".model", ".csv", ".json"),
)
_A_VARIABLES_NAME = re.compile(r"[A-Z][A-Z0-9_]+")


class _Part(NamedTuple):
    """Some inputs, apart from the modules that they lie in or import."""

    group: Group
    modules: frozenset[str]
    imported: frozenset[str] = frozenset()
    """Those of the modules that they import. Another may be there only by a neighbour's doing."""


def absolute_name(written: str, module: str, file: str) -> list[str]:
    """Return the parts of a name that `module` imports."""
    package = (module if file.endswith("__init__.py") else module.rpartition(".")[0]).split(".")
    level = len(written) - len(rest := written.lstrip("."))
    return [*(package[: len(package) + 1 - level] if level else ()), *rest.split(".")]


def _is_a_test(file: str) -> bool:
    return os.path.basename(file).startswith("test")


def _functions_at(outline: Outline, within: int | str) -> list[str]:
    """Find them by a line, by a full name after a dot, or by a bare name, which may be nested."""
    if isinstance(within, int):
        position = bisect.bisect(outline.lines, within, key=lambda each: each[0])
        return [name for _, last, name in outline.lines[:position][-1:] if within <= last]
    if within.startswith("."):
        return [within[1:]]
    named = [name for name in outline.functions if name.rpartition(".")[2] == within]
    return named or [name for name, f in outline.functions.items() if within in f.words.split()]


class Imports:
    """What the processes of a run have said of the project's modules."""

    def __init__(self, digests: Digests, recorded: Iterable[Recorded]) -> None:
        name_of = digests.files.name_of
        self.by_file: dict[str, set[Input]] = defaultdict(set)
        self.files: dict[str, str] = {}
        self.submodules: set[str] = set()
        self.folders: set[str] = set()
        self.left: set[Slot] = set()
        self.written: set[str] = set()
        self.importers: dict[str, set[Input]] = defaultdict(set)
        self._name_of = name_of
        for each in recorded:
            for file, inputs in each.by_file.items():
                self.by_file[file if file in (EVERY_TEST, AT_THE_END) else name_of(file)] |= inputs
            for file, functions in each.importers.items():
                self.importers[name_of(file)] |= functions
            self.files |= {name: name_of(file) for name, file in each.modules.items()}
            self.submodules |= each.submodules
            self.folders.update(map(name_of, each.folders))
            self.left.update(map(self.stored, each.left))
            self.written.update(map(name_of, each.written))

    def stored(self, slot: Slot) -> Slot:
        through = self._name_of(slot.through) if os.path.isabs(slot.through) else slot.through
        file = slot.file and self._name_of(slot.file)
        return Slot(file, printable(slot.name), slot.owner, slot.is_cache, printable(through))

    @property
    def installed(self) -> set[str]:
        found = (each for each in self.by_file[EVERY_TEST] if each.kind is Kind.INSTALLED)
        return {os.path.basename(each.name).partition(".")[0] for each in found}


class Resolver:
    """An input that has changed since the run `started` is unsettled: tests may not have met it."""

    def __init__(self, digests: Digests, sights: Sights, imports: Imports, started: float) -> None:
        self._digests = digests
        self._files = digests.files
        self._sights = sights
        self._imports = imports
        self._started = started
        self._root = self._files.root
        self._name = self._files.name_of
        self._names = {file: name for name, file in imports.files.items()}
        self._inside: dict[str, list[str]] = defaultdict(list)
        for name, file in imports.files.items():
            if file.endswith(".py"):
                self._files.outline(file)  # The words in these say which variables are public.
            if "." in name and not _is_a_test(file):
                self._inside[name.rpartition(".")[0]].append(file)
        self._is_a_folder = functools.cache(lambda name: os.path.isdir(self._root / name))
        self._stored = functools.cache(self._store)
        self._at = functools.cache(self._at_place)
        self._module = functools.cache(self._of_module)
        self._reached = functools.cache(self._reached_from)
        self._closure = functools.cache(self._of_closure)
        self._part = functools.cache(self._of_inputs)
        self._around = functools.cache(self._around_file)
        self._groups = functools.cache(self._groups_of)
        self._alike: dict[Group, Group] = {}
        self._everywhere = self._part(
            frozenset({*imports.by_file[EVERY_TEST], *digests.of_every_test})
        )

    def _is_new(self, name: str) -> bool:
        return self._files.has_changed_since(name, self._started)

    def _is_of_no_account(self, name: str, kind: Kind) -> bool:
        if is_a_tools(name, str(self._root)) or str(self._root / name).startswith(_OF_PYTHON):
            return True
        if not os.path.isabs(name):
            return name in self._digests.ignored.outputs
        is_temporary = "pytest-of-" in name or Path(name).is_relative_to(tempfile.gettempdir())
        if is_temporary and not self._root.is_relative_to(name):
            was_made = self._is_new(name) and name not in self._files.known
            return was_made or not os.path.exists(name)
        return kind is Kind.PATH and self._root.is_relative_to(name)

    def _is_anothers_work(self, what: Input) -> bool:
        """The kernel does not say who opened a file, nor whether to write it."""
        name = self._name(what.name)
        if what.kind is Kind.FOLDER:
            return self._is_new(name)
        is_inside = not (os.path.isabs(name) or name.startswith("../"))
        return name in self._imports.written or (is_inside and name not in self._files.at_the_start)

    def _resolve(self, what: Input) -> Iterator[Input]:
        if what.kind is Kind.IMPORT:
            for each in self._importing(what.name.split(".")):
                yield from self._resolve(each)
        elif what.kind in ABOUT_FILES:
            yield from self._resolve_file(what)
        elif what.kind in ABOUT_CODE:
            yield from self._resolve_code(what)
        elif what.kind is Kind.INSTALLED:
            folder, name = os.path.split(what.name)
            if folder in self._digests.packages.folders:
                yield Input(Kind.INSTALLED, printable(name))
            elif name != "torchrig":
                yield Input(Kind.INSTALLED, printable(what.name))
        else:
            yield what._replace(name=printable(what.name))

    def _resolve_file(self, what: Input) -> Iterator[Input]:
        kind = what.kind
        name = self._name(what.name)
        reader = str(what.within)
        if self._is_of_no_account(name, kind):
            return
        if reader == BY_THE_KERNEL and self._is_anothers_work(what):
            return
        yield Input(kind, name, reader if reader in ("", BY_THE_KERNEL) else self._name(reader))
        if kind is Kind.FILE and name.endswith(EXTENSIONS) and not os.path.isabs(name):
            yield Input(Kind.NATIVE_VARIABLES, name)
        if os.path.isabs(name) or name.startswith("../"):
            # The kernel is not asked of these, and native code may read what Python looked for.
            listed = self._digests.listed(name) if kind is Kind.FOLDER else []
            found = [name, *(f"{name}/{each}" for each in listed)]
            yield from (Input(Kind.FILE, each) for each in found if each.endswith(_READ_NATIVELY))

    def _resolve_code(self, what: Input) -> Iterator[Input]:
        kind = what.kind
        name = self._name(what.name)
        is_passing = os.path.isabs(name) and self._is_of_no_account(name, kind)
        if is_passing or (outline := self._files.outline(name)) is None:
            return
        yield Input(Kind.MODULE, name)
        if kind in (Kind.SOURCE, Kind.IMPORTS, Kind.DOCSTRINGS):
            yield Input(kind, name)
        for each in _functions_at(outline, what.within) if what.within else ():
            yield Input(kind, name, each)
            if kind is Kind.FUNCTION and (function := outline.functions.get(each)):
                for needed in self._needed_by(name, function.imports, function.words.split()):
                    yield from self._resolve(needed)

    def _needed_by(self, file: str, imports: list[str], names: list[str]) -> Iterator[Input]:
        """Python runs a module once, so what else imports it can be told only from the source."""
        for written in imports:
            yield from self._importing(absolute_name(written, self._names.get(file, ""), file))
        if words.IMPORTS_BY_NAME in names:
            modules = (each for each in self._names if each.endswith(".py"))
            yield from (Input(Kind.MODULE, each) for each in modules if not _is_a_test(each))
        if "importorskip" in names:  # Before pytest 9, it imports in a way that is not heard.
            found = (n for n in self._imports.files if set(n.split(".")).issubset(names))
            yield from (Input(Kind.IMPORT, each) for each in found)
        if "environ" in names or "getenv" in names:  # dynamo reads these without Python's help.
            yield from (Input(Kind.VARIABLE, n) for n in names if _A_VARIABLES_NAME.fullmatch(n))

    def _importing(self, parts: list[str]) -> Iterator[Input]:
        folders = self._imports.folders
        for depth, part in enumerate(parts, start=1):
            paths = [f"{folder}/{part}" for folder in folders if part.isidentifier()]
            packages = set(filter(self._is_a_folder, paths))
            # A file that appears in one of these places later would be imported.
            for path in paths:
                yield Input(Kind.PATH, path)
                yield Input(Kind.PATH, f"{path}.py")
            yield from (Input(Kind.PATH, f"{each}/__init__.py") for each in packages)
            found = self._imports.files.get(".".join(parts[:depth]))
            files = [found] if found else []
            if part == "*":  # `__all__` may name modules.
                files = self._inside.get(".".join(parts[:-1]), [])
            yield from (Input(Kind.MODULE, each) for each in files if each.endswith(".py"))
            if found is None:  # It may be a namespace package, in several folders.
                folders = packages
            elif found.endswith("__init__.py"):
                folders = {os.path.dirname(found)}
            else:
                folders = set()

    def _is_settled(self, what: Input) -> bool:
        kind, name, _ = what
        if kind is Kind.FOLDER:
            paths = [f"{name}/{each}" for each in self._digests.listed(name)]
        elif kind in ABOUT_CODE or kind in ABOUT_FILES:
            paths = [name]
        else:
            return True
        return not any(self._is_new(each) and not (self._root / each).is_dir() for each in paths)

    def _pair(self, what: Input) -> tuple[Input, str]:
        return what, self._digests.to_store(what) if self._is_settled(what) else UNSETTLED

    def _store(self, what: Input) -> _Part:
        found = set(self._resolve(what))
        modules = frozenset(each.name for each in found if each.kind is Kind.MODULE)
        others = (self._pair(each) for each in found if each.kind is not Kind.MODULE)
        if what.kind in (Kind.FUNCTION, Kind.SIGNATURE):
            return _Part(frozenset(others), modules, modules - {self._name(what.name)})
        return _Part(frozenset(others), modules, modules)

    def _at_place(self, place: Place) -> _Part:
        return self._stored(Input(Kind.FUNCTION, *place))

    def _joined(self, parts: Iterable[_Part]) -> _Part:
        listed = list(parts)
        group: Group = frozenset().union(*(each.group for each in listed))
        modules: frozenset[str] = frozenset().union(*(each.modules for each in listed))
        imported: frozenset[str] = frozenset().union(*(each.imported for each in listed))
        return _Part(self._alike.setdefault(group, group), modules, imported)

    def _of_inputs(self, inputs: frozenset[Input], ran: frozenset[Place] = frozenset()) -> _Part:
        return self._joined([*map(self._stored, inputs), *map(self._at, ran)])

    def _of_module(self, file: str) -> _Part:
        inputs = set(self._imports.by_file.get(file, ()))
        outline = self._files.outline(file) if file.endswith(".py") else None
        if outline is None:
            return self._part(frozenset(inputs))
        imports = [*outline.imports, self._names.get(file, "")]
        inputs.update(self._needed_by(file, imports, outline.words.split()))
        own = frozenset(self._pair(Input(kind, file)) for kind in (Kind.MODULE, Kind.DOCSTRINGS))
        return self._joined([_Part(own, frozenset()), *map(self._stored, inputs)])

    def _reached_from(self, roots: frozenset[str]) -> frozenset[str]:
        """Return some modules, with all that they import."""
        seen = set(roots)
        pending = list(roots)
        while pending:
            new = self._module(pending.pop()).modules - seen
            pending += new
            seen |= new
        return frozenset(seen)

    def _of_closure(self, roots: frozenset[str]) -> Group:
        return self._joined(map(self._module, self._reached(roots))).group

    def _around_file(self, file: str) -> _Part:
        folders = [Path(file).parent, *Path(file).parent.parents]
        names = [
            (each / name).as_posix() for each in folders for name in ("conftest.py", "__init__.py")
        ]
        part = self._part(frozenset(Input(Kind.PATH, name) for name in names))
        return part._replace(modules=frozenset({file, *self._imports.by_file.keys() & names}))

    def _groups_of(self, file: str, own: _Part, rest: _Part) -> tuple[Group, ...]:
        """Add the modules whose import has changed a slot that this code can see, or sets.

        Code that sets a slot to the value that an import gave it was seen to change nothing.
        """
        parts = (own, rest, self._around(file), self._everywhere)
        roots = frozenset().union(*(each.modules for each in parts))
        while True:
            groups = (*(each.group for each in parts), self._closure(roots))
            sight = self._sights.of_all(groups)
            seen = (each for each in self._imports.left if sight.sees(each, or_writes=True))
            more = {each.through for each in seen} - roots
            if not more:
                break
            roots |= more
        imported = self._around(file).modules | self._everywhere.modules
        lenders = self._lenders(roots, imported | own.imported | rest.imported)
        if lenders:
            return (*groups[:-1], groups[-1] | lenders)
        return groups

    def _lenders(self, used: frozenset[str], imported: frozenset[str]) -> Group:
        """Return the functions by which other tests imported what this one only finds loaded."""
        importers = self._imports.importers
        if not importers:
            return frozenset()
        borrowed = (self._reached(used) - self._reached(imported)) & importers.keys()
        functions = frozenset(each for file in borrowed for each in importers[file])
        return self._part(functions).group

    def groups(self, file: str, observed: Observed) -> tuple[Group, ...]:
        """Return a test's: see `sight.OWN` for their order."""
        own_file = str(self._root / file)
        own = frozenset(each for each in observed.ran if each[0] == own_file)
        tests = frozenset(each for each in own if self._is_a_tests_body(file, each))
        sources = frozenset(each for each in observed.inputs if str(each.within).startswith("."))
        own_part = self._part(sources, tests)
        return self._groups(
            file, own_part, self._part(observed.inputs - sources, observed.ran - tests)
        )

    def _is_a_tests_body(self, file: str, place: Place) -> bool:
        outline = self._files.outline(file)
        starts = (name for first, _, name in outline.lines if first == place[1]) if outline else ()
        return any(name.rpartition(".")[2].startswith("test") for name in starts)

    def lacks_a_module(self, file: str) -> bool:
        """Say whether only other test files import some module of the project.

        A test could still reach that, as an attribute of its package or among some subclasses.
        """
        reached = self._reached(self._around(file).modules | self._everywhere.modules)
        sources = (each for each in self._names if each.endswith(".py") and not _is_a_test(each))
        return any(
            each not in reached and os.path.basename(each) != "conftest.py" for each in sources
        )

    def lacks_a_maker(self, file: str, slots: Iterable[Slot]) -> bool:
        """Say whether a test file reaches one of these slots, but not the import that set it."""
        closure = self._closure(self._around(file).modules | self._everywhere.modules)
        sight = self._sights.of_all([closure])
        reached = (each for each in slots if not each.file or sight.imports(each.file))
        return not all(sight.imports(each.through) for each in reached)

    def of_collection(self, files: list[str], more: Iterable[Input]) -> tuple[Group, ...]:
        """Return all that the collection of these files read, and the session's last hooks."""
        known = self._imports.by_file
        modules = {*self._everywhere.modules, *(m for f in files for m in self._around(f).modules)}
        inputs = {*more, *known[AT_THE_END]}
        inputs.update(Input(Kind.SOURCE, each) for each in self._names if each.endswith(".py"))
        inputs.update(Input(Kind.SOURCE if f.endswith(".py") else Kind.FILE, f) for f in files)
        parts = [self._part(frozenset(inputs)), *map(self._around, files)]
        closure = self._closure(frozenset(modules | parts[0].modules))
        return self._joined(parts).group, self._everywhere.group, closure
