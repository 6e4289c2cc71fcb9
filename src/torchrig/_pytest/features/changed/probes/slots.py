"""Noticing what an import, a fixture or a test has changed in a module, a class or a fixture."""

import gc
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from torchrig._probes.installed import file_of
from torchrig._pytest.features.changed.probes.callers import is_own
from torchrig._pytest.features.changed.probes.calls import address_of
from torchrig._pytest.features.changed.probes.fingerprints import (
    ATOMS,
    CACHE,
    Fingerprint,
    fingerprint,
)
from torchrig._pytest.features.changed.probes.journal import Journal
from torchrig._pytest.features.changed.probes.names import RUNS, STORED
from torchrig._records.inputs import ANYTHING, Slot

# Their own variables are settings, which are watched apart, or bookkeeping.
_CORE = frozenset({*sys.stdlib_module_names, "torch", "numpy", "pytest", "_pytest"})
_DEPTH_IN_LIBRARIES = 3
_OF_TOOLS = ("@", "___", "__compiled_fn", "__resume_at", "__builtins_dict", "__import_")
"""pytest and dynamo add variables with such names to the project's modules."""
_ABSENT = object()


def _is_class(value: object) -> bool:
    return issubclass(type(value), type)  # isinstance would wake a lazy proxy.


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _unwrapped(value: Any) -> Any:
    kind = type(value)
    if kind is staticmethod or kind is classmethod:
        return value.__func__
    return value.fget if kind is property else value


def _cache_of(value: Any) -> Any:
    value = _unwrapped(value)
    while type(value) is FunctionType and "__wrapped__" in vars(value):
        value = vars(value)["__wrapped__"]
    return value if type(value) is CACHE else None


def _is_pythons(name: object, value: object) -> bool:
    """Python and its libraries keep their notes under names such as `__annotations__`."""
    if not isinstance(name, str) or name.startswith(_OF_TOOLS):
        return True
    is_special = name.startswith("__") and name.endswith("__")
    return is_special and type(value) not in (FunctionType, CACHE)


def _home_if_exported(name: str, value: Any) -> str | None:
    """Return the file of a module, class or function that has been put under its own name."""
    if _is_module(value):
        own_name = vars(value).get("__name__", "")
        module = value
    elif _is_class(value) or type(value) is FunctionType:
        own_name = value.__name__
        module = sys.modules.get(value.__module__)
    else:
        return None
    return (file_of(module) or "") if own_name.rpartition(".")[2] == name else None


@dataclass(eq=False)
class Namespace:
    """The variables of a module, a class or a fixture, as they were last seen."""

    values: Mapping[str, Any]
    owner: str
    file: str
    is_class: bool = False
    is_foreign: bool = False
    bound: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    """Each one's address and, unless it is held, its fingerprint."""
    addresses: tuple[int, ...] = ()


@dataclass(eq=False)
class _Holding:
    """One object that can change, with every slot that it is in."""

    address: int
    number: int | None
    misses: int | None
    """If it is a cache."""
    slots: set[tuple[Namespace, str]] = field(default_factory=set)
    overlaps: set["_Holding"] = field(default_factory=set)

    def value(self) -> object:
        for namespace, name in self.slots:
            value = namespace.values.get(name, _ABSENT)
            if address_of(value) == self.address:
                return value
        return _ABSENT


def _is_a_librarys_doing(namespace: Namespace, name: str, value: Any, names: set[str]) -> bool:
    """torch wraps methods of its own and of the project's, as it first meets them."""
    if STORED + name in names:
        return False
    if type(value) is FunctionType:
        is_a_wrapper = namespace.is_class and "__wrapped__" in vars(value)
        return not is_own(value.__code__.co_filename) and (namespace.is_foreign or is_a_wrapper)
    return namespace.is_foreign


def _misses(value: object) -> int | None:
    cache = _cache_of(value)
    return None if cache is None else int(cache.cache_info().misses)


def _keeps_a_none(value: object) -> bool:
    """Say whether a cache is there to skip an effect, as that of a `warn_once` is."""
    held = gc.get_referents(_cache_of(value))
    tables = [each for each in held if type(each) is dict and "__wrapped__" not in each]
    results = [each for table in tables for each in table.values()]
    return any(each is None for each in (*held, *results))


def _is_defined_in(file: str, value: object) -> bool:
    function: Any = value
    if type(function) is FunctionType:
        function = vars(function).get("__wrapped__", function)
    return type(function) is FunctionType and function.__code__.co_filename == file


def _keys(namespace: Namespace, name: str, value: object) -> list[str | tuple[str, str]]:
    """List the names that call for a look inside a value. One with a file counts only there.

    Many files have a function or a method of one name, and a look at each would cost too much.
    """
    file = namespace.file
    is_method = namespace.is_class and type(_unwrapped(value)) is FunctionType
    if is_method and _misses(value) is None:
        return [(file, name), (file, RUNS + name)]
    if _is_defined_in(file, value):
        return [name, (file, RUNS + name)]
    return [name, RUNS + name]


class Slots:
    """Code reaches a slot by its name or its owner's, so only those named are looked at.

    No value is kept alive, and a change that has been undone is none.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._namespaces: dict[int, Namespace] = {}
        self._values: list[Mapping[str, Any]] = []
        self._sizes: list[int] = []
        self._touched_by: dict[str, set[Namespace]] = defaultdict(set)
        """By a file, by a name for the namespace, or by the name of an atom in it."""
        self._holdings: dict[int, _Holding] = {}
        self._named: dict[str | tuple[str, str], set[_Holding]] = defaultdict(set)
        self._hits: dict[_Holding, int] = {}
        """For each cache, its count of hits when it was last seen."""
        self._owners: dict[int, _Holding] = {}
        self.exported: set[Slot] = set()
        """Names that have come to stand for what another file defines, as in a lazy module.

        A new class counts too, since its bases list it.
        """

    def add_module(self, module: ModuleType, file: str, names: Collection[str]) -> None:
        """Add one of the project's, with its classes and what its `names` reach in libraries."""
        values = vars(module)
        module_name = str(values.get("__name__"))
        own = Namespace(values, module_name.rpartition(".")[2], file)
        self._add(module, own)
        pending = [(each, 1) for each in list(values.items())]
        for (name, value), depth in pending:
            if not (_is_class(value) or _is_module(value)):
                continue
            if _is_class(value) and vars(value).get("__module__") == module_name:
                if self._add(value, Namespace(vars(value), value.__name__, file, is_class=True)):
                    pending += [(each, depth) for each in vars(value).items()]
                    self.exported.add(Slot("", "__subclasses__", is_cache=True, through=file))
            elif depth <= _DEPTH_IN_LIBRARIES:
                pending += [(each, depth + 1) for each in self._add_foreign(value, name, names)]
            known = self._namespaces.get(address_of(value))
            if known is not None:
                self._touched_by[name].add(known)

    def _add_foreign(self, owner: Any, name: str, names: Collection[str]) -> list[tuple[str, Any]]:
        """Add a library's module or class, and return what the project names in it."""
        module_name = str(vars(owner).get("__name__" if _is_module(owner) else "__module__"))
        package = module_name.partition(".")[0]
        if package in ("sys", "torchrig") or is_own(file_of(sys.modules.get(module_name)) or ""):
            return []
        values = vars(owner)
        self._add(owner, Namespace(values, name, "", _is_class(owner), is_foreign=True))
        named = [(each, values[each]) for each in names if each in values]
        for each, value in named if package not in _CORE else ():
            if not (callable(value) or _is_pythons(each, value)):
                self._bind(self._namespaces[address_of(owner)], each, value)
        return named

    def add_object(self, owner: object, name: str) -> None:
        """Add one that the project may hang things on, such as pytest's configuration."""
        self._add(owner, Namespace(vars(owner), name, "", is_foreign=True))

    def add_value(self, name: str, value: object, file: str) -> Namespace:
        """Add one that is handed to tests. It is kept until `remove` is called."""
        namespace = Namespace({name: value}, "", file)
        self._bind(namespace, name, value)
        return namespace

    def remove(self, namespace: Namespace) -> None:
        for name in list(namespace.bound):
            self._unbind(namespace, name)
        namespace.values = {}

    def _add(self, owner: object, namespace: Namespace) -> bool:
        if self._namespaces.setdefault(address_of(owner), namespace) is not namespace:
            return False
        self._values.append(namespace.values)
        self._sizes.append(len(namespace.values))
        self._touched_by[namespace.owner].add(namespace)
        self._touched_by[namespace.file or namespace.owner].add(namespace)
        items = list(namespace.values.items())
        namespace.addresses = tuple(address_of(value) for _, value in items)
        for name, value in items:
            if namespace.is_foreign or _is_pythons(name, value):
                namespace.bound[name] = address_of(value), None
            else:
                self._bind(namespace, name, value)
        return True

    def _bind(self, namespace: Namespace, name: str, value: object) -> int | None:
        """Note what a slot holds, and return its fingerprint."""
        address = address_of(value)
        holding = self._holdings.get(address)
        if holding is None or holding.value() is not value:
            found = fingerprint(value)
            may_gain_attributes = type(value) is FunctionType and not namespace.is_class
            if not (found.parts or found.number is None or may_gain_attributes):
                namespace.bound[name] = address, found.number
                if type(value) in ATOMS:
                    self._touched_by[name].add(namespace)
                return found.number
            holding = self._holdings[address] = _Holding(address, found.number, _misses(value))
            self._note_parts(holding, found)
            if holding.misses is not None:
                self._hits[holding] = _cache_of(value).cache_info().hits
        namespace.bound[name] = address, None
        holding.slots.add((namespace, name))
        for key in _keys(namespace, name, value):
            self._named[key].add(holding)
        return holding.number

    def _unbind(self, namespace: Namespace, name: str) -> int | None:
        """Forget what a slot held, and return its last fingerprint."""
        address, number = namespace.bound.pop(name, (0, None))
        holding = self._holdings.get(address)
        if holding is None or (namespace, name) not in holding.slots:
            return number
        holding.slots.remove((namespace, name))
        if not holding.slots:
            del self._holdings[address]
            self._hits.pop(holding, None)
            for spelling in (name, RUNS + name):
                self._named[spelling].discard(holding)
                self._named[namespace.file, spelling].discard(holding)
        return holding.number

    def _note_parts(self, holding: _Holding, found: Fingerprint) -> None:
        for other in {self._owners[each] for each in found.parts & self._owners.keys()}:
            if other is not holding and other.slots:
                for each in (other, *other.overlaps):
                    each.overlaps.add(holding)
                    holding.overlaps.add(each)
        self._owners.update(dict.fromkeys(found.parts, holding))

    def caches_hit(self) -> set[str]:
        """Name the caches that have given out a result since the last call.

        A hit runs none of the project's code, and `len(data)` or a library makes one unnamed.
        """
        names: set[str] = set()
        for holding, before in self._hits.items():
            cache = _cache_of(holding.value())
            if cache is None:
                continue
            hits = cache.cache_info().hits
            if hits != before:
                self._hits[holding] = hits
                names.update(name for _, name in holding.slots)
        return names

    def changed(self, names: set[str], files: set[str]) -> set[Slot]:
        """Return what has changed since it was last seen, given what some code names and is in."""
        methods = {(file, name) for file in files for name in names if (file, name) in self._named}
        holdings = {each for key in names & self._named.keys() for each in self._named[key]}
        holdings.update(*(self._named[key] for key in methods))
        touched = {
            each
            for held in holdings
            for each, _ in held.slots
            if each.owner and not each.is_foreign
        }
        for key in (names | files) & self._touched_by.keys():
            touched |= self._touched_by[key]
        sizes = list(map(len, self._values))
        if sizes != self._sizes:
            pairs = zip(self._namespaces.values(), sizes, self._sizes, strict=True)
            touched.update(namespace for namespace, now, before in pairs if now != before)
            self._sizes = sizes
        found = set(self._changed_inside(holdings))
        for namespace in touched:
            if tuple(map(address_of, namespace.values.values())) != namespace.addresses:
                found.update(self._rebound(namespace, names))
        return found

    def _changed_inside(self, holdings: set[_Holding]) -> Iterator[Slot]:
        pending = list(holdings)
        for holding in pending:
            value = holding.value()
            if value is _ABSENT:
                continue
            before = holding.address, holding.number
            if holding.number is not None:  # One that could not be read is not tried again.
                found = fingerprint(value)
                if found.number == holding.number:
                    continue
                holding.number = found.number
                self._note_parts(holding, found)
            misses = holding.misses
            holding.misses = _misses(value)
            is_cache = misses != holding.misses and not _keeps_a_none(value)
            for namespace, name in holding.slots:
                slots = list(self._slots(namespace, name, is_cache=is_cache))
                self._journal.note(namespace.values, name, before, slots, is_inside=True)
                yield from slots
            pending += holding.overlaps - holdings
            holdings |= holding.overlaps

    def _slots(self, namespace: Namespace, name: str, *, is_cache: bool = False) -> Iterator[Slot]:
        yield Slot(namespace.file, name, namespace.owner, is_cache)
        if namespace.is_class and callable(_unwrapped(namespace.values.get(name))):
            # A library may call a method that the project never names.
            yield Slot(namespace.file, namespace.owner, "", is_cache)

    def _rebound(self, namespace: Namespace, names: set[str]) -> Iterator[Slot]:
        values = dict(namespace.values)
        namespace.addresses = tuple(map(address_of, values.values()))
        for name in values.keys() | namespace.bound.keys():
            value = values.get(name, _ABSENT)
            was_bound = name in namespace.bound
            old_address = namespace.bound[name][0] if was_bound else None
            if old_address == address_of(value):
                continue
            before = self._unbind(namespace, name)
            if _is_pythons(name, value) or _is_a_librarys_doing(namespace, name, value, names):
                if value is not _ABSENT:
                    namespace.bound[name] = address_of(value), None
                continue
            now = None if value is _ABSENT else self._bind(namespace, name, value)
            home = None if was_bound else _home_if_exported(name, value)
            if home is not None and not namespace.is_class:
                if is_own(home):
                    self.exported.add(Slot(namespace.file, name, namespace.owner, True, home))
            elif now is None or now != before:
                slots = list(self._slots(namespace, name))
                if was_bound and namespace.is_foreign and callable(value):
                    slots.append(ANYTHING)
                self._journal.note(
                    namespace.values, name, (old_address, before), slots, is_inside=False
                )
                yield from slots
