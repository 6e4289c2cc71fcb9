"""Noticing a result being kept for later, so that its inputs can pass to whoever uses it."""

import functools
import gc
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType, NoneType
from typing import Any

_CACHE = type(functools.cache(id))
_SIZED = (dict, list, tuple, set, deque)
_DEEPEST = 2
_MOST_ITEMS = 50
_MOST_WRAPPERS = 10
_INERT = frozenset({type, ModuleType, str, int, float, bool, NoneType})


def _unwrapped(value: Any) -> Any:
    if (kind := type(value)) is staticmethod or kind is classmethod:
        return value.__func__
    return value.fget if kind is property else value


class Variables:
    """A module's own, and those of the classes that it defines, as they were last seen."""

    def __init__(self, module: ModuleType) -> None:
        classes = [each for each in list(vars(module).values()) if issubclass(type(each), type)]
        own = [each for each in classes if vars(each).get("__module__") == module.__name__]
        self._places: list[tuple[Mapping[str, Any], dict[str, object]]] = [
            (vars(each), {}) for each in (module, *own)
        ]
        self.changed({name for place, _ in self._places for name in list(place)}, remember=True)

    def caches(self) -> Iterator[Any]:
        for value in [_unwrapped(each) for place, _ in self._places for each in place.values()]:
            while type(value) is FunctionType and "__wrapped__" in vars(value):
                value = vars(value)["__wrapped__"]
            if type(value) is _CACHE:
                yield value

    def changed(self, names: set[str], *, remember: bool) -> set[str]:
        """Code that fills a variable names it, so only `names` are looked at."""
        found = set()
        for place, before in self._places:
            for name in names.intersection(place):
                value = None if name.startswith("__") else _unwrapped(place.get(name))
                if (now := outline(value)) != before.get(name, id(None)):
                    found.add(name)
                    before.update({name: now} if remember else {})
        return found


def outline(value: Any, depth: int = _DEEPEST) -> object:
    """It changes when a container or an object gains something. No code of the value's runs."""
    kind, inside = type(value), list[Any]()
    if kind in _INERT:
        return id(value)
    if issubclass(kind, _SIZED):
        sized = next(each for each in _SIZED if issubclass(kind, each))
        size = sized.__len__(value)
        if sized is set or not depth or size > _MOST_ITEMS:
            return id(value), size
        inside = list(dict.values(value) if sized is dict else sized.__iter__(value))
    elif kind is FunctionType:
        return _of_function(value, depth)
    elif kind is _CACHE:  # One that is a variable itself is followed more closely, by `caches`.
        return id(value), depth < _DEEPEST and value.cache_info().misses
    elif depth and not issubclass(kind, type | ModuleType):
        inside = _attributes(value)
    return id(value), *[outline(each, depth - 1) for each in inside]


def _attributes(value: Any) -> list[Any]:
    """From the collector, since `__dict__` lacks slots, and may be missing or be a proxy's code."""
    held = [each for each in gc.get_referents(value) if each is not type(value)]
    return list(held[0].values()) if len(held) == 1 and type(held[0]) is dict else held


def _of_function(function: Any, depth: int) -> object:
    """A wrapper that keeps nothing, like the one that torch puts round `step`, changes nothing."""
    kept = []
    for _ in range(_MOST_WRAPPERS):
        own = vars(function)
        inner = own.get("__wrapped__")
        held = [each for each in own.values() if each is not True]
        held += (each for cell in function.__closure__ or () for each in gc.get_referents(cell))
        held += (each for each in function.__defaults__ or () if type(each) in (dict, list, set))
        kept += [each for each in held if each is not inner]
        if type(inner) is not FunctionType:
            break
        function = inner
    return (
        (id(function), *[outline(each, depth - 1) for each in kept])
        if kept and depth
        else id(function)
    )
