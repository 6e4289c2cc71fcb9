"""Building the working tree when its sources have changed, or saying that they have."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from torchrig._baseline import cache, sources
from torchrig._baseline.building.command import Builder
from torchrig._baseline.building.kept import is_by_product
from torchrig._baseline.cache import Cache
from torchrig._baseline.strays import Strays
from torchrig._baseline.working_tree import WorkingTree, content_of
from torchrig._probes.installed import short_path
from torchrig._process.git import GitError, git
from torchrig._records.files import printable, replace_file

_CLOCKS_GRAIN = 0.02


class LastBuild(msgspec.Struct):
    """What is known of the builds of one working tree by one command."""

    sources: dict[str, str] = {}
    """The content of each, as it was built."""
    read: set[str] = set()
    knows_all_it_reads: bool = False
    """One of them was watched, and began with nothing built."""
    made: dict[str, int] = {}
    """When each file that a build has made was last changed."""
    variables: str = ""


def _time_of(file: Path) -> int:
    with contextlib.suppress(OSError):
        return file.stat().st_mtime_ns
    return 0


def _sources(tree: WorkingTree, command: str, last: LastBuild) -> dict[str, str]:
    guess = sources.Sources(tree.root, tree.files, command)
    installed = tuple(tree.installed.values())
    names = (
        name
        for name in tree.files - last.made.keys()
        if sources.is_always_a_source(name)
        or name in last.read
        or (name in tree.tracked and guess.could_be_read(name))
        or name.startswith(installed)
    )
    return {name: content_of(tree.root / name) for name in names}


def _variables(tree: WorkingTree, command: str) -> str:
    return cache.key_of(sources.Sources(tree.root, tree.files, command).settings())


def _is_fresh(tree: WorkingTree, command: str, last: LastBuild) -> bool:
    return (
        last.variables == _variables(tree, command)
        and all(_time_of(tree.root / name) == then for name, then in last.made.items())
        and _sources(tree, command, last) == last.sources
    )


def _build(tree: WorkingTree, builder: Builder, last: LastBuild, log: Path) -> LastBuild:
    others = (tree.root / name for name in tree.files if not sources.is_always_a_source(name))
    is_first = not (last.made or tree.built or any(map(is_by_product, tree.ignored)))
    before = _sources(tree, builder.command, last)
    started = time.time() - _CLOCKS_GRAIN
    opened = builder.run("the working tree", log, os.environ, others)
    after = WorkingTree(tree.root, tree.cache)
    made = {
        name
        for name in (*after.ignored, *(after.files - tree.files))
        if _time_of(tree.root / name) >= started * 1e9 and not is_by_product(name)
        if tree.root / name not in after.installed_files
    }
    times = {name: _time_of(tree.root / name) for name in (*last.made, *made)}
    known = LastBuild(
        read=last.read | {file.relative_to(tree.root).as_posix() for file in opened or ()},
        knows_all_it_reads=last.knows_all_it_reads or (is_first and opened is not None),
        made={name: when for name, when in times.items() if when},
        variables=_variables(after, builder.command),
    )
    now = _sources(after, builder.command, known)
    known.sources = {name: before.get(name, now[name]) for name in now}  # One may have been saved.
    return known


def bring_up_to_date(root: Path, builder: Builder, kept_in: Cache) -> tuple[LastBuild, bool]:
    """Build if there is need. Return what is known of the builds, and whether one has run."""
    tree = WorkingTree(root, kept_in.root)
    key = cache.key_of(str(root), str(builder.folder), builder.command)
    entry = kept_in.hold_when_free(f"tree-{key}", builder.check_interrupt)
    file = entry.path / "last.json"
    last = LastBuild()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        last = msgspec.json.decode(file.read_bytes(), type=LastBuild)
    try:
        if _is_fresh(tree, builder.command, last):
            return last, False
        last.variables = ""  # Should this one be cut short.
        replace_file(file, msgspec.json.encode(last))
        last = _build(tree, builder, last, entry.path / "build.log")
        replace_file(file, msgspec.json.encode(last))
        return last, True
    finally:
        entry.release()


def build_alone(folder: Path, builder: Builder) -> bool:
    """Do that for a run with no baseline, in this folder's repository if it has one."""
    with contextlib.suppress(GitError):
        top = Path(git(folder, "rev-parse", "--show-toplevel")).resolve()
        if git(folder, "ls-files"):
            folder = top
    with contextlib.closing(Cache()) as kept_in:
        return bring_up_to_date(folder.resolve(), builder, kept_in)[1]


def warning_of_old_extension(root: Path, names: Iterable[str]) -> str | None:
    """Say so if a native source among these files is newer than all that was built."""
    native = [root / name for name in names if sources.is_native_source(name)]
    if not native:
        return None
    tree = WorkingTree(root)
    libraries = [file for file in tree.built if sources.is_library(file.name)]
    libraries = libraries or list(Strays(tree, since=0).installed_by_the_project())
    own = [file for file in native if file.relative_to(root).as_posix() in tree.files]
    if not (libraries and own):
        return None
    library = max(libraries, key=_time_of)
    source = max(own, key=_time_of)
    if _time_of(source) <= _time_of(library):
        return None
    return printable(
        f"warning: {short_path(str(library))} is older than {short_path(str(source))}, so the "
        "tests have not seen that edit. Build it again, or add --build COMMAND."
    )
