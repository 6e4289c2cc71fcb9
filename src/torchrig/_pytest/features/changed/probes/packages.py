"""Which files a wheel has installed, in whichever folder that was."""

import contextlib
import functools
import os
import sys
from pathlib import Path

from torchrig._probes.installed import is_installed


def records_in(folder: str) -> dict[Path, list[str]]:
    """Return the lines of each wheel's record that name its code and data, by its own folder.

    Outside Python's own folders, a wheel that was only unpacked is code that someone is working on.
    """
    records = {}
    for info in Path(folder).glob("*.dist-info"):
        if not (is_installed(folder) or (info / "INSTALLER").exists()):
            continue
        with contextlib.suppress(OSError):
            lines = (info / "RECORD").read_text(errors="replace").splitlines()
            others = ("..", "bin/", info.name)  # These depend on the installer and on the place.
            records[info] = [
                line for line in lines if ",sha" in line and not line.startswith(others)
            ]
    return records


def first_names(lines: list[str]) -> set[str]:
    """Return the files and folders that a record's lines begin with."""
    return {first.partition(",")[0] for first in {line.partition("/")[0] for line in lines}}


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    records = {} if is_installed(folder) else records_in(folder)
    names = {name for lines in records.values() for name in first_names(lines)}
    return frozenset(os.path.join(os.path.abspath(folder), name, "") for name in names)


@functools.lru_cache(maxsize=1)
def _installed_elsewhere(import_path: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(each for folder in import_path for each in _installed_in(str(folder)))


def is_dependency(path: str) -> bool:
    """Say whether it is Python's or an installed package's, as after `pip install --target` too."""
    elsewhere = _installed_elsewhere(tuple(sys.path))
    return is_installed(path) or os.path.join(path, "").startswith(elsewhere)
