"""Parameters that hash by address, and so come out of a set in another order in each process."""

import zlib
from collections.abc import Generator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import pytest

from torchrig import _patches

_TORCHS = frozenset({"dtype", "layout", "memory_format", "qscheme"})
_NAMED = (type, FunctionType, BuiltinFunctionType)
_DEEPEST = 3


def _spelled(value: Any, depth: int = 0) -> tuple[str, bool]:
    """Give it a name that holds in every process, and say whether it hashes by address."""
    kind = type(value)
    if kind in (str, int, bool):
        return repr(value), False
    if value is None or (kind.__name__ in _TORCHS and kind.__module__ == "torch"):
        return repr(value), True
    if issubclass(kind, _NAMED):
        line = value.__code__.co_firstlineno if kind is FunctionType else ""
        return f"{value.__qualname__}{line}", True
    if issubclass(kind, tuple) and depth < _DEEPEST:
        parts = [_spelled(each, depth + 1) for each in tuple.__iter__(value)]
        return ",".join(name for name, _ in parts), any(moves for _, moves in parts)
    return repr(value) if kind is float or (kind.__module__, kind.__name__) == (
        "torch",
        "device",
    ) else "", False


def digest(item: pytest.Item) -> str:
    """Sum up the parameters that its id gives only a number for."""
    callspec = getattr(item, "callspec", None)
    if callspec is None:
        return ""
    unnamed = [
        (name, spelled)
        for name, value in callspec.params.items()
        if name in item.nodeid and (spelled := _spelled(value))[1]
        if isinstance(value, tuple)
        or type(value).__name__ in _TORCHS
        or spelled[0].count("<lambda>")
    ]
    return f"{zlib.crc32(ascii(unnamed).encode()):x}" if unnamed else ""


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, None, None]:
    __tracebackhide__ = True
    parametrize = metafunc.parametrize

    def in_order(argnames: Any, argvalues: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if isinstance(argvalues, set | frozenset) and any(_spelled(v)[1] for v in argvalues):
            argvalues = sorted(argvalues, key=_spelled)
        parametrize(argnames, argvalues, *args, **kwargs)

    with _patches.PARAMETRIZE.during(metafunc, parametrize=in_order):
        return (yield)
