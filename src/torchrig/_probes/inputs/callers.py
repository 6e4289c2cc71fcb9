"""Whose code a frame runs: the project's, a compiler's, or a library's that reads for another."""

import inspect
import os
from enum import Enum, auto
from types import FrameType

import torchrig
from torchrig._probes.frames import module_of, stack_from
from torchrig._probes.installed import is_installed

_OURS = os.path.dirname(torchrig.__file__) + os.sep
_COMPILERS = (
    *("torch/_dynamo/eval_frame.py", "torch/jit/_script.py", "torch/jit/_trace.py"),
    "triton/runtime/jit.py",
)
_READERS = ("/pathlib.py", "/importlib/__init__.py", "/importlib/util.py", "/_pytest/outcomes.py")
_GO_BETWEENS = frozenset(
    {"os", "posixpath", "genericpath", "pathlib", "collections", "_collections_abc", "tokenize"}
    | {"inspect", "glob", "subprocess", "functools", "contextlib"}
)


class Role(Enum):
    """What a file is to the recording."""

    OWN = auto()
    READER = auto()
    COMPILER = auto()


class _Roles(dict[str, Role | None]):
    """By file name."""

    def __missing__(self, file: str) -> Role | None:
        role = None
        if file in ("<frozen os>", "<frozen importlib.util>", os.__file__, inspect.__file__) or (
            is_installed(file) and file.replace(os.sep, "/").endswith(_READERS)
        ):
            role = Role.READER
        elif file.replace(os.sep, "/").endswith(_COMPILERS):
            role = Role.COMPILER
        elif file.endswith(".py") and not (file.startswith(_OURS) or is_installed(file)):
            role = Role.OWN
        self[file] = role
        return role


roles = _Roles()


def is_own(file: str) -> bool:
    return roles[file] is Role.OWN


def reader_of(frame: FrameType) -> FrameType:
    """The frame that wanted it, above the standard library's wrappers."""
    for each in stack_from(frame):
        name = module_of(each)
        if name.partition(".")[0] not in _GO_BETWEENS and not name.endswith("identity_watch"):
            return each
    return frame
