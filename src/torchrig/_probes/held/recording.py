"""Importing modules ahead, and putting down to each what its own code read and did."""

import atexit
import builtins
import contextlib
import functools
import importlib
import importlib.util
import itertools
import operator
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import FrameType
from typing import Any, NoReturn, TypeVar

from torchrig import _patches
from torchrig._probes import machine
from torchrig._probes.frames import module_of, stack_from, variable_prefixes
from torchrig._probes.held import events, modules, variables
from torchrig._probes.held.fitness import Fitness
from torchrig._probes.held.modules import Held, Holdings
from torchrig._probes.held.output import Output
from torchrig._probes.held.stamps import Stamps
from torchrig._probes.installed import file_of, is_installed

Refuse = Callable[[list[str], str], NoReturn]
"""Hears which modules cannot be held, the outermost first, and why. The process is then spoilt."""
_Function = TypeVar("_Function", bound=Callable[..., Any])
_BOOTSTRAP: Any = sys.modules["importlib._bootstrap"]
_GO_BETWEENS = ("os", "posixpath", "genericpath", "pathlib", "collections.abc", "_collections_abc")
NOT_INSTALLED = "it is not in site-packages, but at "
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_HEARD = frozenset(
    {"open", "os.listdir", "os.scandir", "os.mkdir", "os.putenv", "os.unsetenv"}
    | {"ctypes.dlopen", "ctypes.dlsym", "tempfile.mkdtemp", "tempfile.mkstemp"}
)
_WRITES = os.O_WRONLY | os.O_RDWR


def _as_machinery(function: _Function) -> _Function:
    """Have warnings pass over its frames, as they do over those of Python's own importer."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def _reader(frame: FrameType) -> FrameType:
    frames = stack_from(frame)
    return next((each for each in frames if module_of(each) not in _GO_BETWEENS), frame)


class Recorder:
    """Adds to the holdings every module that is imported while it is `recording`."""

    def __init__(self, holdings: Holdings, stamps: Stamps, refuse: Refuse) -> None:
        self._holdings = holdings
        self._stamps = stamps
        self._refuse = refuse
        self._clock = itertools.count(1)
        self._stack: list[Held] = []
        self._is_busy = False
        self._libraries = variables.mapped_libraries()
        self._may_have_loaded = False
        self._scanning: tuple[object, int] | None = None
        self.attempted: set[str] = set()
        # An audit hook stays for good. A partial can be turned into one that costs next to nothing.
        self._audit: Any = functools.partial(operator.is_)
        sys.addaudithook(self._audit)

    def refuse(self, why: str) -> NoReturn:
        self._refuse([each.name for each in self._stack], why)

    def _note(self, event: events.Event) -> None:
        if self._stack:
            self._stack[-1].events.append((next(self._clock), event))

    @contextlib.contextmanager
    def _unheard(self) -> Iterator[None]:
        was_busy = self._is_busy
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def _hearing(self, function: Callable[..., Any], hear: Callable[..., None]) -> Any:
        """Wrap a function, so that `hear` first gets its caller's frame and its arguments."""

        @functools.wraps(function)
        @_as_machinery
        def heard(*args: Any, **kwargs: Any) -> Any:
            if self._stack and not self._is_busy:
                with self._unheard(), contextlib.suppress(TypeError, ValueError, OSError):
                    hear(sys._getframe(1), *args, **kwargs)
            return function(*args, **kwargs)

        return heard

    @contextlib.contextmanager
    def recording(self, is_refused: Callable[[str], bool]) -> Iterator[None]:
        self._is_refused = is_refused
        self._known = set(sys.modules)
        with contextlib.ExitStack() as held:
            self._outputs = [Output("stdout", 1, held), Output("stderr", 2, held)]
            self._fitness = held.enter_context(Fitness(self.refuse))
            self._patch(held)
            self._audit.__setstate__((self._on_audit, (), None, None))
            held.callback(self._audit.__setstate__, (operator.is_, (), None, None))
            yield

    def _patch(self, held: contextlib.ExitStack) -> None:
        stat = self._hearing(os.stat, self._on_stat)
        for ability in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            ability.add(stat)
        find_spec = self._finding(_BOOTSTRAP._find_spec)
        environment: Any = os._Environ
        for patch in (
            _patches.STAT.during(os, stat=stat),
            _patches.FOLDER.during(os, getcwd=self._hearing(os.getcwd, self._on_getcwd)),
            _patches.VARIABLES.during(
                environment,
                __getitem__=self._hearing(environment.__getitem__, self._on_variable),
                __iter__=self._hearing(environment.__iter__, self._on_scan),
            ),
            _patches.AT_EXIT.during(atexit, register=self._hearing(atexit.register, self._on_exit)),
            _patches.IMPORT.during(builtins, __import__=self._importing(builtins.__import__)),
            _patches.IMPORTER.during(
                _BOOTSTRAP,
                _find_spec=find_spec,
                _gcd_import=self._hearing(_BOOTSTRAP._gcd_import, self._on_import_by_name),
                _load_unlocked=self._loading(_BOOTSTRAP._load_unlocked),
            ),
            _patches.IMPORTER.during(importlib.util, _find_spec=find_spec),
        ):
            held.enter_context(patch)

    def import_ahead(self, name: str) -> None:
        """Import a module under the variables, folder and search path that are now in force."""
        self._search_path = modules.installed_search_path()
        self._folders = list(sys.path)
        before = set(self._holdings.by_name)
        with warnings.catch_warnings(record=True) as self._warned:
            warnings.resetwarnings()
            warnings.simplefilter("always")
            self._filters = list(warnings.filters)
            try:
                importlib.import_module(name)
            except BaseException as error:
                self._refuse([name], f"it raised {type(error).__name__}")
            lasting = list(warnings.filters)
        for new in self._holdings.by_name.keys() - before:
            held = self._holdings.by_name[new]
            held.events = [
                (at, event)
                for at, event in held.events
                if not isinstance(event, events.AddedFilter) or event.entry in lasting
            ]
        why = self._fitness.after_an_import()
        if why is not None:
            self._refuse([name], why)

    # The importer.

    def _finding(self, find_spec: Callable[..., ModuleSpec | None]) -> Any:
        @_as_machinery
        def found(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
            with self._unheard():
                spec = find_spec(name, path, target)
            self.attempted.add(name)
            if self._stack and path is None:
                self._stack[-1].lookups[name] = modules.origin_of(spec)
            return spec

        return found

    def _loading(self, load: Callable[[ModuleSpec], Any]) -> Any:
        @_as_machinery
        def loaded(spec: ModuleSpec) -> Any:
            with self._unheard():
                self._enter(spec)
            try:
                return load(spec)
            finally:
                with self._unheard():
                    self._leave()

        return loaded

    def _importing(self, plain: Callable[..., Any]) -> Any:
        @_as_machinery
        def __import__(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            try:
                return plain(name, globals, locals, fromlist, level)
            finally:
                if self._stack:
                    package = (globals or {}).get("__package__")
                    self._on_import(name, package, level, fromlist or ())

        return __import__

    def _on_import(self, name: str, package: Any, level: int, names: Any) -> None:
        with contextlib.suppress(ImportError, TypeError, ValueError):
            whole = _BOOTSTRAP._resolve_name(name, package or "", level) if level else name
            if "*" in names:
                names = modules.namespace_of(sys.modules.get(whole)).get("__all__", ())
            packages = itertools.accumulate(whole.split("."), "{}.{}".format)
            for each in (*packages, *(f"{whole}.{part}" for part in names)):
                if each in sys.modules:
                    self._stack[-1].imports[each] = None

    def _on_import_by_name(
        self, frame: FrameType, name: str, package: Any = None, level: int = 0
    ) -> None:
        self._on_import(name, package, level, ())

    def _enter(self, spec: ModuleSpec) -> None:
        self._settle()
        origin = modules.origin_of(spec)
        rewritten = modules.is_rewritten(spec)
        held = Held(spec.name, origin, rewritten, self._search_path, next(self._clock))
        if self._stack:
            self._stack[-1].imports[spec.name] = None
        self._stack.append(held)
        self._known.add(spec.name)
        if not modules.is_holdable(origin):
            self._stack.pop()
            place = origin[0] if isinstance(origin, tuple) else origin
            names = [*(each.name for each in self._stack), spec.name]
            self._refuse(names, f"{NOT_INSTALLED}{place}")
        if self._is_refused(spec.name):
            self.refuse("it cannot be held")
        parent = spec.name.rpartition(".")[0]
        if parent:
            held.imports[parent] = None
        else:
            held.lookups[spec.name] = origin
        if isinstance(origin, str) and os.path.isabs(origin):
            self._stamps.add_file(origin)
        self._loads_began = time.time_ns()
        self._may_have_loaded = isinstance(spec.loader, ExtensionFileLoader)
        threads = variables.THREAD_VARIABLES.get(spec.name)
        if threads is not None:
            self._note(events.SizedThreads(threads, machine.defaulted.get(threads)))

    def _leave(self) -> None:
        self._settle()
        self._fitness.after_a_module(self._stack[-1].name)
        held = self._stack.pop()
        if held.name in sys.modules:
            held.entries[held.name] = sys.modules[held.name]
            self._holdings.add(held, next(self._clock))
            return
        self._known.discard(held.name)
        if self._stack:  # It has failed, and its importer may go on without it.
            importer = self._stack[-1]
            importer.entries |= held.entries
            importer.imports |= held.imports
            importer.lookups |= held.lookups
            importer.events += held.events
            importer.imports.pop(held.name, None)

    def _settle(self) -> None:
        """Put what has happened since the last time down to the module that is running."""
        if self._stack and len(sys.modules) != len(self._known):
            new = sys.modules.keys() - self._known
            self._stack[-1].entries |= {name: sys.modules[name] for name in new}
            self._known = {*sys.modules}
        if self._may_have_loaded:
            self._note_libraries()
        self._note_warnings()
        for output in self._outputs:
            if text := output.take():
                self._note(events.Printed(output.name, text))
        if self._stack and sys.path != self._folders:
            added = [each for each in sys.path if each not in self._folders]
            removed = tuple(each for each in self._folders if each not in sys.path)
            places = tuple((each, each == sys.path[0]) for each in added)
            self._note(events.ChangedSearchPath(places, removed))
            self._folders = list(sys.path)

    def _note_libraries(self) -> None:
        self._may_have_loaded = False
        new = variables.mapped_libraries() - self._libraries
        self._libraries |= new
        for library in new:
            self._stamps.add_read_file(library, self._loads_began)
        if new:
            self._note(events.LoadedLibraries(tuple(sorted(new)), variables.snapshot()))

    def _note_warnings(self) -> None:
        if not self._stack:
            return
        for each in self._warned:
            homes = (m for m in list(sys.modules.values()) if file_of(m) == each.filename)
            namespace = modules.namespace_of(next(homes, None))
            is_importers = each.filename in (importlib.__file__, __file__)
            file = None if is_importers else each.filename
            self._note(events.Warned(each.message, each.category, file, each.lineno, namespace))
        self._warned.clear()
        filters = list(warnings.filters)
        for entry in reversed(filters):
            if entry not in self._filters:
                self._note(events.AddedFilter(entry, entry is filters[-1]))
        self._filters = filters

    # What a module's code calls.

    def _on_variable(self, frame: FrameType, environment: object, key: str | bytes) -> None:
        reader = _reader(frame)
        between = itertools.takewhile(lambda each: each is not reader, stack_from(frame))
        is_a_step = any(each.f_code.co_name == "__iter__" for each in between)
        if not (is_a_step or self._scanning == (reader.f_code, reader.f_lasti)):
            name = os.fsdecode(key)
            self._note(events.ReadVariable(name, variables.value_of(name)))

    def _on_scan(self, frame: FrameType, environment: object) -> None:
        reader = _reader(frame)
        self._scanning = reader.f_code, reader.f_lasti  # `dict(os.environ)` now reads each one.
        prefixes = tuple(variable_prefixes(reader)) or ("",)
        self._note(events.ScannedVariables(prefixes, variables.snapshot()))

    def _on_getcwd(self, frame: FrameType) -> None:
        reader = module_of(_reader(frame))
        if reader == "multiprocessing.process":
            self._note(events.KeptFolder())
        elif reader != "tempfile":  # It is only the last of the folders that it would try.
            self._note(events.ReadFolder(os.getcwd()))

    def _on_exit(self, frame: FrameType, function: Any, /, *args: Any, **kwargs: Any) -> None:
        """Have each run call it too, unless it would remove what the server still needs."""
        is_a_cleanup = isinstance(getattr(function, "__self__", None), tempfile.TemporaryDirectory)
        if not is_a_cleanup and module_of(frame) != "weakref":
            self._note(events.RegisteredForExit(function, args, kwargs))

    def _full_path(self, path: Any) -> str | None:
        if isinstance(path, int) or os.fsdecode(path).startswith(_NOT_FILES):
            return None
        name = os.fsdecode(path)
        if not os.path.isabs(name):
            self._note(events.ReadFolder(os.getcwd()))
        return os.path.abspath(name)

    def _on_stat(self, frame: FrameType, path: Any, **options: Any) -> None:
        is_idle = options.get("dir_fd") or module_of(_reader(frame)) in ("linecache", "inspect")
        name = None if is_idle else self._full_path(path)
        if name is not None and "__pycache__" not in name:
            self._stamps.add_presence(name)
            if not is_installed(name):
                self._note(events.Touched(name, was_opened=False))

    def _on_open(self, frame: FrameType, path: Any, mode: object, flags: int) -> None:
        name = None if module_of(_reader(frame)) == "tokenize" else self._full_path(path)
        if name is None or "__pycache__" in name:
            return
        if flags & _WRITES:
            self._stamps.forget(name)
            return
        self._stamps.add_file(name)
        if not modules.is_holdable(name):
            self._note(events.Touched(name, was_opened=True))

    def _on_listing(self, frame: FrameType, path: Any) -> None:
        if module_of(_reader(frame)).startswith(("importlib.metadata", "importlib_metadata")):
            self._stamps.add_folder(os.path.abspath(path or "."), only_metadata=True)
        elif (name := self._full_path(path or ".")) is not None:
            self._stamps.add_folder(name)

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _HEARD or self._is_busy or not self._stack:
            return
        with self._unheard(), contextlib.suppress(TypeError, ValueError, OSError):
            match event:
                case "open":
                    self._on_open(sys._getframe(1), *args)
                case "os.listdir" | "os.scandir":
                    self._on_listing(sys._getframe(1), *args)
                case "os.mkdir":
                    self._stamps.forget(os.path.abspath(os.fsdecode(args[0])))
                case "tempfile.mkdtemp" | "tempfile.mkstemp":
                    self._stamps.add_temporary(os.path.abspath(os.fsdecode(args[0])))
                case "os.putenv" | "os.unsetenv":
                    self._holdings.written_variables.add(os.fsdecode(args[0]))
                    self._note(events.SetVariable(args[0], args[1] if args[1:] else None))
                case "ctypes.dlopen":
                    self._may_have_loaded = True
                case "ctypes.dlsym" if args[1] == "cuInit":
                    self.refuse("it starts CUDA")
