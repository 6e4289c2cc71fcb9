"""The functions of kernel32 that torchrig calls. Each raises OSError when it fails."""

import ctypes
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, INT, LPCWSTR, LPVOID
from typing import Any

assert sys.platform == "win32"

_library = ctypes.WinDLL("kernel32", use_last_error=True)


def _checked(result: Any, function: object, arguments: object) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _function(name: str, result: type, *arguments: type) -> Callable[..., Any]:
    function: Any = _library[name]
    function.restype = result
    function.argtypes = arguments
    function.errcheck = _checked
    return function  # type: ignore[no-any-return]


close_handle = _function("CloseHandle", BOOL, HANDLE)
create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
configure_job = _function("SetInformationJobObject", BOOL, HANDLE, INT, LPVOID, DWORD)
query_job = _function("QueryInformationJobObject", BOOL, HANDLE, INT, LPVOID, DWORD, LPVOID)
assign_to_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
terminate_job = _function("TerminateJobObject", BOOL, HANDLE, DWORD)
create_event = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
open_event = _function("OpenEventW", HANDLE, DWORD, BOOL, LPCWSTR)
set_event = _function("SetEvent", BOOL, HANDLE)
call_on_event = _function(
    "RegisterWaitForSingleObject", BOOL, LPVOID, HANDLE, LPVOID, LPVOID, DWORD, DWORD
)
