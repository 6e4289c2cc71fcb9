"""Spelling a path from a folder, alike on every system."""

import os


def relative(path: str | os.PathLike[str], start: str | os.PathLike[str] = os.curdir) -> str:
    """Return it with forward slashes. One on another of Windows' drives stays whole."""
    try:
        spelled = os.path.relpath(path, start)
    except ValueError:
        spelled = os.fspath(path)
    return spelled.replace(os.sep, "/")
