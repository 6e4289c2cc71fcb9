"""Hearing of saved files in a project and in its editable installs."""

import contextlib
import glob
import importlib.metadata
import importlib.util
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import watchfiles

from torchrig._probes.installed import is_installed

_CODE = (".py", ".so", ".pyd", ".dylib")
_CONFIGURATION = (
    *("conftest.py", "pyproject.toml", "setup.cfg", "tox.ini"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
)
_STEP_MS = 10
_PATIENCE_MS = 50


def configures(path: Path) -> bool:
    return path.name in _CONFIGURATION


def is_code(path: Path) -> bool:
    return path.suffix in _CODE or configures(path)


def _is_our_output(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


def project_roots() -> set[Path]:
    roots = {Path.cwd(), *(Path(each).absolute() for each in sys.path[1:])}
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable") and distribution.name != "torchrig":
            roots.add(Path(url2pathname(urlparse(origin["url"]).path)))
    return {root for root in roots if not is_installed(root)}


def forget_bytecode(path: Path) -> None:
    """Python and pytest trust a cached file whose source has the same size and second."""
    if path.suffix == ".py":
        folder = Path(importlib.util.cache_from_source(str(path))).parent
        for cached in folder.glob(f"{glob.escape(path.stem)}.*.pyc"):
            with contextlib.suppress(OSError):
                cached.unlink()


def _is_wanted(folder: Path) -> bool:
    is_python = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    ignored = folder.name.startswith(".") or folder.name in watchfiles.DefaultFilter.ignore_dirs
    return not (is_python or ignored or folder.name == "site-packages")


class Saves:
    def __init__(self, roots: set[Path]) -> None:
        self._roots: set[Path] = set()
        self._pending: set[Path] = set()
        self._changes: Iterator[set[tuple[watchfiles.Change, str]]] = iter(())
        self.files: set[Path] = set()
        """Those that exist, as far as has been heard."""
        self.add_roots(roots)

    def add_roots(self, roots: set[Path]) -> None:
        new = {root for root in roots if not any(map(root.is_relative_to, self._roots))}
        if new := set(filter(Path.is_dir, new)):
            self._roots |= new
            self._listen()

    def _listen(self) -> None:
        """Watch folder by folder: a recursive watch would spend the system's allowance on venvs."""
        self._folders, self.files = set(), set()
        for folder, below, names in itertools.chain.from_iterable(map(os.walk, self._roots)):
            below[:] = [name for name in below if _is_wanted(Path(folder, name))]
            self._folders.add(Path(folder))
            self.files.update(Path(folder, name) for name in names)
        old, self._changes = (
            self._changes,
            watchfiles.watch(
                *self._folders,
                watch_filter=None,
                recursive=False,
                step=_STEP_MS,
                debounce=10 * _PATIENCE_MS,
                rust_timeout=_PATIENCE_MS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ),
        )
        try:
            for changes in (self._changes, old):  # The old one last, so as to miss no save.
                self._pending |= {Path(name) for _, name in next(changes, ())}
        except FileNotFoundError:  # A folder went while it was being listed.
            self._changes = old
            self._listen()

    def poll(self) -> set[Path]:
        """Wait a moment, and return the files that have been saved, made or removed."""
        changed = self._pending or {Path(name) for _, name in next(self._changes)}
        self._pending, before = set(), self.files
        folders = {path for path in changed if path in self._folders or path.is_dir()}
        if any(map(_is_wanted, folders)):  # One that was made anew is no longer heard.
            self._listen()
            changed |= before ^ self.files
        changed -= folders
        present = set(filter(os.path.lexists, changed))
        changed &= present | before
        self.files = (self.files - changed) | present if changed else self.files
        return {
            path
            for path in changed
            if configures(path) or not path.name.startswith((".", "#"))
            if not path.name.endswith(("~", ".pyc", ".swp", ".tmp", ".log"))
            if not _is_our_output(path)
        }
