"""For the tests inside throwaway projects."""

import ctypes
import json
import os
import threading
from pathlib import Path

__all__ = ["alive", "first_time", "hang", "meet", "note", "segfault"]


def _project():
    """On a baseline, `PROJECT` names that one's own folder."""
    parent = os.environ.get("PROJECTS_PARENT")
    return Path(parent, "project") if parent else Path(os.environ["PROJECT"])


def note(value):
    with open(_project() / "notes.jsonl", "a") as notes:
        notes.write(json.dumps(value) + "\n")


def first_time(name="once"):
    try:
        (_project() / f"{name}.flag").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _meet_at_semaphores(path, is_inside):
    kernel = ctypes.WinDLL("kernel32")
    name = str(path).replace(os.sep, "/")
    ours, theirs = (
        kernel.CreateSemaphoreW(None, 0, 1000, f"{name}-{side}")
        for side in (is_inside, not is_inside)
    )
    kernel.ReleaseSemaphore(ours, 1, None)
    kernel.WaitForSingleObject(theirs, -1)


def meet(event, side="inside", folder=None):
    """Block until the other side arrives: one side says "inside", the other anything else."""
    path = (folder or _project()) / f"{event}.fifo"
    if os.name == "nt":
        _meet_at_semaphores(path, is_inside=side == "inside")
        return
    try:  # noqa: SIM105
        os.mkfifo(path)
    except FileExistsError:
        pass
    os.close(os.open(path, os.O_WRONLY if side == "inside" else os.O_RDONLY))


def segfault():
    if os.name == "nt":  # There ctypes would catch a fault in a function that it calls.
        return ctypes.c_int.from_address(8).value
    return ctypes.string_at(0)


def hang():
    threading.Event().wait()


def alive(pid):
    if not os.path.isdir("/proc/self") or os.name == "nt":
        import psutil

        return psutil.pid_exists(pid)
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
