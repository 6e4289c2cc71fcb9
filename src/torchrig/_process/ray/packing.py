"""What to leave out of the folder that is shipped to a cluster."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchrig._process.git import GitError, git


def _ignored(root: Path, *words: str) -> list[str] | None:
    """Ask git, which unlike Ray knows that a tracked file is not ignored. None if it cannot say."""
    try:
        listed = git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", *words)
    except GitError:
        return None
    return listed.split("\0")[:-1]


def _unshippable(root: Path, left: set[str]) -> Iterator[str]:
    """Yield venvs, and the pipes and sockets that Ray would wait for ever to read."""
    for folder, below, names in os.walk(root):
        here = "" if folder == str(root) else f"{Path(folder).relative_to(root).as_posix()}/"
        if "pyvenv.cfg" in names and here:
            below.clear()
            yield here
            continue
        below[:] = [name for name in below if f"{here}{name}/" not in left]
        yield from (here + name for name in names if not Path(folder, name).is_file())


class Packing:
    def __init__(self, root: Path) -> None:
        ignored = _ignored(root, "--directory")
        self.follows_git = ignored is not None
        # What a build leaves beside the sources is needed.
        left = {".git/", *(each for each in ignored or () if not each.endswith((".py", ".so")))}
        unwanted = [each for each in left if (root / each / "pyvenv.cfg").exists()]
        unwanted += ["build/", ".tox/", ".nox/"]
        tests = _ignored(root, "--", "*test_*.py", "*_test.py", *(f":!{each}" for each in unwanted))
        self.tests_left_behind = [each for each in tests or () if each.startswith(tuple(left))]
        left |= set(_unshippable(root, left))
        self.excludes = ["/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", each) for each in sorted(left)]
