"""Finding the tensors in a nest of containers."""

import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any


def tensors_in(value: object) -> list[Any]:
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return [value]
    items = list(value.values()) if isinstance(value, Mapping) else value
    return [*chain.from_iterable(map(tensors_in, items))] if isinstance(items, list | tuple) else []
