"""Asking git a question, with no effect on the repository."""

import os
import subprocess
from pathlib import Path

# A hook that runs torchrig has these set, for another folder or index than we mean.
_UNSET = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_SETTINGS = ("-c", "core.splitIndex=false", "-c", f"core.hooksPath={os.devnull}")


class GitError(Exception):
    """git did not start, or failed, for the one-line reason given."""


def _reason(said: str) -> str:
    """Return git's own in one line, with any remedy that follows it."""
    _, fatal, rest = said.rpartition("fatal: ")
    return " ".join((rest if fatal else said).split())


def git(folder: Path, *words: str, index: Path | None = None) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _UNSET}
    env["LC_MESSAGES"] = env["LANGUAGE"] = "C"
    env |= {} if index is None else {"GIT_INDEX_FILE": str(index)}
    command = ["git", "--no-optional-locks", *_SETTINGS, *words]
    try:
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True)
    except OSError as error:
        raise GitError(f"git did not start: {error}") from None
    if done.returncode:
        raise GitError(f"{folder}: {_reason(os.fsdecode(done.stderr))}")
    return os.fsdecode(done.stdout).removesuffix("\n")
