"""Makes Linux look to torchrig as macOS would, with no `os.fork` either, and no `/proc`.

Only torchrig's own code is deceived. psutil, torch and pytest have their own code for each system,
and would not run here if they took it for another.
"""

import os
import signal
import sys
from types import ModuleType

_ABSENT = object()
_MISSING_FROM_OS = (
    *("fork", "register_at_fork", "pidfd_open", "memfd_create"),
    *("sched_getaffinity", "sched_setaffinity", "sched_getscheduler"),
)
_GO_BETWEENS = ("pathlib", "glob", "os", "genericpath", "posixpath", "contextlib", __name__)
_READS = ("open", "os.listdir", "os.scandir")


def _is_torchrigs(frame):
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    return bool(frame) and str(frame.f_globals.get("__name__")).startswith("torchrig")


def _deceiving(name, shown):
    def get(module):
        is_deceived = str(sys._getframe(1).f_globals.get("__name__")).startswith("torchrig")
        value = shown if is_deceived else vars(module).get(name, _ABSENT)
        if value is _ABSENT:
            raise AttributeError(name)
        return value

    return property(get, lambda module, value: vars(module).update({name: value}))


def _show(module, **shown):
    properties = {name: _deceiving(name, value) for name, value in shown.items()}
    # importlib makes every module as `type(sys)(name)`.
    making = {
        "__new__": lambda kind, *arguments: ModuleType(*arguments),
        "__reduce__": lambda module: (__import__, (module.__name__,)),
    }
    module.__class__ = type("module", (ModuleType,), properties | making)


def _is_hidden(path):
    is_path = isinstance(path, str | bytes | os.PathLike)
    return is_path and os.fsdecode(path).startswith(("/proc", "/sys/"))


def _refuse(event, arguments):
    if event in _READS and _is_hidden(arguments[0]) and _is_torchrigs(sys._getframe().f_back):
        # pathlib has seen that a folder is there before it lists it.
        raise (FileNotFoundError if event == "open" else PermissionError)(arguments[0])


def _exists(path, exists=os.path.exists):
    return not (_is_hidden(path) and _is_torchrigs(sys._getframe(1))) and exists(path)


_show(sys, platform="darwin")
_show(os, **dict.fromkeys(_MISSING_FROM_OS, _ABSENT))
_show(signal, SIGRTMAX=_ABSENT)
sys.addaudithook(_refuse)
os.path.exists = _exists
