"""The held modules, and taking them out of sight."""

import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torchrig
from torchrig._probes.held.events import Event
from torchrig._probes.installed import is_installed

_OURS = os.path.join(os.path.dirname(torchrig.__file__), "")
_ABSENT: Any = object()
Origin = str | tuple[str, ...] | None
"""A module's file, a namespace package's folders, or None for one that is not found."""


def origin_of(spec: ModuleSpec | None) -> Origin:
    if spec is None:
        return None
    return spec.origin or tuple(spec.submodule_search_locations or ())


def is_holdable(origin: Origin) -> bool:
    """Say whether it is Python's, an installed package's or torchrig's, and not the project's."""
    if isinstance(origin, tuple):
        return all(map(is_holdable, origin))
    if origin is None or origin in ("built-in", "frozen"):
        return True
    return origin.startswith(_OURS) or is_installed(origin)


def is_rewritten(spec: ModuleSpec) -> bool:
    """Say whether pytest rewrites its assertions. torchrig's own have no need of that."""
    return hasattr(spec.loader, "mark_rewrite") and not spec.name.startswith("torchrig.")


def installed_search_path() -> tuple[str, ...]:
    return tuple(each for each in sys.path if isinstance(each, str) and is_installed(each))


def namespace_of(module: object) -> dict[str, Any]:
    """Return its variables, without waking a module that loads lazily."""
    return (
        object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    )


class Binding(NamedTuple):
    """A variable of an earlier module that has come to hold something of a later one's."""

    namespace: dict[str, Any]
    name: str
    before: object
    after: object

    def undo(self) -> None:
        if self.before is _ABSENT:
            del self.namespace[self.name]
        else:
            self.namespace[self.name] = self.before

    def redo(self) -> None:
        self.namespace[self.name] = self.after


@dataclass(slots=True, eq=False)
class Held:
    """One module, with all that its own code did while it was imported."""

    name: str
    origin: Origin
    is_rewritten: bool
    search_path: tuple[str, ...]
    """The installed part of `sys.path`."""
    began: int
    entries: dict[str, Any] = field(default_factory=dict)
    """Its own in `sys.modules`, and any that it put there itself."""
    imports: dict[str, None] = field(default_factory=dict)
    """What it imported, whether or not that was loaded already."""
    lookups: dict[str, Origin] = field(default_factory=dict)
    """The top-level modules that it looked for."""
    events: list[tuple[int, Event]] = field(default_factory=list)
    """Each with its place in the order of all."""
    bindings: list[Binding] = field(default_factory=list)


def _home_of(value: object) -> object:
    """Name the module that a module, a function or a class is of."""
    if issubclass(type(value), ModuleType):
        return namespace_of(value).get("__name__")
    if type(value) is FunctionType:
        return value.__globals__.get("__name__")
    return type.__getattribute__(value, "__module__") if issubclass(type(value), type) else None


class Holdings:
    """All that a fork server holds."""

    def __init__(self) -> None:
        self.by_name: dict[str, Held] = {}
        """Under each name that one has in `sys.modules`."""
        self.visible = dict(sys.modules)
        """What the server needed for itself, and cannot hide."""
        self.written_variables: set[str] = set()
        self.as_hidden: dict[str, dict[str, Any]] = {}
        """The variables of the modules that a suite is most likely to patch."""
        self._places: dict[str, int] = {}
        """Where each name stood in `sys.modules`."""
        self._as_imported: dict[str, tuple[int, dict[str, Any]]] = {}
        for name, module in self.visible.items():
            self._as_imported[name] = 0, dict(namespace_of(module))

    def add(self, held: Held, ended: int) -> None:
        for name, module in held.entries.items():
            self.by_name[name] = held
            self._as_imported[name] = ended, dict(namespace_of(module))

    def _late_bindings(self, name: str) -> Iterator[tuple[Held, Binding]]:
        """Such as a submodule's name in its package, a lazy module's cache, or a patch."""
        ended, then = self._as_imported[name]
        namespace = namespace_of(sys.modules.get(name))
        for key, value in list(namespace.items()):
            before = then.get(key, _ABSENT)
            home = None if value is before else _home_of(value)
            owner = self.by_name.get(home) if isinstance(home, str) else None
            if owner is None or owner.began <= ended:
                continue
            # Anything else may go with a flag that says that it has been set.
            is_cache = "__getattr__" in namespace or type(sys.modules[name]) is not ModuleType
            if home == f"{name}.{key}" or is_cache or callable(before):
                yield owner, Binding(namespace, key, before, value)

    def hide(self) -> None:
        for held in self.by_name.values():
            held.bindings = []
        for name in self._as_imported:
            for owner, binding in self._late_bindings(name):
                owner.bindings.append(binding)
                binding.undo()
        self._places = {name: place for place, name in enumerate(sys.modules)}
        for name, held in list(self.by_name.items()):
            if name in sys.modules:
                held.entries[name] = sys.modules.pop(name)
            else:  # Something has removed it, so a run would import it anew too.
                del self.by_name[name], held.entries[name]
        self.as_hidden = {
            name: dict(namespace_of(self.module(name)))
            for name in (*self.visible, *self.by_name)
            if name.count(".") <= 1 and not name.startswith(("torchrig", "_"))
        }

    def show(self, chosen: Collection[Held] | None = None) -> None:
        """Put these modules, or all, back in their order: pickle searches `sys.modules` in turn."""
        if chosen is None:
            chosen = dict.fromkeys(self.by_name.values())
        entries = [entry for held in chosen for entry in held.entries.items()]
        entries.sort(key=lambda entry: self._places.get(entry[0], 0))
        sys.modules.update(entries)
        for held in chosen:
            for binding in held.bindings:
                binding.redo()

    def module(self, name: str) -> Any:
        held = self.by_name.get(name)
        return self.visible.get(name) if held is None else held.entries[name]

    def packages(self) -> list[str]:
        """Name those that are neither Python's nor torchrig's."""
        names = (name for name, held in self.by_name.items() if name == held.name)
        others = {name for name in names if "." not in name} - sys.stdlib_module_names
        return sorted(name for name in others if not name.startswith("_"))
