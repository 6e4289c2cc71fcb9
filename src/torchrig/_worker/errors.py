"""The ways that a worker ends in mid-call."""

from signal import Signals

from torchrig._records.ending import Ending


class WorkerError(Exception):
    """The worker is gone, with all its descendants. `restart()` gives a fresh one."""

    __module__ = "torchrig"
    signal: Signals | None = None
    """The signal that killed it, unless torchrig sent that."""
    exit_status: int | None = None
    """The status with which it exited by itself. On Windows, a crash leaves its exception code."""
    stacks: str = ""
    """Every thread's stack as it ended, if it could write them."""
    output: str = ""
    """The last call's standard output, then its standard error."""


class WorkerCrashed(WorkerError):
    """The process was killed by a signal, or exited, even with status 0."""

    __module__ = "torchrig"


class WorkerTimeout(WorkerError):
    """A call outlasted the timeout."""

    __module__ = "torchrig"


class WorkerOutOfMemory(WorkerError):
    """The process and its descendants passed the memory cap."""

    __module__ = "torchrig"


def error_for(ending: Ending, during: str) -> WorkerError:
    kinds = {"timeout": WorkerTimeout, "out-of-memory": WorkerOutOfMemory}
    error = kinds.get(ending.cause, WorkerCrashed)(ending.in_full(during))
    error.stacks = ending.users_stacks()
    error.output = ending.stdout + ending.stderr
    if ending.cause == "exit" and ending.status is not None:
        error.signal = {each.value: each for each in Signals}.get(-ending.status)
        error.exit_status = ending.status if ending.status >= 0 else None
    return error
