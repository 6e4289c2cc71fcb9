"""Noting when each module runs, under its dotted path."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from threading import get_native_id
from types import FrameType, MethodType
from typing import Any, NamedTuple

from torchrig import _patches
from torchrig._probes.profiling import kinds, lines
from torchrig._probes.profiling.clock import time_ns
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._records.files import printable

_COMPILED_CHILD = "_orig_mod"
_SCRIPTED = ("RecursiveScriptModule", "TracedModule")
_TORCHS_CALLERS = ("_call_impl", "inner")
_HOOK = "_compiled_call_impl"


class Span(NamedTuple):
    name: str
    root: str | None
    """The model that `name` is a path in, where the path does not say."""
    thread: int
    start: int
    end: int


class Recorder:
    """Notes spans, by path in the model: the one given, or else the first that has children."""

    def __init__(self, model: Any) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], str, str | None]] = {}
        self._kinds: Counter[str] = Counter()
        self._has_model = False
        self.spans: list[Span] = []
        self.kinds = kinds.Marks()
        self.lines: list[lines.Mark] | None = None
        self._depth = 0
        if model is not None:
            self._learn(model, is_model=True)

    def _learn(self, top: Any, *, is_model: bool) -> None:
        inner = dict(top._modules.items()).get(_COMPILED_CHILD, top)  # A script's is no dict.
        if inner is not top and self._knows(inner):
            self._known[id(top)] = weakref.ref(top), *self._known[id(inner)][1:]
            return
        kind = type(inner).__name__
        kind = inner.original_name if kind.endswith(_SCRIPTED) else kind
        if top._modules or is_model:
            self._kinds[kind] += 1
            kind += f"#{self._kinds[kind]}" if self._kinds[kind] > 1 else ""
        self._has_model |= is_model
        for path, module in sys.modules["torch"].nn.Module.named_modules(top):
            parts = [part for part in path.split(".") if part not in ("", _COMPILED_CHILD)]
            name = ".".join(parts if is_model and parts else [kind, *parts])
            if not self._knows(module):
                self._known[id(module)] = weakref.ref(module), name, kind if is_model else None
                self.kinds.of_modules([(module, printable(name))])

    def _knows(self, module: Any) -> bool:
        return id(module) in self._known and self._known[id(module)][0]() is module

    def begin(self, module: Any, given: object) -> None:
        is_a_compilers = self._has_model and type(module).__name__ == "GraphModule"
        if not self._knows(module) and not is_a_compilers:
            self._learn(module, is_model=not self._has_model and bool(module._modules))
        if not self._depth:
            self.kinds.of_inputs(given)
        self._depth += 1

    def begin_forward(self, frame: FrameType) -> Callable[[], None] | None:
        """A `forward` that is called straight, and not by torch. Return what ends its span."""
        code = frame.f_code
        caller = frame.f_back
        is_torchs = (
            caller
            and caller.f_code.co_name in _TORCHS_CALLERS
            and caller.f_globals.get("__name__") == "torch.nn.modules.module"
        )
        if (
            is_torchs
            or not code.co_argcount
            or code.co_filename.startswith("<eval")
            or _is_compiling()
        ):
            return None
        module, *given = map(frame.f_locals.get, code.co_varnames[: code.co_argcount])
        if not isinstance(module, sys.modules["torch"].nn.Module) or "_modules" not in vars(module):
            return None
        self.begin(module, given)
        start = time_ns()
        return lambda: self.add(module, start, time_ns())

    def saw_optimizer(self, optimizer: Any, *, is_stepping: bool) -> None:
        self.kinds.note_optimizer(optimizer)
        if is_stepping:
            self.kinds.of_optimizers()

    def add(self, module: Any, start: int, end: int) -> None:
        self._depth -= 1
        if self._knows(module):
            _, name, root = self._known[id(module)]
            self.spans.append(Span(name, root, get_native_id(), start, end))

    def start(self) -> None:
        _install_once()
        _recorders.append(self)
        hook = property(_get_hook, _set_hook)
        _patches.MODULE.put(sys.modules["torch"].nn.Module, _compiled_call_impl=hook)
        self._hears_lines = lines.start(self)

    def stop(self) -> None:
        self.lines = lines.stop(self) if self._hears_lines else None
        alive = ((known(), name) for known, name, _ in self._known.values())
        self.kinds.of_modules((each, printable(name)) for each, name in alive if each is not None)
        self.kinds.of_optimizers()
        _recorders.remove(self)
        if not _recorders:
            _patches.MODULE.put(sys.modules["torch"].nn.Module, _compiled_call_impl=None)


_recorders: list[Recorder] = []
_is_compiling: Any = None


def _get_hook(module: Any) -> object:
    """A property, so as to come before the one that `module.compile()` sets."""
    return module.__dict__.get(_HOOK) if _is_compiling() else MethodType(_call, module)


def _set_hook(module: Any, compiled: object) -> None:
    vars(module)[_HOOK] = compiled


def _call(module: Any, /, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    recorders = _recorders.copy()
    for each in recorders:
        each.begin(module, (args, kwargs))
    start = time_ns()
    try:
        return (vars(module).get(_HOOK) or module._call_impl)(*args, **kwargs)
    finally:
        end = time_ns()
        for each in recorders:
            each.add(module, start, end)


@functools.cache
def _install_once() -> None:
    global _is_compiling
    _is_compiling = sys.modules["torch"].compiler.is_compiling
    hide_from_dynamo(_call, with_callees=False)
    hide_from_dynamo(_get_hook, with_callees=True)
    hide_from_dynamo(Recorder.begin, with_callees=True)
    hide_from_dynamo(Recorder.add, with_callees=True)
