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
from torchrig._process.link import Link
from torchrig._process.serving import fork, serve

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
    if sys.platform == "win32":
        import msvcrt

        # The channel is a socket, whose number is a handle already.
        passed = [descriptors[0], *map(msvcrt.get_osfhandle, descriptors[1:])]
        for handle in passed:
            os.set_handle_inheritable(handle, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": passed}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        passed = list(descriptors)
        options = {"pass_fds": passed, "start_new_session": True}
    program = (
        f"import sys; sys.path[:] = {list(map(str, path))!a}; from {__name__} import main; "
        f"main({passed}, {os.getpid() if supervises else None})"
    )
    flags = [] if python else subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return subprocess.Popen(  # type: ignore[call-overload,no-any-return]
        [python or sys.executable, *flags, "-c", program],
        stdin=subprocess.DEVNULL,
        stdout=descriptors[1],
        stderr=descriptors[2],
        env=env,
        cwd=cwd,
        **options,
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
        import msvcrt

        descriptors[1:] = [msvcrt.open_osfhandle(handle, 0) for handle in descriptors[1:]]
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
