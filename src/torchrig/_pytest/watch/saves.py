"""Noticing a person's saves, and telling them from the files that the suite itself writes."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic, sleep
from urllib.parse import urlparse
from urllib.request import url2pathname

from torchrig._probes.file_stamps import Stamp, stamps
from torchrig._probes.installed import is_installed
from torchrig._pytest.project_files import is_projects_folder
from torchrig._records.files import is_our_output
from torchrig._records.paths import relative

_CODE = (".py", ".so", ".pyd", ".dylib")
_CONFIGURATION = (
    *("conftest.py", "pyproject.toml", "setup.cfg", "tox.ini"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
)
_LEAST_PAUSE = 0.02
_TIME_TO_SETTLE = 0.01
_REST_FOR_A_LOOK = 10
_REST_FOR_A_WALK = 20  # Times as long as the last one took.
# A person often saves one source file during run after run, and seldom a data file.
_RUNS_FOR_CODE = 8
_RUNS_FOR_DATA = 2


def configures(path: Path) -> bool:
    return path.name in _CONFIGURATION


def is_code(path: Path) -> bool:
    return path.suffix in _CODE or configures(path)


def project_roots() -> set[Path]:
    roots = {Path.cwd(), *(Path(each).absolute() for each in sys.path[1:])}
    for distribution in importlib.metadata.distributions():
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable") and distribution.name != "torchrig":
            roots.add(Path(url2pathname(urlparse(source["url"]).path)))
    return {root for root in roots if not is_installed(root)}


def _stamps_below(folder: str) -> Iterator[tuple[str, Stamp]]:
    with contextlib.suppress(OSError):
        entries = list(os.scandir(folder))
        yield from stamps(each.path for each in entries if not each.is_dir()).items()
        for each in entries:
            if each.is_dir(follow_symlinks=False) and is_projects_folder(each):
                yield from _stamps_below(each.path)


class Saves:
    """Compares the files' times and sizes, which works on network and container mounts too."""

    def __init__(self, roots: set[Path]) -> None:
        self._roots: set[Path] = set()
        self._stamps: dict[str, Stamp] = {}
        self._code: list[str] = []
        self._imported: set[str] = set()
        self._pause = self._next_walk = 0.0
        self.files: set[Path] = set()
        """Those that exist, as far as has been seen."""
        self.add_roots(roots)

    def add_roots(self, roots: set[Path]) -> None:
        for root in sorted(filter(Path.is_dir, roots)):
            if not any(map(root.is_relative_to, self._roots)):
                self._roots.add(root)
                self._know(dict(_stamps_below(str(root))) | self._stamps)

    def add_files(self, imported: set[Path]) -> None:
        """These may lie behind a link, in a hidden folder or outside every root."""
        self._imported |= set(map(str, imported))
        self._know(stamps(self._imported - self._stamps.keys()) | self._stamps)

    def _know(self, found: dict[str, Stamp]) -> None:
        if found.keys() != self._stamps.keys():
            self.files = set(map(Path, found))
            self._code = [str(path) for path in self.files if is_code(path)]
        self._stamps = found

    def _look(self, thoroughly: bool) -> set[str]:
        """In a large tree, look at the code each time, and at all the rest less often."""
        started = monotonic()
        known = self._stamps
        if thoroughly or started >= self._next_walk:
            found = dict(pair for root in self._roots for pair in _stamps_below(str(root)))
            self._know(stamps(self._imported - found.keys()) | found)
            self._next_walk = started + _REST_FOR_A_WALK * (monotonic() - started)
            return {file for file, _ in known.items() ^ self._stamps.items()}
        saved = {file: stamp for file, stamp in stamps(self._code).items() if stamp != known[file]}
        known |= saved
        self._pause = _REST_FOR_A_LOOK * (monotonic() - started)
        return set(saved)

    def poll(self, *, thoroughly: bool = False) -> set[Path]:
        """Wait a moment, and return the files that have been saved, made or removed."""
        sleep(0 if thoroughly else max(_LEAST_PAUSE, self._pause))
        changed = self._look(thoroughly)
        if changed:
            sleep(_TIME_TO_SETTLE)  # An editor saves in several steps.
            changed |= self._look(thoroughly=True)
        return {
            path
            for path in map(Path, changed)
            if configures(path)
            or str(path) in self._imported
            or not path.name.startswith((".", "#"))
            if not path.name.endswith(("~", ".pyc", ".swp", ".tmp", ".log"))
            if not is_our_output(path)
        }


def _digest(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        return zlib.crc32(path.read_bytes()) if path.is_file() else None
    return None


class Edits:
    """Remembers which files change during run after run, and so are outputs."""

    def __init__(self) -> None:
        self._digests: dict[Path, int | None] = {}
        self._streaks: Counter[Path] = Counter()
        self._outputs: set[Path] = set()
        self._interrupters: set[Path] = set()

    def note(self, saved: set[Path]) -> None:
        """Take what is saved between runs, which is always a person's doing."""
        self._digests |= {path: _digest(path) for path in saved if is_code(path)}
        self._outputs -= {path for path in saved if is_code(path)}

    def _is_new(self, path: Path) -> bool:
        if path in self._outputs:
            return False
        return (
            not is_code(path) or path not in self._digests or self._digests[path] != _digest(path)
        )

    def interrupts(self, changed: set[Path]) -> bool:
        self._interrupters = set(filter(self._is_new, filter(is_code, changed)))
        return bool(self._interrupters)

    def among(self, heard: set[Path], existed: set[Path], say: Callable[[str], None]) -> set[Path]:
        """Return which of the files that changed during a run call for another."""
        # New code in a new folder is taken for the work of some program that a test ran.
        folders = {path.parent for path in existed if is_code(path)} if heard - existed else set()
        made = {
            path for path in heard if is_code(path) and path.parent in folders and path.exists()
        }
        lasting = made | (heard & existed)
        changed = set(filter(self._is_new, lasting)) | self._interrupters
        self._interrupters = set()
        self._digests |= {path: _digest(path) for path in changed if is_code(path)}
        self._streaks = Counter({path: self._streaks[path] + 1 for path in changed})
        for path, runs in self._streaks.items():
            if runs >= (_RUNS_FOR_CODE if is_code(path) else _RUNS_FOR_DATA):
                self._outputs.add(path)
                say(f"{relative(path)} changes during every run, and is taken for an output")
        return changed - self._outputs
