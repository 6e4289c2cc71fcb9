"""The state of the files that held imports have depended on."""

import contextlib
import os
import stat
import time
from collections.abc import Callable
from functools import partial

from torchrig._probes.installed import is_installed, short_path

_METADATA = (".dist-info", ".egg-info", ".egg-link")
_NANOSECONDS_IN_A_TICK = 20_000_000


def _of_contents(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


def _of_presence(path: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return stat.S_IFMT(os.stat(path).st_mode)
    return None


def _of_listing(endings: tuple[str, ...], path: str) -> set[str]:
    with contextlib.suppress(OSError, ValueError):
        return {name for name in os.listdir(path) if name.endswith(endings)} - {"__pycache__"}
    return set()


_of_any_listing = partial(_of_listing, ("",))
_of_metadata = partial(_of_listing, _METADATA)


class Stamps:
    """Each is of a file's contents, of its presence, or of the names in a folder."""

    def __init__(self) -> None:
        self._stamps: dict[Callable[[str], object], dict[str, object]] = {
            reader: {} for reader in (_of_any_listing, _of_metadata, _of_presence, _of_contents)
        }
        self._temporaries: set[str] = set()

    def _add(self, reader: Callable[[str], object], path: str) -> None:
        if path not in self._stamps[reader]:
            self._stamps[reader][path] = reader(path)

    def add_file(self, path: str) -> None:
        """Call this before it is read."""
        self._add(_of_contents, path)
        stamp = self._stamps[_of_contents][path]
        # A second write within the clock's tick would leave the same stamp.
        if isinstance(stamp, tuple) and 0 <= time.time_ns() - stamp[0] < _NANOSECONDS_IN_A_TICK:
            time.sleep(_NANOSECONDS_IN_A_TICK / 1e9)

    def add_read_file(self, path: str, since_ns: int) -> None:
        """It was read at some time since then, so one that is newer can never be trusted."""
        if path not in self._stamps[_of_contents]:
            stamp = _of_contents(path)
            is_newer = stamp is not None and since_ns < stamp[0] <= time.time_ns()
            self._stamps[_of_contents][path] = "newer" if is_newer else stamp

    def add_presence(self, path: str) -> None:
        if path not in self._stamps[_of_contents]:
            self._add(_of_presence, path)

    def add_folder(self, path: str, *, only_metadata: bool = False) -> None:
        self._add(_of_metadata if only_metadata else _of_any_listing, path)

    def forget(self, path: str) -> None:
        """An import has written it."""
        for stamps in self._stamps.values():
            stamps.pop(path, None)

    def add_temporary(self, path: str) -> None:
        """An import is making a file or a folder with a random name."""
        self._temporaries.add(path)

    def forget_spent_temporaries(self) -> None:
        """Forget those that the imports have removed again, with all that was in them."""
        spent = tuple(os.path.join(t, "") for t in self._temporaries if not os.path.lexists(t))
        self._temporaries.clear()
        for path in {path for stamps in self._stamps.values() for path in stamps}:
            if os.path.join(path, "").startswith(spent):
                self.forget(path)

    def first_change(self) -> str | None:
        """Say what has changed, if anything has."""
        for reader, stamps in self._stamps.items():
            for path, then in stamps.items():
                now = reader(path)
                if now != then:
                    if isinstance(now, set) and isinstance(then, set):
                        path = os.path.join(path, min(now ^ then))
                    return f"{short_path(path) if is_installed(path) else path} has changed"
        return None
