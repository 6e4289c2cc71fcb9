"""Which input a call or an audit event stands for."""

import _imp
import contextlib
import dis
import importlib.util
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from torchrig._probes.frames import LAUNCHES, is_within, module_of, stack_from, variable_prefixes
from torchrig._probes.imports import HELD_IMPORT
from torchrig._pytest.features.changed.probes.callers import (
    is_a_librarys_import,
    is_own,
    own_caller,
    reader_of,
    runs_own_code,
)
from torchrig._pytest.features.changed.probes.packages import is_dependency
from torchrig._records.inputs import Input, Kind

LOG_VARIABLE = "TORCHRIG_INPUTS_LOG"
_NOT_THE_TESTS = ("_pytest", "pluggy", "torchrig", "coverage", "linecache", "importlib.metadata")
_KNOWN_PROGRAMS = ("torch._inductor", "torch._dynamo", "triton", "platform", "ctypes.util", "uuid")
_SPAWNERS = ("popen_spawn_posix", "popen_spawn_win32")
_READS_SOURCE = frozenset({"getsource", "getsourcelines", "findsource"})
_IMPORT = dis.opmap["IMPORT_NAME"]
_IMPORTERS = ("importlib._bootstrap", "_frozen", "zipimport")
_TELLS_THE_SIZE = frozenset({"stat", "getsize"})
_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")


class Listener(Protocol):
    """Whoever keeps the inputs."""

    def read(self, what: Input, *, by_project: bool) -> None: ...
    def opened(self, path: str, *, replaces: bool) -> None: ...
    def made_folder(self, path: str) -> None: ...
    def set_variable(self, name: str) -> None: ...
    def begin_import(self, code: CodeType) -> None: ...
    def started_python(self) -> None: ...


def _between(frame: FrameType, reader: FrameType) -> list[FrameType]:
    return list(iter(stack_from(frame).__next__, reader))


def _full_path(path: object) -> str | None:
    if isinstance(path, str | bytes | os.PathLike):
        with contextlib.suppress(OSError, TypeError, ValueError):
            return os.path.abspath(os.fsdecode(path))
    return None


def _variable_name(key: str | bytes) -> str:
    """Windows ignores the case, and Python lists every name there in capitals."""
    name = os.fsdecode(key)
    return name.upper() if os.name == "nt" else name


def _first_word(command_line: str) -> str:
    if command_line.startswith('"'):
        return command_line.split('"')[1]
    return command_line.partition(" ")[0]


class Reads:
    """It tells the listener. Each handler first gets the frame of the call."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self._copying: tuple[CodeType, int] | None = None
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "exec": self._on_exec,
            "code.__new__": self._on_new_code,
            "pickle.find_class": lambda frame, module, _: self.on_import(frame, module),
            "object.__getattr__": self._on_attribute,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "os.mkdir": self._on_mkdir,
            "os.rename": self._on_rename,
            "os.putenv": self._on_setting,
            "os.unsetenv": self._on_setting,
            "ctypes.dlopen": lambda frame, path: self._on_path(frame, path, Kind.FILE),
            "sqlite3.connect": lambda frame, path: self._on_path(frame, path, Kind.FILE),
            "socket.connect": self._on_connect,
            "_winapi.CopyFile2": self._on_copy,
            "_winapi.CreateProcess": self.on_spawn,
            HELD_IMPORT: self._on_held_import,
            **dict.fromkeys(LAUNCHES, self._on_launch),
        }
        """By audit event. While it is empty, nothing at all is heard."""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        handlers = dict(self.handlers)
        self.handlers.clear()
        try:
            yield
        finally:
            self.handlers.update(handlers)

    def on_variable(self, frame: FrameType, environment: object, key: str | bytes) -> None:
        reader = reader_of(frame)
        if is_within(reader, _NOT_THE_TESTS):
            return
        callers = [each.f_code.co_name for each in _between(frame, reader)]
        is_a_step = "__iter__" in callers or self._copying == (reader.f_code, reader.f_lasti)
        if not is_a_step:
            what = Input(Kind.VARIABLE, _variable_name(key))
            self.listener.read(what, by_project=runs_own_code(reader))

    def on_variables(self, frame: FrameType, environment: object) -> None:
        """A library that picks variables by a prefix is taken to want no others."""
        reader = reader_of(frame)
        self._copying = reader.f_code, reader.f_lasti  # `dict(os.environ)` now reads each one.
        if is_within(reader, _NOT_THE_TESTS):
            return
        by_project = runs_own_code(reader)
        prefixes = variable_prefixes(reader)
        for prefix in prefixes | {""} if by_project or not prefixes else prefixes:
            self.listener.read(Input(Kind.VARIABLES, prefix), by_project=by_project)

    def _on_held_import(
        self,
        frame: FrameType,
        variables: Iterable[str],
        prefixes: Iterable[str],
        modules: Iterable[str],
        paths: Iterable[tuple[str, bool]],
    ) -> None:
        """Under `--warm`, a library did this reading in the server, before the run began."""
        caller = own_caller(frame)
        for kind, names in ((Kind.VARIABLE, variables), (Kind.VARIABLES, prefixes)):
            for name in names:
                self.listener.read(Input(kind, name), by_project=False)
        inputs = [Input(Kind.IMPORT, name) for name in modules]
        for path, was_opened in paths:
            if not is_dependency(path):
                inputs.append(
                    Input(Kind.FILE, path, caller) if was_opened else Input(Kind.PATH, path)
                )
        for what in inputs:
            self.listener.read(what, by_project=bool(caller))

    def _on_setting(self, frame: FrameType, name: str | bytes, *_: object) -> None:
        setter = reader_of(frame)
        if runs_own_code(setter) or module_of(setter) == "_pytest.monkeypatch":
            self.listener.set_variable(_variable_name(name))

    def on_import(self, frame: FrameType, name: str, package: Any = None, level: int = 0) -> None:
        """No source names it, and it runs no code if it is loaded already, or is not found."""
        if not module_of(frame).startswith("torchrig."):
            whole = importlib.util.resolve_name("." * level + name, package)
            self.listener.read(Input(Kind.IMPORT, whole), by_project=bool(own_caller(frame)))

    def on_search(self, frame: FrameType, name: str, package: str | None = None) -> None:
        self.on_import(frame, name, package)

    def _on_exec(self, frame: FrameType, code: CodeType) -> None:
        if module_of(frame) == "_pytest.assertion.rewrite" and "fn" in frame.f_locals:
            # pytest's cached code still names the old folder, if the project has been moved.
            _imp._fix_co_filename(code, str(frame.f_locals["fn"]))  # type: ignore[attr-defined]
        if is_own(code.co_filename):
            self.listener.begin_import(code)
        elif not code.co_filename.endswith(".py"):
            self._on_snippet(frame, code)

    def _on_snippet(self, frame: FrameType, code: CodeType) -> None:
        """A doctest's example or a notebook's cell has imports that no Python file shows."""
        for instruction in dis.get_instructions(code) if _IMPORT in code.co_code[::2] else ():
            if instruction.opcode == _IMPORT:
                self.on_import(frame, f"{instruction.argval}.*")
        for inner in filter(inspect.iscode, code.co_consts):
            self._on_snippet(frame, inner)

    def _on_new_code(self, frame: FrameType, _: object, file: str, name: str, *__: object) -> None:
        """A copy of a function's code runs in its place, as under dynamo or after cloudpickle."""
        if is_own(file):
            what = Input(Kind.FUNCTION, os.path.abspath(file), _RESUMED.sub(r"\1", name))
            self.listener.read(what, by_project=True)

    def on_source(self, frame: FrameType, filename: str, *_: object, **__: object) -> None:
        """The project's own code may care for comments too. A library is taken not to."""
        reader = reader_of(frame.f_back or frame) if module_of(frame) == "linecache" else frame
        reader = reader_of(reader)
        if not is_own(filename) or is_within(reader, _NOT_THE_TESTS):
            return
        subject = frame.f_locals.get("object") if frame.f_code.co_name == "findsource" else None
        if runs_own_code(reader):
            what = Input(Kind.FILE, os.path.abspath(filename), reader.f_code.co_filename)
            self.listener.read(what, by_project=True)
        elif inspect.isclass(subject) or inspect.ismodule(subject):
            self.listener.read(Input(Kind.SOURCE, os.path.abspath(filename)), by_project=True)

    def on_stat(self, frame: FrameType, path: object) -> None:
        self._on_path(frame, path, Kind.PATH)
        reader = reader_of(frame)
        if module_of(reader) == "shutil" and reader.f_code.co_name == "_access_check":
            command = Input(Kind.COMMAND, os.path.basename(_full_path(path) or ""))
            self.listener.read(command, by_project=bool(own_caller(reader)))
        elif runs_own_code(reader):
            called = [each.f_code.co_name for each in _between(frame, reader)[-1:]]
            if _TELLS_THE_SIZE.issuperset(called):
                self._on_path(frame, path, Kind.FILE)

    def on_path_stat(self, frame: FrameType, path: object, **_: object) -> None:
        self.on_stat(frame, path)

    def _on_path(self, frame: FrameType, path: object, kind: Kind) -> None:
        reader = reader_of(frame)
        if reader.f_code.co_name == "get_data" and module_of(reader).startswith(_IMPORTERS):
            reader = reader_of(reader.f_back or reader)  # A loader reads data for anyone.
        module = module_of(reader)
        if is_within(reader, _NOT_THE_TESTS) or (name := _full_path(path)) is None:
            return
        is_source = name.endswith((".py", ".pyc"))
        is_import = module.startswith(_IMPORTERS) and (is_source or kind is not Kind.FILE)
        is_quoted = is_source and module_of(frame) == "tokenize"  # As in a traceback.
        is_quoted &= not runs_own_code(reader)
        if not (is_quoted or is_import or is_dependency(name)):
            caller = own_caller(reader)
            what = Input(kind, name, "" if kind is Kind.PATH else caller)
            self.listener.read(what, by_project=bool(caller))

    def _on_open(self, frame: FrameType, path: object, _: object, flags: int) -> None:
        replaces = bool(flags & (os.O_TRUNC | os.O_EXCL))
        if not (replaces or flags & os.O_WRONLY):
            self._on_path(frame, path, Kind.FILE)
        elif not module_of(frame).startswith("torchrig.") and (name := _full_path(path)):
            self.listener.opened(name, replaces=replaces)

    def _on_copy(self, frame: FrameType, source: object, copy: object, *_: object) -> None:
        """On Windows, shutil opens neither file."""
        self._on_open(frame, source, None, os.O_RDONLY)
        self._on_open(frame, copy, None, os.O_WRONLY | os.O_TRUNC)

    def _on_rename(self, frame: FrameType, old: object, new: object, *_: object) -> None:
        name = _full_path(new)
        if name is not None:
            self.listener.opened(name, replaces=True)

    def _on_mkdir(self, frame: FrameType, path: object, *_: object) -> None:
        if any(each.f_code.co_name == "getbasetemp" for each in stack_from(frame)):
            return  # Every test shares that folder, whichever was the first to need it.
        name = _full_path(path)
        if name is not None and not os.path.lexists(name):
            self.listener.made_folder(name)

    def _on_listing(self, frame: FrameType, path: object) -> None:
        self._on_path(frame, "." if path is None else path, Kind.FOLDER)

    def _on_attribute(self, frame: FrameType, function: FunctionType, name: str) -> None:
        """Compilers read a function's code, which Python then never runs."""
        if is_within(frame, _NOT_THE_TESTS):
            return
        code = function.__code__
        if not is_own(code.co_filename):
            return
        reader = reader_of(frame)
        if not is_within(reader, _NOT_THE_TESTS):
            between = _between(frame, reader)
            names = {each.f_code.co_name for each in between if module_of(each) == "inspect"}
            is_whole = name == "__code__" and (not names or names & _READS_SOURCE)
            kind = Kind.FUNCTION if is_whole else Kind.SIGNATURE
            self.listener.read(Input(kind, code.co_filename, code.co_firstlineno), by_project=True)

    def _unseen(self, why: str) -> None:
        self.listener.read(Input(Kind.UNSEEN, why), by_project=True)

    def _on_connect(self, frame: FrameType, _: object, address: object) -> None:
        is_pytests = any(
            module_of(each).startswith("pytest_") and not runs_own_code(each)
            for each in (frame, reader_of(frame))
        )
        if isinstance(address, tuple) and not is_pytests:
            self._unseen("it uses the network")

    def on_spawn(self, frame: FrameType, *_: object) -> None:
        if LOG_VARIABLE not in os.environ and module_of(frame).endswith(_SPAWNERS):
            self._unseen("it starts a Python that could not be followed")

    def _on_launch(self, frame: FrameType, program: object, *rest: object) -> None:
        if is_within(reader_of(frame), (*_KNOWN_PROGRAMS, *_NOT_THE_TESTS)):
            return
        if module_of(frame) == "subprocess" and frame.f_code.co_name == "_posix_spawn":
            return  # It has been heard of as a Popen.
        if program is None:  # On Windows, only the command line names it.
            program = _first_word(str(rest[0]))
        command = os.fsdecode(program) if isinstance(program, str | bytes | os.PathLike) else ""
        name = os.path.basename(command if os.path.lexists(command) else command.partition(" ")[0])
        if name.startswith("python") and command.endswith(name):
            self.listener.started_python()
        elif not is_a_librarys_import(frame):
            self.listener.read(Input(Kind.PROGRAM, name or "another program"), by_project=True)
