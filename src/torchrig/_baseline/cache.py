"""The folders that are kept between runs: builds, and each version's compiled kernels."""

import contextlib
import hashlib
import itertools
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from torchrig._records.files import users_cache

MOST_BYTES = 10 * 1000**3
_MOST_SECONDS_UNUSED = 30 * 24 * 3600
_SECONDS_BETWEEN_TRIES = 0.1
_LOCK = "lock"
_SIZE = "size"
"""An entry gets this file as a run lets go of it, so its time is that of the last use."""


def key_of(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def compiler_variables(folder: Path) -> dict[str, str]:
    """Return the variables that keep all that torch compiles on the fly in this folder.

    Inductor's key leaves out the Python behind a custom operator, and extensions go by name.
    """
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCH_EXTENSIONS_DIR": str(folder / "extensions"),
        "TORCH_COMPILE_CACHE_KEY_TAG": folder.name,  # For a remote cache.
    }


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


class Entry:
    """One folder of the cache. No other run uses it or removes it until it is released."""

    def __init__(self, path: Path) -> None:
        """Raise `filelock.Timeout` if it is held."""
        path.mkdir(exist_ok=True)
        self.path = path
        self.lock = filelock.FileLock(path / _LOCK)
        self.lock.acquire(timeout=0)

    def release(self) -> None:
        if not self.lock.is_locked:
            return
        with contextlib.suppress(OSError):
            size = _bytes_in(self.path)
            if size:
                (self.path / _SIZE).write_text(str(size))
        self.lock.release()


class Cache:
    """The user's cache folder or, where that cannot be written, one for this run alone."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._held: list[Entry] = []
        self._is_temporary = False
        self.root = users_cache()
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.root / ".gitignore").write_text("*\n")  # CI keeps its cache in the checkout.
        except OSError:
            self.root = Path(tempfile.mkdtemp(prefix="torchrig-")).resolve()
            self._is_temporary = True
        self._lock = filelock.FileLock(self.root / _LOCK)

    def _hold(self, path: Path) -> Entry | None:
        with self._lock, contextlib.suppress(filelock.Timeout):
            self._held.append(entry := Entry(path))
            return entry
        return None

    def hold(self, name: str) -> Entry:
        """Return the entry with this name, or a second one while another run has that."""
        entries = (self._hold(self.root / f"{name}-{number}") for number in itertools.count())
        return next(filter(None, entries))

    def hold_when_free(self, name: str, while_waiting: Callable[[], object]) -> Entry:
        while (entry := self._hold(self.root / f"{name}-0")) is None:
            while_waiting()
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return entry

    def hold_new(self, name: str) -> Entry:
        """Return an entry that nothing has ever written to, not even a killed run's compiler."""
        return self.hold(f"{name}-{uuid.uuid4().hex[:8]}")

    def hold_each(self, name: str) -> Iterator[Entry]:
        """Yield each free entry that was made under this name."""
        return filter(None, map(self._hold, sorted(self.root.glob(f"{name}-*"))))

    def trim(self) -> None:
        """Remove the entries that are empty, unfinished, long unused or beyond the limit."""
        doomed = list(self.root.glob("removed-*"))
        with self._lock:
            for folder in self._unwanted():
                with contextlib.suppress(filelock.Timeout, OSError):
                    Entry(folder).lock.release()
                    doomed.append(folder.rename(self.root / f"removed-{uuid.uuid4().hex}"))
        for folder in doomed:
            remove(folder)

    def _unwanted(self) -> Iterator[Path]:
        kept = []
        for folder in self.root.glob("*-*"):
            try:
                size = folder / _SIZE
                kept.append((size.stat().st_mtime, int(size.read_text()), folder))
            except (OSError, ValueError):
                if not folder.name.startswith("removed-"):
                    yield folder
        total = 0
        for last_use, its_bytes, folder in sorted(kept, reverse=True):
            total += its_bytes
            if total > self._most_bytes or last_use < time.time() - _MOST_SECONDS_UNUSED:
                yield folder

    def close(self) -> None:
        while self._held:
            self._held.pop().release()
        if self._is_temporary:
            remove(self.root)
        else:
            with contextlib.suppress(OSError):
                self.trim()
