"""Having a process write its native frames when it crashes or times out."""

import ctypes
import functools

from torchrig._probes.native import building


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Without it, a report has the Python frames alone."""
    try:
        return ctypes.CDLL(str(building.library("stacks")))
    except (building.UnavailableError, OSError):
        return None


def arm(descriptor: int, dump_signal: int, unwind_signal: int) -> None:
    """Call this while faulthandler handles none of the signals, so that it will come first."""
    library = _library()
    if library is not None:
        library.torchrig_arm(descriptor, dump_signal, unwind_signal, unwind_signal - 1)


def widen_signal_stack() -> None:
    """Call this once faulthandler has set its own."""
    library = _library()
    if library is not None:
        library.torchrig_widen_signal_stack()
