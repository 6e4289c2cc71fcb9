"""Noticing a result being kept for later, so that its inputs can pass to whoever uses it."""

import functools
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

_CACHE = type(functools.cache(id))
_SIZED = (dict, list, tuple, set)
_DEEPEST = 2
_MOST_ITEMS = 50


def _unwrapped(value: Any) -> Any:
    if (kind := type(value)) is staticmethod or kind is classmethod:
        return value.__func__
    return value.fget if kind is property else value


def variables(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """A module's own, and those of the classes that it defines."""
    for name, value in list(vars(module).items()):
        if not name.startswith("__"):
            yield name, value
            if issubclass(type(value), type) and vars(value).get("__module__") == module.__name__:
                yield from ((n, _unwrapped(v)) for n, v in list(vars(value).items()))


def caches_in(module: ModuleType) -> Iterator[Any]:
    for _, value in variables(module):
        while type(value) is FunctionType and "__wrapped__" in vars(value):
            value = vars(value)["__wrapped__"]
        if type(value) is _CACHE:
            yield value


def outline(value: Any, depth: int = _DEEPEST) -> object:
    """It changes when a container or an object gains something. No code of the value's runs."""
    kind, inside = type(value), list[Any]()
    if sized := next((each for each in _SIZED if issubclass(kind, each)), None):
        size = sized.__len__(value)
        if sized is set or not depth or size > _MOST_ITEMS:
            return id(value), size
        inside = list(dict.values(value) if sized is dict else sized.__iter__(value))
    elif kind is FunctionType and depth:
        cells = (cell for cell in value.__closure__ or () if repr(cell)[-6:] != "empty>")
        inside = [*vars(value).values(), *(cell.cell_contents for cell in cells)]
    elif depth and kind.__dictoffset__ and not issubclass(kind, type | ModuleType):
        inside = list(object.__getattribute__(value, "__dict__").values())
    return id(value), *[outline(each, depth - 1) for each in inside]


def outlines(named: Iterable[tuple[str, Any]]) -> list[tuple[str, object]]:
    is_inert = (type, ModuleType, str, int, float)
    return [
        (
            name,
            id(value)
            if type(value) in is_inert
            or (type(value) is FunctionType and not (value.__closure__ or vars(value)))
            else outline(value),
        )
        for name, value in named
    ]
