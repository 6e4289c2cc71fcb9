"""Noticing which of a module's or an object's variables have changed, without running its code."""

import gc
import io
import itertools
from collections import deque
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

_SCALARS = (bool, int, float, str, bytes, type(None))
_CONTAINERS: tuple[Any, ...] = (dict, list, set, deque, tuple)
_MOST_ITEMS = 50


def _outline(value: Any, module: object, depth: int) -> object:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is itertools.count:
        return repr(value)
    if kind is io.StringIO:
        return value.closed or value.tell()
    for container in _CONTAINERS:
        if issubclass(kind, container):
            items = dict.values(value) if container is dict else container.__iter__(value)
            first = list(itertools.islice(items, _MOST_ITEMS if depth else 0))
            return container.__len__(value), [_outline(each, module, depth - 1) for each in first]
    if not depth or issubclass(kind, ModuleType):
        return id(value)
    if kind is FunctionType:
        return _outline(
            [*closure(value), *(value.__defaults__ or ()), *vars(value).values()], module, 1
        )
    owner = value if issubclass(kind, type) else kind
    if vars(owner).get("__module__") not in (module, "types", "argparse"):
        return id(value)
    return snapshot(attributes(value), module, depth - 1)


def closure(function: FunctionType) -> list[object]:
    return gc.get_referents(*function.__closure__ or ())  # An empty cell has none.


def _is_class(value: object) -> bool:
    return issubclass(type(value), type)  # isinstance would wake a lazy proxy.


def attributes(value: object) -> Mapping[str, object]:
    try:
        return vars(value) if _is_class(value) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def snapshot(variables: Mapping[str, object], module: object, depth: int = 2) -> dict[str, object]:
    """Outline each: scalars, the lengths of containers, and what `module`'s own objects hold."""
    return {
        name: _outline(value, module, depth)
        for name, value in list(variables.items())
        if not str(name).startswith(("__", "@"))
    }


def changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name, now in after.items() if [before.get(name, ...)] != [now]]
