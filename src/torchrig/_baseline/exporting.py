"""Writing a commit's files to a folder, with no effect on the repository's work or its index."""

import contextlib
import os
import shutil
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
    return contents


def _make_repository(repository: Path, commit: str, into: Path, index: Path) -> None:
    """Let a build or a test ask git about the commit. The objects are borrowed, not copied."""
    questions = "--show-object-format", "--git-common-dir"
    hashing, common = git(repository, "rev-parse", *questions).split("\n")
    theirs, ours = (repository / common).resolve(), into / ".git"
    git(into, "init", "--quiet", f"--object-format={hashing}")
    (ours / "objects/info/alternates").write_bytes(os.fsencode(theirs / "objects"))
    (ours / "HEAD").write_text(f"{commit}\n")
    tags = git(repository, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (ours / "packed-refs").write_bytes(os.fsencode(tags and f"{tags}\n"))
    with contextlib.suppress(FileNotFoundError):
        shutil.copy(theirs / "shallow", ours)
    index.rename(ours / "index")
    later = time.time() + 2  # git reads again each file that is as new as its index.
    os.utime(ours / "index", (later, later))
