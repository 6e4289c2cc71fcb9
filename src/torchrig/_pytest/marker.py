"""The `rig` marker's arguments."""

import difflib
from collections.abc import Callable
from typing import Any

import pytest

from torchrig._pytest.options import ISOLATIONS, one_of, whole_number
from torchrig._records.units import parse_duration, parse_memory_cap


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not True or False")
    return value


def _name(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{value!r} is not a name")
    return value


_ARGUMENTS: dict[str, Callable[[object], Any]] = {
    "timeout": parse_duration,
    "max_memory": parse_memory_cap,
    "isolate": one_of(*ISOLATIONS),
    "leaks": _switch,
    "crashes": _switch,
    "gpus": whole_number(0),
    "group": _name,
    "slow": _switch,
}


def arguments(item: pytest.Item) -> dict[str, Any]:
    """Merge a test's markers: for each argument, the closest that gives it wins."""
    merged: dict[str, Any] = {}
    for mark in item.iter_markers("rig"):
        if mark.args:
            raise pytest.UsageError(f"{item.nodeid}: rig() takes only keywords, such as timeout=30")
        for name, value in mark.kwargs.items():
            if name not in _ARGUMENTS:
                close = difflib.get_close_matches(name, _ARGUMENTS, n=1)
                hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(_ARGUMENTS)}"
                raise pytest.UsageError(f"{item.nodeid}: rig() has no argument {name!r}; {hint}")
            try:
                if value is not None:
                    merged.setdefault(name, _ARGUMENTS[name](value))
            except ValueError as error:
                raise pytest.UsageError(f"{item.nodeid}: rig({name}=): {error}") from None
    return merged
