"""Which functions of torch and Triton may hand out code that they compiled for an earlier test."""

import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType

from torchrig._probes.imports import after_import
from torchrig._pytest.features.changed.probes.calls import functions_in

# dynamo's module also has the wrappers that turn it off, which every optimizer uses.
_ENTRANCES = {
    "torch._dynamo.eval_frame": ("compile_wrapper",),
    "torch.jit._script": ("script",),
    "torch.jit._trace": ("trace", "trace_module"),
    "triton.runtime.jit": ("run",),
}


def _find(module: str, hear: Callable[[CodeType], object]) -> None:
    values = list(vars(sys.modules[module]).values())
    values += [each for owner in values if type(owner) is type for each in vars(owner).values()]
    for function in values:
        if type(function) is FunctionType and function.__module__ == module:
            function = vars(function).get("__wrapped__", function)
            for code in (function.__code__, *functions_in(function.__code__)):
                if code.co_name in _ENTRANCES[module]:
                    hear(code)


def for_each_entrance(hear: Callable[[CodeType], object]) -> None:
    """Pass on the code of each, once its module has been imported."""
    for module in _ENTRANCES:
        after_import(module, partial(_find, module, hear))
