"""Hearing of saved files in a project and in its editable installs."""

import contextlib
import glob
import importlib.metadata
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import watchfiles

from torchrig._probes.warmth import INSTALLED

_CODE = (".py", ".so", ".pyd", ".dylib", ".toml", ".ini", ".cfg")
_STEP_MS = 10
_PATIENCE_MS = 50


def is_code(path: Path) -> bool:
    return path.suffix in _CODE


def configures(path: Path) -> bool:
    return path.name == "conftest.py" or path.suffix in (".toml", ".ini", ".cfg")


def project_roots() -> set[Path]:
    roots = {Path.cwd(), *(Path(each).absolute() for each in sys.path[1:])}
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable") and distribution.name != "torchrig":
            roots.add(Path(url2pathname(urlparse(origin["url"]).path)))
    return {root for root in roots if not os.path.join(root, "").startswith(INSTALLED)}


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


def _folders(roots: Iterable[Path]) -> Iterator[Path]:
    """A recursive watch would spend the system's allowance on venvs and .git."""
    for root in roots:
        for folder, below, _ in os.walk(root):
            below[:] = [name for name in below if _is_wanted(Path(folder, name))]
            yield Path(folder)


class Saves:
    def __init__(self, roots: set[Path]) -> None:
        self._roots: set[Path] = set()
        self._pending: set[Path] = set()
        self._changes: Iterator[set[tuple[watchfiles.Change, str]]] = iter(())
        self.add_roots(roots)

    def add_roots(self, roots: set[Path]) -> None:
        if new := {root for root in roots if not any(map(root.is_relative_to, self._roots))}:
            self._roots |= new
            self._listen()

    def _listen(self) -> None:
        """Read the old watch once more after the new one has begun, so as to miss no save."""
        self._folders = set(_folders(self._roots))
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
        for changes in (self._changes, old):
            self._pending |= {Path(name) for _, name in next(changes, ())}

    def poll(self) -> set[Path]:
        """Wait a moment, and return the files that have been saved, made or removed."""
        changed = self._pending or {Path(name) for _, name in next(self._changes)}
        self._pending = set()
        folders = {path for path in changed if path.is_dir()}
        if new := [each for each in folders - self._folders if _is_wanted(each)]:
            self._listen()
            changed |= {file for each in _folders(new) for file in each.iterdir() if file.is_file()}
        self._folders -= changed - folders
        return {
            path
            for path in changed - folders
            if path.name == ".pytest.ini" or not path.name.startswith((".", "#"))
            if not path.name.endswith(("~", ".pyc", ".swp", ".tmp", ".log"))
        }
