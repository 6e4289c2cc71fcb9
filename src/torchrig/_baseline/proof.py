"""What two versions of a benchmark have loaded, and whether there was anything to compare."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from torchrig._baseline.loaded import Loaded
from torchrig._baseline.versions import RefusedError, Version
from torchrig._probes.installed import is_installed, short_path
from torchrig._records.paths import relative
from torchrig._records.units import some_of

SAME_FILES = "both versions imported the very same files, so nothing was compared"
_NATIVE_SOURCES = ("*.c", "*.cc", "*.cpp", "*.cu", "*.pyx", "*.rs")
_MOST_NAMED = 3


def refuse_unbuilt(why: str, importers: Iterable[str], failed: Version, baseline: Version) -> None:
    """A project that has sources to compile, and cannot import itself, has not been built."""
    root = failed.code.copy or failed.code.tree
    copy = baseline.code.copy
    if root is None or copy is None:
        return
    own = [each for each in map(Path, importers) if each.is_relative_to(root)]
    sources = itertools.chain.from_iterable(map(Path(copy).rglob, _NATIVE_SOURCES))
    if not all(map(is_installed, own)) and next(sources, None):
        raise RefusedError(
            f"--against: {failed.label} needs an extension built ({why.partition(': ')[2]}); "
            "give --build a command that makes it"
        )


def refuse_todays_build(touched: Iterable[Path], baseline: Version) -> None:
    if baseline.limits is not None and (why := baseline.limits.foreign_build(touched)):
        raise RefusedError(f"--against: {baseline.label} cannot run: {why}")


class Proof:
    """What one case's two processes loaded."""

    def __init__(self, ours: Loaded, theirs: Loaded, baseline: Version, file: Path) -> None:
        self._baseline = baseline
        shared = baseline.code.shared(file)
        changed = baseline.limits.files if baseline.limits else set()
        self._uncompared = [
            each
            for each in sorted(theirs.files & changed)
            if each != file and each.is_relative_to(shared)
        ]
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
            named = some_of(list(map(relative, self._uncompared)), _MOST_NAMED)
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
        copy = self._baseline.code.copy
        label = self._baseline.label
        found = {}
        for name, file in self._ours.items():
            theirs = self._theirs.get(name, file)
            if theirs != file and "." not in name and (name == "torch" or self._is_projects(file)):
                if copy is not None and Path(theirs).is_relative_to(copy):
                    theirs = f"{label}:{Path(theirs).relative_to(copy).as_posix()}"
                found[name] = (theirs, file)
        return found
