"""What an import depended on or did. To repeat an event is to check the first, or do the second."""

import atexit
import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torchrig import _patches
from torchrig._probes import machine
from torchrig._probes.frames import stack_from
from torchrig._probes.held import variables
from torchrig._probes.held.variables import Snapshot


class StaleError(Exception):
    """A held import is not what it would be now."""

    def __init__(self, reason: str, is_lasting: bool = False, module: str = "") -> None:
        """It `is_lasting` if importing the `module` ahead once more would not help."""
        self.reason = reason
        self.is_lasting = is_lasting
        self.module = module

    def __str__(self) -> str:
        return (
            f"{self.module} was imported ahead, and {self.reason}" if self.module else self.reason
        )

    def fields(self) -> tuple[str, bool, str]:
        return self.reason, self.is_lasting, self.module


class Run(Protocol):
    """What events need to know of the run that repeats them."""

    @property
    def runs_tests(self) -> bool: ...
    def may_read(self, libraries: tuple[str, ...], name: str) -> bool: ...
    def differing(self, then: Snapshot) -> list[str]: ...


class ReadVariable(NamedTuple):
    name: str
    value: bytes | None

    def repeat(self, run: Run) -> None:
        if variables.value_of(self.name) != self.value:
            raise StaleError(f"${self.name} has changed")


class ScannedVariables(NamedTuple):
    prefixes: tuple[str, ...]
    then: Snapshot

    def repeat(self, run: Run) -> None:
        for name in run.differing(self.then):
            if name.startswith(self.prefixes):
                raise StaleError(f"${name} has changed")


class LoadedLibraries(NamedTuple):
    libraries: tuple[str, ...]
    then: Snapshot

    def repeat(self, run: Run) -> None:
        for name in run.differing(self.then):
            if run.may_read(self.libraries, name):
                raise StaleError(f"${name} has changed")


class SizedThreads(NamedTuple):
    """A library took its number of threads from torchrig's default, or from none."""

    name: str
    default: str | None

    def repeat(self, run: Run) -> None:
        if run.runs_tests and machine.defaulted.get(self.name) != self.default:
            raise StaleError("each worker has another number of threads")


class ReadFolder(NamedTuple):
    folder: str

    def repeat(self, run: Run) -> None:
        if os.getcwd() != self.folder:
            raise StaleError("the working folder has changed")


class KeptFolder(NamedTuple):
    """multiprocessing notes the working folder for the processes that it spawns."""

    def repeat(self, run: Run) -> None:
        module = sys.modules["multiprocessing.process"]
        _patches.FIRST_FOLDER.put(module, ORIGINAL_DIR=os.getcwd())


class Touched(NamedTuple):
    """It looked for a path outside any package. The server checks that before the run."""

    path: str
    was_opened: bool

    def repeat(self, run: Run) -> None:
        pass


class SetVariable(NamedTuple):
    name: bytes
    value: bytes | None

    def repeat(self, run: Run) -> None:
        if self.value is None:
            os.environb.pop(self.name, None)
        else:
            os.environb[self.name] = self.value


class ChangedSearchPath(NamedTuple):
    added: tuple[tuple[str, bool], ...]
    """Each folder, and whether it went first."""
    removed: tuple[str, ...]

    def repeat(self, run: Run) -> None:
        for folder in self.removed:
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)
        for folder, is_first in self.added:
            sys.path.insert(0 if is_first else len(sys.path), folder)


class AddedFilter(NamedTuple):
    entry: Any
    is_last: bool

    def repeat(self, run: Run) -> None:
        warnings._add_filter(*self.entry, append=self.is_last)  # type: ignore[attr-defined]


class Warned(NamedTuple):
    message: Any
    category: type[Warning]
    file: str | None
    """None if it is put down to the importer."""
    line: int
    namespace: dict[str, Any]

    def repeat(self, run: Run) -> None:
        file = self.file
        line = self.line
        namespace = self.namespace
        if file is None:
            frames = stack_from(sys._getframe())
            importer = next(each for each in frames if not _is_machinery(each.f_globals))
            file = importer.f_code.co_filename
            line = importer.f_lineno
            namespace = importer.f_globals
        seen = namespace.setdefault("__warningregistry__", {})
        module = namespace.get("__name__", file)
        try:
            warnings.warn_explicit(self.message, self.category, file, line, module, seen)
        except Warning:
            raise StaleError("one of its warnings is an error here", is_lasting=True) from None


def _is_machinery(namespace: dict[str, Any]) -> bool:
    name = str(namespace.get("__name__"))
    return name.startswith((__package__ or "", "importlib._bootstrap", "_frozen_importlib"))


class Printed(NamedTuple):
    stream: str
    text: str

    def repeat(self, run: Run) -> None:
        getattr(sys, self.stream).write(self.text)


class RegisteredForExit(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def repeat(self, run: Run) -> None:
        atexit.register(self.function, *self.args, **self.kwargs)


Event = (
    ReadVariable
    | ScannedVariables
    | LoadedLibraries
    | SizedThreads
    | ReadFolder
    | KeptFolder
    | Touched
    | SetVariable
    | ChangedSearchPath
    | AddedFilter
    | Warned
    | Printed
    | RegisteredForExit
)
