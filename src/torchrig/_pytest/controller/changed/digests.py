"""What each input is like now."""

import contextlib
import functools
import hashlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from torchrig._pytest.controller.changed.outlines import digest, outline
from torchrig._pytest.project_files import forget_bytecode, is_projects_folder
from torchrig._records.files import printable
from torchrig._records.inputs import ALL_VARIABLES, AMBIENT, EXTENSIONS, Input, Kind
from torchrig._records.store import Group, Outline

TEST_FILES = Input(Kind.RUN, "the list of files")
ALL_FILES = Input(Kind.RUN, "the list of all files")
BUILT = Input(Kind.RUN, "the list of built extensions and entry points")
MISSING = ""
MAY_HOLD_TESTS = (".py", ".rst", ".txt", ".md", ".ipynb", ".yaml", ".yml")
_TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test)\.py$")
_NOT_LISTED = re.compile(
    r"__pycache__|\.(pytest_cache|hypothesis|coverage.*|.*\.lock|.*\.swp)|.*(\.pyc|~)"
)
_CHUNK = 1 << 20
_LARGEST_READ_AHEAD = 200_000


class Digests:
    """Paths are from the root folder, where they lie below it."""

    def __init__(
        self,
        root: Path,
        facts: Mapping[str, object],
        variables: Mapping[str, str],
        known: Mapping[str, Outline],
    ) -> None:
        self.root, self._facts, self._variables, self.known = root, facts, variables, known
        self.outlines: dict[str, Outline | None] = {}
        self._read_ahead: dict[str, Outline] = {}
        self.of = functools.cache(self._of)
        self.first_change = functools.cache(self._first_change)

    def _first_change(self, group: Group) -> Input | None:
        changed = [what for what, then in group if self.of(what) != then]
        return min(
            changed,
            key=lambda each: (each.kind is not Kind.RUN, each.kind, each.name),
            default=None,
        )

    def outline(self, name: str) -> Outline | None:
        if name not in self.outlines:
            self.outlines[name] = None
            with contextlib.suppress(OSError):
                source, known = (self.root / name).read_bytes(), self.known.get(name)
                if known is None or known.content != digest(source):
                    if known is not None:  # Or a quick edit could pass, with the old code.
                        forget_bytecode(self.root / name)
                    known = self._read_ahead.get(name)
                    if known is None or known.content != digest(source):
                        known = outline(source, holds_tests=bool(_TEST_FILE.search(name)))
                self.outlines[name] = known
        return self.outlines[name]

    def read_ahead(self) -> Iterator[str]:
        """Outline one source at each step, in case the run turns out to need it."""
        for name in (each for paths in self.by_name.values() for each in paths):
            with contextlib.suppress(OSError):
                path = self.root / name
                is_source = name.endswith(".py") and path.is_file()
                if is_source and path.stat().st_size <= _LARGEST_READ_AHEAD:
                    holds_tests = bool(_TEST_FILE.search(name))
                    self._read_ahead[name] = outline(path.read_bytes(), holds_tests=holds_tests)
                    yield name

    @functools.cached_property
    def by_name(self) -> dict[str, list[str]]:
        """The project's files."""

        def below(folder: str) -> Iterator[os.DirEntry[str]]:
            with contextlib.suppress(OSError):
                for each in list(os.scandir(folder)):
                    if not each.is_dir():
                        yield each
                    elif is_projects_folder(each) and not each.is_symlink():
                        yield from below(each.path)

        found, start = defaultdict(list), len(os.path.join(self.root, ""))
        for each in below(str(self.root)):
            found[each.name].append(each.path[start:].replace(os.sep, "/"))
        return {name: sorted(paths) for name, paths in found.items()}

    def listed(self, name: str) -> list[str]:
        with contextlib.suppress(OSError):
            return sorted(
                each for each in os.listdir(self.root / name) if not _NOT_LISTED.fullmatch(each)
            )
        return [MISSING]

    def _of(self, what: Input) -> str:
        kind, name, within = what
        match kind:
            case Kind.FILE:
                return self._of_file(self.root / name)
            case Kind.PATH:
                path = self.root / name
                link = printable(os.readlink(path)) if os.path.islink(path) else ""
                return ("folder" if os.path.isdir(path) else "file" * os.path.exists(path)) + link
            case Kind.FOLDER:
                return digest(ascii(self.listed(name)))
            case Kind.NAMED:
                return digest(
                    ascii(
                        [
                            (each, self.of(Input(Kind.FILE, each)))
                            for each in self.by_name.get(name, ())
                        ]
                    )
                )
            case Kind.VARIABLE if name == ALL_VARIABLES:
                return digest(
                    ascii(
                        sorted(
                            each
                            for each in self._variables.items()
                            if not each[0].startswith(AMBIENT)
                        )
                    )
                )
            case Kind.VARIABLE:
                return digest(self._variables[name]) if name in self._variables else MISSING
            case Kind.UNSEEN:
                return MISSING
            case Kind.RUN if what in (TEST_FILES, ALL_FILES):
                return self._of_names(MAY_HOLD_TESTS if what == TEST_FILES else ("",))
            case Kind.RUN if what == BUILT:
                return self._of_names(EXTENSIONS) + self.of(Input(Kind.NAMED, "entry_points.txt"))
            case Kind.RUN:
                return digest(ascii(self._facts.get(name)))
        if (found := self.outline(name)) is None:
            return MISSING
        if kind is Kind.FUNCTION or kind is Kind.SIGNATURE:
            whole, signature, _ = found.functions.get(str(within), (MISSING, MISSING, ()))
            return whole if kind is Kind.FUNCTION else signature
        return found.module if kind is Kind.MODULE else found.source

    def _of_names(self, endings: tuple[str, ...]) -> str:
        found = (paths for file, paths in self.by_name.items() if file.endswith(endings))
        return digest(ascii(sorted(found)))

    def _of_file(self, path: Path) -> str:
        with contextlib.suppress(OSError, ValueError):
            if not stat.S_ISREG(path.stat().st_mode):
                return "no plain file"
            with path.open("rb") as file:
                running = hashlib.blake2b(digest_size=8)
                while chunk := file.read(_CHUNK):
                    running.update(chunk)
            return running.hexdigest()
        return MISSING
