"""Telling how a process ended."""

import re
import signal

from torchrig._records.ending import Ending
from torchrig._records.run import Outcome

_PLUMBING = re.compile(
    r'\s+File "(.*[/\\](_pytest|pluggy|torchrig[/\\]_\w+)[/\\].*|<string>|<frozen importlib.*)"'
)
_HINTS = {"SIGKILL": "not sent by torchrig; the kernel sends it when memory runs out"}


def outcome(ending: Ending) -> Outcome:
    if ending.cause == "timeout" or ending.cause == "out-of-memory":
        return ending.cause
    return "crashed"


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
    return f"was killed by {name} ({_HINTS.get(name) or signal.strsignal(-status)})"


def headline(ending: Ending, during: str) -> str:
    """Say in a line what happened `during` something, such as "setup"."""
    match ending.cause:
        case "timeout":
            return f"timed out in {during} after {ending.detail}"
        case "out-of-memory":
            return f"out of memory in {during}: {ending.detail}"
        case "lost-device":
            return f"lost its device context in {during}: {ending.detail}"
        case "broken-channel":
            return f"crashed in {during}: the channel to the process broke, as {ending.detail}"
        case "lost-parent":
            return f"crashed in {during}: the process's parent was killed"
    if ending.detail or ending.status is None:
        return f"crashed in {during}: {ending.detail}"
    return f"crashed in {during}: the process {describe_status(ending.status)}"


def of_trial_fork(verdict: str | Ending | None) -> str | None:
    return headline(verdict, "a trial fork") if isinstance(verdict, Ending) else verdict


def stacks(ending: Ending) -> str:
    """Return every thread's stack, less the frames of pytest and torchrig."""
    lines = [
        line
        for line in ending.stacks.splitlines()
        if not _PLUMBING.match(line) and not line.startswith("Extension modules:")
    ]
    if not lines and ending.cause in ("timeout", "out-of-memory"):
        return "No stack: the process did not answer the signal that asks for one."
    return "\n".join(lines).strip()


def in_full(ending: Ending, during: str) -> str:
    parts = (headline(ending, during), stacks(ending), ending.stdout, ending.stderr)
    return "\n\n".join(part.rstrip() for part in parts if part.strip())
