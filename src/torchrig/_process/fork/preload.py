"""A fork server's own part: importing what its forks would each import for themselves."""

import contextlib
import gc
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torchrig._probes import forking
from torchrig._probes.installed import file_of
from torchrig._probes.state import TorchState
from torchrig._process.interpreter import be_fork_server
from torchrig._process.link import Link

# Importing these has no effect that a test could rely on seeing. The user's code may have.
_INERT = frozenset({"torch", "numpy", "sympy", "mpmath", "_pytest", "pygments"})
_SETS_GLOBAL_STATE = ("torch.testing._internal", "torch._inductor.runtime.compile_tasks.")
_YOUNG_OBJECTS_WHILE_IMPORTING = 1_000_000


def is_inert(name: str) -> bool:
    return name.partition(".")[0] in _INERT and not name.startswith(_SETS_GLOBAL_STATE)


def preloadable(names: Iterable[str]) -> list[str]:
    return list(filter(is_inert, names))


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Imports make few cycles but many objects, which gc would scan repeatedly."""
    usual = gc.get_threshold()
    rare = (_YOUNG_OBJECTS_WHILE_IMPORTING, *usual[1:])
    gc.set_threshold(*rare)
    try:
        yield
    finally:
        if gc.get_threshold() == rare:
            gc.set_threshold(*usual)


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Import under `variables`, and undo whatever the imports do to them."""
    original = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


@contextlib.contextmanager
def importing_ahead(*, keeps_filters: bool = True) -> Iterator[None]:
    """Hide the imports' warnings, which belong to no test, though perhaps not their filters."""
    with rare_collections(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        filters = list(warnings.filters)
        yield
        added = [entry for entry in warnings.filters if keeps_filters and entry not in filters]
    warnings.filters[:0] = added  # type: ignore[index]


class TorchImport(NamedTuple):
    """How a process imported torch, so that a fork server can do it just so."""

    env: dict[str, str]
    path: list[str] | None
    file: str | None

    @classmethod
    def now(cls) -> "TorchImport":
        """Call this just before torch's own code runs."""
        return cls(dict(os.environ), list(map(str, sys.path)), file_of(sys.modules["torch"]))


def be_warm(holding: Iterable[str], importing: TorchImport | None, link: Link) -> None:
    """Import some modules of torchrig's, and then torch, and serve forks."""
    for name in holding:
        importlib.import_module(name)
    if importing is not None:
        path = list(sys.path)
        sys.path[:] = importing.path or sys.path
        if getattr(importlib.util.find_spec("torch"), "origin", None) != importing.file:
            raise ImportError(f"this would be another copy of torch than {importing.file}")
        with environment(importing.env), rare_collections():
            importlib.import_module("torch")
        sys.path[:] = path
    be_fork_server(link)


def try_as_fork(link: Link) -> None:
    link.send(forking.try_as_fork())


def preload(names: list[str], variables: Mapping[str, str] | None) -> str | None:
    """Import modules, and say so if that has made this process unfit to fork."""
    state = TorchState()
    before = state.read()
    # torch and NumPy read the environment as they load, and a test may set it first.
    waiting = {"torch", "numpy"} - sys.modules.keys()
    with environment(variables or dict(os.environ)), importing_ahead():
        for name in names:
            if name.partition(".")[0] not in waiting:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
    if state.read() != before:
        return "an import changed torch's global state"
    return forking.hazard()
