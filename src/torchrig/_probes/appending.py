"""Adding to a log that several processes share, so that none writes over another."""

import sys

if sys.platform == "win32":  # Its C runtime takes `O_APPEND` for a seek, and then a write.
    import _winapi
    import ctypes

    _APPEND_DATA = 0x4
    _SHARED_WITH_ALL = 0x7
    _open = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _open.restype = ctypes.c_ssize_t

    def append(path: str, data: bytes) -> None:
        handle = _open(path, _APPEND_DATA, _SHARED_WITH_ALL, None, _winapi.OPEN_EXISTING, 0, None)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        _winapi.WriteFile(handle, data)
        _winapi.CloseHandle(handle)

else:
    from os import O_APPEND, O_WRONLY, close, write  # Bound now, since tests mock modules.
    from os import open as open_descriptor

    def append(path: str, data: bytes) -> None:
        descriptor = open_descriptor(path, O_WRONLY | O_APPEND)
        write(descriptor, data)
        close(descriptor)
