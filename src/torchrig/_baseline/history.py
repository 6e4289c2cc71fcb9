"""The commits between a baseline and today's, read without touching the repository."""

from pathlib import Path

from torchrig._process.git import GitError, git

UNCOMMITTED = ""
"""Stands for the working tree, among commits."""


def since(tree: Path, good: str) -> dict[str, list[str]]:
    """Give the parents of each commit that HEAD has and `good` lacks, oldest first."""
    lines = git(tree, "rev-list", "--reverse", "--topo-order", "--parents", "HEAD", f"^{good}")
    parents = {commit: rest for commit, *rest in map(str.split, lines.splitlines())}
    if not all(parents.values()) and git(tree, "rev-parse", "--is-shallow-repository") == "true":
        raise GitError("this clone is too shallow to bisect; run git fetch --unshallow")
    return parents


def has_uncommitted_changes(tree: Path) -> bool:
    return bool(git(tree, "status", "--porcelain"))


def title(tree: Path, commit: str) -> str:
    if commit == UNCOMMITTED:
        return "the uncommitted changes"
    return git(tree, "log", "-1", "--no-show-signature", "--format=%h %s", commit)


def head(tree: Path) -> str:
    return git(tree, "rev-parse", "--verify", "HEAD")


def first_change(tree: Path, commit: str) -> int:
    """Return when the oldest of this commit, HEAD and those that part them was written."""
    between = git(
        tree, "log", "--no-show-signature", "--boundary", "--format=%at", f"{commit}...HEAD"
    )
    own = git(tree, "log", "--no-show-signature", "-1", "--format=%at", commit)
    return min(map(int, f"{between} {own}".split()))
