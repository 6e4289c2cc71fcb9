"""Commits in a throwaway project."""

import subprocess
from pathlib import Path


def git(project, *words, folder=""):
    settings = ["-c", "user.name=test", "-c", "user.email=none", "-c", "protocol.file.allow=always"]
    command = ["git", "-C", project.path / folder, *settings, *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def commit(project, folder=""):
    project.write(Path(folder, ".gitignore"), "*.so\n_version.py\nnotes.jsonl\nenv\n.pytest_cache")
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change"]):
        git(project, *words, folder=folder)
