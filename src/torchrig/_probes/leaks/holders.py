"""Finding the chain of references that keeps a block alive.

The search goes forwards from named roots, the user's first, so a tensor that several parties
hold is put down to the one that the user can mend.
"""

import gc
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any, Literal

from torchrig._probes.installed import is_installed, short_path
from torchrig._probes.leaks import census, references
from torchrig._probes.leaks.census import Address, memory_of, tensor_types

KeptBy = Literal["code", "torch", "pytest"]
_Party = Literal["user", "library", "torch", "pytest"]
_Roots = list[tuple[str, object]]

COMPILER = "the caches of torch's compilers"
UNSEEN = "autograd or C++: no Python object refers to it"
HOOKS = "C++, as a tensor's hooks (a cycle through them is never collected)"
_HARNESS = ("_pytest", "pluggy", "torchrig")
_COMPILERS = tuple(
    f"torch.{name}."
    for name in ("_dynamo", "_inductor", "_functorch", "_export", "export", "_guards", "fx", "jit")
)
_ATOMS = frozenset({str, bytes, int, float, bool, type(None), ModuleType})
_MOST_TO_LOOK_UP = 32


@dataclass(frozen=True)
class Holder:
    """The chain of references that keeps a block alive, and whose it is."""

    chain: str
    kept_by: KeptBy = "code"
    sizes: tuple[tuple[int, int], ...] = ()
    """The id and length of each container on the way."""
    has_name: bool = True
    """It starts from a Python name, and not from inside C++."""
    path: Sequence[object] = field(default=(), compare=False, repr=False)
    """The objects on the way. They keep the block alive in their turn."""


def _party(module: str, file: object) -> _Party:
    if module.partition(".")[0] in _HARNESS:
        return "pytest"
    if f"{module}.".startswith(_COMPILERS):
        return "torch"
    is_library = not isinstance(file, str) or is_installed(file)
    return "library" if is_library and module != "__main__" else "user"


def _kept_by(party: _Party, path: list[object]) -> KeptBy:
    if party == "torch" or party == "pytest":
        return party
    # The compiler also hangs its state on weakref.finalize, and on code objects from C++.
    by_compiler = any(f"{type(each).__module__}.".startswith(_COMPILERS) for each in path)
    return "torch" if party == "library" and by_compiler else "code"


def all_objects(frame: FrameType | None) -> list[object]:
    """List what gc.get_objects() would if nothing were frozen, as far as it can be reached."""
    objects = gc.get_objects()
    if gc.get_freeze_count():
        known = set(map(id, objects))
        level: list[object] = [*objects, sys.modules, *(value for _, value in _frame_roots(frame))]
        while level:
            new = {id(each): each for each in gc.get_referents(*level) if gc.is_tracked(each)}
            new |= {id(each): each for each in level if gc.is_tracked(each)}
            level = [each for identity, each in new.items() if identity not in known]
            known.update(new)
            objects += level
    return objects


def container_length(value: object) -> int | None:
    for kind in (dict, list, set, deque):
        if issubclass(type(value), kind):
            return kind.__len__(value)  # type: ignore[arg-type]
    return None


def _frame_roots(own: FrameType | None) -> Iterator[tuple[str, object]]:
    frames: dict[int, FrameType | None] = {**sys._current_frames(), threading.get_ident(): own}
    for frame in frames.values():
        while frame is not None:
            code = frame.f_code
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _HARNESS:
                for name, value in references.local_variables(frame).items():
                    yield f"{short_path(code.co_filename)}: {name} (in {code.co_name})", value
            frame = frame.f_back


class _Search:
    """A breadth-first walk from one party's roots after another's, until all are found."""

    def __init__(self, wanted: Collection[Address]) -> None:
        self.wanted = set(wanted)
        self.found: dict[Address, Holder] = {}
        self.harness: _Roots = []
        self.is_native = False
        self._parents: dict[int, tuple[object, object]] = {}
        self._labels: dict[int, str] = {}
        self._edges: dict[type, Callable[[Any], list[object]] | None] = {}
        self._tensors = tensor_types()

    def wall_off(self, namespace: object) -> None:
        self._parents[id(namespace)] = (namespace, None)

    def run(self, roots: _Roots, party: _Party) -> None:
        parents = self._parents
        queue: deque[object] = deque()
        for label, value in roots:
            if type(value) not in _ATOMS and (party == "pytest" or id(value) not in parents):
                parents[id(value)] = (value, None)
                self._labels[id(value)] = label
                queue.append(value)
        while queue and self.wanted:
            value = queue.popleft()
            kind = type(value)
            if kind in self._tensors:
                self._check(value, party)
            if kind not in self._edges:
                foreign = str(getattr(kind, "__module__", "")).partition(".")[0] in _HARNESS
                self._edges[kind] = None if foreign else references.edges_for(kind)
            edges = self._edges[kind]
            if edges is None and party != "pytest":
                self.harness.append(("pytest", value))
                continue
            for held in (edges or gc.get_referents)(value):
                if type(held) not in _ATOMS and id(held) not in parents:
                    parents[id(held)] = (held, value)
                    queue.append(held)

    def _check(self, tensor: object, party: _Party) -> None:
        for address in self.wanted.intersection(address for address, _ in memory_of(tensor)):
            path = [tensor]
            while (parent := self._parents[id(path[-1])][1]) is not None:
                path.append(parent)
            path.reverse()
            chain = " -> ".join([self._labels[id(path[0])], *references.describe(path)])
            lengths = ((id(each), container_length(each)) for each in path)
            sizes = tuple((identity, size) for identity, size in lengths if size is not None)
            kept_by = _kept_by(party, path)
            holder = Holder(chain, kept_by, sizes, has_name=not self.is_native, path=path[:-1])
            self.found[address] = Holder(COMPILER, kept_by, sizes) if kept_by == "torch" else holder
            self.wanted.remove(address)


def _held_from_outside(wanted: Collection[Address]) -> list[object]:
    """Of the unfrozen objects that reach these blocks, find those with uncounted references."""
    objects = gc.get_objects()
    tensors = tensor_types()
    positions = {id(each): position for position, each in enumerate(objects)}
    referrers = defaultdict(list)
    for position in range(len(objects)):
        for identity in list(map(id, gc.get_referents(objects[position]))):
            if identity in positions:
                referrers[positions[identity]].append(position)
    pending = [
        position
        for position in range(len(objects))
        if type(objects[position]) in tensors
        and any(address in wanted for address, _ in memory_of(objects[position]))
    ]
    reaching = dict.fromkeys(pending)
    while pending:
        for referrer in referrers[pending.pop()]:
            if referrer not in reaching:
                reaching[referrer] = None
                pending.append(referrer)
    objects.append(object())
    ours = sys.getrefcount(objects[-1])
    held = [objects[p] for p in reaching if sys.getrefcount(objects[p]) - ours > len(referrers[p])]
    objects.clear()  # It lists the closure cell that holds it, and that cycle holds everything.
    return held


def _frozen_objects_refer_to(entries: list[object]) -> bool:
    if len(entries) > _MOST_TO_LOOK_UP:
        return True
    wanted = tuple(entries)
    census.collect_garbage()  # Or it would be frozen below.
    before = len(gc.get_referrers(*wanted))
    gc.unfreeze()
    try:
        return len(gc.get_referrers(*wanted)) > before
    finally:
        gc.freeze()


def _native_roots(entries: list[object]) -> _Roots:
    """Label the hooks, contexts and other objects through which C++ holds tensors."""
    kinds = tensor_types()
    hooks = {
        id(getattr(tensor, name, None))
        for tensor in gc.get_objects()
        + [held for each in entries for held in gc.get_referents(each)]
        if type(tensor) in kinds
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    }

    def label(entry: object) -> str:
        if id(entry) in hooks:
            return HOOKS
        return "autograd" if references.is_autograd_node(type(entry)) else "C++"

    return [(label(each), each) for each in entries if type(each) not in kinds]


def find(
    wanted: Collection[Address],
    named: Mapping[str, object],
    *,
    frame: FrameType | None = None,
    may_unfreeze: bool = False,
    avoiding: Sequence[object] = (),
) -> dict[Address, Holder]:
    """Search from `named` objects, modules, and the frames of other threads and from `frame` up."""
    if "torch" not in sys.modules or not wanted:
        return {}
    search = _Search(wanted)
    for each in avoiding:
        search.wall_off(each)
    roots: dict[_Party, _Roots] = defaultdict(list)
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            search.wall_off(namespace)
            party = _party(name, file := namespace.get("__file__"))
            where = short_path(file) if party == "user" and file else name
            roots[party].append((where, namespace))

    def variables(party: _Party) -> _Roots:
        return [
            (f"{where}: {name}", value)
            for where, namespace in roots[party]
            for name, value in list(namespace.items())  # type: ignore[attr-defined]
            if type(value) not in _ATOMS
        ]

    with census.unobserved():
        search.run([*variables("user"), *named.items(), *_frame_roots(frame)], "user")
        if not search.wanted:
            return search.found
        entries = _held_from_outside(search.wanted)
        native = _native_roots(entries)
        # Walking the libraries takes most of a second; this look takes a twentieth.
        if not may_unfreeze or _frozen_objects_refer_to(entries):
            search.run(variables("library"), "library")
            search.run(variables("torch"), "torch")
            search.run([*variables("pytest"), *search.harness], "pytest")
        search.is_native = True
        search.run(native, "library")
    return search.found
