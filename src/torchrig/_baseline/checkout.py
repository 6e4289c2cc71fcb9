"""One commit as it was committed, in a folder of its own, with its build and its caches."""

import filecmp
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torchrig._baseline import cache, sources, told_opens
from torchrig._baseline.building.kept import put_file
from torchrig._baseline.cache import Entry
from torchrig._baseline.exporting import export
from torchrig._baseline.imports import CodePaths
from torchrig._baseline.limits import OffLimits
from torchrig._baseline.links import link
from torchrig._baseline.moving import Mover
from torchrig._baseline.strays import Strays
from torchrig._baseline.working_tree import WorkingTree, top_level_names
from torchrig._probes.installed import short_path

_LONG_AGO = 1_000_000_000


class Differences(NamedTuple):
    """What the working tree has done to a commit's files."""

    changed: list[str]
    removed: list[str]
    added: list[str]

    @property
    def all(self) -> list[str]:
        return [*self.changed, *self.removed, *self.added]


def is_same(first: Path, second: Path) -> bool:
    if first.is_symlink() and second.is_symlink():
        return first.readlink() == second.readlink()
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def _module_name(file: Path | str) -> str:
    return os.path.basename(file).partition(".")[0]


class Checkout:
    """It is made in steps: the files, then today's build or its own, and then `finish`."""

    def __init__(self, tree: WorkingTree, commit: str, label: str, entry: Entry) -> None:
        self.tree = tree
        self._entry = entry
        self.commit = commit
        self.label = label
        self.folder = entry.path
        self.copy = self.folder / "code" / tree.root.name
        self.links = self.folder / "links"
        self._own: dict[Path, Path] = {}
        """Its own, for what is installed outside the working tree."""
        self.limits = OffLimits()
        self._clear()

    def _clear(self) -> None:
        cache.remove(self.folder / "code")
        cache.remove(self.links)

    def close(self) -> None:
        if self._entry.lock.is_locked:
            self._clear()
            self._entry.release()

    def write_files(self, known: dict[tuple[str, str], bool]) -> None:
        """`known` says whether today's file of some name has some content, and is added to."""
        tree = self.tree
        self.contents = export(tree.root, self.commit, self.copy)
        for name in [name for name in self.contents if name.endswith("/")]:
            del self.contents[name]
            if name.removesuffix("/") not in tree.tracked:
                self.limits.shortfall = f"it lacks its submodule {name}, which has been removed"
        # Or pytest would take a configuration from some folder above.
        (self.copy.parent / "pytest.ini").write_text("[pytest]\n")
        differing = []
        for name, content in self.contents.items():
            if (name, content) not in known:
                known[name, content] = is_same(tree.root / name, self.copy / name)
            if not known[name, content]:
                differing.append(name)
            if sources.is_native_source(name) and not (self.copy / name).is_symlink():
                os.utime(self.copy / name, (_LONG_AGO, _LONG_AGO))  # So that ninja keeps its work.
        present = {name for name in tree.files if os.path.isfile(tree.root / name)}
        self.differences = Differences(
            changed=[name for name in differing if os.path.lexists(tree.root / name)],
            removed=[name for name in differing if not os.path.lexists(tree.root / name)],
            added=sorted(present - self.contents.keys()),
        )
        self.limits.files = {tree.root / name for name in self.differences.changed}
        self.limits.new = {tree.root / name for name in self.differences.added}

    def borrow(self, files: Mapping[Path, str]) -> None:
        """Copy some of what today's build has made, unless this commit has its own."""
        for file, name in files.items():
            if not os.path.lexists(self.copy / name):
                put_file(file, self.copy, name)

    def forbid_build(self, files: Iterable[Path], why: str, strays: Strays | None = None) -> None:
        """`why` follows the words "it needs its own build of X"."""
        limits = self.limits
        limits.why_not_built_here = why
        limits.built |= {file: short_path(str(file)) for file in files}
        if strays is not None:
            limits.is_stray = strays.holds
            limits.built |= {file: short_path(str(file)) for file in strays.in_reach}

    def lend_as_bait(self, files: Mapping[Path, str]) -> None:
        """With no extension, a project may quietly fall back on Python. So let it open today's."""
        for file, name in files.items():
            if not os.path.lexists(self.copy / name):
                put_file(file, self.copy, name)
                self.limits.built[self.copy / name] = short_path(str(file))

    def use_own_build(self, made: Iterable[str], installed: Iterable[Path]) -> None:
        """Put what it has made, or installed, in the place of today's files of the same names."""
        libraries = sorted(filter(sources.is_library, made), key=len, reverse=True)
        by_module = {_module_name(name): self.copy / name for name in libraries}
        for file in self.limits.built:
            if file not in self.tree.built and (own := by_module.get(_module_name(file))):
                self._own[file] = own
        for path in installed:
            is_code = path.name.isidentifier() or path.suffix == ".py"
            if is_code or path.suffix == ".dist-info" or sources.is_library(path.name):
                self._own |= {folder / path.name: path for folder in self.tree.install_folders}

    def _replace_installed_copies(self) -> None:
        tree = self.tree
        places = top_level_names(self.contents)
        differing = {*self.differences.all, *(tree.built.get(f, "") for f in self.limits.built)}
        for path, place in tree.installed.items():
            own = self.copy / places.get(path.name, place)
            if own.exists() and any(f"{name}/".startswith(f"{place}/") for name in differing):
                self._own.setdefault(path, own)
        # One that is older than both versions would be the same in each.
        for file, name in tree.installed_files.items():
            if name in differing and file not in tree.built and not is_same(file, self.copy / name):
                kind = self.limits.files if name in self.contents else self.limits.new
                kind.add(file)

    def _link(self) -> bool:
        """Make a folder that stands for the installed packages, and say whether it has any."""
        self.links.mkdir()
        for path, own in self._own.items():
            place = self.links / path.name
            if path.parent in self.tree.install_folders and not os.path.lexists(place):
                link(own, place)
        return any(self.links.iterdir())

    def _folders_that_differ(self, on_the_import_path: Iterable[Path]) -> set[Path]:
        """Every interpreter lists those on its path as it starts, so that shows nothing."""
        tree = self.tree
        names = [*self.differences.removed, *self.differences.added]
        folders = {path.parent for name in names for path in tree.places_of(name)}
        nearest = (next(filter(Path.exists, (each, *each.parents))) for each in folders)
        return set(nearest) - {tree.root, *on_the_import_path}

    def finish(self, import_path: Iterable[Path]) -> None:
        self._replace_installed_copies()
        self.limits.new |= self._folders_that_differ(import_path)
        self.mover = Mover(self.tree, self.copy, self._own)
        self._has_links = self._link()

    def _is_a_folder_of_data(self, value: str) -> bool:
        """Say whether it holds files that git ignores, and nothing of which this has its own."""
        tree = self.tree
        folder = Path(os.path.realpath(value))
        if not (os.path.isabs(value) and tree.root in folder.parents):
            return False
        prefix = f"{folder.relative_to(tree.root).as_posix()}/"
        own = (*self.differences.all, *tree.built.values())
        holds_data = any(name.startswith(prefix) for name in tree.ignored)
        return holds_data and not any(name.startswith(prefix) for name in own)

    def variables(self, env: Mapping[str, str], *, keeps_new_files: bool = False) -> dict[str, str]:
        """Return those that must change to name its files."""
        moved = self.mover.variables(env, keeps_new_files=keeps_new_files)
        return {name: moved[name] for name in moved if not self._is_a_folder_of_data(env[name])}

    def code(self, env: Mapping[str, str], *, is_whole: bool = True) -> CodePaths:
        """Say where it lies. Unless it `is_whole`, it will run today's benchmarks."""
        return CodePaths(
            tree=str(self.tree.root),
            copy=str(self.copy),
            caches=cache.compiler_variables(self.folder),
            variables=self.variables(env, keeps_new_files=not is_whole),
            links=str(self.links) if self._has_links else None,
            install_folders=list(map(str, self.tree.install_folders)),
            opens_logs=told_opens.folder(),
        )
