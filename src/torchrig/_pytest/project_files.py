"""Which folders are the project's, and making sure that its sources are what runs."""

import contextlib
import glob
import importlib.util
import os
from pathlib import Path

_IGNORED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


def forget_bytecode(path: Path) -> None:
    """Python and pytest trust a cached file whose source has the same size and second."""
    if path.suffix == ".py":
        folder = Path(importlib.util.cache_from_source(str(path))).parent
        for cached in folder.glob(f"{glob.escape(path.stem)}.*.pyc"):
            with contextlib.suppress(OSError):
                cached.unlink()


def is_projects_folder(folder: os.DirEntry[str]) -> bool:
    if folder.name.startswith(".") or folder.name in _IGNORED_FOLDERS:
        return False
    return not any(os.path.exists(Path(folder, sign)) for sign in ("pyvenv.cfg", "conda-meta"))
