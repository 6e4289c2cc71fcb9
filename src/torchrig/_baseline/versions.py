"""The versions that a comparison runs: the working tree, a git ref, or another environment."""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torchrig._baseline.imports import CodePaths
from torchrig._process.fork.fork_server import Site
from torchrig._process.git import GitError, git
from torchrig._process.hub import Hub

_CHILDREN_NEED = ("cloudpickle", "msgspec", "psutil")
_OLDEST_PYTHON = [3, 10]
_TIME_TO_ANSWER = 60
_SUBMODULE_MODE = "160000"
_QUESTION = (
    "import importlib.util as u, json, sys; print(); print(json.dumps([sys.version_info[:3], "
    "sys.implementation.cache_tag, sys.path[1:], "
    f"[n for n in {_CHILDREN_NEED} if not u.find_spec(n)]]))"
)


class RefusedError(Exception):
    """A comparison cannot be made, for the one-line reason given. It ends the run."""


@dataclass(frozen=True)
class Version:
    """The current code or a baseline, and how to start a process that runs it."""

    env: Mapping[str, str]
    code: CodePaths = CodePaths()  # noqa: RUF009 (frozen)
    label: str = "the working tree"
    commit: str | None = None
    python: str | None = None
    python_version: str | None = None
    path: list[str] | None = None

    def site(self, hub: Hub) -> Site:
        return Site(hub, self.env, None, self.path, self.python)


def export(repository: Path, commit: str, into: Path, index: Path) -> None:
    """Write a commit's files through an index of our own. `git archive` would leave some out."""
    git(repository, "read-tree", commit, index=index)
    git(repository, "checkout-index", "--all", f"--prefix={into}{os.sep}", index=index)
    for entry in git(repository, "ls-files", "--stage", "-z", index=index).split("\0"):
        facts, _, name = entry.partition("\t")
        if facts.startswith(_SUBMODULE_MODE) and (repository / name / ".git").exists():
            export(repository / name, facts.split()[1], into / name, index)


def find_ref(ref: str, folder: Path) -> tuple[Path, str]:
    """Return the folder's repository or else the working folder's, and the ref's commit."""
    for place in (folder, Path.cwd()):
        with contextlib.suppress(GitError):
            tree = Path(git(place, "rev-parse", "--show-toplevel")).resolve()
            break
    else:
        git(folder, "--version")
        raise GitError(f"{folder} is not a git repository; run in a clone, or use --against-python")
    try:
        return tree, git(tree, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitError:
        shallow = git(tree, "rev-parse", "--is-shallow-repository") == "true"
        hint = (
            "this clone is shallow, so fetch it first" if shallow else "check its name, or fetch it"
        )
        raise GitError(f"{ref!r} is no branch, tag or commit of {tree}; {hint}") from None


def against_ref(ref: str, file: Path, ours: Version, scratch: Path) -> list[Version]:
    """Return our version and the ref's."""
    tree, commit = find_ref(ref, file.parent)
    copy = scratch.resolve() / "code"
    copy.mkdir()
    export(tree, commit, copy, scratch / "index")
    return in_tree_and_copy(ours, tree, copy, ref, commit)


def in_tree_and_copy(
    ours: Version, tree: Path, copy: Path, label: str, commit: str | None
) -> list[Version]:
    code = CodePaths(str(tree), str(copy), extensions=str(copy.with_name("extensions")))
    return [replace(ours, code=CodePaths(str(tree))), Version(ours.env, code, label, commit)]


def _find_python(given: str) -> str:
    """Not resolved: a venv's python is a link to one that lacks the venv's packages."""
    given = os.path.expanduser(given)
    for candidate in (given, *(os.path.join(given, each, "python") for each in ("bin", "Scripts"))):
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise RefusedError(f"--against-python: {given} is not a Python interpreter or a venv")


def against_python(given: str, ours: Version, scratch: Path) -> Version:
    python = _find_python(given)
    try:
        done = subprocess.run(
            [python, "-c", _QUESTION],
            env=ours.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_TO_ANSWER,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        why = getattr(error, "strerror", "it gave no answer")
        raise RefusedError(f"--against-python: {given} did not start: {why}") from None
    try:
        version, kind, path, missing = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, TypeError, ValueError):
        said = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise RefusedError(f"--against-python: {given} is no working Python 3: {said}") from None
    spelled = ".".join(map(str, version))
    if version < _OLDEST_PYTHON:
        raise RefusedError(f"--against-python: {given} is Python {spelled}; it takes 3.10 or later")
    if missing and kind != sys.implementation.cache_tag:
        raise RefusedError(
            f"--against-python: {given} lacks {' and '.join(missing)}; "
            f"run {given} -m pip install {' '.join(missing)}"
        )
    # Both versions run this torchrig, whichever the other environment has.
    (lent := scratch / "lent").mkdir()
    for name in ("torchrig", *missing):
        folder = Path(str(importlib.import_module(name).__file__)).parent
        (lent / name).symlink_to(folder, target_is_directory=True)
    programs = os.pathsep.join([os.path.dirname(python), ours.env.get("PATH", "")])
    code = CodePaths(installed_first=True, extensions=str(scratch / "extensions"))
    env = {**ours.env, "PATH": programs}
    return Version(env, code, given, None, python, spelled, [str(lent), *path])
