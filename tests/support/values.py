"""Installed into each generated project: its tests tell it what they have computed."""

import ctypes
import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

__all__ = ["THREADS", "check", "in_a_native_thread", "read_natively"]
THREADS = ThreadPoolExecutor(1)
_ONE_IN = 16
_LIBC = ctypes.CDLL(None)


def check(*values):
    """Note the values, and fail for about one in sixteen."""
    test = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
    with open(os.environ["PYTEST_VALUES"], "a") as file:
        file.write(json.dumps([test, repr(values)]) + "\n")
    assert zlib.crc32(f"{test}{values}".encode()) % _ONE_IN


def read_natively(path):
    buffer = ctypes.create_string_buffer(64)
    descriptor = _LIBC.open(path.encode(), os.O_RDONLY)
    _LIBC.read(descriptor, buffer, len(buffer))
    _LIBC.close(descriptor)
    return buffer.value


def in_a_native_thread(function):
    results, thread = [], ctypes.c_ulong()
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: results.append(function()))
    _LIBC.pthread_create(ctypes.byref(thread), None, start, None)
    _LIBC.pthread_join(thread, None)
    return results[0]
