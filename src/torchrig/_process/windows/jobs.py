"""Job objects: each holds a process and all that it starts, however they detach themselves.

Only this process has a job's handle. When it dies, by any means, Windows ends every member.
"""

import ctypes
import subprocess
import sys
from ctypes.wintypes import DWORD
from time import monotonic, sleep
from typing import Any

import psutil

from torchrig._process.windows import kernel

assert sys.platform == "win32"

_START_SUSPENDED = 0x4
_ACCOUNTING = 1
_EXTENDED_LIMITS = 9
_NO_DIALOG_AT_A_CRASH = 0x400
_KILL_ON_CLOSE = 0x2000
_KILLED = 1
_TIME_TO_EMPTY = 5.0
_jobs: dict[int, int] = {}
"""The handles, by the pid of each job's first process."""


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, as on 64-bit Windows."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", DWORD), ("rest", ctypes.c_uint64 * 15))


class _Accounting(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("page_faults", DWORD),
        ("started", DWORD),
        ("active", DWORD),
        ("terminated", DWORD),
    )


def _new_job() -> int:
    job: int = kernel.create_job(None, None)
    limits = _Limits(flags=_KILL_ON_CLOSE | _NO_DIALOG_AT_A_CRASH)
    kernel.configure_job(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
    return job


def start(command: str | list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process in a new job. It runs no instruction, and so starts nothing, outside it."""
    flags = _START_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
    process = subprocess.Popen(command, creationflags=flags, **options)
    try:
        job = _jobs[process.pid] = _new_job()
        kernel.assign_to_job(job, int(process._handle))  # type: ignore[attr-defined]
        psutil.Process(process.pid).resume()
    except BaseException:
        process.kill()
        end(process.pid)
        raise
    return process


def _has_members(job: int) -> bool:
    counts = _Accounting()
    kernel.query_job(job, _ACCOUNTING, ctypes.byref(counts), ctypes.sizeof(counts), None)
    return bool(counts.active)


def end(pid: int) -> None:
    """End the job that began with this process, and wait for its members to release their files."""
    job = _jobs.pop(pid, None)
    if job is None:
        return
    try:
        kernel.terminate_job(job, _KILLED)
        latest = monotonic() + _TIME_TO_EMPTY
        while _has_members(job) and monotonic() < latest:
            sleep(0.002)
    finally:
        kernel.close_handle(job)
