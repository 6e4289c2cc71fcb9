"""Finding compiled code outside the working tree that may have been built from it."""

import contextlib
import importlib.metadata
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from torchrig._baseline import sources
from torchrig._baseline.working_tree import WorkingTree, top_level_names
from torchrig._probes.installed import is_installed
from torchrig._probes.native import building

_OF_THE_SYSTEM = ("/lib", "/usr/lib", "/usr/local/cuda", "/usr/local/nvidia", "/nix/", "/System/")
_PACKAGE_DEPTHS = ("*", "*/*", "*/*/*")


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _top_level(distribution: importlib.metadata.Distribution) -> set[str]:
    listing = distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or ""
    return set(re.findall(r"^[^/.,\n]+", listing, re.MULTILINE))


class Strays:
    """A library is cleared if another project installed it, or it is older than the changes."""

    def __init__(self, tree: WorkingTree, since: float, named_in: str = "") -> None:
        """No change was made before the time `since`. Paths that are `named_in` a text count."""
        self._text = named_in
        self._tree = tree
        self._since = since
        self._until = time.time()  # What is newer than this, a baseline has built for itself.

    def _is_projects(self, distribution: importlib.metadata.Distribution) -> bool:
        url = json.loads(distribution.read_text("direct_url.json") or "{}").get("url", "")
        source = Path(url2pathname(urlparse(url).path)).resolve()
        if url.startswith("file:") and source.is_relative_to(self._tree.root):
            return True
        return _normal(distribution.name or "") in self._project_names

    @cached_property
    def _project_names(self) -> set[str]:
        tree = self._tree
        recipes = sources.Sources(tree.root, tree.files).recipes
        declared = re.findall(r"\bname\s*=\s*['\"]?([\w.-]+)", recipes)
        packages = (
            name
            for name, place in top_level_names(tree.files).items()
            if f"{place}/__init__.py" in tree.files and place.count("/") <= 1
        )
        return set(map(_normal, (*declared, *packages)))

    @cached_property
    def _foreign(self) -> set[Path]:
        """The packages and modules that other projects have installed, without their suffixes."""
        return {
            folder / name
            for folder in self._tree.install_folders
            for distribution in importlib.metadata.distributions(path=[str(folder)])
            if not self._is_projects(distribution)
            for name in _top_level(distribution)
        }

    @cached_property
    def distributions(self) -> list[importlib.metadata.Distribution]:
        """The project's own installs."""
        folders = list(map(str, self._tree.install_folders))
        return list(filter(self._is_projects, importlib.metadata.distributions(path=folders)))

    def installed_by_the_project(self) -> Iterator[Path]:
        """Yield the libraries that pip has installed from the working tree."""
        for distribution in self.distributions:
            for file in distribution.files or ():
                if sources.is_library(file.name):
                    yield Path(str(file.locate()))

    def _is_foreign(self, path: Path) -> bool:
        for folder in self._tree.install_folders:
            if folder in path.parents:
                first = path.relative_to(folder).parts[0]
                if folder / first.partition(".")[0] in self._foreign:
                    return True
        return False

    def holds(self, library: Path) -> bool:
        """Say whether this file could have been built from today's sources."""
        if not sources.is_library(library.name) or self._is_foreign(library):
            return False
        if building.is_built_here(library):
            return False
        tree = self._tree
        if tree.cache is not None and library.is_relative_to(tree.cache):
            return False
        if not any(map(library.is_relative_to, tree.install_folders)):
            is_pythons = is_installed(library) or self._is_in_the_environment(library)
            is_systems = str(library).startswith(_OF_THE_SYSTEM)
            if is_pythons or is_systems or library.is_relative_to(tree.root):
                return False
        with contextlib.suppress(OSError):
            return self._since <= library.stat().st_mtime <= self._until
        return False

    def _is_in_the_environment(self, library: Path) -> bool:
        """conda keeps its packages' libraries there, beside any that the project installs."""
        prefixes = {Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}
        is_named_after_it = any(name in library.name for name in self._project_names)
        return library.parent.parent in prefixes and not is_named_after_it

    def _candidates(self) -> Iterator[Path]:
        for folder in self._tree.install_folders:
            for entry in folder.iterdir():
                if not (self._is_foreign(entry) or entry.name.startswith(".")):
                    yield entry
                    for pattern in _PACKAGE_DEPTHS if entry.name.isidentifier() else ():
                        yield from entry.glob(pattern)
        named = [each for value in os.environ.values() for each in value.split(os.pathsep)]
        named += re.findall(r"(?<![\w.])~?/[\w./+-]+", self._text)
        for path in map(Path, filter(os.path.isabs, map(os.path.expanduser, set(named)))):
            yield path
            for folder in (path, path / "lib"):
                with contextlib.suppress(OSError):
                    yield from list(folder.iterdir())

    @cached_property
    def in_reach(self) -> set[Path]:
        """Those that are on the import path, or that a variable names."""
        libraries = (path for path in self._candidates() if sources.is_library(path.name))
        return set(filter(self.holds, map(Path.resolve, libraries)))
