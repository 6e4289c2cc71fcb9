"""Knowing of CUDA graphs. One has cuBLAS's workspaces built in, and its capture breaks easily."""

import contextlib
import ctypes
import functools
import gc
import os
import re
import sys
import threading
import weakref
from typing import Any

from torchrig import _patches
from torchrig._probes import libraries

_RELAXED = 2
_USUAL_WORKSPACE = ":4096:2:16:8"
_WORKSPACE_FROM_HOPPER_ON = ":32768:1"
_HOPPER = 9
_KIB_OF_CUBLAS_LT = "1024"


class _Graphs:
    """Finds the graphs that exist, and hears of each that is made from then on."""

    def __init__(self, kind: Any) -> None:
        make = kind.__new__
        self.alive = weakref.WeakSet(each for each in gc.get_referrers(kind) if type(each) is kind)
        self.any_was_made = bool(self.alive)
        self.making = threading.RLock()

        @functools.wraps(make)
        def noted(*args: object, **kwargs: object) -> object:
            with self.making:
                self.any_was_made = True
            self.alive.add(graph := make(*args, **kwargs))
            return graph

        _patches.CUDA_GRAPH.put(kind, __new__=staticmethod(noted))


_graphs_of = functools.cache(_Graphs)


def _graphs() -> _Graphs:
    return _graphs_of(sys.modules["torch"].cuda.CUDAGraph)


def any_is_alive() -> bool:
    return bool(_graphs().alive)


def any_was_made() -> bool:
    return _graphs().any_was_made


def holding_new_ones() -> contextlib.AbstractContextManager[object]:
    """Keep other threads from making a graph, and so from beginning the first capture."""
    return _graphs().making


def leave_captures_alone() -> None:
    """Keep this thread's questions to the driver from breaking another library's capture."""
    with contextlib.suppress(OSError, AttributeError):
        driver = libraries.if_loaded(libraries.CUDA_DRIVER)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def sizes_of_kept_workspaces(index: int) -> set[int]:
    """Return the sizes of the blocks that cuBLAS keeps on a device while a graph is alive."""
    if not any_is_alive():
        return set()
    torch = sys.modules["torch"]
    getters = [f"_cuda_get{library}WorkspaceSize" for library in ("Cublas", "CublasLt")]
    if all(name in vars(torch._C) for name in getters):
        return {getattr(torch._C, name)() for name in getters}
    # Older torches do not tell them, and choose them by these rules.
    settings = [os.environ.get("CUBLAS_WORKSPACE_CONFIG") or _USUAL_WORKSPACE]
    if torch.cuda.get_device_capability(index)[0] >= _HOPPER:
        settings.append(_WORKSPACE_FROM_HOPPER_ON)
    settings.append(f":{os.environ.get('CUBLASLT_WORKSPACE_SIZE', _KIB_OF_CUBLAS_LT)}:1")
    return set(map(_bytes_in, settings))


def _bytes_in(setting: str) -> int:
    """Add up a list of sizes in KiB, each with its count."""
    pairs = re.findall(r":(\d+):(\d+)", setting)
    return sum(1024 * int(size) * int(count) for size, count in pairs)
