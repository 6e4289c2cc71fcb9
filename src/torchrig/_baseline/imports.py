"""Where a process takes the project's code from.

A search path alone cannot give a process the code of a git ref: an editable install has a finder
of its own, and a test may add folders. So every import is looked up as usual, and one that points
into the working tree is sent to the same place in the copy.
"""

import dataclasses
import functools
import importlib.machinery
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from torchrig import _patches
from torchrig._baseline import told_opens
from torchrig._probes import start_up
from torchrig._probes.installed import is_installed

_BENCHMARKS = re.compile(r"bench(es|marks?|marking)?([_-].*)?", re.IGNORECASE)
_TESTS = re.compile(rf"{_BENCHMARKS.pattern}|tests?(_.*)?|.*_test", re.IGNORECASE)
CHILDRENS_VARIABLE = "TORCHRIG_CODE_PATHS"


def _is_a_project(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("pyproject.toml", "setup.py", "setup.cfg"))


@dataclass(frozen=True)
class CodePaths:
    """Where one version's code lies, as text: a Path does not unpickle in every other Python."""

    tree: str | None = None
    """The working tree, in a comparison with a git ref."""
    copy: str | None = None
    """The ref's files, for the version that runs them."""
    installed_first: bool = False
    """Let the environment's packages come before the working folder's."""
    caches: Mapping[str, str] = field(default_factory=dict)
    """The variables that give it compiled kernels of its own."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Those that named the working tree's files, and now name the copy's."""
    links: str | None = None
    """A folder with the ref's own for each installed copy of the project's packages."""
    install_folders: Sequence[str] = ()
    """The folders on the import path that hold installed code, in the working tree or not."""
    opens_logs: str | None = None
    """Where the ref's processes say what they open, on a system whose kernel does not."""

    def is_projects(self, path: Path) -> bool:
        """Say whether a real path is in the working tree, and not in a venv there."""
        if self.tree is None or not path.is_relative_to(self.tree) or is_installed(path):
            return False
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        others = (*prefixes, *map(Path, self.install_folders))
        if self.copy is not None:
            others += (Path(self.copy).parents[1],)  # Its entry in the cache.
        return not any(
            Path(self.tree) in each.parents and path.is_relative_to(each) for each in others
        )

    def source_roots(self, file: Path) -> list[Path]:
        """List the folders that hold a flat or a src layout, for each project round the file."""
        if self.tree is None:
            return []
        tree = Path(self.tree)
        above = [each for each in (*file.parents, Path.cwd()) if each.is_relative_to(tree)]
        projects = list(filter(_is_a_project, above))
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
        folders = (each for each in below if names.fullmatch(each.name) and not _is_a_project(each))
        return next(folders, file)

    def search_path(self, path: Iterable[str], *, is_moved: bool) -> list[str]:
        """Return an import path with the ref's links, and perhaps its folders for the tree's."""
        found: list[str] = []
        for entry in path:
            folder = Path(entry).resolve()
            is_install_folder = str(folder) in self.install_folders
            if is_install_folder and self.links is not None and self.links not in found:
                found.append(self.links)
            if is_moved and self.copy is not None and self.is_projects(folder):
                entry = str(self.copy / folder.relative_to(str(self.tree)))
            found.append(entry)
        return found

    def environment(self, env: Mapping[str, str], benchmarks: Path | None = None) -> dict[str, str]:
        """Add what makes a fresh interpreter with these variables run this version."""
        own = {**env, **self.variables, **self.caches}
        if self.tree is not None:  # In both versions, so that both pay for it.
            paths = dataclasses.asdict(dataclasses.replace(self, variables={}))
            own[CHILDRENS_VARIABLE] = json.dumps([benchmarks and str(benchmarks), paths])
            own |= start_up.reaching_children(own)
        return own

    def install(self, benchmarks: Path | None = None, folders: Sequence[Path] = ()) -> None:
        """Make this process run this version: whole, or under today's file of `benchmarks`."""
        if benchmarks is not None:
            added = list(map(str, [*folders, *self.source_roots(benchmarks)]))
            sys.path[:] = [*sys.path, *added] if self.installed_first else [*added, *sys.path]
        os.environ.update(self.environment(os.environ, benchmarks))
        self.redirect(benchmarks)

    def redirect(self, benchmarks: Path | None) -> None:
        """Send the imports of this process, and those of its children, to this version."""
        if self.copy is not None:
            sys.path[:] = self.search_path(sys.path, is_moved=benchmarks is None)
            sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _Redirect)]
            finder = _Redirect(self) if benchmarks is None else _UnderBenchmarks(self, benchmarks)
            sys.meta_path.insert(0, finder)
        if self.tree is not None:
            _follow_children(os.environ[CHILDRENS_VARIABLE])
            if sys.platform != "linux":
                told_opens.tell(self.opens_logs)

    def reclaim_caches(self) -> None:
        """A conftest may have named one folder for every version."""
        if self.copy is not None:
            os.environ.update(self.caches)


def come_first() -> None:
    """pytest puts a finder of its own in front, which would look for tests in the ref's copy."""
    sys.meta_path.sort(key=lambda each: not isinstance(each, _Redirect))


def install_in_child() -> None:
    """A fresh interpreter that a test or a case starts must run the same version."""
    benchmarks, paths = json.loads(os.environ[CHILDRENS_VARIABLE])
    code = CodePaths(**paths)
    for name, value in code.caches.items():
        os.environ.setdefault(name, value)
    code.redirect(benchmarks and Path(benchmarks))


@functools.cache
def _follow_children(paths: str) -> None:
    usual = subprocess.Popen.__init__

    @functools.wraps(usual)
    def start(process: Any, *args: Any, **options: Any) -> None:
        env = options.get("env")
        if env is not None:
            options["env"] = {CHILDRENS_VARIABLE: paths, **env, **start_up.reaching_children(env)}
        usual(process, *args, **options)

    _patches.POPEN.put(subprocess.Popen, __init__=start)


class _Redirect:
    """A finder that sends imports from the working tree to the ref's copy."""

    def __init__(self, code: CodePaths) -> None:
        self._code = code
        self._tree = Path(str(code.tree))
        self._copy = Path(str(code.copy))

    def _within_project(self, place: str) -> Path | None:
        path = Path(place).resolve()
        if path.is_relative_to(self._copy):
            return path.relative_to(self._copy)
        return path.relative_to(self._tree) if self._code.is_projects(path) else None

    def _usual(self, name: str, path: list[str] | None) -> tuple[ModuleSpec | None, Path | None]:
        """Return what the other finders find, and its place in the project if it is there."""
        others: list[Any] = [each for each in sys.meta_path if each is not self]
        specs = (each.find_spec(name, path) for each in others if hasattr(each, "find_spec"))
        usual: ModuleSpec | None = next(filter(None, specs), None)
        has_file = usual is not None and usual.has_location
        return usual, self._within_project(str(usual and usual.origin)) if has_file else None

    def _in_copy(self, name: str, file: Path | None, folders: list[Path]) -> ModuleSpec | None:
        """Find it at the same place, or else wherever the ref has it among these folders."""
        if file is not None and (self._copy / file).is_file():
            return importlib.util.spec_from_file_location(name, self._copy / file)
        places = [str(self._copy / folder) for folder in folders]
        return importlib.machinery.PathFinder.find_spec(name, places)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        folders = {each: self._within_project(each) for each in map(str, path or sys.path)}
        ours = [each for each in folders.values() if each is not None]
        if path is not None and not ours:
            return None
        return self._find(name, None if path is None else folders, ours)

    def _find(
        self, name: str, folders: dict[str, Path | None] | None, ours: list[Path]
    ) -> ModuleSpec | None:
        """`folders` are those of its package, if it is in one, and `ours` the project's."""
        usual, file = self._usual(
            name, None if folders is None else list(map(self._moved, folders))
        )
        if usual is None or file is None or not self._is_todays(usual.origin):
            return usual
        own = self._in_copy(name, file, ours if folders else [*ours, Path(), Path("src")])
        if own is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return own

    def _is_todays(self, place: str | None) -> bool:
        return self._code.is_projects(Path(str(place)).resolve())

    def _moved(self, folder: str) -> str:
        is_todays = self._is_todays(folder)
        return str(self._copy / str(self._within_project(folder))) if is_todays else folder


class _UnderBenchmarks(_Redirect):
    """The benchmarks and their helpers stay the working tree's."""

    def __init__(self, code: CodePaths, file: Path) -> None:
        super().__init__(code)
        self._shared = code.shared(file)
        holds_code = (
            file.parent in code.source_roots(file) or (file.parent / "__init__.py").exists()
        )
        self._helpers = None if holds_code else file.parent
        """A module here that the ref lacks is taken for a new helper."""

    def _is_shared(self, file: Path) -> bool:
        return file.name == "conftest.py" or (self._tree / file).is_relative_to(self._shared)

    def _find(
        self, name: str, folders: dict[str, Path | None] | None, ours: list[Path]
    ) -> ModuleSpec | None:
        in_tree = [
            given if own is None else str(self._tree / own)
            for given, own in (folders or {}).items()
        ]
        usual, file = self._usual(name, in_tree or None)
        if file is not None and self._is_shared(file):
            return usual
        own = self._in_copy(name, file, ours)
        if own is not None and (own.has_location or usual is None or file is not None):
            return own
        if file is None or (self._tree / file).parent == self._helpers:
            return usual
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
