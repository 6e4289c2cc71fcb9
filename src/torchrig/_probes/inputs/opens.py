"""Asking the kernel whether any process has opened certain files, in any language."""

import ctypes
import errno
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

_IN_OPEN = 0x20
_IN_Q_OVERFLOW = 0x4000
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


class OpenWatch:
    """Hears each opening of some files, and each listing of some folders, but not by whom."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[int, list[Path]] = defaultdict(list)
        self._descriptor: int | None = None
        if existing := [path for path in paths if os.path.isfile(path) or os.path.isdir(path)]:
            try:
                self._start(existing)
            except BaseException:
                self.close()
                raise

    def _start(self, paths: list[Path]) -> None:
        if sys.platform != "linux":
            raise CannotWatchError("only Linux says which files a process opens")
        libc = ctypes.CDLL(None, use_errno=True)
        if (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            raise _refusal()
        self._descriptor = descriptor
        for path in paths:
            if (number := libc.inotify_add_watch(descriptor, os.fsencode(path), _IN_OPEN)) >= 0:
                self._paths[number].append(path)
            elif ctypes.get_errno() not in (errno.ENOENT, errno.EACCES):
                raise _refusal()
        self._check_hearing()

    def _check_hearing(self) -> None:
        """Some sandboxes and file systems accept a watch, and then say nothing."""
        by_device = {paths[0].stat().st_dev: paths[0] for paths in self._paths.values()}
        for path in by_device.values():
            os.close(os.open(path, os.O_RDONLY))
            if path not in self.take():
                raise CannotWatchError(f"the file system of {path} does not report openings")

    def _events(self) -> Iterator[tuple[int, int, int]]:
        """Yield each one's watch, its kind, and the length of its name within a folder."""
        while self._descriptor is not None:
            try:
                data = os.read(self._descriptor, _BYTES_TO_READ)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                number, kind, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                yield number, kind, length

    def take(self) -> set[Path]:
        """Return those opened since the last call. If the kernel lost count, that is all."""
        opened: set[Path] = set()
        for number, kind, name_length in self._events():
            if kind & _IN_Q_OVERFLOW:
                opened.update(*self._paths.values())
            elif kind & _IN_OPEN and not name_length:
                opened.update(self._paths[number])
        return opened

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
