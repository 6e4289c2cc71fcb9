"""The folder that is shipped to a cluster: what is left out, and where its copy lies."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torchrig
from torchrig._process.git import GitError, git
from torchrig._process.process import CannotStartError

_FORWARDED = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
_OF_TOOLS = re.compile(
    r"(^|/)(__pycache__|\.(git|tox|nox|hypothesis|(pytest|mypy|ruff)_cache))/|\.(pyc|egg-info/)$"
)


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
    """What to leave out of the folder."""

    def __init__(self, root: Path) -> None:
        ignored = _ignored(root, "--directory")
        self.follows_git = ignored is not None
        # What a build leaves beside the sources is needed.
        left = {".git/", *(each for each in ignored or () if not each.endswith((".py", ".so")))}
        self.left_behind = sorted(
            each
            for each in left
            if not (_OF_TOOLS.search(each) or (root / each / "pyvenv.cfg").exists())
        )
        """What git ignores, and a suite could conceivably read."""
        left |= set(_unshippable(root, left))
        self.excludes = ["/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", each) for each in sorted(left)]


class Project:
    """What a node needs in order to stand in for this machine. It travels to the node."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._version = torchrig.__version__
        self._cwd = os.getcwd()
        prefix = os.path.join(sys.prefix, "")
        # An editable install must point to the node's copy.
        self._path = [
            each
            for each in map(os.path.abspath, sys.path)
            if Path(each).is_relative_to(root) and not each.startswith(prefix)
        ]
        self._env = {name: os.environ[name] for name in _FORWARDED if name in os.environ}

    def moved(self, text: str, node_root: str) -> str:
        """Respell a path, or an option's value, that lies in the shipped folder."""
        option, equals, value = text.partition("=") if text.startswith("-") else ("", "", text)
        if Path(value).is_relative_to(self.root):
            return option + equals + node_root + value.removeprefix(self.root)
        return text

    def on_this_node(self) -> tuple[str, Path, list[str], dict[str, str]]:
        """Return the copy's folder, and the working folder, search path and variables to use."""
        if self._version != torchrig.__version__:
            raise CannotStartError(f"it has torchrig {torchrig.__version__}")
        root = os.getcwd()
        path = [self.moved(each, root) for each in self._path]
        path += [each for each in sys.path if each and each != root]
        return root, Path(self.moved(self._cwd, root)), path, {**os.environ, **self._env}
