"""The project's folders and files."""

import contextlib
import os
from collections.abc import Iterator

_OF_TOOLS = frozenset(
    {"__pycache__", "node_modules", "site-packages", ".git", ".hg", ".svn", ".tox", ".nox", ".eggs"}
    | {".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".triton"}
)
_SIGNS_OF_AN_ENVIRONMENT = frozenset({"pyvenv.cfg", "conda-meta"})
_MOST_ENTRIES_BEHIND_A_LINK = 20_000


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _below(top: str, seen: set[str]) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    pending = [top]
    for folder in pending:
        entries = _entries(folder)
        if folder != top and any(each.name in _SIGNS_OF_AN_ENVIRONMENT for each in entries):
            continue
        yield folder, [each for each in entries if not each.is_dir()]
        for each in entries:
            if each.name in _OF_TOOLS or not each.is_dir():
                continue
            if each.is_symlink():
                yield from _behind(each.path, seen)
            else:
                pending.append(each.path)


def _behind(link: str, seen: set[str]) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """A link may lead to a whole data set, so this takes only the part that is nearest."""
    real = os.path.join(os.path.realpath(link), "")
    if any(real.startswith(each) or each.startswith(real) for each in seen):
        return
    seen.add(real)
    count = 0
    for folder, files in _below(link, seen):
        yield folder, files
        count = count + len(files) + 1
        if count > _MOST_ENTRIES_BEHIND_A_LINK:
            return


def folders_of(root: str) -> dict[str, list[os.DirEntry[str]]]:
    """Return each folder with its files, but for environments and the folders of tools."""
    return dict(_below(root, {os.path.join(os.path.realpath(root), "")}))
