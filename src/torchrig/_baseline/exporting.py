"""Writing a commit's files to a folder, with no effect on the repository's work or its index."""

import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

from torchrig._process.git import git

_SUBMODULE_MODE = "160000"
_WHOLE_TREE = (
    *("-c", "core.sparseCheckout=false", "-c", "index.sparse=false"),
    *("-c", "core.fsmonitor=false", "-c", "submodule.recurse=false"),
)


def export(repository: Path, commit: str, into: Path) -> dict[str, str]:
    """Write the files, with those of submodules, and return the id of each one's content.

    A submodule that the clone has not checked out is named with a final slash.

    `git archive` would leave some out, and `checkout-index` would fetch a partial clone's singly.
    """
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=into.parent) as scratch:
        index = Path(scratch, "index")
        check_out = f"--work-tree={into}", *_WHOLE_TREE, "read-tree", "--reset", "-u", commit
        git(repository, *check_out, index=index)
        entries = git(repository, "ls-files", "--stage", "-z", index=index)
        _make_repository(repository, commit, into, index)
    contents = {}
    for entry in filter(None, entries.split("\0")):
        facts, _, name = entry.partition("\t")
        mode, content, _ = facts.split()
        if mode != _SUBMODULE_MODE:
            contents[name] = content
        elif (repository / name / ".git").exists():
            inner = export(repository / name, content, into / name)
            contents |= {f"{name}/{each}": found for each, found in inner.items()}
        else:
            contents[f"{name}/"] = content
    return contents


@functools.cache
def _files_of_a_borrower(repository: Path) -> dict[str, bytes]:
    """Return what a repository needs, beside HEAD, to have this one's objects and tags."""
    hashing, common = git(
        repository, "rev-parse", "--show-object-format", "--git-common-dir"
    ).split("\n")
    theirs = (repository / common).resolve()
    tags = git(repository, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    files = {"objects/info/alternates": os.fsencode(theirs / "objects")}
    files["packed-refs"] = os.fsencode(tags and f"{tags}\n")
    if hashing != "sha1":
        settings = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {hashing}\n"
        files["config"] = settings.encode()
    with contextlib.suppress(FileNotFoundError):
        files["shallow"] = (theirs / "shallow").read_bytes()
    return files


def _make_repository(repository: Path, commit: str, into: Path, index: Path) -> None:
    """Let a build or a test ask git about the commit. The objects are borrowed, not copied."""
    ours = into / ".git"
    for folder in ("objects/info", "refs"):
        (ours / folder).mkdir(parents=True)
    for name, content in _files_of_a_borrower(repository).items():
        (ours / name).write_bytes(content)
    (ours / "HEAD").write_bytes(f"{commit}\n".encode())
    index.rename(ours / "index")
    later = time.time() + 2  # git reads again each file that is as new as its index.
    os.utime(ours / "index", (later, later))
