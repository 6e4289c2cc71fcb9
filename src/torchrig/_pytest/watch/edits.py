"""Telling a person's saves during a run from the files that the suite itself writes."""

import contextlib
import os
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from torchrig._pytest.watch.saves import is_code

# A person often saves one source file during run after run, and seldom a data file.
_RUNS_FOR_CODE, _RUNS_FOR_DATA = 8, 2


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
        lasting = {path for path in heard if path in existed or (is_code(path) and path.exists())}
        changed = set(filter(self._is_new, lasting)) | self._interrupters
        self._interrupters = set()
        self._digests |= {path: _digest(path) for path in changed if is_code(path)}
        self._streaks = Counter({path: self._streaks[path] + 1 for path in changed})
        for path, runs in self._streaks.items():
            if runs >= (_RUNS_FOR_CODE if is_code(path) else _RUNS_FOR_DATA):
                self._outputs.add(path)
                say(f"{os.path.relpath(path)} changes during every run, and is taken for an output")
        return changed - self._outputs
