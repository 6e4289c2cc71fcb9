"""Putting each input down to the import, the fixture or the test that was running."""

import contextlib
import functools
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, ModuleType

from torchrig._probes import at_fork
from torchrig._probes.frames import stack_from
from torchrig._probes.installed import file_of
from torchrig._probes.opens import CannotWatchError, DataWatch
from torchrig._probes.state import TorchState
from torchrig._pytest.features.changed.probes import children, compilers, hooks, tree
from torchrig._pytest.features.changed.probes.callers import is_own, own_import_folders
from torchrig._pytest.features.changed.probes.calls import address_of, follow_calls, functions_in
from torchrig._pytest.features.changed.probes.journal import Journal
from torchrig._pytest.features.changed.probes.names import names_in
from torchrig._pytest.features.changed.probes.packages import is_dependency
from torchrig._pytest.features.changed.probes.slots import Slots
from torchrig._records.inputs import (
    A_FILE,
    A_VARIABLE,
    ABOUT_FILES,
    ANYTHING,
    BY_THE_KERNEL,
    COMPILED,
    DATA_FILES,
    EVERY_TEST,
    EXTENSIONS,
    WRITES,
    Input,
    Kind,
    Place,
    Recorded,
    Slot,
    is_a_tools,
    is_ambient,
)


@dataclass(eq=False)
class Scope:
    """What one import, fixture or test has depended on, and has changed."""

    file: str | None = None
    """The one that is being imported or collected."""
    ran: set[Place] = field(default_factory=set)
    inputs: set[Input] = field(default_factory=set)
    left: set[Slot] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    """Those that its code could reach a slot by."""
    files: set[str] = field(default_factory=set)
    """Those that its code is in."""
    written: set[str] = field(default_factory=set)
    made: set[str] = field(default_factory=set)
    uses: set[str] = field(default_factory=set)
    """The slots that it has reached without naming them."""
    variables: set[str] = field(default_factory=set)
    """Those of the environment that it has set."""
    is_reload: bool = False
    code: "weakref.ref[CodeType] | None" = None
    """A module's own, which Python frees as the import ends."""
    names_in_module: set[str] = field(default_factory=set)

    def everything(self) -> set[Input]:
        return self.inputs | {Input(Kind.FUNCTION, *place) for place in self.ran}


def _functions_under_way() -> frozenset[Input]:
    codes = (each.f_code for each in stack_from(sys._getframe()))
    return frozenset(
        Input(Kind.FUNCTION, each.co_filename, each.co_firstlineno)
        for each in codes
        if is_own(each.co_filename) and each.co_name != "<module>"
    )


class Recorder:
    """The listener of one process, and of the workers that are forked from it."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._calls = follow_calls()
        self._scopes = [Scope(EVERY_TEST)]
        self._codes: dict[int, tuple[CodeType, Place, frozenset[str]]] = {}
        self._entrances: set[int] = set()
        self.journal = Journal()
        self.slots = Slots(self.journal)
        self._unsent: dict[str, set[Input]] = defaultdict(set)
        self._sent: set[Input] = set()
        self._left_by_imports: set[Slot] = set()
        self._written: set[str] = set()
        self._made_from: dict[str, tuple[tuple[Place, ...], tuple[Input, ...]]] = {}
        """For each file that a test or a fixture has written, what that ran and read."""
        self._imported: set[str] = set()
        self._importers: dict[str, frozenset[Input]] = {}
        self._modules_seen: set[str] = set()
        self._new_modules: dict[str, str] = {}
        self._new_submodules: set[str] = set()
        self._last_settings: dict[str, object] = {}
        self._settings = TorchState(lambda found: self._last_settings.update(found))
        self._last_settings.update(self._settings.read())
        self._log: children.Log | None = None
        self._watch: DataWatch | None = None
        self._find_modules()
        self._scopes[0].inputs |= {Input(Kind.SOURCE, each) for each in self._new_modules.values()}
        compilers.for_each_entrance(self._watch_entrance)
        self.reads = hooks.listen(self)
        at_fork.register(after_in_child=self._on_fork)

    def follow_children(self, folder: str) -> None:
        if self._log is None:
            self._log = children.Log(folder)

    def stop_following_children(self) -> None:
        """From now on, a fork is a worker."""
        self._log = None

    def _on_fork(self) -> None:
        if self._log is not None:
            self.reads.listener = children.Writer(self._log.path, self._calls)

    @functools.cached_property
    def _folders(self) -> dict[str, list[os.DirEntry[str]]]:
        return tree.folders_of(self._root)

    def watch_data(self) -> None:
        """Ask the kernel which of the project's files are opened, until `stop_watching_data`."""
        try:
            self._watch = self._watch or DataWatch(self._folders)
        except (CannotWatchError, OSError):
            self._scopes[0].inputs.add(DATA_FILES)

    def stop_watching_data(self) -> None:
        self._settle()
        if self._watch is not None:
            self._watch.close()
            self._watch = None

    def _watch_entrance(self, code: CodeType) -> None:
        self._entrances.add(address_of(code))
        self._calls.watch(code)

    def read(self, what: Input, *, by_project: bool) -> None:
        scope = self._scopes[-1]
        is_inherited = what.kind is Kind.VARIABLE and what.name not in scope.variables
        if is_inherited and (by_project or not is_ambient(what.name)):
            scope.uses.add(A_VARIABLE + what.name)
        if what.kind in (Kind.VARIABLE, Kind.VARIABLES) and not by_project:
            if not is_ambient(what.name):  # A library may read it only once.
                self._scopes[0].inputs.add(what)
        elif what.kind is Kind.FILE and what.name.endswith(EXTENSIONS):
            self._scopes[0].inputs.add(what)  # It stays loaded.
        elif (by_project or scope.file is None) and what.name not in scope.written:
            scope.inputs.add(what)
            if what.kind is Kind.FILE and what.name in self._made_from:
                ran, inputs = self._made_from[what.name]
                scope.ran.update(ran)
                scope.inputs.update(inputs)

    def opened(self, path: str, *, replaces: bool) -> None:
        if replaces:
            self._scopes[-1].written.add(path)
        if path.startswith(self._root):
            self._written.add(path)

    def made_folder(self, path: str) -> None:
        self._scopes[-1].made.add(path)

    def set_variable(self, name: str) -> None:
        """Call this before the variable is set or removed."""
        scope = self._scopes[-1]
        if scope.code is not None:  # Any library may read it, and only once.
            scope.left.add(ANYTHING)
        elif scope.file is None:
            scope.variables.add(name)
            scope.left.add(Slot("", A_VARIABLE + name))
            scope.uses.add(WRITES + A_VARIABLE + name)  # It may find its value there already.
            self.journal.note_variable(name)

    def started_python(self) -> None:
        if self._log is None:
            self.read(Input(Kind.PROGRAM, "python"), by_project=True)
        else:
            self._log.launched()

    def begin_import(self, code: CodeType) -> None:
        self._end_finished_imports()
        self._settle()
        file = code.co_filename
        functions = functions_in(code)
        self._scopes[-1].inputs.add(Input(Kind.MODULE, file))
        scope = Scope(file, names=set(names_in(code)), files={file})
        scope.is_reload = file in self._imported
        self._imported.add(file)
        if any(each.file is None for each in self._scopes):
            self._importers[file] = _functions_under_way()
        scope.code = weakref.ref(code, lambda _: self._end(scope))
        scope.names_in_module.update(code.co_names, *(each.co_names for each in functions))
        self._scopes.append(scope)
        for each in functions:
            self._calls.watch(each)
        if self._watch is not None and not file.startswith(self._root):
            with contextlib.suppress(CannotWatchError):
                self._watch.add_package(os.path.dirname(file))

    def _end_finished_imports(self) -> None:
        """A traceback or a tracer may keep a module's code alive, after its import has ended."""
        while (reference := self._scopes[-1].code) is not None:
            code = reference()
            if any(frame.f_code is code for frame in stack_from(sys._getframe())):
                return
            self._end(self._scopes[-1])

    def _end(self, scope: Scope) -> None:
        while scope in self._scopes and self.reads.listener is self:
            self._settle(is_last=True)
            self._close(self._scopes.pop())

    def _close(self, scope: Scope) -> None:
        scope.inputs -= {Input(Kind.PATH, each) for each in scope.made}
        if scope.file is None:
            self._note_shared_files(scope)
            return
        self._unsent[scope.file] |= scope.everything()
        changed = (each for each in scope.left if each.file != scope.file)
        left = {each._replace(through=each.through or scope.file) for each in changed}
        if scope.is_reload:  # Its names now stand for other objects than those that tests hold.
            left.update(each for each in scope.left if each.file == scope.file)
        if left:
            self.journal.forget()
        tests = [each for each in self._scopes if each.file is None]
        (tests[-1].left if tests else self._left_by_imports).update(left)

    def _note_shared_files(self, scope: Scope) -> None:
        """A file may carry one test's result to another, unless its folder is the test's own."""
        own_folders = tuple(os.path.join(each, "") for each in scope.made)

        def may_be_shared(path: str) -> bool:
            is_its_own = path.startswith(own_folders) and not path.startswith(self._root)
            return not (is_its_own or path in scope.made or is_a_tools(path, self._root))

        lasting = [each for each in scope.written if may_be_shared(each) and os.path.lexists(each)]
        if lasting:
            sources = tuple(scope.ran), tuple(scope.inputs)
            self._made_from.update(dict.fromkeys(lasting, sources))
            paths = {*lasting, *map(os.path.dirname, lasting)}
            scope.left.update(Slot("", A_FILE + os.path.basename(each)) for each in paths)
        for kind, path, reader in scope.inputs:
            if kind in ABOUT_FILES and reader != BY_THE_KERNEL and not path.endswith(".py"):
                is_only_passed = kind is Kind.PATH and os.path.isdir(path)
                if may_be_shared(path) and not is_only_passed:
                    scope.uses.add(A_FILE + os.path.basename(path))

    def _settle(self, *, is_last: bool = False) -> None:
        """Put all that has happened since the last call down to the innermost scope."""
        scope = self._scopes[-1]
        try:
            self._hear_others(scope)
            has_run = self._hear_calls(scope)
            if has_run or is_last or scope.code is not None:
                scope.uses |= self.slots.caches_hit()
                scope.left |= self.slots.changed(scope.names, scope.files)
            if scope.code is not None:
                self._look_at_settings(scope)
                if is_last:
                    self._add_module(scope)
        except Exception as error:  # It would be raised in the user's import, or fail their test.
            why = f"what it keeps could not be looked at ({type(error).__name__})"
            scope.inputs.add(Input(Kind.UNSEEN, why))

    def _hear_calls(self, scope: Scope) -> bool:
        codes = self._calls.take()
        for code in codes:
            address = address_of(code)
            if address in self._entrances:
                scope.uses.add(COMPILED.name)
                scope.left.add(COMPILED)
                continue
            if address not in self._codes:
                place = code.co_filename, code.co_firstlineno
                self._codes[address] = code, place, names_in(code)
            _, place, names = self._codes[address]
            scope.ran.add(place)
            scope.files.add(place[0])
            scope.names |= names
        return bool(codes)

    def _hear_others(self, scope: Scope) -> None:
        """Take what other processes and native code have read."""
        heard = self._log.take() if self._log is not None else set()
        for what in self._watch.take() if self._watch is not None else ():
            # pytest lists every folder as it collects.
            if what.kind is not Kind.FOLDER or scope.file != EVERY_TEST:
                heard.add(what)
        for what in heard:
            self.read(what, by_project=True)

    def _look_at_settings(self, scope: Scope) -> None:
        settings = self._settings.read()
        if settings != self._last_settings:
            scope.left.add(ANYTHING)
        self._last_settings = settings

    def _add_module(self, scope: Scope) -> None:
        assert scope.file is not None
        for module in reversed(list(sys.modules.values())):
            if issubclass(type(module), ModuleType) and file_of(module) == scope.file:
                self.slots.add_module(module, scope.file, scope.names_in_module)
                return

    @contextlib.contextmanager
    def scope(self, file: str | None = None, *, uses_children: bool = True) -> Iterator[Scope]:
        """It is whole once it has ended. It may hand work to a child that is already there."""
        self._end_finished_imports()
        self._settle()
        self._scopes.append(scope := Scope(file))
        if file is not None:  # Tests may have changed them since the last import.
            self._last_settings = self._settings.read()
        elif uses_children and self._log is not None:
            scope.inputs |= self._log.of_the_living()
        try:
            yield scope
        finally:
            self._end(scope)

    def add_to_files(self, files: Iterable[str], inputs: set[Input]) -> None:
        for file in files:
            self._unsent[file] |= inputs

    def _find_modules(self) -> None:
        if len(sys.modules) == len(self._modules_seen):
            return
        modules = dict(sys.modules)
        for name in modules.keys() - self._modules_seen:
            file = file_of(modules[name]) or ""
            if is_own(file):
                self._new_modules[name] = file
            elif file.endswith(EXTENSIONS) and not is_dependency(file):
                self._new_modules[name] = file
                self._scopes[0].inputs.add(Input(Kind.FILE, file))
            elif "." in name:
                self._new_submodules.add(name)
            elif file and name not in sys.stdlib_module_names:
                top = os.path.dirname(file) if file.endswith("__init__.py") else file
                self._scopes[0].inputs.add(Input(Kind.INSTALLED, top))
        self._modules_seen = set(modules)

    def take(self) -> Recorded | None:
        """Return what is new, apart from the inputs of tests and fixtures."""
        self._find_modules()
        whole_run = self._scopes[0]
        new = whole_run.everything() - self._sent
        if new:
            self._sent |= new
            self._unsent[EVERY_TEST] |= new
        whole_run.ran = set()
        whole_run.inputs = set()
        left = self._left_by_imports | self.slots.exported
        if not (self._unsent or self._new_modules or left or self._written):
            return None
        recorded = Recorded(
            by_file={file: frozenset(inputs) for file, inputs in self._unsent.items()},
            modules=self._new_modules,
            submodules=frozenset(self._new_submodules),
            folders=own_import_folders(),
            left=frozenset(left),
            written=frozenset(self._written),
            importers=self._importers,
        )
        self._importers = {}
        self._new_submodules = set()
        self._unsent = defaultdict(set)
        self._new_modules = {}
        self._left_by_imports = set()
        self.slots.exported = set()
        self._written = set()
        return recorded

    def settle(self) -> None:
        """Call this before `take`, if something has run outside every scope."""
        self._end_finished_imports()
        self._settle()
