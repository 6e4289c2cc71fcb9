"""Building other commits, each in a folder of its own, and keeping the builds by their sources."""

import contextlib
import os
import re
import shutil
import sysconfig
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from torchrig._baseline import cache, sources
from torchrig._baseline.building.command import Builder, BuildError
from torchrig._baseline.cache import Cache, Entry
from torchrig._baseline.exporting import export
from torchrig._baseline.moving import Mover
from torchrig._baseline.strays import Strays
from torchrig._baseline.working_tree import WorkingTree
from torchrig._probes import file_stamps
from torchrig._records.files import replace_file
from torchrig._records.paths import relative

_SECONDS_IN_USE = 90 * 24 * 3600
"""An older library is taken for a toolkit's, which would be too large to copy."""
_MANIFEST = "manifest.json"
_BY_PRODUCTS = (".o", ".obj", ".pyc")
_CHANGES_THE_ENVIRONMENT = re.compile(
    r"\buv\s+(pip\s+install|sync)|\b(conda|mamba|poetry|pdm|maturin)\s+(install|develop)"
    r"|setup\.py\b[^;&|]*\s(develop|install)\b"
)


class Manifest(msgspec.Struct):
    """What a build read and made. It is written last, so an entry without one is never used."""

    read: dict[str, str]
    """The content of each file that it opened, beyond those that are always sources."""
    siblings: list[str]
    """The files of the same kinds beside those, since it may have taken all that it found."""
    made: list[str]

    def fits(self, contents: Mapping[str, str]) -> bool:
        is_same = all(contents.get(name) == content for name, content in self.read.items())
        return is_same and _siblings(self.read, contents) == self.siblings


class Built(NamedTuple):
    manifest: Manifest
    installed: list[Path]
    """The packages and modules that pip installed, if the command calls it."""


def _siblings(read: Mapping[str, str], contents: Mapping[str, str]) -> list[str]:
    def kind(name: str) -> tuple[str, str]:
        return os.path.dirname(name), os.path.splitext(name)[1]

    kinds = {kind(name) for name in read if os.path.dirname(name)}
    return sorted(name for name in contents if kind(name) in kinds)


def _manifest(folder: Path, contents: Mapping[str, str], opened: set[Path] | None) -> Manifest:
    """If nobody could watch the build, it may have read every file."""
    read = {
        name: content
        for name, content in contents.items()
        if opened is None or folder / name in opened
    }
    return Manifest(read, _siblings(read, contents), [])


def is_by_product(name: str) -> bool:
    return name.endswith(_BY_PRODUCTS)


def _times(folder: Path) -> dict[str, int]:
    times = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for path in (Path(parent, name) for name in (*names, *links)):
            times[path.relative_to(folder).as_posix()] = path.lstat().st_mtime_ns
    return times


def _installations() -> dict[Path, int]:
    packages = Path(sysconfig.get_path("purelib"))
    records = (path for kind in ("*-info", "*.pth", "*.egg-link") for path in packages.glob(kind))
    return {path: path.lstat().st_mtime_ns for path in records}


def _aside_from_the_environment(prefix: Path) -> dict[str, str]:
    """Have `pip install -e .` build the baseline, and leave the user's own install as it is."""
    return {"PIP_PREFIX": str(prefix), "PIP_IGNORE_INSTALLED": "1", "PIP_NO_DEPS": "1"}


def libraries_outside(tree: WorkingTree, builder: Builder) -> set[Path]:
    """Find those outside the tree that today's tests may load, and that a build could write."""
    recipes = sources.Sources(tree.root, tree.files, builder.command).recipes
    return Strays(tree, since=time.time() - _SECONDS_IN_USE, named_in=recipes).in_reach


@contextlib.contextmanager
def _guarding(files: Iterable[Path], folder: Path, label: str) -> Iterator[None]:
    """Put back any of these that a baseline's build overwrites, as an install step would."""
    folder.mkdir()
    saved = {file: folder / str(number) for number, file in enumerate(files)}
    for file, copy in saved.items():
        shutil.copy2(file, copy)
    before = file_stamps.stamps(map(str, saved))
    try:
        yield
    finally:
        after = file_stamps.stamps(before)
        spoilt = [file for file in saved if after.get(str(file)) != before[str(file)]]
        for file in spoilt:
            file.unlink(missing_ok=True)
            shutil.copy2(saved[file], file)
        cache.remove(folder)
    if spoilt:
        raise BuildError(
            f"the build of {label} overwrote {spoilt[0]}, which has been put back; "
            "give --build a command that writes only in the project's folder"
        )


def refuse_installers(command: str) -> None:
    found = _CHANGES_THE_ENVIRONMENT.search(command)
    if found:
        raise BuildError(
            f"`{found[0]}` would install the baseline over your own version; build in place, "
            "as with `python setup.py build_ext --inplace`, or use pip"
        )


def put_file(file: Path, folder: Path, name: str) -> None:
    """Copy a file into a checkout, and never through one of that checkout's links."""
    path = folder / name
    nearest = next(each for each in path.parents if each.exists())
    if nearest.resolve().is_relative_to(folder):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        is_relative_link = file.is_symlink() and not file.readlink().is_absolute()
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            shutil.copy2(file, path, follow_symlinks=not is_relative_link)


class KeptBuilds:
    """A build serves every commit that has the same native sources and all else that it read."""

    def __init__(self, tree: WorkingTree, builder: Builder, kept_in: Cache) -> None:
        self._tree = tree
        self._builder = builder
        self._cache = kept_in
        self._failures: dict[str, list[tuple[Manifest, BuildError]]] = defaultdict(list)

    def _key(self, copy: Path, contents: Mapping[str, str]) -> str:
        command = self._builder.command
        folder = self._builder.folder
        settings = sources.Sources(copy, contents, command).settings()
        native = [item for item in sorted(contents.items()) if sources.is_always_a_source(item[0])]
        place = relative(folder, self._tree.root)
        return cache.key_of(command, place, settings, native)

    def put_into(
        self, copy: Path, commit: str, label: str, contents: Mapping[str, str], differing: set[Path]
    ) -> Built:
        """Give a commit's checkout what its build makes. `differing` are today's own files."""
        key = self._key(copy, contents)
        for read, error in self._failures[key]:
            if read.fits(contents):
                raise error
        found = next(self._fitting(key, contents), None)
        entry, manifest = found or self._build(key, commit, label, differing)
        for name in manifest.made:
            put_file(self._code_in(entry) / name, copy, name)
        installed = sorted(entry.path.glob("pip/**/*-packages/*"))
        entry.release()
        return Built(manifest, installed)

    def _code_in(self, entry: Entry) -> Path:
        return entry.path / "code" / self._tree.root.name

    def _fitting(self, key: str, contents: Mapping[str, str]) -> Iterator[tuple[Entry, Manifest]]:
        for entry in self._cache.hold_each(f"build-{key}"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                manifest = msgspec.json.decode((entry.path / _MANIFEST).read_bytes(), type=Manifest)
                made = (self._code_in(entry) / name for name in manifest.made)
                if manifest.fits(contents) and all(map(os.path.lexists, made)):
                    yield entry, manifest
            entry.lock.release()

    def _build(
        self, key: str, commit: str, label: str, differing: set[Path]
    ) -> tuple[Entry, Manifest]:
        self._cache.trim()
        entry = self._cache.hold_new(f"build-{key}")
        folder = self._code_in(entry)
        exported = export(self._tree.root, commit, folder).items()
        contents = {name: content for name, content in exported if not name.endswith("/")}
        before = _times(folder)
        try:
            opened = self._run(entry, label, contents, differing)
        except BaseException as error:
            if isinstance(error, BuildError):
                self._failures[key].append((_manifest(folder, contents, error.opened), error))
            for part in ("code", "pip", "compiled"):
                cache.remove(entry.path / part)
            entry.release()
            raise
        manifest = _manifest(folder, contents, opened)
        for name, changed in _times(folder).items():
            if is_by_product(name) and name not in before:
                (folder / name).unlink()
            elif before.get(name) != changed:
                manifest.made.append(name)
        replace_file(entry.path / _MANIFEST, msgspec.json.encode(manifest))
        return entry, manifest

    def _run(
        self, entry: Entry, label: str, contents: Mapping[str, str], differing: set[Path]
    ) -> set[Path] | None:
        """Build, and return the files that were opened, if that is known."""
        folder = self._code_in(entry)
        mover = Mover(self._tree, folder)
        builder = self._builder._replace(
            command=mover.text(self._builder.command), folder=mover.folder(self._builder.folder)
        )
        env = {**os.environ, **mover.variables(os.environ)}
        env |= cache.compiler_variables(entry.path / "compiled")
        env |= _aside_from_the_environment(entry.path / "pip")
        others = (folder / name for name in contents if not sources.is_always_a_source(name))
        installations = _installations()
        with _guarding(libraries_outside(self._tree, self._builder), entry.path / "guarded", label):
            opened = builder.run(label, entry.path / "build.log", env, [*others, *differing])
        if _installations() != installations:
            raise BuildError(
                f"the build of {label} has changed your environment; install your project again, "
                "and give --build a command that builds in place"
            )
        todays = sorted(differing & (opened or set()))
        if todays:
            raise BuildError(f"the build of {label} opened today's {relative(todays[0])}")
        return opened
