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
_FIRST_EXCEPTION_CODE = 0x80000000
"""On Windows a crash leaves its exception code as the exit status. No other system has such."""
_EXCEPTIONS = {
    0x80000002: "EXCEPTION_DATATYPE_MISALIGNMENT",
    0x80000003: "EXCEPTION_BREAKPOINT",
    0xC0000005: "EXCEPTION_ACCESS_VIOLATION",
    0xC0000006: "EXCEPTION_IN_PAGE_ERROR",
    0xC0000017: "STATUS_NO_MEMORY",
    0xC000001D: "EXCEPTION_ILLEGAL_INSTRUCTION",
    0xC000008E: "EXCEPTION_FLT_DIVIDE_BY_ZERO",
    0xC0000094: "EXCEPTION_INT_DIVIDE_BY_ZERO",
    0xC0000095: "EXCEPTION_INT_OVERFLOW",
    0xC0000096: "EXCEPTION_PRIV_INSTRUCTION",
    0xC00000FD: "EXCEPTION_STACK_OVERFLOW",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC0000139: "STATUS_ENTRYPOINT_NOT_FOUND",
    0xC000013A: "STATUS_CONTROL_C_EXIT",
    0xC0000142: "STATUS_DLL_INIT_FAILED",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN, which abort() raises too",
    0xE06D7363: "a C++ exception that nothing caught",
}
_FATAL_SIGNAL = re.compile(r"^Fatal Python error: (Aborted|Segmentation fault|Illegal|Floating).*")
_STATUS_OF_A_RAISED_SIGNAL = 3
"""That of Windows' C runtime."""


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
        return f"crashed in {during}: the process {self._fate(self.status)}"

    def _fate(self, status: int) -> str:
        if status < 0:
            names = {each.value: each.name for each in signal.Signals}
            name = names.get(-status, f"signal {-status}")
            return f"was killed by {name} ({_HINTS.get(name) or signal.strsignal(-status)})"
        if status in _EXCEPTIONS:
            return f"was ended by exception 0x{status:08X} ({_EXCEPTIONS[status]})"
        if status >= _FIRST_EXCEPTION_CODE:
            return f"exited with code 0x{status:08X}"
        fatal = _FATAL_SIGNAL.match(self.stacks)
        if fatal and status == _STATUS_OF_A_RAISED_SIGNAL:
            return f"exited with status {status} ({fatal[0].partition(': ')[2]})"
        return f"exited with status {status}"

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
