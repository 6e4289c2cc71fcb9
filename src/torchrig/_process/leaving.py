"""Ending a forked process as Python would, but without its teardown or its parent's handlers."""

import atexit
import contextlib
import gc
import io
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

from torchrig import _patches

_finalize: Any = weakref.finalize


def shelter(descriptor: int) -> int:
    """Move a descriptor above the numbers that careless code closes or reuses."""
    if sys.platform == "win32":
        from torchrig._process.windows import handles

        moved = handles.high_copy(descriptor)
    else:
        import fcntl

        floor = max(3, min(os.sysconf("SC_OPEN_MAX") - 32, 2048))
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, floor)
    os.close(descriptor)
    return moved


def _flush(streams: Iterable[Any]) -> None:
    for stream in streams:
        with contextlib.suppress(Exception):
            stream.flush()


def flush_streams() -> None:
    _flush((sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))


def _buffered_files() -> list[Any]:
    """Find the files that an interpreter's teardown would flush."""
    kinds = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, tempfile._TemporaryFileWrapper}
    return [each for each in gc.get_objects() if type(each) in kinds]


class Leaving:
    """Keeps what a process must do as it ends apart from what is its parent's to do."""

    def __init__(self) -> None:
        self._first_own_finalizer = 0
        self._frozen_files: weakref.WeakSet[Any] = weakref.WeakSet()

    def freeze(self) -> None:
        """Hide all objects from gc, or a fork's first collection would copy them."""
        self._frozen_files.update(_buffered_files())
        _flush(self._frozen_files)  # Or each fork would write what is buffered now.
        gc.freeze()
        gc.collect()  # This empties the free lists, whose entries lie all over the heap.

    def forget_the_parents(self) -> None:
        """Call this in a fork. The parent will run its own exit handlers."""
        atexit._clear()
        _patches.FINALIZERS.put(_finalize, _registered_with_atexit=False)
        self._first_own_finalizer = next(_finalize._index_iter)

    def finish(self) -> None:
        """Run the exit handlers, and flush the open files."""
        if _finalize._registered_with_atexit:
            for each in list(_finalize._registry.values()):
                if each.index < self._first_own_finalizer:
                    _patches.FINALIZER.put(each, atexit=False)
        atexit._run_exitfuncs()
        own = [each for each in _buffered_files() if each not in self._frozen_files]
        _flush([*self._frozen_files, *own])
        flush_streams()
        for each in own:  # Teardown would delete these as it freed them.
            if type(each) is tempfile._TemporaryFileWrapper:
                each.close()
