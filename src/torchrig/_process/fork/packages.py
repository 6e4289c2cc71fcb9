"""Learning which installed packages a suite imports, and holding them ready for its next run."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchrig._probes import forking, machine
from torchrig._probes.installed import file_of, is_installed
from torchrig._process.fork.preload import environment, importing_ahead

Stamp = tuple[int, int]
"""When a file last changed, and its size."""


def _variables() -> dict[str, str]:
    """Leave out what differs from run to run by design."""
    return {
        name: value
        for name, value in os.environ.copy().items()
        if not name.startswith(("PYTEST_", "TORCHRIG_")) and machine.defaulted.get(name) != value
    }


@dataclass
class ImportedPackages:
    """The installed code that a suite imported, and the variables that it did so under."""

    packages: dict[str, dict[str, str]] = field(default_factory=dict)
    """In the order of their first import, each with the variables that it found."""
    modules: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """At the end of collection."""
    defaults: dict[str, str] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    """Where the project's own code was found, or looked for."""


class ImportLog:
    """A finder that finds nothing, and notes what is asked for."""

    def __init__(self) -> None:
        self._found = ImportedPackages()
        self._first = self._latest = _variables()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if path is None and name not in sys.stdlib_module_names:
            self._latest = self._latest if (now := _variables()) == self._latest else now
            self._found.packages.setdefault(name, self._latest)

    def finish(self) -> ImportedPackages:
        sys.meta_path.remove(self)
        found = self._found
        modules = dict(sys.modules)
        installed = {name for name, each in modules.items() if is_installed(file_of(each) or "")}
        found.modules = [name for name in modules if name in installed]
        # pytest's own finder answers first for plugins, which load before any conftest.
        unseen = [name for name in found.modules if "." not in name and name not in found.packages]
        found.packages = dict.fromkeys(unseen, self._first) | {
            name: each for name, each in found.packages.items() if name in installed
        }
        found.variables = _variables()
        found.defaults = dict(machine.defaulted)
        own = (each for name, each in modules.items() if not name.startswith("torchrig"))
        files = {file for file in map(file_of, own) if file and not is_installed(file)}
        places = map(os.path.realpath, {*map(os.path.dirname, files), *map(str, sys.path)})
        found.folders = {each for each in places if not is_installed(each)}
        return found


def import_again(found: ImportedPackages) -> str | None:
    """Import as the suite did, and say so if that has made this process unfit to fork."""
    kept: dict[str, str] = {}  # What the imports themselves set, since they will not run again.
    steps = [*found.packages.items(), *((name, found.variables) for name in found.modules)]
    with importing_ahead():
        for name, own in steps:
            package = name.partition(".")[0]
            variables = found.defaults | own
            is_ready = package in sys.modules or package in sys.stdlib_module_names
            if name not in sys.modules and (is_ready or name in found.packages):
                with environment(variables), contextlib.suppress(Exception, SystemExit):
                    importlib.import_module(name)
                    kept.update(os.environ.items() - variables.items())
    os.environ.update(kept)
    return forking.hazard()


def loaded_files() -> set[str]:
    return set(filter(None, map(file_of, list(sys.modules.values()))))


def stamps(files: Iterable[str]) -> dict[str, Stamp]:
    found = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            found[file] = status.st_ctime_ns, status.st_size
    return found
