"""The environment as imports see it, and which of its variables native code could read."""

import contextlib
import mmap
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from torchrig._probes import machine

Snapshot = dict[bytes, bytes]
THREAD_VARIABLES = {"torch": "OMP_NUM_THREADS", "numpy": "OPENBLAS_NUM_THREADS"}
"""torchrig gives each its default just as that module is imported."""
_PASSING = ("_", "PWD", "OLDPWD", "SHLVL", "PYTHONHASHSEED", "PYTHONPATH")
_PASSING_PREFIXES = ("PYTEST_", "TORCHRIG_")
_CURRENT_TEST = "PYTEST_CURRENT_TEST"
_LONG_NAME = 8


def snapshot() -> Snapshot:
    """Copy it unseen by whatever watches `os.environ`, and without torchrig's own defaults."""
    values: Snapshot = dict(os.environ._data)  # type: ignore[attr-defined]
    for name, default in machine.defaulted.items():
        if values.get(os.fsencode(name)) == os.fsencode(default):
            del values[os.fsencode(name)]
    return values


def value_of(name: str) -> bytes | None:
    """Read one as `snapshot` does. Of the running test's name, only its presence counts."""
    value: bytes | None = os.environ._data.get(os.fsencode(name))  # type: ignore[attr-defined]
    if value is None or machine.defaulted.get(name) == os.fsdecode(value):
        return None
    return b"" if name == _CURRENT_TEST else value


def differing(then: Snapshot) -> list[str]:
    """List what differs now, less the variables that a shell or a run changes as it goes."""
    names = {os.fsdecode(name) for name, _ in then.items() ^ snapshot().items()}
    return sorted(
        name for name in names if name not in _PASSING and not name.startswith(_PASSING_PREFIXES)
    )


def mapped_libraries() -> set[str]:
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    executable = (line.split(None, 5) for line in lines if line.split(None, 2)[1][2:3] == b"x")
    return {os.fsdecode(each[5]) for each in executable if each[5:] and each[5].startswith(b"/")}


def _spellings(name: str) -> Iterable[bytes]:
    """Rust's strings have no terminator, and C's may be put together from a prefix."""
    whole = os.fsencode(name)
    yield whole if len(whole) >= _LONG_NAME else whole + b"\0"
    prefix, underscore, _ = whole.partition(b"_")
    if len(prefix) > 1 and underscore:  # Any large file has each letter before an underscore.
        yield from (b"\0" + prefix + ending for ending in (b"_\0", b"_%"))


def is_named_in(libraries: Collection[str], name: str) -> bool:
    """Say whether one of them has a variable's name, without which it cannot ask for that."""
    with contextlib.suppress(OSError, ValueError):
        for library in libraries:
            with (
                open(library, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
            ):
                if any(contents.find(each) >= 0 for each in _spellings(name)):
                    return True
        return False
    return True
