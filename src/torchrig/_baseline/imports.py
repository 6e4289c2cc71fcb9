"""Where a process takes the project's code from.

A search path alone cannot give a process the code of a git ref: an editable install has a finder
of its own, and a benchmark file may add folders. So every import is looked up as usual, and one
that points into the working tree is sent to the same place in the copy.
"""

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from torchrig._probes import start_up
from torchrig._probes.installed import is_installed
from torchrig._process.git import GitError, git

EXTENSIONS_VARIABLE = "TORCH_EXTENSIONS_DIR"
_BENCHMARKS = re.compile(r"bench(es|marks?|marking)?([_-].*)?", re.IGNORECASE)
_TESTS = re.compile(rf"{_BENCHMARKS.pattern}|tests?(_.*)?|.*_test", re.IGNORECASE)
CHILDRENS_VARIABLE = "TORCHRIG_CODE_PATHS"


@dataclass(frozen=True)
class CodePaths:
    """Where one version's code lies, as text: a Path does not unpickle in every other Python."""

    tree: str | None = None
    """The working tree, in a comparison with a git ref."""
    copy: str | None = None
    """The ref's files, for the version that runs them."""
    installed_first: bool = False
    """Let the environment's packages come before the working folder's."""
    extensions: str | None = None
    """torch keeps what it builds on the fly by name, not by source, so each needs a folder."""

    def is_projects(self, path: Path) -> bool:
        """Say whether a real path is in the working tree, and not in a venv there."""
        if self.tree is None or not path.is_relative_to(self.tree) or is_installed(path):
            return False
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        return not any(
            Path(self.tree) in each.parents and each in path.parents for each in prefixes
        )

    def source_roots(self, file: Path) -> list[Path]:
        """List the folders that hold a flat or a src layout, for each project round the file."""
        if self.tree is None:
            return []
        tree = Path(self.tree)
        above = [each for each in (*file.parents, Path.cwd()) if each.is_relative_to(tree)]
        markers = ("pyproject.toml", "setup.py", "setup.cfg")
        projects = [each for each in above if any((each / name).exists() for name in markers)]
        return [
            root
            for project in dict.fromkeys([*projects, tree])
            for root in (project / "src", project)
            if not (root / "__init__.py").exists()
        ]

    def shared(self, file: Path) -> Path:
        """Return what belongs to the benchmarks, and so is the working tree's in both versions."""
        top = Path(self.tree or Path.cwd())
        below = (each for each in file.parents if not top.is_relative_to(each))
        names = _TESTS if _TESTS.fullmatch(file.stem) else _BENCHMARKS
        return next((each for each in below if names.fullmatch(each.name)), file)

    def install(self, file: Path, folders: Sequence[Path]) -> None:
        added = list(map(str, [*folders, *self.source_roots(file)]))
        sys.path[:] = [*sys.path, *added] if self.installed_first else [*added, *sys.path]
        if self.extensions is not None:
            os.environ[EXTENSIONS_VARIABLE] = self.extensions
        if self.copy is not None:
            sys.meta_path.insert(0, _Redirect(self, file))
        if self.tree is not None:  # In both versions, so that both pay for it.
            os.environ[CHILDRENS_VARIABLE] = json.dumps([str(file), self.tree, self.copy])
            start_up.reach_children()


def come_first() -> None:
    """pytest puts a finder of its own in front, which would look for tests in the ref's copy."""
    sys.meta_path.sort(key=lambda each: not isinstance(each, _Redirect))


def install_in_child() -> None:
    """A fresh interpreter that a case starts must run the same version as the case."""
    file, tree, copy = json.loads(os.environ[CHILDRENS_VARIABLE])
    if copy is not None:
        sys.meta_path.insert(0, _Redirect(CodePaths(tree, copy), Path(file)))


class _Redirect:
    """A finder that sends imports from the working tree to the ref's copy."""

    def __init__(self, code: CodePaths, file: Path) -> None:
        self._code, self._shared = code, code.shared(file)
        holds_code = (
            file.parent in code.source_roots(file) or (file.parent / "__init__.py").exists()
        )
        self._helpers = None if holds_code else file.parent
        """A module here that the ref lacks is taken for a new helper."""
        self._tree, self._copy = Path(str(code.tree)), Path(str(code.copy))

    def _within_project(self, place: str) -> Path | None:
        path = Path(place).resolve()
        if path.is_relative_to(self._copy):
            return path.relative_to(self._copy)
        return path.relative_to(self._tree) if self._code.is_projects(path) else None

    def _usual(self, name: str, path: list[str] | None) -> ModuleSpec | None:
        others: list[Any] = [each for each in sys.meta_path if each is not self]
        specs = (each.find_spec(name, path) for each in others if hasattr(each, "find_spec"))
        return next(filter(None, specs), None)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        folders = {each: self._within_project(each) for each in map(str, path or sys.path)}
        ours = [each for each in folders.values() if each is not None]
        if path is not None and not ours:
            return None
        in_tree = [
            given if own is None else str(self._tree / own) for given, own in folders.items()
        ]
        usual = self._usual(name, None if path is None else in_tree)
        has_file = usual is not None and usual.has_location
        file = self._within_project(str(usual and usual.origin)) if has_file else None
        if file and (
            file.name == "conftest.py" or (self._tree / file).is_relative_to(self._shared)
        ):
            return usual
        if file is not None and (self._copy / file).is_file():
            return importlib.util.spec_from_file_location(name, self._copy / file)
        own = importlib.machinery.PathFinder.find_spec(name, [str(self._copy / f) for f in ours])
        if own is not None and (own.has_location or usual is None or file is not None):
            return own  # The ref has it elsewhere, or alone.
        if file is None or (self._tree / file).parent == self._helpers or self._is_generated(file):
            return usual
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _is_generated(self, file: Path) -> bool:
        """No ref holds what a build writes, such as _version.py."""
        with contextlib.suppress(GitError):
            return file.suffix == ".py" and bool(git(self._tree, "check-ignore", "--", str(file)))
        return False
