"""Today's tests, laid over a copy of another commit."""

import contextlib
import filecmp
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from torchrig._baseline.imports import CodePaths
from torchrig._baseline.loaded import note_all_sources
from torchrig._process.git import git

_OF_TESTS = re.compile(r"(.*[_-])?(unit)?test(s|ing)?([_-].*)?", re.IGNORECASE)


def tests_in(tree: Path, files: Iterable[Path]) -> set[Path]:
    """Add to these files every conftest, and all in a folder such as `tests` that holds one."""
    given = {file.relative_to(tree) for file in files if file.is_relative_to(tree)}
    above = {folder for file in given for folder in file.parents}
    folders = {each for each in above if _OF_TESTS.fullmatch(each.name)}
    listed = git(tree, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    known = (file for file in map(Path, filter(None, listed)) if (tree / file).is_file())
    return given | {
        f for f in known if f.name == "conftest.py" or not folders.isdisjoint(f.parents)
    }


def differ(tests: Iterable[Path], tree: Path, copy: Path) -> list[Path]:
    def is_same(file: Path) -> bool:
        return (copy / file).is_file() and filecmp.cmp(tree / file, copy / file, shallow=False)

    return [file for file in tests if not is_same(file)]


def lay_over(tests: set[Path], tree: Path, copy: Path) -> None:
    for conftest in copy.rglob("conftest.py"):
        if conftest.relative_to(copy) not in tests:
            conftest.unlink()
    for file in differ(tests, tree, copy):
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        if (copy / file).parent.resolve().is_relative_to(copy):  # Never write through a link.
            (copy / file).unlink(missing_ok=True)
            shutil.copy(tree / file, copy / file)
    for cache in copy.rglob("__pycache__"):  # It goes by a file's size and second.
        shutil.rmtree(cache, ignore_errors=True)


def moved(word: str, code: CodePaths) -> str:
    """Make any path in the working tree that it holds one in the copy."""
    if code.tree is None or code.copy is None:
        return word
    return re.sub(re.escape(code.tree) + r"(?=[/\\:]|$)", lambda _: str(code.copy), word)


def enter(code: CodePaths, cwd: str, test_file: str) -> None:
    """Make this process the baseline's. `test_file` is one that it will run."""
    os.makedirs(cwd, exist_ok=True)
    os.chdir(cwd)
    file = Path(test_file)
    with contextlib.suppress(ValueError):
        file = Path(str(code.tree), file.relative_to(str(code.copy)))
    code.install(file, [])
    note_all_sources()
    paths = (os.path.realpath(each) for each in sys.path)
    sys.path[:] = [moved(each, code) if code.is_projects(Path(each)) else each for each in paths]
