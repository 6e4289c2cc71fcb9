"""`torchrig warm`."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from torchrig._cli.helping import Group
from torchrig._records.status import FAILED, FINE
from torchrig._records.units import counted, format_duration, format_size, some_of

_SECONDS_TO_ANSWER = 60.0
"""A server answers only once it has done its imports."""


def _answers(question: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Yield each living server's socket with its answer, and remove the sockets of dead ones."""
    if sys.platform != "linux":
        return
    from torchrig._process.warm import address, starting

    try:
        folder = address.users_folder()
    except address.UnusableError as error:
        raise click.UsageError(str(error)) from None
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if not starting.remove_if_dead(path):
            yield path, starting.ask(path, {"ask": question}, _SECONDS_TO_ANSWER)


def _describe(status: dict[str, Any]) -> Iterator[str]:
    now = "running" if status["running"] else f"idle for {format_duration(status['idle_s'])}"
    yield status["project"]
    yield f"  pid {status['server']}, {format_size(status['bytes'])}, {status['python']}"
    yield f"  {counted(status['runs'], 'run')}, {now}"
    yield f"  holds {some_of(status['packages'], 12) or 'nothing yet'}"
    for name, why in status["not_held"].items():
        yield f"  does not hold {name}: {why}"


def _say(lines: list[str]) -> None:
    from torchrig._records.files import printable
    from torchrig._report.text import harmless

    print(harmless(printable("\n".join(lines or ["No warm server is running."]))))


@click.group(cls=Group)
def warm() -> None:
    """Show or stop the servers that `torchrig test --warm` has started.

    \b
    Example:
      torchrig warm status
    """


@warm.command()
def status() -> int:
    """Show each of your servers, with its project and its memory."""
    lines: list[str] = []
    for path, answer in _answers("status"):
        lines += _describe(answer) if answer else [f"{path} gives no answer"]
    _say(lines)
    return FINE


@warm.command()
def stop() -> int:
    """Stop each of your servers. A run that is under way goes on to its end."""
    lines = []
    have_all_stopped = True
    for path, answer in _answers("stop"):
        if answer is None:
            have_all_stopped = False
            lines.append(f"{path} gives no answer")
            continue
        if not answer["running"]:
            from torchrig._process.warm import starting

            starting.await_exit(answer["server"])
        lines.append(f"Stopped the server for {answer['project']}.")
    _say(lines)
    return FINE if have_all_stopped else FAILED
