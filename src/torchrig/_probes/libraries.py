"""Finding the compiled libraries of torch and of the GPU's driver, as each system names them."""

import ctypes
import os
import sys
from pathlib import Path

_FILE_NAME = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")
CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def of_torch(torch_file: str, name: str) -> Path:
    """Return where a library such as "c10" is, given the file of torch's own module."""
    return Path(torch_file).with_name("lib") / _FILE_NAME.format(name)


def if_loaded(library: str | Path) -> ctypes.CDLL:
    """Return a library that this process has already, or raise OSError. It loads nothing."""
    if sys.platform != "win32":
        return ctypes.CDLL(str(library), mode=os.RTLD_NOLOAD)
    find = ctypes.WinDLL("kernel32").GetModuleHandleW
    find.restype = ctypes.c_void_p
    if not find(str(library)):
        raise OSError(f"{library} is not loaded")
    return ctypes.CDLL(str(library))
