"""Hearing of each of the project's functions that runs or is read, and of what else is read."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

import torchrig
from torchrig import _patches
from torchrig._probes.installed import is_installed
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._records.inputs import ALL_VARIABLES, Input, Kind

_OURS = os.path.dirname(torchrig.__file__) + os.sep
_COMPILERS = (
    *("torch/_dynamo/eval_frame.py", "torch/jit/_script.py", "torch/jit/_trace.py"),
    "triton/runtime/jit.py",
)
_NOT_THE_TESTS = ("_pytest", "pluggy", "torchrig.", "coverage", "linecache", "importlib.metadata")
_GO_BETWEENS = frozenset(
    {"os", "posixpath", "genericpath", "pathlib", "collections", "_collections_abc", "tokenize"}
    | {"inspect", "glob", "subprocess", "functools", "contextlib"}
)
_KNOWN_PROGRAMS = ("torch._inductor", "torch._dynamo", "triton", "platform", "ctypes.util", "uuid")
_LAUNCHES = frozenset({"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"})
_READS_SOURCE = frozenset({"getsource", "getsourcelines", "findsource"})
_TOOL_IDS = (3, 4)


class _Role(Enum):
    """What a file is to the recording."""

    OWN = auto()
    OS = auto()
    COMPILER = auto()


class _Roles(dict[str, _Role | None]):
    """By file name."""

    def __missing__(self, file: str) -> _Role | None:
        role = None
        if file in ("<frozen os>", os.__file__) or file.endswith("pathlib.py"):
            role = _Role.OS
        elif file.replace(os.sep, "/").endswith(_COMPILERS):
            role = _Role.COMPILER
        elif file.endswith(".py") and not (file.startswith(_OURS) or is_installed(file)):
            role = _Role.OWN
        self[file] = role
        return role


_roles = _Roles()


def is_own(file: str) -> bool:
    return _roles[file] is _Role.OWN


class Listener(Protocol):
    """Whoever keeps the inputs."""

    def ran(self, code: CodeType) -> None: ...
    def read(self, what: Input, *, by_project: bool) -> None: ...
    def wrote(self, path: str) -> None: ...
    def begin_import(self, file: str) -> None: ...
    def end_import(self, file: str) -> None: ...
    def used_a_compiler(self) -> None: ...
    def started_python(self) -> None: ...


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _reader(frame: FrameType) -> FrameType:
    """The frame that wanted it, above the standard library's wrappers."""
    for each in _stack(frame):
        name = _module(each)
        if name.partition(".")[0] not in _GO_BETWEENS and not name.endswith("identity_watch"):
            return each
    return frame


class Hooks:
    """Where Python has no `sys.monitoring`, it takes the trace function or else the profile one."""

    def __init__(self, listener: Listener, *, leaves_trace: bool = False) -> None:
        self._listener = listener
        self._slot = "profile" if leaves_trace or sys.gettrace() else "trace"
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "object.__getattr__": self._on_attribute,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "os.mkdir": lambda _, path, *__: self._wrote(path),
            "os.rename": lambda _, __, path, *___: self._wrote(path),
            "ctypes.dlopen": lambda frame, path: self._on_path(frame, path, Kind.FILE),
            "sqlite3.connect": lambda frame, path: self._on_path(frame, path, Kind.FILE),
            "socket.connect": self._on_connect,
            **dict.fromkeys(_LAUNCHES, self._on_launch),
        }
        if not self._monitor():
            self._monitoring = None
            self._handlers["sys.settrace"] = partial(self._on_displaced, "trace", "profile")
            self._handlers["sys.setprofile"] = partial(self._on_displaced, "profile", "trace")
            self._hear = self._make_tracer()
            getattr(threading, f"set{self._slot}")(self._hear)
        self.resume()
        self._audit()
        self._watch_stat()

    def resume(self) -> None:
        """Call this between tests, in case one has put its own function in the place of ours."""
        for slot in () if self._monitoring else ("trace", "profile"):
            if (getattr(sys, f"get{slot}")() is self._hear) != (slot == self._slot):
                getattr(sys, f"set{slot}")(self._hear if slot == self._slot else None)

    def _monitor(self) -> bool:
        watch, listener = self._monitoring, self._listener
        if not (free := [each for each in _TOOL_IDS if watch and watch.get_tool(each) is None]):
            return False

        def start(code: CodeType, _: int) -> object:
            if (role := _roles[code.co_filename]) is not _Role.OWN:
                return None if role and self._on_library(role, sys._getframe(1)) else watch.DISABLE
            if code.co_name == "<module>":
                watch.set_local_events(free[0], code, watch.events.PY_RETURN)
                listener.begin_import(code.co_filename)
            listener.ran(code)
            return None

        def finish(code: CodeType, *_: object) -> None:
            listener.end_import(code.co_filename)

        watch.use_tool_id(free[0], "torchrig")
        for event, callback in ((watch.events.PY_START, start), (watch.events.PY_RETURN, finish)):
            hide_from_dynamo(callback, with_callees=True)
            watch.register_callback(free[0], event, callback)
        watch.set_events(free[0], watch.events.PY_START)
        return True

    def _make_tracer(self) -> Any:
        listener, roles, own, ran = self._listener, _roles, _Role.OWN, self._listener.ran

        def hear(frame: FrameType, event: str, _: object) -> Any:
            if event != "call":
                if event == "return" and (code := frame.f_code).co_name == "<module>":
                    listener.end_import(code.co_filename)
                return None
            if (role := roles[(code := frame.f_code).co_filename]) is None:
                return None
            if role is not own:
                self._on_library(role, frame)
            elif code.co_name != "<module>":
                ran(code)
            else:
                listener.begin_import(code.co_filename)
                ran(code)
                frame.f_trace_lines = frame.f_trace_lines and self._slot == "profile"
                return hear
            return None

        hide_from_dynamo(hear, with_callees=True)
        return hear

    def _on_library(self, role: _Role, frame: FrameType) -> bool:
        """Say whether this function is of interest."""
        if role is _Role.COMPILER:
            # dynamo's file also has the wrappers that turn it off, which every optimizer uses.
            if "_dynamo" in frame.f_code.co_filename and frame.f_code.co_name != "compile_wrapper":
                return False
            self._listener.used_a_compiler()
        elif (name := frame.f_code.co_name) in ("__getitem__", "__iter__"):
            reader, caller = _reader(frame), frame.f_back
            by_project = is_own(reader.f_code.co_filename)
            is_one = (
                name == "__getitem__"
                and caller
                and caller.f_code.co_name not in ("copy", "__iter__")
            )
            if is_one and isinstance(key := frame.f_locals.get("key"), str | bytes):
                if not _module(reader).startswith(_NOT_THE_TESTS):
                    self._listener.read(
                        Input(Kind.VARIABLE, os.fsdecode(key)), by_project=by_project
                    )
            elif by_project and frame.f_locals.get("self") is os.environ:
                self._listener.read(Input(Kind.VARIABLE, ALL_VARIABLES), by_project=True)
        elif name == "stat":  # Python 3.10's pathlib keeps its own `os.stat`.
            self._on_path(frame, frame.f_locals.get("self"), Kind.PATH)
        else:
            return False
        return True

    def _audit(self) -> None:
        handlers = self._handlers

        def hear(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers and (
                event != "object.__getattr__" or type(args[0]) is FunctionType
            ):
                with contextlib.suppress(Exception):
                    handlers[event](sys._getframe(1), *args)

        hide_from_dynamo(hear, with_callees=True)
        sys.addaudithook(hear)

    def _watch_stat(self) -> None:
        def around(function: Any) -> Any:
            def looks(path: Any, *args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                if not kwargs.get("dir_fd"):
                    self._on_path(sys._getframe(1), path, Kind.PATH)
                return function(path, *args, **kwargs)

            hide_from_dynamo(looks, with_callees=True)
            for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                able.update([looks] * (function in able))
            return staticmethod(looks) if sys.version_info < (3, 11) else looks

        _patches.STAT.put(os, **{name: around(getattr(os, name)) for name in _patches.STAT.names})

    def _on_path(self, frame: FrameType, path: object, kind: Kind) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        reader = _reader(frame)
        if (module := _module(reader)).startswith(_NOT_THE_TESTS):
            return
        with contextlib.suppress(OSError, TypeError, ValueError):
            name = os.path.abspath(os.fsdecode(path))
            is_import = "importlib._bootstrap" in module or module.startswith(
                ("_frozen", "zipimport")
            )
            is_source = name.endswith((".py", ".pyc"))
            is_quoted = is_source and _module(frame) == "tokenize"  # As in a traceback.
            if not (
                is_quoted
                or (is_import and (is_source or kind is not Kind.FILE))
                or is_installed(name)
            ):
                by_project = any(is_own(each.f_code.co_filename) for each in _stack(reader))
                self._listener.read(Input(kind, name), by_project=by_project)

    def _wrote(self, path: object) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            self._listener.wrote(os.path.abspath(os.fsdecode(path)))

    def _on_open(self, frame: FrameType, path: object, _: object, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._wrote(path)
        elif not flags & os.O_WRONLY:
            self._on_path(frame, path, Kind.FILE)

    def _on_listing(self, frame: FrameType, path: object) -> None:
        self._on_path(frame, "." if path is None else path, Kind.FOLDER)

    def _on_attribute(self, frame: FrameType, function: FunctionType, name: str) -> None:
        """Compilers read a function's code, which Python then never runs."""
        if frame.f_globals is globals() or not is_own((code := function.__code__).co_filename):
            return
        reader = _reader(frame)
        if not _module(reader).startswith(_NOT_THE_TESTS):
            between = iter(_stack(frame).__next__, reader)
            names = {each.f_code.co_name for each in between if _module(each) == "inspect"}
            is_whole = name == "__code__" and (not names or names & _READS_SOURCE)
            kind = Kind.FUNCTION if is_whole else Kind.SIGNATURE
            self._listener.read(Input(kind, code.co_filename, code.co_firstlineno), by_project=True)

    def _unseen(self, why: str) -> None:
        self._listener.read(Input(Kind.UNSEEN, why), by_project=True)

    def _on_displaced(self, slot: str, other: str, frame: FrameType) -> None:
        """doctest and some compilers take one of Python's two places, so move to the other."""
        if _module(frame) == __name__ or getattr(sys, f"get{slot}")() is not self._hear:
            return
        if getattr(sys, f"get{other}")() in (None, self._hear):
            getattr(sys, f"set{other}")(self._hear)
        else:
            self._unseen("it sets both a trace function and a profile function")

    def _on_connect(self, frame: FrameType, _: object, address: object) -> None:
        is_pytests = any(_module(each).startswith("pytest_") for each in (frame, _reader(frame)))
        if isinstance(address, tuple) and not is_pytests:
            self._unseen("it uses the network")

    def _on_launch(self, frame: FrameType, program: object, *_: object) -> None:
        if _module(_reader(frame)).startswith((*_KNOWN_PROGRAMS, *_NOT_THE_TESTS)):
            return
        if _module(frame) == "subprocess" and frame.f_code.co_name == "_posix_spawn":
            return  # It has been heard of as a Popen.
        name = (
            os.path.basename(os.fsdecode(program))
            if isinstance(program, str | bytes | os.PathLike)
            else ""
        )
        if name.startswith("python") and " " not in name:
            self._listener.started_python()
        else:
            self._unseen(f"it runs {name.partition(' ')[0] or 'another program'}")
