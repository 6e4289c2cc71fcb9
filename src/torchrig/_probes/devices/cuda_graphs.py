"""Knowing whether a CUDA graph is alive, since it has cuBLAS's workspaces built into it."""

import functools
import gc
import weakref
from typing import Any

from torchrig import _patches


@functools.cache
def _graphs(kind: Any) -> "weakref.WeakSet[Any]":
    """Find the graphs that exist, once, and hear of each that is made from then on."""
    make = kind.__new__
    known = weakref.WeakSet(each for each in gc.get_referrers(kind) if type(each) is kind)

    @functools.wraps(make)
    def noted(*args: object, **kwargs: object) -> object:
        known.add(graph := make(*args, **kwargs))
        return graph

    _patches.CUDA_GRAPH.put(kind, __new__=staticmethod(noted))
    return known


def any_is_alive(torch: Any) -> bool:
    return bool(_graphs(torch.cuda.CUDAGraph))


def sizes_of_kept_workspaces(torch: Any) -> set[int]:
    """Older torches do not tell them."""
    getters = (f"_cuda_get{library}WorkspaceSize" for library in ("Cublas", "CublasLt"))
    known = filter(None, map(vars(torch._C).get, getters))
    return {getter() for getter in known} if any_is_alive(torch) else set()
