"""The `rig` marker's arguments."""

import difflib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from torchrig._pytest import registry
from torchrig._pytest.core_options import ISOLATIONS
from torchrig._pytest.option_parsers import number_of_ranks, one_of, strict_switch, whole_number
from torchrig._records.units import parse_duration, parse_memory_cap
from torchrig._schedule.events import Ranks
from torchrig._schedule.findings import Check

_BACKENDS = ("gloo", "nccl", "xccl", "ucc", "mpi")


def _name(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{value!r} is not a name")
    return value


def _backend(value: object) -> str:
    """It may name one for each kind of device, as in "cpu:gloo,cuda:nccl"."""
    loaded = getattr(sys.modules.get("torch.distributed"), "Backend", None)
    known = {*_BACKENDS, *getattr(loaded, "backend_list", ())} - {"undefined", "fake"}
    names = {part.rpartition(":")[2] for part in str(value).lower().split(",")}
    if not isinstance(value, str) or not (value == "auto" or names <= known):
        raise ValueError(f"{value!r} is not None or one of auto, {', '.join(sorted(known))}")
    return value.lower()


_OF_FEATURES = {
    name: parse
    for feature in registry.features().values()
    for name, parse in feature.marker_arguments.items()
}
_ARGUMENTS: dict[str, Callable[[object], Any]] = {
    "timeout": parse_duration,
    "max_memory": parse_memory_cap,
    "isolate": one_of(*ISOLATIONS),
    "crashes": strict_switch,
    "gpus": whole_number(0),
    "gpu_memory": parse_memory_cap,
    "ranks": number_of_ranks,
    "backend": _backend,
    "group": _name,
    "slow": strict_switch,
    **_OF_FEATURES,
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
                elif name == "backend":
                    merged.setdefault(name, None)
            except ValueError as error:
                raise pytest.UsageError(f"{item.nodeid}: rig({name}=): {error}") from None
    return merged


def ranks(item: pytest.Item, marked: dict[str, Any], of_run: int) -> Ranks | None:
    """`of_run` is the number that `--ranks` gives, or 0."""
    size = marked.get("ranks", of_run)
    if of_run and size != of_run:
        raise pytest.UsageError(
            f"{item.nodeid}: rig(ranks={size}) cannot run under --ranks {of_run}"
        )
    if "backend" in marked and not size:
        raise pytest.UsageError(f"{item.nodeid}: rig(backend=) needs ranks= too")
    if "ranks" in marked or marked.get("backend"):
        return Ranks(size, marked.get("backend", "auto"), is_marked=True)
    return Ranks(size) if size else None


def too_late(
    item: pytest.Item, collected: int, before: dict[str, Any], checks: Iterable[Check]
) -> str | None:
    """Name the arguments of markers that were added after the controller had heard of the test.

    It had `collected` markers then, and `before` has its arguments as it began to run.
    """
    if len(list(item.iter_markers("rig"))) <= collected:
        return None
    now = arguments(item)
    late = set(now)
    if now != before:
        late = {name for name in now if name not in before or now[name] != before[name]}
    late.discard("slow")  # It is only a hint.
    late -= {check.marker_argument for check in checks}  # Those were made anyway.
    late -= {name for name in _OF_FEATURES if not now.get(name)}
    if not late:
        return None
    names = ", ".join(f"{name}=" for name in sorted(late))
    remedy = "too late to work. Add it in pytest_collection_modifyitems."
    return f"{item.nodeid}: rig({names}) was added after collection, {remedy}"
