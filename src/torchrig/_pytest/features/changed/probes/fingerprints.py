"""A number that changes when anything inside a value does. None of the value's own code runs."""

import collections
import contextlib
import contextvars
import ctypes
import enum
import functools
import gc
import io
import itertools
import logging
import marshal
import random
import sys
import threading
import types
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torchrig._pytest.features.changed.probes.calls import address_of

ATOMS = frozenset({str, bytes, int, float, complex, bool, types.NoneType})
CACHE = type(functools.cache(id))
_MOST_OBJECTS = 50_000
_MOST_BYTES_OF_A_TENSOR = 1 << 16
_MOST_BYTES_OF_A_BUFFER = 1 << 24
_MOST_WRAPPERS = 10
# What these keep is their own bookkeeping. A compiler's results are followed apart.
_INERT_PACKAGES = (
    *("_pytest.", "pytest.", "pluggy.", "torchrig.", "logging.", "typing.", "typing_extensions."),
    *(
        "pathlib.",
        "triton.",
        "torch._ops.",
        "torch._dynamo.",
        "torch._inductor.",
        "torch._library.",
    ),
)
_LOOKED_INTO = ("Stash", "OptimizedModule")
_INERT_CLASSES = (type, types.ModuleType, enum.Enum, BaseException, io.IOBase, types.FrameType)
_INERT_NAMES = frozenset(
    {"dtype", "layout", "memory_format", "qscheme", "finfo", "iinfo", "lock", "RLock", "_abc_data"}
    | {"ellipsis", "NotImplementedType", "slice", "PyCapsule", "Struct", "dict_keys"}
)
_FIXED_HOLDERS: tuple[type, ...] = (
    *(tuple, frozenset, types.MethodType, types.MappingProxyType, functools.partial),
    *(property, staticmethod, classmethod, type({}.values()), type({}.items())),
)
_HOLDERS = (list, set, collections.deque, types.SimpleNamespace, threading.local)
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


class _UnreadableError(Exception):
    """Native code holds something that cannot be seen."""


class Fingerprint(NamedTuple):
    number: int | None
    """None if the value is too large, or partly hidden."""
    parts: set[int]
    """The addresses of the objects in it that can change."""


class _Reader(NamedTuple):
    inside: Callable[[Any], list[Any]]
    """Lists atoms, and objects that the value keeps alive."""
    can_change: bool = True


def _identity(value: object) -> list[Any]:
    return [address_of(value)]


def _held(value: object) -> list[Any]:
    """Python makes an instance's dictionary only when it is first asked for, so ask."""
    for owner in type(value).__mro__:
        descriptor = vars(owner).get("__dict__")
        if type(descriptor) is types.GetSetDescriptorType:
            descriptor.__get__(value)
            break
    return gc.get_referents(value)


def _of_dictionary(value: dict[Any, Any]) -> list[Any]:
    return [*value, *value.values()]


def _of_mapping(value: dict[Any, Any]) -> list[Any]:
    return [*dict.keys(value), *_held(value)]


def _of_cache(cache: Any) -> list[Any]:
    """A hit may change the order of its entries, and nothing else."""
    return sorted(gc.get_referents(cache), key=address_of)


def _of_function(function: Any) -> list[Any]:
    """A wrapper that keeps nothing, like the one that torch puts round `step`, changes nothing."""
    kept = []
    for _ in range(_MOST_WRAPPERS):
        attributes = vars(function)
        inner = attributes.get("__wrapped__")
        held = [each for each in attributes.values() if each is not True]
        held += gc.get_referents(*function.__closure__) if function.__closure__ else ()
        held += function.__defaults__ or ()
        held += (function.__kwdefaults__ or {}).values()
        kept += [each for each in held if each is not inner]
        if type(inner) is not types.FunctionType:
            kept.append(inner)
            break
        function = inner
    return [address_of(function), *kept]


def _of_buffer(value: Any) -> list[Any]:
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        raise _UnreadableError from None
    with view:
        if view.nbytes > _MOST_BYTES_OF_A_BUFFER or "O" in view.format:
            raise _UnreadableError
        return [zlib.crc32(view if view.c_contiguous else view.tobytes())]


def _of_tensor(tensor: Any) -> list[Any]:
    """Give its count of changes and its gradient, and its contents if they are small and near."""
    torch = sys.modules["torch"]
    found = list(vars(tensor).values())
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        found += [tensor.requires_grad, tensor.grad if tensor.is_leaf else None]
        found.append(None if tensor.is_inference() else tensor._version)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and tensor.layout is torch.strided and tensor.is_contiguous():
            found.append(address := tensor.data_ptr())
            if address and tensor.is_cpu:
                size = min(tensor.nbytes, _MOST_BYTES_OF_A_TENSOR, tensor.untyped_storage().size())
                found.append(zlib.crc32(ctypes.string_at(address, size)))
    return found


def _of_generator(generator: Any) -> list[Any]:
    if generator.device.type != "cpu":
        raise _UnreadableError
    with sys.modules["torch"]._C.DisableTorchFunction():
        return _of_tensor(generator.get_state())[-1:]


_STATES: dict[type, Callable[[Any], list[Any]]] = {
    dict: _of_mapping,
    types.FunctionType: _of_function,
    CACHE: _of_cache,
    logging.Logger: lambda value: [value.level, value.disabled, value.propagate],
    random.Random: lambda value: [hash(random.Random.getstate(value)[1])],
    itertools.count: lambda value: [repr(value)],
    contextvars.ContextVar: lambda value: [value.get(None)],
    io.StringIO: lambda value: [value.closed or io.StringIO.getvalue(value)],
    io.BytesIO: lambda value: [value.closed or io.BytesIO.getvalue(value)],
}


def _has_native_part(kind: type) -> bool:
    return any(
        type(each) in _NATIVE_METHODS and each.__objclass__ is owner
        for owner in kind.__mro__[:-1]
        for each in vars(owner).values()
    )


def _is_inert(kind: type) -> bool:
    is_a_tools = f"{vars(kind).get('__module__', kind.__module__)}.".startswith(_INERT_PACKAGES)
    if is_a_tools and kind.__name__ not in _LOOKED_INTO:
        return True
    return kind is object or any(each in _INERT_CLASSES for each in kind.__mro__)


class _Readers(dict[type, _Reader]):
    """By the type of a value."""

    def __missing__(self, kind: type) -> _Reader:
        self[kind] = self._choose(kind)
        return self[kind]

    def _choose(self, kind: Any) -> _Reader:
        torch = sys.modules.get("torch")
        for owner in kind.__mro__:
            if owner in _STATES:
                return _Reader(_STATES[owner], can_change=owner is not types.FunctionType)
            if owner is getattr(torch, "Tensor", None):
                return _Reader(_of_tensor)
            if owner is getattr(torch, "Generator", None):
                return _Reader(_of_generator)
        if _is_inert(kind) or io.IOBase.__base__ in kind.__mro__:
            return _Reader(_identity, can_change=False)
        if issubclass(kind, _FIXED_HOLDERS):
            return _Reader(_held, can_change=False)
        if issubclass(kind, _HOLDERS) or not _has_native_part(kind):
            return _Reader(_held)
        methods = {name for owner in kind.__mro__[:-1] for name in vars(owner)}
        is_a_value = kind.__hash__ not in (None, object.__hash__)
        if is_a_value or methods & {"__call__", "__get__"} or kind.__name__ in _INERT_NAMES:
            return _Reader(_identity, can_change=False)
        return _Reader(_of_buffer)


_readers = _Readers({dict: _Reader(_of_dictionary), list: _Reader(list)})


def fingerprint(value: object) -> Fingerprint:
    atoms: list[object] = []
    seen: set[int] = set()
    parts: set[int] = set()
    pending = [value]
    while pending:
        each = pending.pop()
        kind = type(each)
        if kind in ATOMS:
            atoms.append(each)
        elif (address := address_of(each)) not in seen:
            seen.add(address)
            reader = _readers[kind]
            if reader.can_change:
                parts.add(address)
            try:
                inside = reader.inside(each)
            except _UnreadableError:
                return Fingerprint(None, parts)
            atoms.append(len(inside))
            pending += inside
            if len(atoms) + len(pending) > _MOST_OBJECTS:
                return Fingerprint(None, parts)
    return Fingerprint(hash(marshal.dumps(atoms, 2)), parts)
