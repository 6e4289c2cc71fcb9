"""Hearing of the calls that read something: by audit events, and else by wrappers."""

import contextlib
import genericpath
import importlib.util
import linecache
import os
import pathlib
import sys
from collections.abc import Callable, Iterable
from functools import update_wrapper, wraps
from types import FunctionType
from typing import Any

from torchrig import _patches
from torchrig._probes.imports import after_import
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._pytest.features.changed.probes.reads import Listener, Reads

_is_being_compiled: Callable[[], bool] = bool
"""Once torch is there, it is true in code that dynamo follows, where a watch must do nothing."""


class _Looking:
    """Stands in for a function of `os`. Like it, it can be pickled, and binds to no instance."""

    def __init__(self, name: str, reads: Reads) -> None:
        self._name = name
        self._function = getattr(os, name)
        self._reads = reads
        update_wrapper(self, self._function)
        self.__module__ = "os"
        for ability in ("fd", "dir_fd", "follow_symlinks", "effective_ids"):
            if self._function in (able := getattr(os, f"supports_{ability}")):
                able.add(self)

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._reads.handlers and not kwargs.get("dir_fd"):
            self._reads.on_stat(sys._getframe(1), path)
        return self._function(path, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def _audit(reads: Reads) -> None:
    handlers = reads.handlers

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event in handlers and (event != "object.__getattr__" or type(args[0]) is FunctionType):
            with contextlib.suppress(Exception):
                handlers[event](sys._getframe(1), *args)

    hide_from_dynamo(hear, with_callees=True)
    sys.addaudithook(hear)


def _heard(function: Callable[..., Any], hear: Callable[..., None], reads: Reads) -> Any:
    """Wrap a function, so that `hear` first gets its caller's frame and its arguments."""

    def tell(*args: Any, **kwargs: Any) -> None:
        if reads.handlers:
            with contextlib.suppress(Exception):  # The call itself will say what is wrong.
                hear(sys._getframe(2), *args, **kwargs)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not _is_being_compiled():
            tell(*args, **kwargs)
        return function(*args, **kwargs)

    hide_from_dynamo(wrapper, with_callees=True)
    return wrapper


def _in_python(names: Iterable[str]) -> dict[str, Any]:
    """Return the versions of some functions of `os.path` that are written in Python."""
    return {name: getattr(genericpath, name) for name in names if hasattr(genericpath, name)}


def _wrap(reads: Reads) -> None:
    def wrapped(owner: object, **hearers: Callable[..., None]) -> dict[str, Any]:
        return {name: _heard(getattr(owner, name), hear, reads) for name, hear in hearers.items()}

    def wrap_spawning() -> None:
        tools = sys.modules["multiprocessing.util"]
        _patches.SPAWN.put(tools, **wrapped(tools, spawnv_passfds=reads.on_spawn))

    hide_from_dynamo(_Looking.__call__, with_callees=True)
    _patches.STAT.put(os, **{name: _Looking(name, reads) for name in _patches.STAT.names})
    if sys.platform == "win32":
        _patches.PATH_TESTS.put(os.path, **_in_python(_patches.PATH_TESTS.names))
    if sys.version_info < (3, 11):
        _patches.OLD_PATHLIB.put(pathlib.Path, **wrapped(pathlib.Path, stat=reads.on_path_stat))
    readers = wrapped(os._Environ, __getitem__=reads.on_variable, __iter__=reads.on_variables)
    _patches.VARIABLES.put(os._Environ, **readers)
    bootstrap = sys.modules["importlib._bootstrap"]
    _patches.IMPORT_BY_NAME.put(bootstrap, **wrapped(bootstrap, _sanity_check=reads.on_import))
    _patches.FIND_SPEC.put(importlib.util, **wrapped(importlib.util, find_spec=reads.on_search))
    _patches.SOURCE_LINES.put(linecache, **wrapped(linecache, getlines=reads.on_source))
    after_import("multiprocessing.util", wrap_spawning)


def _learn_of_dynamo() -> None:
    global _is_being_compiled
    _is_being_compiled = sys.modules["torch"].compiler.is_dynamo_compiling


def listen(listener: Listener) -> Reads:
    """There is no way back, since Python cannot remove an audit hook. See `Reads.paused`."""
    reads = Reads(listener)
    after_import("torch", _learn_of_dynamo)
    _wrap(reads)
    _audit(reads)
    return reads
