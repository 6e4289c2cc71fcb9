"""Showing the profiler the custom operators that newer torches dispatch without it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torchrig._probes.profiling.compilers import hide_from_dynamo


@contextlib.contextmanager
def recording() -> Iterator[None]:
    torch = sys.modules["torch"]
    kind = torch._ops.OpOverload
    if not hasattr(kind, "_enable_pyobj_dispatch"):
        yield
        return
    call, span = kind.__call__, torch._C._profiler._RecordFunctionFast

    def recorded(op: Any, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if op._pyobj_dispatcher is None:
            return call(op, *args, **kwargs)
        with span(op._schema.name):
            return call(op, *args, **kwargs)

    hide_from_dynamo(recorded, with_callees=False)
    kind.__call__ = recorded
    try:
        yield
    finally:
        kind.__call__ = call
