"""Putting each input down to the import, the fixture or the test that was running."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

from torchrig._probes import machine
from torchrig._probes.inputs import children, hooks, memos
from torchrig._probes.inputs.callers import is_own
from torchrig._probes.installed import file_of, is_installed
from torchrig._records.inputs import AMBIENT, EXTENSIONS, Input, Kind, Recorded

_COMPILERS, _CHILDREN = ("compilers",), ("children",)


@dataclass
class Scope:
    """What one import, fixture or test has depended on."""

    file: str | None = None
    codes: dict[int, CodeType] = field(default_factory=dict)
    inputs: set[Input] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    uses: set[object] = field(default_factory=set)
    """Each stands for something that keeps results, and that it has both used and added to."""

    def everything(self) -> set[Input]:
        codes = (code for code in list(self.codes.values()) if code.co_name != "<module>")
        return self.inputs | {Input(Kind.FUNCTION, c.co_filename, c.co_firstlineno) for c in codes}


class Recorder:
    """The listener of one process, and of the workers that are forked from it."""

    def __init__(self, *, leaves_trace: bool) -> None:
        self._scopes = [Scope("")]
        self._codes = self._scopes[0].codes
        self._unsent: dict[str, set[Input]] = defaultdict(set)
        self._sent: set[Input] = set()
        self._modules: dict[str, ModuleType] = {}
        self._new_modules: dict[str, str] = {}
        self._names_seen: set[str] = set()
        self._caches: dict[Any, tuple[int, int]] = {}
        self._variables: dict[str, memos.Variables] = {}
        self._kept: dict[object, set[Input]] = defaultdict(set)
        """The inputs of the results that each cache or variable holds."""
        self._log: children.Log | None = None
        self._writer: children.Writer | None = None
        self._launched = 0
        self._find_modules()
        self._scopes[0].inputs |= {Input(Kind.SOURCE, file) for file in self._modules}
        self._hooks = hooks.Hooks(self, leaves_trace=leaves_trace)
        os.register_at_fork(after_in_child=self._on_fork)

    def follow_children(self, folder: str | None) -> None:
        """Until now, a fork has been a worker."""
        self._log = children.Log(folder)

    def _on_fork(self) -> None:
        if self._log is not None:
            self._writer = children.Writer(self._log.path)

    def ran(self, code: CodeType) -> None:
        if self._writer is None:
            self._codes[id(code)] = code
        else:
            self._writer.ran(code)

    def read(self, what: Input, *, by_project: bool) -> None:
        scope = self._scopes[-1]
        if what.kind is Kind.VARIABLE and not by_project:
            if not what.name.startswith(AMBIENT):  # A library may read it only once.
                self._scopes[0].inputs.add(what)
        elif self._writer is not None:
            self._writer.read(what, by_project=True)
        elif what.kind is Kind.FILE and what.name.endswith(EXTENSIONS):
            self._scopes[0].inputs.add(what)  # It stays loaded.
        elif (by_project or scope.file is None) and what.name not in scope.written:
            scope.inputs.add(what)

    def wrote(self, path: str) -> None:
        self._scopes[-1].written.add(path)

    def used_a_compiler(self) -> None:
        self._scopes[-1].uses.add(_COMPILERS)

    def started_python(self) -> None:
        if self._writer is not None:
            self._writer.started_python()
        elif self._log is None:
            self.read(Input(Kind.UNSEEN, "it starts Python as it is imported"), by_project=True)
        else:
            self._launched += 1

    def begin_import(self, file: str) -> None:
        if self._writer is not None:
            self._writer.begin_import(file)
            return
        self._scopes[-1].inputs.add(Input(Kind.MODULE, file))
        self._push(Scope(file))

    def end_import(self, file: str) -> None:
        if self._writer is None and any(scope.file == file for scope in self._scopes):
            while self._pop().file != file:  # An import that raised has had no end.
                pass

    def _push(self, scope: Scope) -> None:
        self._scopes.append(scope)
        self._codes = scope.codes

    def _pop(self) -> Scope:
        scope = self._scopes.pop()
        self._codes = self._scopes[-1].codes
        scope.inputs = scope.everything()
        try:
            self._pass_results_on(scope)
        except Exception as error:  # It would be raised in the user's import, or fail their test.
            why = f"what it keeps could not be looked at ({type(error).__name__})"
            scope.inputs.add(Input(Kind.UNSEEN, why))
        if scope.file is not None:
            self._unsent[scope.file] |= scope.inputs
        return scope

    @contextlib.contextmanager
    def scope(self, file: str | None = None, *, is_apart: bool = False) -> Iterator[Scope]:
        """Its `inputs` are whole once it has ended. One apart lacks what children did before."""
        self._hooks.resume()
        if is_apart:
            self._hear_children(self._scopes[-1])
        may_use_children = self._log is not None and not is_apart
        has_children = may_use_children and bool(machine.children(os.getpid()))
        self._push(scope := Scope(file, uses={_CHILDREN} if has_children else set()))
        try:
            yield scope
        finally:
            while self._scopes[-1] is not scope:
                self._pop()
            self._hear_children(scope)
            self._pop()

    def _hear_children(self, scope: Scope) -> None:
        if self._log is None or self._writer is not None:
            return
        inputs, spare = self._log.take()
        if self._launched > spare:
            inputs.add(Input(Kind.UNSEEN, "it starts a Python that could not be followed"))
        self._launched = 0
        scope.inputs |= {each for each in inputs if each.name not in scope.written}
        if _CHILDREN in scope.uses:  # One that lasts tells of each input only once.
            scope.uses.remove(_CHILDREN)
            scope.inputs |= self._kept[_CHILDREN]
        self._kept[_CHILDREN] |= {each for each in inputs if each.kind is not Kind.UNSEEN}

    def _find_modules(self) -> None:
        if len(sys.modules) == len(self._names_seen):
            return
        modules = dict(sys.modules)
        for name in modules.keys() - self._names_seen:
            file = file_of(modules[name]) or ""
            if is_own(file) or (file.endswith(EXTENSIONS) and not is_installed(file)):
                self._modules[file], self._new_modules[name] = modules[name], file
        self._names_seen = set(modules)

    def _pass_results_on(self, scope: Scope) -> None:
        """A cache's hit runs no code, so it stands for all that ran when the cache was filled."""
        self._find_modules()
        used, filled = set(scope.uses), set(scope.uses)
        if (module := self._modules.get(scope.file or "")) is not None:
            self._variables[str(scope.file)] = variables = memos.Variables(module)
            self._caches |= {c: (0, 0) for c in variables.caches() if c not in self._caches}
        for cache, before in self._caches.items():
            if (now := cache.cache_info()[:2]) != before:
                used.add(cache)
                filled.update([cache] * (now[1] != before[1] or now[0] < before[0]))
                # An enclosing scope may have done it, and so looks again.
                self._caches[cache] = now if len(self._scopes) == 1 else before
        codes = list(scope.codes.values())
        names = {code.co_name for code in codes}.union(*(code.co_names for code in codes))
        for file in {code.co_filename for code in codes} & self._modules.keys() - {scope.file}:
            if file in self._variables:
                filled |= self._variables[file].changed(names, remember=len(self._scopes) == 1)
            else:
                self._variables[file] = memos.Variables(self._modules[file])
        used |= names & self._kept.keys()
        for each in used & self._kept.keys():
            scope.inputs |= self._kept[each]
        for each in filled:
            self._kept[each] |= scope.inputs

    def add_to_files(self, files: Iterable[str], inputs: set[Input]) -> None:
        for file in files:
            self._unsent[file] |= inputs

    def take(self) -> Recorded | None:
        """Return what is new, apart from the inputs of tests and fixtures."""
        self._find_modules()
        if new := self._scopes[0].everything() - self._sent:
            self._sent |= new
            self._unsent[""] |= new
        if not (self._unsent or self._new_modules):
            return None
        by_file = {file: frozenset(inputs) for file, inputs in self._unsent.items()}
        modules, self._new_modules, self._unsent = self._new_modules, {}, defaultdict(set)
        folders = [os.path.abspath(each) for each in map(str, sys.path)]
        return Recorded(
            by_file, modules, [each for each in folders if is_own(os.path.join(each, "a.py"))]
        )
