"""Which input a call or an audit event stands for."""

import contextlib
import dis
import importlib.util
import inspect
import os
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from torchrig._probes.frames import module_of, stack_from
from torchrig._probes.inputs.callers import Role, is_own, reader_of
from torchrig._probes.installed import is_installed
from torchrig._records.inputs import ALL_VARIABLES, Input, Kind

_NOT_THE_TESTS = ("_pytest", "pluggy", "torchrig.", "coverage", "linecache", "importlib.metadata")
_KNOWN_PROGRAMS = ("torch._inductor", "torch._dynamo", "triton", "platform", "ctypes.util", "uuid")
_LAUNCHES = frozenset({"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"})
_READS_SOURCE = frozenset({"getsource", "getsourcelines", "findsource"})
_IMPORT = dis.opmap["IMPORT_NAME"]
_IMPORTERS = ("importlib._bootstrap", "_frozen", "zipimport")
_TELLS_THE_SIZE = frozenset({"stat", "getsize"})


class Listener(Protocol):
    """Whoever keeps the inputs."""

    def ran(self, code: CodeType) -> None: ...
    def read(self, what: Input, *, by_project: bool) -> None: ...
    def wrote(self, path: str) -> None: ...
    def begin_import(self, file: str) -> None: ...
    def end_import(self, file: str) -> None: ...
    def used_a_compiler(self) -> None: ...
    def started_python(self) -> None: ...


def _is_for_the_project(frame: FrameType) -> bool:
    return any(is_own(each.f_code.co_filename) for each in stack_from(frame))


def _between(frame: FrameType, reader: FrameType) -> list[FrameType]:
    return list(iter(stack_from(frame).__next__, reader))


class Reads:
    """It tells the listener."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "exec": self._on_exec,
            "pickle.find_class": lambda frame, module, _: self._on_import(frame, module),
            "object.__getattr__": self._on_attribute,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "os.mkdir": lambda _, path, *__: self._wrote(path),
            "os.rename": lambda _, __, path, *___: self._wrote(path),
            "ctypes.dlopen": lambda frame, path: self.on_path(frame, path, Kind.FILE),
            "sqlite3.connect": lambda frame, path: self.on_path(frame, path, Kind.FILE),
            "socket.connect": self._on_connect,
            **dict.fromkeys(_LAUNCHES, self._on_launch),
        }
        """By audit event."""

    def on_library(self, role: Role, frame: FrameType) -> bool:
        """Say whether this function is of interest."""
        name = frame.f_code.co_name
        if role is Role.COMPILER:
            # dynamo's file also has the wrappers that turn it off, which every optimizer uses.
            if "_dynamo" in frame.f_code.co_filename and name != "compile_wrapper":
                return False
            self._listener.used_a_compiler()
        elif name in ("__getitem__", "__iter__"):
            self._on_variable(frame)
        elif name == "stat":  # Python 3.10's pathlib keeps its own `os.stat`.
            self.on_stat(frame, frame.f_locals.get("self"))
        elif name in ("import_module", "find_spec", "importorskip"):
            given = frame.f_locals
            with contextlib.suppress(Exception):  # The call itself will say what is wrong.
                written = given.get("name") or given["modname"]
                self._on_import(frame, importlib.util.resolve_name(written, given.get("package")))
        elif name == "findsource":
            with contextlib.suppress(Exception):
                self._on_source(frame, frame.f_locals["object"])
        else:
            return False
        return True

    def _on_variable(self, frame: FrameType) -> None:
        reader, caller = reader_of(frame), frame.f_back
        by_project = is_own(reader.f_code.co_filename)
        is_one = (
            frame.f_code.co_name == "__getitem__"
            and caller
            and caller.f_code.co_name not in ("copy", "__iter__")
        )
        if is_one and isinstance(key := frame.f_locals.get("key"), str | bytes):
            if not module_of(reader).startswith(_NOT_THE_TESTS):
                self._listener.read(Input(Kind.VARIABLE, os.fsdecode(key)), by_project=by_project)
        elif by_project and frame.f_locals.get("self") is os.environ:
            self._listener.read(Input(Kind.VARIABLE, ALL_VARIABLES), by_project=True)

    def _on_import(self, frame: FrameType, name: str) -> None:
        """No source names it, and it runs no code if it is loaded already, or is not found."""
        self._listener.read(Input(Kind.IMPORT, name), by_project=_is_for_the_project(frame))

    def _on_exec(self, frame: FrameType, code: CodeType) -> None:
        """A doctest's example or a notebook's cell has imports that no Python file shows."""
        if not code.co_filename.endswith(".py"):
            for instruction in dis.get_instructions(code) if _IMPORT in code.co_code[::2] else ():
                if instruction.opcode == _IMPORT:
                    self._on_import(frame, f"{instruction.argval}.*")
            for inner in filter(inspect.iscode, code.co_consts):
                self._on_exec(frame, inner)

    def _on_source(self, frame: FrameType, subject: Any) -> None:
        """The text may come from a cache. The project's own code may care for its comments too."""
        reader = reader_of(frame)
        if module_of(reader).startswith(_NOT_THE_TESTS):
            return
        by_project = is_own(reader.f_code.co_filename)
        is_wanted = by_project or inspect.isclass(subject) or inspect.ismodule(subject)
        if is_wanted and is_own(file := inspect.getfile(subject)):
            kind = Kind.FILE if by_project else Kind.SOURCE
            self._listener.read(Input(kind, os.path.abspath(file)), by_project=True)

    def on_stat(self, frame: FrameType, path: object) -> None:
        self.on_path(frame, path, Kind.PATH)
        if is_own((reader := reader_of(frame)).f_code.co_filename):
            called = [each.f_code.co_name for each in _between(frame, reader)[-1:]]
            if _TELLS_THE_SIZE.issuperset(called):
                self.on_path(frame, path, Kind.FILE)

    def on_path(self, frame: FrameType, path: object, kind: Kind) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        reader = reader_of(frame)
        if reader.f_code.co_name == "get_data" and module_of(reader).startswith(_IMPORTERS):
            reader = reader_of(reader.f_back or reader)  # A loader reads data for anyone.
        if (module := module_of(reader)).startswith(_NOT_THE_TESTS):
            return
        with contextlib.suppress(OSError, TypeError, ValueError):
            name = os.path.abspath(os.fsdecode(path))
            is_source = name.endswith((".py", ".pyc"))
            is_import = module.startswith(_IMPORTERS) and (is_source or kind is not Kind.FILE)
            is_quoted = is_source and module_of(frame) == "tokenize"  # As in a traceback.
            is_quoted &= not is_own(reader.f_code.co_filename)
            if not (is_quoted or is_import or is_installed(name)):
                self._listener.read(Input(kind, name), by_project=_is_for_the_project(reader))

    def _wrote(self, path: object) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            self._listener.wrote(os.path.abspath(os.fsdecode(path)))

    def _on_open(self, frame: FrameType, path: object, _: object, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._wrote(path)
        elif not flags & os.O_WRONLY:
            self.on_path(frame, path, Kind.FILE)

    def _on_listing(self, frame: FrameType, path: object) -> None:
        self.on_path(frame, "." if path is None else path, Kind.FOLDER)

    def _on_attribute(self, frame: FrameType, function: FunctionType, name: str) -> None:
        """Compilers read a function's code, which Python then never runs."""
        if frame.f_globals is globals() or not is_own((code := function.__code__).co_filename):
            return
        reader = reader_of(frame)
        if not module_of(reader).startswith(_NOT_THE_TESTS):
            between = _between(frame, reader)
            names = {each.f_code.co_name for each in between if module_of(each) == "inspect"}
            is_whole = name == "__code__" and (not names or names & _READS_SOURCE)
            kind = Kind.FUNCTION if is_whole else Kind.SIGNATURE
            self._listener.read(Input(kind, code.co_filename, code.co_firstlineno), by_project=True)

    def unseen(self, why: str) -> None:
        self._listener.read(Input(Kind.UNSEEN, why), by_project=True)

    def _on_connect(self, frame: FrameType, _: object, address: object) -> None:
        is_pytests = any(
            module_of(each).startswith("pytest_") for each in (frame, reader_of(frame))
        )
        if isinstance(address, tuple) and not is_pytests:
            self.unseen("it uses the network")

    def _on_launch(self, frame: FrameType, program: object, *_: object) -> None:
        if module_of(reader_of(frame)).startswith((*_KNOWN_PROGRAMS, *_NOT_THE_TESTS)):
            return
        if module_of(frame) == "subprocess" and frame.f_code.co_name == "_posix_spawn":
            return  # It has been heard of as a Popen.
        name = (
            os.path.basename(os.fsdecode(program))
            if isinstance(program, str | bytes | os.PathLike)
            else ""
        )
        if name.startswith("python") and " " not in name:
            self._listener.started_python()
        else:
            self.unseen(f"it runs {name.partition(' ')[0] or 'another program'}")
