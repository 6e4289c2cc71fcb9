"""The object graph as far as tensors are concerned: its edges, and names for them.

The collector sees no edge from an array to its base, nor any inside autograd.
"""

import contextlib
import gc
import re
import sys
from collections import deque
from collections.abc import Callable, Sequence
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any

from torchrig._probes.installed import short_path
from torchrig._probes.leaks.census import gradient

_LONGEST_KEY = 40
_MODULES_OWN = re.compile(r"(\w+)\._(?:modules|parameters|buffers) -> \w+\['(.+)'\]")
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque)


def is_autograd_node(kind: type) -> bool:
    return any("next_functions" in vars(base) for base in kind.__mro__)


def _of_tensor(tensor: Any) -> list[object]:
    found = [gradient(tensor), *gc.get_referents(tensor)]
    for name in ("_base", "grad_fn"):
        with contextlib.suppress(Exception):
            found.append(getattr(sys.modules["torch"]._C.TensorBase, name).__get__(tensor))
    return found


def _of_node(node: Any) -> list[object]:
    found = gc.get_referents(node)
    with contextlib.suppress(Exception):
        found += [following for following, _ in node.next_functions]
        found.append(node.variable)  # The leaf of an AccumulateGrad.
    for name in dir(type(node)):
        # Not `_saved_`, whose unpacking runs hooks and recomputes checkpoints.
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(Exception):
                saved = getattr(node, name)
                found += [each.data for each in (saved if isinstance(saved, tuple) else [saved])]
    return found


def _of_array(array: Any) -> list[object]:
    return [array.base, *(array.flat if array.dtype.hasobject else ())]


def edges_for(kind: type) -> Callable[[Any], list[object]]:
    torch = sys.modules.get("torch")
    numpy = sys.modules.get("numpy")
    if torch is not None and issubclass(kind, torch.Tensor):
        return _of_tensor
    if numpy is not None and issubclass(kind, numpy.ndarray):
        return _of_array
    return _of_node if is_autograd_node(kind) else gc.get_referents


def local_variables(frame: FrameType) -> dict[str, object]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & 1:
        snapshot.clear()  # A function's frame keeps this copy, and so all that it names.
    return variables


def _attributes(owner: Any) -> dict[str, object]:
    found: dict[str, object] = {}
    with contextlib.suppress(Exception):
        found |= (
            vars(owner) if isinstance(owner, type) else object.__getattribute__(owner, "__dict__")
        )
    for base in type(owner).__mro__:
        for name, descriptor in vars(base).items():
            if type(descriptor).__name__ == "member_descriptor":
                with contextlib.suppress(AttributeError):
                    found[name] = descriptor.__get__(owner)
    return found


def _key(mapping: dict[Any, Any], value: object) -> str:
    for key, each in dict.items(mapping):
        if each is value:
            return repr(key)[:_LONGEST_KEY] if type(key) in (str, int) else type(key).__name__
    return "as a key"


def _step(owner: Any, rest: Sequence[Any]) -> tuple[str, int]:
    """Name the way from `owner` into `rest`, and count the objects that the name covers."""
    kind = type(owner)
    held = rest[0]
    name = owner.__name__ if issubclass(kind, type) else kind.__name__
    if kind is FunctionType:
        name = f"function {owner.__qualname__}"
        if held is owner.__closure__ and len(rest) > 2 and isinstance(rest[1], CellType):
            position = [cell is rest[1] for cell in owner.__closure__].index(True)
            return f"{name}, by its closure's {owner.__code__.co_freevars[position]}", 3
    if kind is MethodType:
        return f"method {getattr(owner, '__name__', '')}", 1
    if kind is FrameType:
        where = f"frame of {owner.f_code.co_name} ({short_path(owner.f_code.co_filename)})"
        names = [each for each, value in local_variables(owner).items() if value is held]
        return where + "".join(f", by its {each}" for each in names[:1]), 1
    attributes = _attributes(owner)
    for attribute, value in attributes.items():
        if value is held:
            return f"{name}.{attribute}", 1
    if type(held) is dict and len(rest) > 1:  # Its __dict__.
        for attribute, value in attributes.items():
            if value is rest[1] and held.get(attribute) is value:
                return f"{name}.{attribute}", 2
    if issubclass(kind, dict):
        return f"{name}[{_key(owner, held)}]", 1
    for sequence in _SEQUENCES:
        if issubclass(kind, sequence):
            items = sequence.__iter__(owner)
            return f"{name}[{next((i for i, each in enumerate(items) if each is held), '')}]", 1
    if edges_for(kind) is _of_tensor and held is gradient(owner):
        return f"{name}.grad", 1
    return name, 1


def describe(path: Sequence[object]) -> list[str]:
    """Name each step from the first object to the last."""
    steps: list[str] = []
    position = 0
    while position < len(path) - 1:
        owner = path[position]
        rest = path[position + 1 :]
        name, covered = _step(owner, rest)
        if is_autograd_node(type(owner)) and "." not in name:
            # Only the last node, since a graph may be thousands deep.
            name = "" if is_autograd_node(type(rest[0])) else f"autograd graph, saved by {name}"
        steps += [name] if name else []
        position += covered
    return [*_as_attributes(steps), type(path[-1]).__name__]


def _as_attributes(steps: list[str]) -> list[str]:
    """Spell the way through a model as its author would: Net.blocks.2, not each module's dict."""
    short: list[str] = []
    position = 0
    in_model = False
    while position < len(steps):
        found = _MODULES_OWN.fullmatch(" -> ".join(steps[position : position + 2]))
        if found is None:
            short.append(steps[position])
        elif in_model:
            short[-1] += f".{found[2]}"
        else:
            short.append(f"{found[1]}.{found[2]}")
        in_model = found is not None
        position += 2 if in_model else 1
    return short
