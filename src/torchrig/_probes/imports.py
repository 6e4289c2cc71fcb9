"""Acting at the moment a module is first imported, without causing the import.

A conftest may set environment variables before it imports torch, so torchrig must never be
the one to import it first.
"""

import contextlib
import importlib.util
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

HELD_IMPORT = "torchrig.held_import"
"""An audit event, with the variables, prefixes, modules and paths that an import read ahead."""
_before: dict[str, list[Callable[[], object]]] = defaultdict(list)
_after: dict[str, list[Callable[[], object]]] = defaultdict(list)


def before_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` just before `name` is imported; never, if it already has been."""
    if name not in sys.modules:
        _watch(_before, name, action)


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` once `name` has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        _watch(_after, name, action)


@contextlib.contextmanager
def announcing(names: Collection[str]) -> Iterator[None]:
    """Act as if these modules were imported within the block, though they are loaded already."""
    for name in [each for each in names if each in _before]:
        for action in _before.pop(name):
            action()
    yield
    for name in [each for each in names if each in _after]:
        for action in _after.pop(name, ()):
            action()
    if not _before and not _after and _finder in sys.meta_path:
        sys.meta_path.remove(_finder)


def _watch(actions: dict[str, list[Any]], name: str, action: Callable[[], object]) -> None:
    actions[name].append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


@contextlib.contextmanager
def around_imports(skipped: str, begin: Callable[[], Callable[[], object]]) -> Iterator[None]:
    """Call `begin` as each outermost import starts, and what it returns as that import ends.

    Python holds a module's lock just that long. A wrapped loader would show in tracebacks, and
    take the blame for warnings.
    """
    locks = sys.modules["importlib._bootstrap"]._module_locks
    under_way: list[Any] = []

    def find_spec(name: str, *_: object, **__: object) -> None:
        is_inside = any(each.alive for each in under_way)
        if name in locks and not is_inside and name.rpartition(".")[2] != skipped:
            under_way[:] = [weakref.finalize(locks[name](), begin())]

    with _hearing(find_spec):
        yield


@contextlib.contextmanager
def at_each_import(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` as each module is first looked for."""
    seen: set[str] = set()

    def find_spec(name: str, *_: object, **__: object) -> None:
        if name not in seen:
            seen.add(name)
            action()

    with _hearing(find_spec):
        yield


@contextlib.contextmanager
def _hearing(find_spec: Callable[..., None]) -> Iterator[None]:
    sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find_spec))
    try:
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]


class _Finder:
    """Gives the modules that are being waited for a `_Loader`."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in self._finding or (name not in _before and name not in _after):
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for the real loader only until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        name = module.__spec__.name
        with announcing([name]):
            self._loader.exec_module(module)


_finder = _Finder()
