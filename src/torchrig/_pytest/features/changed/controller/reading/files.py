"""The project's files: their names in the store, their outlines and their contents."""

import contextlib
import functools
import hashlib
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchrig._probes.file_stamps import changed_ns
from torchrig._pytest.features.changed.controller.reading.outlines import outline
from torchrig._pytest.features.changed.controller.reading.words import digest
from torchrig._pytest.features.changed.probes import tree
from torchrig._pytest.project_files import forget_bytecode
from torchrig._records.files import printable
from torchrig._records.paths import relative
from torchrig._records.store import Outline

MISSING = ""
_TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test)\.py$")
_NOT_LISTED = re.compile(
    r"__pycache__|\.(pytest_cache|hypothesis|coverage.*|.*\.lock|.*\.swp)|.*(\.pyc|~)"
)
_CHUNK = 1 << 20
_LARGEST_READ_AHEAD = 200_000


def _holds_tests(name: str) -> bool:
    return bool(_TEST_FILE.search(name))


class Files:
    """A name is a path from the root folder, or a full one outside the repository."""

    def __init__(self, root: Path, known: Mapping[str, Outline]) -> None:
        self.root = root
        self.known = known
        repositories = (each for each in (root, *root.parents) if (each / ".git").exists())
        self._top = os.path.join(next(repositories, root), "")
        self.outlines: dict[str, Outline | None] = {}
        self._read_ahead: dict[str, Outline] = {}
        self.name_of = functools.cache(self._name_of)
        start = len(os.path.join(root, ""))
        entries = (each for files in tree.folders_of(str(root)).values() for each in files)
        self.at_the_start = frozenset(each.path[start:].replace(os.sep, "/") for each in entries)
        for name in known:
            self.outline(name)

    def _name_of(self, path: str) -> str:
        full = os.path.normpath(self.root / path)
        is_inside = os.path.join(full, "").startswith(self._top)
        return printable(Path(relative(full, self.root) if is_inside else full).as_posix())

    @functools.cached_property
    def unhidden(self) -> list[str]:
        """The files that are in no hidden folder."""
        return sorted(each for each in self.at_the_start if not re.search(r"(^|/)\.[^/]*/", each))

    def outline(self, name: str) -> Outline | None:
        if name not in self.outlines:
            self.outlines[name] = None
            with contextlib.suppress(OSError):
                source = (self.root / name).read_bytes()
                known = self.known.get(name)
                if known is None or known.content != digest(source):
                    if known is not None:  # Or a quick edit could pass, with the old code.
                        forget_bytecode(self.root / name)
                    known = self._read_ahead.get(name)
                    if known is None or known.content != digest(source):
                        known = outline(source, holds_tests=_holds_tests(name))
                self.outlines[name] = known
        return self.outlines[name]

    def read_ahead(self) -> Iterator[str]:
        """Outline one source at each step, in case the run turns out to need it."""
        for name in self.unhidden:
            with contextlib.suppress(OSError):
                path = self.root / name
                is_source = name.endswith(".py") and path.is_file()
                if is_source and path.stat().st_size <= _LARGEST_READ_AHEAD:
                    source = path.read_bytes()
                    self._read_ahead[name] = outline(source, holds_tests=_holds_tests(name))
                    yield name

    def listed(self, name: str) -> list[str]:
        with contextlib.suppress(OSError):
            names = os.listdir(self.root / name)
            return sorted(each for each in names if not _NOT_LISTED.fullmatch(each))
        return [MISSING]

    def kind_of(self, name: str) -> str:
        path = self.root / name
        link = printable(os.readlink(path)) if os.path.islink(path) else ""
        if os.path.isdir(path):
            return f"folder{link}"
        kind = "program" if os.access(path, os.X_OK) else "file"
        return kind * os.path.exists(path) + link

    def content(self, name: str) -> str:
        path = self.root / name
        with contextlib.suppress(OSError, ValueError):
            if not stat.S_ISREG(path.stat().st_mode):
                return "no plain file"
            with path.open("rb") as file:
                running = hashlib.blake2b(digest_size=8)
                while chunk := file.read(_CHUNK):
                    running.update(chunk)
            return running.hexdigest()
        return MISSING

    def has_changed_since(self, name: str, moment: float) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return changed_ns((self.root / name).stat()) >= moment * 1e9
        return False
