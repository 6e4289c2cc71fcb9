"""Commits in a throwaway project."""

import subprocess
from pathlib import Path


def git(project, *words, folder=""):
    settings = ["-c", "user.name=test", "-c", "user.email=none", "-c", "protocol.file.allow=always"]
    command = ["git", "-C", project.path / folder, *settings, *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


IGNORED = (
    "*.so",
    "_version.py",
    "env",
    ".pytest_cache",
    "__pycache__",
    "*.flag",
    "*.fifo",
    "*.jsonl",
)


def commit(project, folder="", message="Change"):
    """Commit everything, on a branch named main if there is none yet, and return the commit."""
    if not (project.path / folder / ".gitignore").exists():
        project.write(Path(folder, ".gitignore"), "\n".join(IGNORED))
    git(project, "init", "-qb", "main", folder=folder)
    git(project, "add", "-A", folder=folder)
    git(project, "commit", "-qm", message, "--allow-empty", folder=folder)
    return git(project, "rev-parse", "HEAD", folder=folder).strip()


def changes(run):
    """Return each test's verdict under `--against`."""
    assert run.record is not None, run.output
    return {name: test.get("change") for name, test in run.tests.items()}


def assert_changes(run, status, **expected):
    found = {name: change for name, change in changes(run).items() if change}
    assert (run.status, found) == (status, expected), run.output
