"""Which system the product under test believes itself to be on, and what a test needs of one."""

import os
import sys
from pathlib import Path

LIKE_MACOS = Path(__file__).with_name("like_macos")
"""With this folder on the import path, torchrig takes Linux for macOS."""
IS_LIKE_MACOS = str(LIKE_MACOS) in os.environ.get("PYTHONPATH", "").split(os.pathsep)
IS_WINDOWS = sys.platform == "win32"
IS_LINUX = sys.platform == "linux" and not IS_LIKE_MACOS
IS_WINE = IS_WINDOWS and "WINEPREFIX" in os.environ

_HAS = {"linux": IS_LINUX, "posix": not IS_WINDOWS, "windows": IS_WINDOWS}
_NAMES = {"linux": "Linux", "posix": "a POSIX system", "windows": "Windows"}


def why_skipped(item):
    """Say which system's marker this test has that does not hold here, if any."""
    for marker, holds in _HAS.items():
        if not holds and item.get_closest_marker(marker):
            return f"needs {_NAMES[marker]}"
    return None
