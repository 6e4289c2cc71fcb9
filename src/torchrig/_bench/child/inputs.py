"""Giving each variant the inputs that the set-up made, whatever an earlier one wrote to them."""

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torchrig._probes.leaks import census
from torchrig._records.units import format_size

_MOST_OBJECTS = 200_000
_MOST_BYTES = 2 * 10**9


def _reachable(roots: Iterable[object]) -> Iterator[Any]:
    """Follow closures, arguments and attributes, and those globals that a function names."""
    pending = list(roots)
    seen: dict[int, object] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.pop()
        if id(value) in seen or issubclass(type(value), type | ModuleType):
            continue
        yield seen.setdefault(id(value), value)
        if type(value) is FunctionType:
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if not str(value.__module__).startswith("torch."):
                pending += map(value.__globals__.get, value.__code__.co_names)
        else:
            pending += gc.get_referents(value)


def _buffers(variants: Iterable[object]) -> Iterator[Any]:
    """Yield, as tensors of bytes, the memory that the variants can write to."""
    torch = sys.modules["torch"]
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    kinds = census.tensor_types()
    storages: dict[object, Any] = {}
    for value in _reachable(variants):
        if type(value) in kinds:
            storages |= {
                a: block.storage and block.storage() for a, block in census.memory_of(value)
            }
        elif type(value) is array and value.flags.writeable:
            with contextlib.suppress(TypeError, ValueError, BufferError):  # Not plain numbers.
                yield torch.from_numpy(value[..., None].view("uint8"))
    for storage in storages.values():
        if isinstance(storage, torch.UntypedStorage):
            yield torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Inputs:
    """A copy, in the CPU's memory, of all that some variants can reach."""

    def __init__(self, variants: Iterable[object]) -> None:
        self._saved: list[tuple[Any, Any]] = []
        self.why_not: str | None = None
        if "torch" not in sys.modules:
            return
        with census.unobserved():
            buffers = list(_buffers(variants))
            if sum(each.numel() for each in buffers) > _MOST_BYTES:
                self.why_not = f"its inputs are over {format_size(_MOST_BYTES)}"
            else:
                self._saved = [(each, each.to("cpu", copy=True)) for each in buffers]

    def restore(self) -> None:
        for buffer, copy in self._saved:
            if not buffer.cpu().equal(copy):  # A mapped file may be read-only.
                buffer.copy_(copy)
