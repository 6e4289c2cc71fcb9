"""Whose code a frame runs: the project's, or a library's that reads for another."""

import functools
import os
import sys
import sysconfig
from types import FrameType

import torchrig
from torchrig._probes.frames import module_of, stack_from
from torchrig._pytest.features.changed.probes.packages import is_dependency

_OURS = os.path.dirname(torchrig.__file__) + os.sep
_GO_BETWEENS = frozenset(
    {"os", "posixpath", "genericpath", "pathlib", "collections", "_collections_abc", "tokenize"}
    | {"inspect", "glob", "subprocess", "functools", "contextlib"}
)
_WATCHERS = (
    "torchrig._pytest.child.identity_watch",
    "torchrig._pytest.features.changed.probes.hooks",
)


@functools.cache
def is_own(file: str) -> bool:
    """Say whether it is a source file of the project. What Inductor has generated is not."""
    if not file.endswith(".py") or file.startswith(_OURS):
        return False
    return not (is_dependency(file) or f"{os.sep}torchinductor_" in file)


def own_import_folders() -> list[str]:
    """List the project's folders on the import path.

    Python's archive and the folder of its commands are on it too, and differ by machine.
    """
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    archive = os.path.join(library, f"python{sysconfig.get_config_var('py_version_nodot')}.zip")
    of_python = (archive, sysconfig.get_path("scripts"))
    folders = [os.path.abspath(str(each)) for each in sys.path]
    return [f for f in folders if f not in of_python and is_own(os.path.join(f, "a.py"))]


def runs_own_code(frame: FrameType) -> bool:
    return is_own(frame.f_code.co_filename)


def reader_of(frame: FrameType) -> FrameType:
    """Return the frame that wanted it, above the standard library's wrappers."""
    for each in stack_from(frame):
        name = module_of(each)
        if name.partition(".")[0] not in _GO_BETWEENS and name not in _WATCHERS:
            return each
    return frame


def own_caller(frame: FrameType) -> str:
    """Return the project's file that is nearest on the stack, if there is one."""
    files = (each.f_code.co_filename for each in stack_from(frame))
    return next(filter(is_own, files), "")


def is_a_librarys_import(frame: FrameType) -> bool:
    """Say whether an installed package is doing this for itself, as it is imported."""
    for each in stack_from(frame):
        if runs_own_code(each):
            return False
        if each.f_code.co_name == "<module>" and module_of(each) != "__main__":
            return True
    return False
