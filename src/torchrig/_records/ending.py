"""How a process ended, with the evidence that it left."""

import re
import signal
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
_PLUMBING = re.compile(
    r'\s+File "(.*[/\\](_pytest|pluggy|torchrig[/\\]_\w+)[/\\].*|<string>|<frozen importlib.*)"'
)
_HINTS = {"SIGKILL": "not sent by torchrig; the kernel sends it when memory runs out"}


@dataclass(frozen=True)
class Ending:
    """The last that is heard of any process."""

    cause: Cause
    status: int | None = None
    """As in subprocess: the exit status, or minus the signal. None if nobody saw it."""
    detail: str = ""
    stacks: str = ""
    stdout: str = ""
    stderr: str = ""

    @property
    def outcome(self) -> Literal["timeout", "out-of-memory", "crashed"]:
        return self.cause if self.cause == "timeout" or self.cause == "out-of-memory" else "crashed"

    @property
    def was_killed(self) -> bool:
        """From outside, as when memory runs out."""
        return self.cause == "lost-parent" or (self.cause, self.status) == ("exit", -9)

    def headline(self, during: str) -> str:
        """Say in a line what happened `during` something, such as "setup"."""
        match self.cause:
            case "timeout":
                return f"timed out in {during} after {self.detail}"
            case "out-of-memory":
                return f"out of memory in {during}: {self.detail}"
            case "lost-device":
                return f"lost its device context in {during}: {self.detail}"
            case "broken-channel":
                return f"crashed in {during}: the channel to the process broke, as {self.detail}"
            case "lost-parent":
                return f"crashed in {during}: the process's parent was killed"
        if self.detail or self.status is None:
            return f"crashed in {during}: {self.detail}"
        if self.status >= 0:
            return f"crashed in {during}: the process exited with status {self.status}"
        number = -self.status
        name = {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")
        hint = _HINTS.get(name) or signal.strsignal(number)
        return f"crashed in {during}: the process was killed by {name} ({hint})"

    def users_stacks(self) -> str:
        """Return every thread's stack, less the frames of pytest and torchrig."""
        lines = [
            line
            for line in self.stacks.splitlines()
            if not _PLUMBING.match(line) and not line.startswith("Extension modules:")
        ]
        # A thread that has only such frames is torchrig's own.
        pairs = zip(lines, [*lines[1:], ""], strict=False)
        lines = [line for line, after in pairs if after or not line.startswith("Thread 0x")]
        if not lines and self.cause in ("timeout", "out-of-memory"):
            return "No stack: the process did not answer the signal that asks for one."
        return "\n".join(lines).strip()

    def in_full(self, during: str) -> str:
        parts = (self.headline(during), self.users_stacks(), self.stdout, self.stderr)
        return "\n\n".join(part.rstrip() for part in parts if part.strip())
