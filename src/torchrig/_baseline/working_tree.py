"""Today's version: the working tree's own files, what was built from them, and installed copies."""

import contextlib
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from torchrig._baseline import sources
from torchrig._probes.installed import is_installed
from torchrig._process.git import GitError, git

_NEVER_OURS = ("__pycache__", "node_modules", "site-packages", "CMakeFiles")
_HIDDEN_LIBRARIES = (".libs", ".dylibs")
_SOURCE_ROOTS = (".", "src", "python", "lib")
_LARGEST_TO_READ = 16 << 20
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def files_below(root: Path, leaving_out: Path | None = None) -> Iterator[str]:
    """Yield each file's path from `root`, outside environments and the folders of tools."""

    def is_wanted(folder: Path) -> bool:
        is_hidden = folder.name.startswith(".") and folder.name not in _HIDDEN_LIBRARIES
        if is_hidden or folder.name in _NEVER_OURS or folder == leaving_out:
            return False
        return not any(os.path.exists(folder / sign) for sign in ("pyvenv.cfg", "conda-meta"))

    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if is_wanted(Path(parent, name))]
        prefix = Path(parent).relative_to(root).as_posix()
        yield from (name if prefix == "." else f"{prefix}/{name}" for name in names)


def content_of(file: Path) -> str:
    """Return a digest of the file or, if it is very large, of its size and time."""
    with contextlib.suppress(OSError):
        status = file.stat()
        if status.st_size > _LARGEST_TO_READ or not file.is_file():
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    return ""


def top_level_names(names: Iterable[str]) -> dict[str, str]:
    """Map what an install would call each package or module to its place among these files."""
    scripts = [PurePosixPath(name) for name in names if name.endswith(".py")]
    packages = {script.parent for script in scripts if script.name == "__init__.py"}
    places = {each for each in packages if packages.isdisjoint(each.parents) and each.name}
    for root in map(PurePosixPath, _SOURCE_ROOTS):
        if root not in packages:
            below = (each.relative_to(root) for each in scripts if each.is_relative_to(root))
            places |= {root / each.parts[0] for each in below}
    # Of two with one name, a package wins, and then the nearer.
    ranked = sorted(places, key=lambda each: (each in packages, -len(each.parts), each))
    return {place.name: str(place) for place in ranked}


class WorkingTree:
    """What a folder holds now. Each fact is found once, when it is first wanted."""

    def __init__(self, root: Path, cache: Path | None = None) -> None:
        self.root = root
        self.cache = cache

    def _listed(self, *options: str) -> set[str]:
        return set(filter(None, git(self.root, "ls-files", "-z", *options).split("\0")))

    @cached_property
    def _walked(self) -> list[str]:
        return list(files_below(self.root, self.cache))

    @cached_property
    def tracked(self) -> set[str]:
        """Outside a repository, there are none."""
        with contextlib.suppress(GitError):
            return self._listed("--cached", "--recurse-submodules")
        return set()

    @cached_property
    def files(self) -> set[str]:
        """All that a commit of everything would hold, but for what was built."""
        walked = set(self._walked)
        if self.tracked:
            walked &= self._listed("--others", "--exclude-standard")
        return self.tracked | {name for name in walked if not self._is_compiled(self.root / name)}

    @cached_property
    def ignored(self) -> list[str]:
        return [name for name in self._walked if name not in self.files]

    @cached_property
    def folders(self) -> set[str]:
        """Those that hold any of `files`, at any depth."""
        nearest = {PurePosixPath(os.path.dirname(name)) for name in self.files}
        return {str(each) for folder in nearest for each in (folder, *folder.parents)}

    def _is_compiled(self, file: Path) -> bool:
        if sources.is_library(file.name):
            return True
        if os.name == "nt":  # There every file counts as executable.
            return file.suffix.lower() == ".exe"
        with contextlib.suppress(OSError):
            if not file.suffix and os.access(file, os.X_OK) and file.is_file():
                with file.open("rb") as program:
                    return program.read(2) != b"#!"
        return False

    @cached_property
    def install_folders(self) -> list[Path]:
        """The folders on the import path that hold installed code, and not the project's files."""
        found = []
        for folder in dict.fromkeys(Path(each).resolve() for each in sys.path):
            if folder.is_relative_to(self.root):
                is_wanted = folder.relative_to(self.root).as_posix() not in self.folders
            else:
                is_standard = folder.is_relative_to(_STANDARD_LIBRARY)
                is_wanted = not is_standard or folder.name.endswith("-packages")
            if is_wanted and folder.is_dir():
                found.append(folder)
        return found

    @cached_property
    def installed(self) -> dict[Path, str]:
        """Each installed copy of a package or a module, with its place in the tree."""
        places = top_level_names(self.files)
        return {
            folder / name: places[name]
            for folder in self.install_folders
            for name in places
            if self._is_copy(folder / name, places[name])
        }

    def _is_copy(self, path: Path, place: str) -> bool:
        if not os.path.exists(path) or path.resolve() == self.root / place:
            return False
        modules = [name for name in files_below(path) if name.endswith(".py")]
        shared = sum(f"{place}/{name}" in self.files for name in modules)
        return path.is_file() or (shared > 0 and 2 * shared >= len(modules))

    def places_of(self, name: str) -> Iterator[Path]:
        """Yield where a file of this name would lie, in the tree and in each installed copy."""
        yield self.root / name
        for path, place in self.installed.items():
            if name.startswith(f"{place}/"):
                yield path / name.removeprefix(f"{place}/")

    @cached_property
    def installed_files(self) -> dict[Path, str]:
        found = {path: place for path, place in self.installed.items() if path.is_file()}
        for path, place in self.installed.items():
            found |= {path / name: f"{place}/{name}" for name in files_below(path)}
        return found

    @cached_property
    def built(self) -> dict[Path, str]:
        """Each library, program or module that a build has made, with its place in the tree."""
        found = {
            self.root / name: name
            for name in self.ignored
            if self._is_compiled(self.root / name) or self._is_generated(name)
        }
        found = {
            file: name
            for file, name in found.items()
            if file not in self.installed_files and not is_installed(file)
        }
        for file, name in self.installed_files.items():
            is_made = self._is_compiled(file) or name.endswith(".py")
            if is_made and name not in self.files:
                found[file] = name
        return found

    def _is_generated(self, name: str) -> bool:
        """A folder such as `build/lib` holds mere copies of today's modules."""
        if ".egg-info/" in name:
            return True
        if not name.endswith(".py"):
            return False
        path = PurePosixPath(name)
        nearest = next((each for each in path.parents if str(each) in self.folders), path.parent)
        return nearest == path.parent or str(nearest / "__init__.py") in self.files

    def drop_outdated_bytecode(self) -> None:
        """Python trusts it if an edit in the same second has kept the source's size."""
        for folder in self.folders:
            for cached in (self.root / folder / "__pycache__").glob("*.pyc"):
                source = self.root / folder / f"{cached.name.partition('.')[0]}.py"
                with contextlib.suppress(OSError):
                    if cached.stat().st_mtime_ns <= source.stat().st_mtime_ns:
                        cached.unlink()

    def digest(self) -> list[tuple[str, str]]:
        """Describe all that could change what torch compiles, but not the reports of past runs."""
        new_code = (
            name for name in self.files if name.endswith(".py") or sources.is_native_source(name)
        )
        files = {self.root / name for name in (*self.tracked, *new_code)}
        files |= {*self.built, *self.installed_files}
        return [(str(file), content_of(file)) for file in sorted(files)]
