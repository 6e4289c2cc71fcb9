"""Showing, with no repeat, that what a run kept has only filled a `functools` cache.

Growth must stop if the same run would ask for the same keys. So each key must be a plain value,
and nothing that could count the runs may have changed in the project's own modules.
"""

import contextlib
import functools
import gc
import itertools
import math
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torchrig._probes import machine, variables
from torchrig._probes.installed import file_of, is_installed, short_path
from torchrig._probes.leaks.census import Address, Block, memory_of, unobserved

_CACHE = type(functools.lru_cache(int))
_METHODS = (staticmethod, classmethod)
_SKIPPED = frozenset({"torch", "torchrig", "numpy", "sympy", "_pytest"})
_LARGEST_SIZE = 2**31  # Beyond it lie clocks and addresses.


def _leaves(value: Any) -> Iterator[Any]:
    if issubclass(type(value), tuple):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _entries(cache: Any) -> Iterator[tuple[object, object]]:
    held = gc.get_referents(cache)
    table = next(each for each in reversed(held) if type(each) is dict and each is not vars(cache))
    if cache.cache_parameters()["maxsize"] is None:
        yield from list(table.items())
    else:  # Its links hide from gc, which is shown each key and then its result.
        keys = set(map(id, table))
        yield from (pair for pair in itertools.pairwise(held) if id(pair[0]) in keys)


def _will_recur(key: object, tensors: list[Any], *, is_bounded: bool) -> bool:
    torch = sys.modules["torch"]
    sizes = {size for each in tensors for size in (*each.shape, math.prod(each.shape))}
    for part in _leaves(key):
        kind = type(part)
        if kind is int:
            is_plain = abs(part) < _LARGEST_SIZE if is_bounded else part in sizes
        elif kind is str:  # A literal or a device, and not a name that was made up.
            is_plain = part.partition(":")[0] in ("cpu", "cuda") or _is_literal(part)
        else:
            is_plain = kind in (bool, type(None), type, object, torch.dtype, torch.device)
            is_plain = is_plain and (kind is not object or part is _keyword_mark())
            is_plain = is_plain and (kind is not type or part.__module__ in ("builtins", "torch"))
        if not is_plain:
            return False
    return True


def _is_literal(text: str) -> bool:
    return len(text) > 1 and sys.intern(text[:1] + text[1:]) is text


@functools.cache
def _keyword_mark() -> object:
    """What a cache puts between the positional arguments and the keywords of a key."""
    cache: Any = functools.cache(dict)
    cache(a=1)
    return next(_leaves(next(_entries(cache))[0]))


@functools.cache
def _mentions_currsize(file: str) -> bool:
    with contextlib.suppress(OSError):
        return b"currsize" in Path(file).read_bytes()
    return False


class Caches:
    """Follows the project's variables from one suspect to the next."""

    def __init__(self) -> None:
        self._variables: dict[str, dict[str, object]] = {}
        self._found: dict[str, list[tuple[str, Any]]] = {}
        self._own: dict[str, bool] = {}
        self.look_again()

    def look_again(self) -> None:
        """Call this after an import, whose variables would otherwise count as changed."""
        self._have_variables_changed()

    def _modules(self) -> Iterator[tuple[str, Mapping[str, Any], bool]]:
        for name, module in list(sys.modules.items()):
            if name not in self._own and issubclass(type(module), ModuleType):
                file = file_of(module)
                self._own[name] = not (
                    file is None or is_installed(file) or name.startswith("torchrig")
                )
            if name in self._own:
                yield name, variables.attributes(module), self._own[name]

    def _have_variables_changed(self) -> bool:
        before = self._variables
        self._variables = {
            n: variables.snapshot(each, n) for n, each, own in self._modules() if own
        }
        self._variables["os.environ"] = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PYTEST_") and machine.defaulted.get(name) != value
        }
        return any(
            variables.changed(before.get(name, {}), now) for name, now in self._variables.items()
        )

    def _reads_a_caches_size(self) -> bool:
        files = (namespace["__file__"] for _, namespace, is_own in self._modules() if is_own)
        return any(map(_mentions_currsize, files))

    def _caches(self) -> Iterator[tuple[str, Any]]:
        """Those of the project, and of installed packages but for torch's and Python's own."""
        for name, namespace, is_own in self._modules():
            package = name.partition(".")[0]
            if name not in self._found and not (
                package in _SKIPPED or package in sys.stdlib_module_names
            ):
                values = list(namespace.values())
                for kind in [each for each in values if issubclass(type(each), type)]:
                    values += [
                        e.__func__ if type(e) in _METHODS else e for e in vars(kind).values()
                    ]
                where = short_path(namespace["__file__"]) if is_own else name
                self._found[name] = [
                    (f"{where}: {each.__qualname__}", each)
                    for each in values
                    if type(each) is _CACHE and getattr(each, "__module__", None) == name
                ]
            yield from self._found.get(name, ())

    def holders_of_all(self, blocks: Mapping[Address, Block], grown: Counter[str]) -> list[str]:
        """Name the caches that hold these new blocks, if no more grew and none will again."""
        if self._have_variables_changed() or not blocks or self._reads_a_caches_size():
            return []
        tensor = sys.modules["torch"].Tensor
        left = set(blocks)
        names = []
        with unobserved():
            for name, cache in self._caches():
                is_bounded = cache.cache_parameters()["maxsize"] is not None
                for key, result in _entries(cache):
                    tensors = [each for each in _leaves(result) if type(each) is tensor]
                    held = left.intersection(a for each in tensors for a, _ in memory_of(each))
                    if held:
                        if any(each.grad_fn for each in tensors) or not _will_recur(
                            key, tensors, is_bounded=is_bounded
                        ):
                            return []
                        left -= held
                        names.append(name)
        unexplained = grown.copy()
        for (device, _), block in blocks.items():
            unexplained[device] -= block.size
        return [] if left or +unexplained else list(dict.fromkeys(names))
