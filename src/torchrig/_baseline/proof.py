"""Proving, from what each version's process loaded, that each ran its own code."""

import filecmp
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchrig._baseline.imports import CodePaths
from torchrig._baseline.loaded import Loaded, loaded
from torchrig._baseline.versions import RefusedError, Version
from torchrig._probes.installed import is_installed, short_path
from torchrig._records.units import some_of

SAME_FILES = "both versions imported the very same files, so nothing was compared"
_NATIVE_SOURCES = ("*.c", "*.cc", "*.cpp", "*.cu", "*.pyx", "*.rs")
_MOST_NAMED = 3


def _needs_building(version: Version, what: str) -> RefusedError:
    return RefusedError(
        f"--against: {version.label} needs {what} built; "
        "install it in another environment, and use --against-python"
    )


def refuse_unbuilt(why: str, importers: Iterable[str], failed: Version, baseline: Version) -> None:
    """A project that has sources to compile, and cannot import itself, has not been built."""
    root = failed.code.copy or failed.code.tree
    copy = baseline.code.copy
    if root is None or copy is None:
        return
    own = [each for each in map(Path, importers) if each.is_relative_to(root)]
    sources = itertools.chain.from_iterable(map(Path(copy).rglob, _NATIVE_SOURCES))
    if not all(map(is_installed, own)) and next(sources, None):
        raise _needs_building(failed, f"an extension ({why.partition(': ')[2]})")


def refuse_extensions(ours: Loaded, baseline: Version) -> None:
    """Compiled code in the working tree, or in one of its packages, must be in the ref too."""
    if baseline.code.tree is None or baseline.code.copy is None:
        return
    tree, copy = Path(baseline.code.tree), Path(baseline.code.copy)
    in_tree = {name for name, file in ours.modules.items() if baseline.code.is_projects(Path(file))}
    elsewhere = {file for name, file in ours.modules.items() if name.partition(".")[0] in in_tree}
    for library in map(Path, ours.libraries):
        if baseline.code.is_projects(library):
            if not (copy / library.relative_to(tree)).exists():
                raise _needs_building(baseline, str(library.relative_to(tree)))
        elif str(library) in elsewhere:
            raise _needs_building(baseline, library.name)


def _changed(files: Iterable[str], baseline: Version) -> Iterator[Path]:
    """Yield those of the working tree's files that the ref has with other contents."""
    code = baseline.code
    for file in sorted(filter(code.is_projects, map(Path, set(files)))):
        theirs = Path(str(code.copy), file.relative_to(str(code.tree)))
        if file.is_file() and theirs.is_file() and not filecmp.cmp(file, theirs, shallow=False):
            yield file


def todays_code(code: CodePaths) -> str | None:
    """In a baseline's process, name what it has of the project from anywhere but its own copy."""
    if code.copy is None:
        return None
    found, copy = loaded(), Path(code.copy)
    for file in _changed([*found.sources, *found.modules.values()], Version({}, code)):
        own = file.relative_to(str(code.tree))
        return f"it loaded the working tree's {own}; import that, rather than load it by its path"
    for name, path in found.modules.items():
        forms = (
            root / form
            for root in (copy, copy / "src")
            for form in (f"{name}.py", f"{name}/__init__.py")
        )
        is_elsewhere = not (Path(path).is_relative_to(copy) or code.is_projects(Path(path)))
        if is_elsewhere and "." not in name and any(each.is_file() for each in forms):
            return f"it imported {name} from {path}; install the ref, and use --against-python"
    return None


class Proof:
    """What one case's two processes loaded."""

    def __init__(self, ours: Loaded, theirs: Loaded, baseline: Version, file: Path) -> None:
        self._baseline = baseline
        shared = baseline.code.shared(file)
        self._uncompared = [each for each in _changed(theirs.sources, baseline) if each != file]
        self.hides_a_change = any(not each.is_relative_to(shared) for each in self._uncompared)
        self._ours, self._theirs = (
            {
                name: path
                for name, path in each.modules.items()
                if not Path(path).is_relative_to(shared) or is_installed(path)
            }
            for each in (ours, theirs)
        )
        self._same_python = ours.python == theirs.python

    @property
    def compares_nothing(self) -> bool:
        differ = (self._theirs.get(name, file) != file for name, file in self._ours.items())
        return self._same_python and not any(differ)

    def _is_projects(self, file: str) -> bool:
        code = self._baseline.code
        return code.is_projects(Path(file)) if code.tree else not is_installed(file)

    def warnings(self) -> list[str]:
        if self._uncompared:
            named = some_of(list(map(os.path.relpath, self._uncompared)), _MOST_NAMED)
            return [f"both versions ran the working tree's {named}, whose change was not compared"]
        if self.compares_nothing:
            return [SAME_FILES]
        both = {
            name: file
            for name, file in self._ours.items()
            if self._theirs.get(name) == file and self._is_projects(file)
        }
        return [
            f"both versions imported {name} from {short_path(file)}, so it was not compared"
            for name, file in both.items()
            if name.rpartition(".")[0] not in both
        ][:_MOST_NAMED]

    def imports(self) -> dict[str, tuple[str, str]]:
        """Name, for torch and for each package of the project, the baseline's file and ours."""
        copy, label = self._baseline.code.copy, self._baseline.label
        found = {}
        for name, file in self._ours.items():
            theirs = self._theirs.get(name, file)
            if theirs != file and "." not in name and (name == "torch" or self._is_projects(file)):
                if copy is not None and Path(theirs).is_relative_to(copy):
                    theirs = f"{label}:{Path(theirs).relative_to(copy).as_posix()}"
                found[name] = (theirs, file)
        return found
