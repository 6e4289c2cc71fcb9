"""Starting a trace only once the traced code has had its chance to choose a GPU.

torch's profiler starts the CUDA driver, which reads its list of devices then and never again.
"""

import dis
import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from torchrig._probes import devices
from torchrig._probes.frames import stack_from
from torchrig._probes.installed import is_installed

_OPERATORS = ("_VariableFunctionsClass.", "TensorBase.", "Tensor.", "Parameter.")
_CALLERS_OF_OPERATORS = ("torch._ops", "torch.nn.functional")
_SETTERS = ("setdefault", "setenv", "putenv")


@functools.cache
def last_choice(code: CodeType) -> int:
    """Find the last instruction that sets the variable that lists devices, or else give -1."""
    name = devices.current.variable
    steps = list(dis.get_instructions(code)) if name in code.co_consts else []
    offsets = [
        step.offset
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)
        if step.argval == name and (after.opname == "STORE_SUBSCR" or before.argval in _SETTERS)
    ]
    return max(offsets, default=-1)


def is_needed() -> bool:
    """A profile function of the user's must stay, so it rules out ours."""
    cuda = devices.current
    return bool(cuda.visible()) and not cuda.has_started() and sys.getprofile() is None


def _say(text: str) -> None:
    print(f"torchrig: {text}", file=sys.stderr)


class LateStart:
    """Calls `begin` before the first operator, unless a choice of device is still to come."""

    def __init__(self, begin: Callable[[], object]) -> None:
        self._begin = begin
        self._pid = os.getpid()
        self._has_missed = False
        sys.setprofile(self._hear)

    def _hear(self, frame: FrameType, event: str, called: object) -> None:
        if event != "c_call":
            return
        is_operator = getattr(called, "__qualname__", "").startswith(_OPERATORS)
        if not is_operator and frame.f_globals.get("__name__") not in _CALLERS_OF_OPERATORS:
            return
        stack = list(stack_from(frame))
        importing = [each.f_code for each in stack if each.f_code.co_name == "<module>"]
        if os.getpid() != self._pid:
            sys.setprofile(None)
        elif devices.current.has_started():
            self.now()
        elif len(importing) > 1 and is_installed(importing[0].co_filename):
            pass  # A library is making its constants.
        elif any(each.f_lasti < last_choice(each.f_code) for each in stack):
            self._has_missed = True
        else:
            self.now()

    def now(self) -> None:
        if sys.getprofile() == self._hear:
            sys.setprofile(None)
        if self._has_missed:
            _say(f"the trace leaves out what ran before {devices.current.variable} was set")
        self._has_missed = False
        self._begin()


def warn_of_a_later_choice() -> None:
    """Call this just before the profiler starts."""
    cuda = devices.current
    if not cuda.visible() or cuda.has_started():
        return
    chosen = cuda.chosen()

    def check() -> None:
        if cuda.chosen() != chosen:
            _say(
                f"warning: {cuda.variable} was set after tracing had started CUDA, and so did "
                "nothing. Set it before the first operator, or outside Python."
            )

    sys.modules["torch"].cuda._lazy_call(check)
