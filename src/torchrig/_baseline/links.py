"""Making a file or a folder appear in a second place, to be read there."""

import shutil
import sys
from pathlib import Path


def link(target: Path, place: Path) -> None:
    """On Windows it makes a copy, since a symbolic link needs a privilege there."""
    if sys.platform != "win32":
        place.symlink_to(target)
    elif target.is_dir():
        shutil.copytree(target, place)
    else:
        shutil.copy2(target, place)
