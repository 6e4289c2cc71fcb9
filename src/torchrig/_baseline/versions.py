"""The versions that a comparison runs: the working tree, a git ref, or another environment."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torchrig._baseline.cache import compiler_variables
from torchrig._baseline.checkout import Checkout
from torchrig._baseline.checkouts import Checkouts
from torchrig._baseline.imports import CodePaths
from torchrig._baseline.limits import OffLimits
from torchrig._baseline.links import link
from torchrig._process.fork.fork_server import Site
from torchrig._process.git import GitError, git
from torchrig._process.hub import Hub

_CHILDREN_NEED = ("cloudpickle", "msgspec", "psutil")
_OLDEST_PYTHON = [3, 10]
_TIME_TO_ANSWER = 60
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
    limits: OffLimits | None = None

    def site(self, hub: Hub) -> Site:
        return Site(hub, self.env, None, self.path, self.python)


def _repository_of(folder: Path) -> Path:
    """Return the folder's or else the working folder's."""
    for place in (folder, Path.cwd()):
        try:
            return Path(git(place, "rev-parse", "--show-toplevel")).resolve()
        except GitError as error:
            if "not a git repository" not in str(error):
                raise
    raise GitError(f"{folder} is not a git repository; run in a clone, or use --against-python")


def find_ref(ref: str, folder: Path) -> tuple[Path, str]:
    """Return the repository, and the ref's commit."""
    tree = _repository_of(folder)
    try:
        return tree, git(tree, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitError:
        shallow = git(tree, "rev-parse", "--is-shallow-repository") == "true"
        hint = (
            "this clone is shallow, so fetch it first" if shallow else "check its name, or fetch it"
        )
        raise GitError(f"{ref!r} is no branch, tag or commit of {tree}; {hint}") from None


def of_working_tree(ours: Version, checkouts: Checkouts) -> Version:
    return replace(ours, code=CodePaths(str(checkouts.tree.root), caches=checkouts.todays_caches))


def of_checkout(checkout: Checkout, env: Mapping[str, str]) -> Version:
    """Return the version that runs today's benchmarks, which may need files that it lacks."""
    code = checkout.code(env, is_whole=False)
    limits = replace(checkout.limits, new=set())
    return Version(env, code, checkout.label, checkout.commit, limits=limits)


def _find_python(given: str) -> str:
    """Not resolved: a venv's python is a link to one that lacks the venv's packages."""
    given = os.path.expanduser(given)
    for candidate in (given, *(os.path.join(given, each, "python") for each in ("bin", "Scripts"))):
        found = shutil.which(candidate)
        if found:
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
    lent = scratch / "lent"
    lent.mkdir()
    for name in ("torchrig", *missing):
        folder = Path(str(importlib.import_module(name).__file__)).parent
        link(folder, lent / name)
    programs = os.pathsep.join([os.path.dirname(python), ours.env.get("PATH", "")])
    code = CodePaths(installed_first=True, caches=compiler_variables(scratch))
    env = {**ours.env, "PATH": programs}
    return Version(env, code, given, None, python, spelled, [str(lent), *path])
