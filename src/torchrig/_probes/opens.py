"""Asking the kernel whether any process has opened certain files, in any language."""

import ctypes
import errno
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from torchrig._records.inputs import BY_THE_KERNEL, DATA_FILES, Input, Kind

_IN_OPEN = 0x20
_IN_Q_OVERFLOW = 0x4000
_IN_ISDIR = 0x40000000
_Path = TypeVar("_Path", str, Path)
_EVENT = struct.Struct("iIII")
_BYTES_TO_READ = 1 << 16
_LIMITS = {
    errno.EMFILE: "raise fs.inotify.max_user_instances",
    errno.ENOSPC: "raise fs.inotify.max_user_watches",
}


class CannotWatchError(Exception):
    """The system will not say which files are opened, for the reason given."""


def _refusal() -> CannotWatchError:
    number = ctypes.get_errno()
    remedy = _LIMITS.get(number, os.strerror(number))
    return CannotWatchError(f"the kernel would not watch the files ({remedy})")


class _Event(NamedTuple):
    watch: int
    kind: int
    name: str
    """Within a watched folder. It is empty for the watched thing itself."""


class _Inotify:
    """One queue of openings."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise CannotWatchError("only Linux says which files a process opens")
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor: int | None = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor == -1:
            raise _refusal()

    def watch(self, path: str | Path) -> int | None:
        """Return the watch's number, unless the path is gone or may not be read."""
        number: int = self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_OPEN)
        if number < 0 and ctypes.get_errno() not in (errno.ENOENT, errno.EACCES):
            raise _refusal()
        return None if number < 0 else number

    def check_hearing(self, watched: Mapping[int, Sequence[str | Path]]) -> None:
        """Some sandboxes and file systems accept a watch, and then say nothing."""
        by_device = {os.stat(paths[0]).st_dev: number for number, paths in watched.items()}
        for number in by_device.values():
            os.close(os.open(path := watched[number][0], os.O_RDONLY))
            if number not in [event.watch for event in self.events()]:
                raise CannotWatchError(f"the file system of {path} does not report openings")

    def events(self) -> Iterator[_Event]:
        while self._descriptor is not None:
            try:
                data = os.read(self._descriptor, _BYTES_TO_READ)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                number, kind, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                name = data[offset - length : offset].rstrip(b"\0")
                yield _Event(number, kind, os.fsdecode(name))

    def close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)


def _watching(paths: Iterable[_Path]) -> tuple[_Inotify, dict[int, list[_Path]]]:
    inotify = _Inotify()
    watched: dict[int, list[_Path]] = defaultdict(list)
    try:
        for path in paths:
            number = inotify.watch(path)
            if number is not None:
                watched[number].append(path)
        inotify.check_hearing(watched)
    except BaseException:
        inotify.close()
        raise
    return inotify, watched


class OpenWatch:
    """Hears each opening of some files, and each listing of some folders, but not by whom."""

    why_partial = ""
    """Why it may have missed an opening. The kernel misses none."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._inotify: _Inotify | None = None
        existing = [path for path in paths if os.path.isfile(path) or os.path.isdir(path)]
        if existing:
            self._inotify, self._paths = _watching(existing)

    def take(self) -> set[Path]:
        """Return those opened since the last call. If the kernel lost count, that is all."""
        opened: set[Path] = set()
        for event in self._inotify.events() if self._inotify else ():
            if event.kind & _IN_Q_OVERFLOW:
                opened.update(*self._paths.values())
            elif event.kind & _IN_OPEN and not event.name:
                opened.update(self._paths[event.watch])
        return opened

    def close(self) -> None:
        if self._inotify is not None:
            self._inotify.close()


def _is_code(name: str) -> bool:
    return name.endswith((".py", ".pyc"))


class DataWatch:
    """Hears each opening of a project's files, other than its Python code."""

    def __init__(self, folders: Mapping[str, Sequence[os.DirEntry[str]]]) -> None:
        self._packages = {
            folder for folder, files in folders.items() if any(_is_code(f.name) for f in files)
        }
        data = [each for files in folders.values() for each in files if not _is_code(each.name)]
        self._links = {each.path for each in data if each.is_symlink()}
        holding_data = {os.path.dirname(each.path) for each in data}
        paths = holding_data | (folders.keys() - self._packages) | self._links
        self._inotify, self._paths = _watching(paths)

    def add_package(self, folder: str) -> None:
        """Add a folder of the project's code that lies outside its root."""
        if folder not in self._packages and (number := self._inotify.watch(folder)) is not None:
            self._packages.add(folder)
            self._paths[number].append(folder)

    def take(self) -> set[Input]:
        """Return what has been opened or listed since the last call."""
        opened = set()
        for number, kind, name in self._inotify.events():
            if kind & _IN_Q_OVERFLOW:
                opened.add(DATA_FILES)
            for path in self._paths[number] if kind & _IN_OPEN else ():
                if path in self._links:
                    opened.add(Input(Kind.FILE, path, BY_THE_KERNEL))
                elif not name and path not in self._packages:
                    opened.add(Input(Kind.FOLDER, path, BY_THE_KERNEL))
                elif not (kind & _IN_ISDIR or _is_code(name)):
                    opened.add(Input(Kind.FILE, os.path.join(path, name), BY_THE_KERNEL))
        return opened

    def close(self) -> None:
        self._inotify.close()
