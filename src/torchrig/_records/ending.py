"""How a process ended, with the evidence that it left."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal[
    "exit",  # By itself, or by a signal that torchrig did not send.
    "timeout",
    "out-of-memory",
    "lost-device",
    "broken-channel",
    "lost-parent",
    "killed",  # No longer wanted.
]


@dataclass(frozen=True)
class Ending:
    cause: Cause
    status: int | None = None
    """As in subprocess: the exit status, or minus the signal. None if nobody saw it."""
    detail: str = ""
    stacks: str = ""
    stdout: str = ""
    stderr: str = ""
