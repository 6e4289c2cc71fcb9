"""Answering a run's imports with held modules, and learning of those that are not held."""

import os
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import ModuleSpec
from operator import itemgetter
from types import ModuleType
from typing import Any, NoReturn

from torchrig import _patches
from torchrig._probes import imports
from torchrig._probes.held import events, lookups, modules, variables
from torchrig._probes.held.events import StaleError
from torchrig._probes.held.learning import Log
from torchrig._probes.held.modules import Held, Holdings, Origin

_BOOTSTRAP: Any = sys.modules["importlib._bootstrap"]


def _is_measured(package: str) -> bool:
    """Say whether coverage.py has been asked for an installed package's lines."""
    coverage = modules.namespace_of(sys.modules.get("coverage")).get("Coverage")
    current = coverage and coverage.current()
    if not current:
        return False
    config = current.config
    wanted = [*(config.source or ()), *config.source_pkgs, *config.run_include]
    return any(package in each.replace(".", "/").split("/") for each in wanted)


def _announce(found: Iterable[events.Event], looked_for: Collection[str]) -> None:
    names = set()
    prefixes: set[str] = set()
    paths = set()
    for event in found:
        if type(event) is events.ReadVariable:
            names.add(event.name)
        elif type(event) is events.ScannedVariables:
            prefixes.update(event.prefixes)
        elif type(event) is events.Touched:
            paths.add(event)
    sys.audit(imports.HELD_IMPORT, names, prefixes, looked_for, paths)


class Revealer:
    """Serves one run. Make it in the run's first process, whose forks then have it too."""

    def __init__(
        self,
        holdings: Holdings,
        log: Log,
        unread: Collection[tuple[tuple[str, ...], str]],
        on_stale: Callable[[StaleError], NoReturn],
    ) -> None:
        """`unread` has the variables that some libraries are known not to name."""
        self._holdings = holdings
        self._log = log
        self._unread = set(unread)
        self._on_stale = on_stale
        self._first_process = os.getpid()
        self._revealed: set[Held] = set()
        self._find_spec = _BOOTSTRAP._find_spec
        self._is_inert: Callable[[str], bool] | None = None

    def limit_to(self, is_inert: Callable[[str], bool]) -> None:
        """From now on imports are a test's own. Learn only of those that no other could notice."""
        self._is_inert = is_inert

    def _is_worth_holding(self, name: str) -> bool:
        return self._is_inert is None or self._is_inert(name) or name.startswith("torchrig.")

    def install(self) -> None:
        tops = (name for name in self._holdings.visible if "." not in name)
        specs = (modules.namespace_of(sys.modules[name]).get("__spec__") for name in tops)
        origins = {spec.name: modules.origin_of(spec) for spec in specs if spec is not None}
        for _, error in lookups.moved(origins, is_same_path=True):
            self._on_stale(error)
        _patches.IMPORTER.put(_BOOTSTRAP, _find_spec=self._find)

    @property
    def runs_tests(self) -> bool:
        return os.getpid() != self._first_process

    def may_read(self, libraries: tuple[str, ...], name: str) -> bool:
        if (libraries, name) in self._unread:
            return False
        if variables.is_named_in(libraries, name):
            return True
        self._unread.add((libraries, name))
        self._log.add_unread(libraries, name)
        return False

    def differing(self, then: variables.Snapshot) -> list[str]:
        """Leave out one that another held import had set, if this run has not come to that."""
        written = self._holdings.written_variables
        names = variables.differing(then)
        return [name for name in names if name not in written or variables.value_of(name)]

    def _find(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        spec: ModuleSpec | None = self._find_spec(name, path, target)
        held = self._holdings.by_name.get(name)
        if spec is None or target is not None or held in self._revealed:
            return spec
        origin = modules.origin_of(spec)
        if held is None or held.name != name:
            if modules.is_holdable(origin) and self._is_worth_holding(name):
                rewritten = modules.is_rewritten(spec)
                self._log.add_import(name, is_rewritten=rewritten, runs_tests=self.runs_tests)
            return spec
        if origin != held.origin:
            self._stale(held, StaleError(f"{name} is now found elsewhere"))
        if modules.is_rewritten(spec) != held.is_rewritten:
            self._stale(held, StaleError("pytest would rewrite its assertions otherwise"))
        return ModuleSpec(name, self, origin=spec.origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Have Python make a stand-in, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        wanted = self._holdings.by_name[module.__name__]
        try:
            self._reveal(wanted)
        except StaleError as error:
            self._stale(wanted, error)

    def _stale(self, held: Held, error: StaleError) -> NoReturn:
        error.module = error.module or held.name
        self._on_stale(error)

    def _closure(self, wanted: Held) -> tuple[list[Held], set[str]]:
        """Return the hidden modules that an import needs, and the names of the others."""
        by_name = self._holdings.by_name
        found = {wanted: None}
        names: set[str] = set()
        pending = [wanted]
        while pending:
            new = pending.pop().imports.keys() - names
            names |= new
            for held in filter(None, map(by_name.get, new)):
                if held not in found and held not in self._revealed:
                    found[held] = None
                    pending.append(held)
        used = {name for name in names if by_name.get(name) not in found}
        return sorted(found, key=lambda each: each.began), used

    def _check_modules(self, wanted: Held, hidden: list[Held], used: set[str]) -> None:
        """Look for what the suite has done to the modules that an import would have come upon."""
        holdings = self._holdings
        loaded = sys.modules
        stubs = [held.name for held in hidden if held.name in loaded]
        stubs += [n for n in used - {"__main__"} if loaded.get(n) is not holdings.module(n)]
        if stubs:
            raise StaleError(f"the suite replaces or removes {stubs[0]}", is_lasting=True)
        if _is_measured(wanted.name.partition(".")[0]):
            raise StaleError("its coverage is measured", is_lasting=True)
        # A cold run's fork server would import an inert module ahead too.
        if self._is_inert is None or not self._is_inert(wanted.name):
            for name in used & holdings.as_hidden.keys():
                if (patch := lookups.patched(name, holdings.as_hidden[name])) is not None:
                    raise StaleError(f"the suite patches {patch} first", is_lasting=True)

    def _check_lookups(self, hidden: list[Held]) -> dict[str, Origin]:
        looked_for: dict[str, Origin] = {}
        for held in hidden:
            looked_for |= held.lookups
        for name in looked_for.keys() & sys.modules.keys():
            if looked_for.pop(name) is None:
                raise StaleError(f"the suite puts its own {name} in place", is_lasting=True)
        path = modules.installed_search_path()
        is_same_path = all(each == path for each in {held.search_path for held in hidden})
        for _, error in lookups.moved(looked_for, is_same_path=is_same_path):
            raise error
        return looked_for

    def _reveal(self, wanted: Held) -> None:
        hidden, used = self._closure(wanted)
        self._check_modules(wanted, hidden, used)
        looked_for = self._check_lookups(hidden)
        self._revealed.update(hidden)
        self._holdings.show(hidden)
        names = [held.name for held in hidden]
        with imports.announcing(names):
            found = [event for held in hidden for event in held.events]
            in_order = [event for _, event in sorted(found, key=itemgetter(0))]
            for event in in_order:
                event.repeat(self)
            _announce(in_order, [name for name, origin in looked_for.items() if origin is None])
