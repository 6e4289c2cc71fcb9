"""Proving, from what each side's process loaded, that each ran its own code."""

import filecmp
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchrig._baseline.imports import Loaded
from torchrig._baseline.versions import Side
from torchrig._bench.plan import BadInputError, RefusedError
from torchrig._probes.installed import is_installed, short_path
from torchrig._records.units import some_of

SAME_FILES = "both sides imported the very same files, so nothing was compared"
_NATIVE_SOURCES = ("*.c", "*.cc", "*.cpp", "*.cu", "*.pyx", "*.rs")
_MOST_NAMED = 3


def _needs_building(side: Side, what: str) -> RefusedError:
    return RefusedError(
        f"--against: {side.label} needs {what} built; "
        "install it in another environment, and use --against-python"
    )


def refuse_unbuilt(error: BadInputError, failed: Side, baseline: Side) -> None:
    """A project that has sources to compile, and cannot import itself, has not been built."""
    root = failed.origin.copy or failed.origin.tree
    copy = baseline.origin.copy
    if root is None or copy is None:
        return
    own = [each for each in map(Path, error.importers) if each.is_relative_to(root)]
    sources = itertools.chain.from_iterable(map(Path(copy).rglob, _NATIVE_SOURCES))
    if not all(map(is_installed, own)) and next(sources, None):
        raise _needs_building(failed, f"an extension ({str(error).partition(': ')[2]})")


def refuse_extensions(ours: Loaded, baseline: Side) -> None:
    """Compiled code in the working tree, or in one of its packages, must be in the ref too."""
    if baseline.origin.tree is None or baseline.origin.copy is None:
        return
    tree, copy = Path(baseline.origin.tree), Path(baseline.origin.copy)
    in_tree = {
        name for name, file in ours.modules.items() if baseline.origin.is_projects(Path(file))
    }
    elsewhere = {file for name, file in ours.modules.items() if name.partition(".")[0] in in_tree}
    for library in map(Path, ours.libraries):
        if baseline.origin.is_projects(library):
            if not (copy / library.relative_to(tree)).exists():
                raise _needs_building(baseline, str(library.relative_to(tree)))
        elif str(library) in elsewhere:
            raise _needs_building(baseline, library.name)


def _changed(files: Iterable[str], baseline: Side) -> Iterator[Path]:
    """Yield those of the working tree's files that the ref has with other contents."""
    origin = baseline.origin
    for file in sorted(filter(origin.is_projects, map(Path, set(files)))):
        theirs = Path(str(origin.copy), file.relative_to(str(origin.tree)))
        if file.is_file() and theirs.is_file() and not filecmp.cmp(file, theirs, shallow=False):
            yield file


class Proof:
    """What one case's two processes loaded."""

    def __init__(self, ours: Loaded, theirs: Loaded, baseline: Side, file: Path) -> None:
        self._baseline = baseline
        shared = baseline.origin.shared(file)
        self._uncompared = [each for each in _changed(theirs.sources, baseline) if each != file]
        self.hides_a_change = any(not each.is_relative_to(shared) for each in self._uncompared)
        self._ours, self._theirs = (
            {
                name: path
                for name, path in side.modules.items()
                if not Path(path).is_relative_to(shared) or is_installed(path)
            }
            for side in (ours, theirs)
        )
        self._same_python = ours.python == theirs.python

    @property
    def compares_nothing(self) -> bool:
        differ = (self._theirs.get(name, file) != file for name, file in self._ours.items())
        return self._same_python and not any(differ)

    def _is_projects(self, file: str) -> bool:
        origin = self._baseline.origin
        return origin.is_projects(Path(file)) if origin.tree else not is_installed(file)

    def warnings(self) -> list[str]:
        if self._uncompared:
            named = some_of(list(map(os.path.relpath, self._uncompared)), _MOST_NAMED)
            return [f"both sides ran the working tree's {named}, whose change was not compared"]
        if self.compares_nothing:
            return [SAME_FILES]
        both = {
            name: file
            for name, file in self._ours.items()
            if self._theirs.get(name) == file and self._is_projects(file)
        }
        return [
            f"both sides imported {name} from {short_path(file)}, so that module was not compared"
            for name, file in both.items()
            if name.rpartition(".")[0] not in both
        ][:_MOST_NAMED]

    def imports(self) -> dict[str, tuple[str, str]]:
        """Name, for torch and for each package of the project, the baseline's file and ours."""
        copy, label = self._baseline.origin.copy, self._baseline.label
        found = {}
        for name, file in self._ours.items():
            theirs = self._theirs.get(name, file)
            if theirs != file and "." not in name and (name == "torch" or self._is_projects(file)):
                if copy is not None and Path(theirs).is_relative_to(copy):
                    theirs = f"{label}:{Path(theirs).relative_to(copy).as_posix()}"
                found[name] = (theirs, file)
        return found
