"""Starting a fresh interpreter, and its first steps.

On Linux the interpreter is a supervisor: it forks before it imports anything of the user's, and
stays behind to report the exit and to sweep up, even if the controller is killed. Elsewhere
it does the job itself.
"""

import os
import pkgutil
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import psutil

from torchrig._probes import native_threads
from torchrig._process import signals, tree
from torchrig._process.link import Link
from torchrig._process.serving import fork, serve

if sys.platform == "win32":
    from torchrig._process.windows import handles

Child: TypeAlias = "subprocess.Popen[bytes] | psutil.Process"
AT_START = frozenset(name.partition(".")[0] for name in sys.modules)
"""The packages that an interpreter has before it does any job."""


def start(
    descriptors: Sequence[int],
    env: Mapping[str, str],
    cwd: Path | None,
    path: Sequence[str],
    *,
    supervises: bool,
    python: str | None,
) -> subprocess.Popen[bytes]:
    """Start an interpreter that takes `descriptors` as its Link."""
    flags = [] if python else subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    python = python or sys.executable
    controller = os.getpid() if supervises else None
    options: dict[str, Any] = {"stdout": descriptors[1], "stderr": descriptors[2], "cwd": cwd}

    def arguments(passed: Sequence[int]) -> list[str]:
        program = (
            f"import sys; sys.path[:] = {list(map(str, path))!a}; from {__name__} import main; "
            f"main({list(passed)}, {controller})"
        )
        return [*flags, "-c", program]

    if sys.platform == "win32":
        channel, *files = descriptors
        real_python = handles.behind_launcher(python)
        if real_python != python:  # It tells the interpreter which venv it is in.
            env = {**env, "__PYVENV_LAUNCHER__": python}
        with handles.inheritable(files) as (passed, passing):
            command = [real_python, *arguments(passed)]
            process = tree.start_group(command, env=env, **options, **passing)
        handles.give_channel(channel, process)
        return process
    command = [python, *arguments(descriptors)]
    return tree.start_group(
        command, env=env, stdin=subprocess.DEVNULL, pass_fds=descriptors, **options
    )


def copy(descriptors: Sequence[int], closing: socket.socket) -> psutil.Process:
    """Fork a supervisor from this process, which must have run nothing of the user's."""
    controller = os.getpid()
    pid = fork()
    if pid:
        return psutil.Process(pid)
    try:
        closing.close()
        main(list(map(os.dup, descriptors)), controller)
    finally:
        os._exit(1)


def main(descriptors: list[int], controller: int | None) -> None:
    if sys.platform == "win32":
        descriptors = handles.take(descriptors)
    signals.listen()
    link = Link(descriptors)
    native_threads.excuse_torchs()
    if controller is None or serve(link, controller=controller):
        run_job(link)
    link.leave()


def run_job(link: Link, job: Callable[[Link], object] | None = None) -> NoReturn:
    """Call `job`, by default the first thing that the controller sends, and then exit."""
    status = 0
    try:
        (job or link.receive())(link)
    except BaseException:
        os.write(link.stderr, traceback.format_exc().encode(errors="replace"))
        status = 1
    link.leave(status)


def be_fork_server(link: Link) -> None:
    if serve(link):
        run_job(link)


class ByName:
    """Stands for a `module:function` that only a child imports, with its first arguments."""

    def __init__(self, name: str, *args: object) -> None:
        self.__name__ = name
        self._args = args

    def __call__(self, *more: object) -> Any:
        return pkgutil.resolve_name(self.__name__)(*self._args, *more)
