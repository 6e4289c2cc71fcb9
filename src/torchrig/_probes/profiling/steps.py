"""Tracing only some steps of a training run, however long that is."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchrig import _patches
from torchrig._probes import allocator
from torchrig._probes.imports import after_import
from torchrig._probes.profiling import kinds, tracing
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._records.units import counted

_Ending = Callable[[], contextlib.AbstractContextManager[object]]
"""Goes round the writing of a trace whose last step has come while the script goes on."""


class _Window:
    """Counts the steps of the first optimizer that takes one, and has a trace open over some."""

    def __init__(self, trace: tracing.Trace, steps: range, ending: _Ending) -> None:
        self._trace = trace
        self._steps = steps
        self._ending = ending
        self._optimizer: weakref.ref[Any] | None = None
        self._is_stepping = False
        self.taken = 0
        self.is_open = False
        self.trouble: str | None = None

    def install(self) -> None:
        with contextlib.suppress(allocator.UnprovedError):
            allocator.exact_counter()  # So that what is made before the window can be listed.
        optimizer = sys.modules["torch"].optim.Optimizer
        with_span = optimizer.profile_hook_step

        def counting(step: Any) -> Any:
            inner = with_span(step)

            @functools.wraps(inner)
            def counted_step(optimizer: Any, *args: object, **kwargs: object) -> object:
                __tracebackhide__ = True
                with self._around_step(optimizer):
                    return inner(optimizer, *args, **kwargs)

            hide_from_dynamo(counted_step, with_callees=False)
            return counted_step

        _patches.OPTIMIZER.put(optimizer, profile_hook_step=staticmethod(counting))

    @contextlib.contextmanager
    def _around_step(self, optimizer: Any) -> Iterator[None]:
        is_inner = self._is_stepping
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = is_inner
        if is_inner:
            return
        if self._optimizer is None or self._optimizer() is None:
            self._optimizer = weakref.ref(optimizer)
        if self._optimizer() is optimizer:
            self._after_step(optimizer)

    def _after_step(self, optimizer: Any) -> None:
        self.taken += 1
        if self.taken == self._steps.start:
            marks = kinds.Marks()
            marks.note_optimizer(optimizer)
            marks.of_optimizers()
            self.open([block for _, blocks in marks.taken for block in blocks])
        elif self.taken == self._steps.stop and self.is_open:
            with self._ending():
                self.close()

    def open(self, earlier: list[kinds.Block]) -> None:
        self._trace._count_what_is_alive(earlier)
        try:
            self._trace.__enter__()
            self.is_open = True
        except RuntimeError as error:
            self.trouble = str(error)

    def close(self) -> None:
        self.is_open = False
        try:
            self._trace.__exit__(None)
        except Exception as error:
            self.trouble = str(error)


@contextlib.contextmanager
def only(
    steps: range,
    path: Path,
    dropped: Callable[[str], object],
    warn: Callable[[str], object],
    ending: _Ending,
) -> Iterator[tracing.Trace]:
    """Trace these steps, which count from 0. `dropped` hears why there is no trace."""
    trace = tracing.Trace(path, None)
    window = _Window(trace, steps, ending)

    def on_torch() -> None:
        window.install()
        for each in (_Window._around_step.__wrapped__, _Window._after_step):  # type: ignore[attr-defined]
            hide_from_dynamo(each, with_callees=True)
        if not steps.start:
            window.open([])

    after_import("torch", on_torch)
    try:
        yield trace
    finally:
        if window.is_open:
            window.close()
            taken = counted(window.taken, "step")
            kept = f"{window.taken - steps.start} of the {len(steps)} asked for"
            warn(f"the script took only {taken}, so the trace has {kept}")
        if window.trouble is not None:
            dropped(window.trouble)
        elif trace._outcome is None:
            dropped(f"the script took only {counted(window.taken, 'step')} of an optimizer")
