"""What users' own code reports: counters, and the operators and memory of custom backends."""

import contextlib
import itertools
import operator
import threading
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator
from threading import get_native_id
from typing import Any, NamedTuple, TypeVar

from torchrig._probes.profiling.clock import time_ns
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._records.traces.trace_file import DEVICE_TYPES

_BUILT_IN = ("compile.", "inductor.", "nnc.", "sdpa.", "conv.", "cuda.")
_Function = TypeVar("_Function", bound=Callable[..., Any])
# Re-entrant, since a finalizer that reports a free can run in the middle of any other report.
_lock = threading.RLock()
_totals: dict[str, int] = {}
_serials = itertools.count()


class Ran(NamedTuple):
    backend: str
    operator: str
    thread: int
    start: int
    end: int


class Moved(NamedTuple):
    backend: "Backend"
    address: int
    bytes: int
    allocated: int
    reserved: int
    thread: int
    time: int


_listeners: list[Callable[[Ran | Moved], object]] = []
operators: set[tuple[str, str]] = set()
"""Each backend's name with each operator that it has declared or run."""
_holding: set["Backend"] = set()


def _name(given: object, what: str) -> str:
    if not isinstance(given, str) or not given or "::" in given:
        raise ValueError(f"{what} needs a name, without '::', and not {given!r}")
    return given


def _whole(given: int, what: str) -> int:
    number = operator.index(given)
    if number < 0:
        raise ValueError(f"{what} cannot be negative: {given}")
    return number


class Counter:
    """A count of your own, which `torchrig.count()` reads by name. Any thread may add to it."""

    __module__ = "torchrig"

    def __init__(self, name: str) -> None:
        self.name = _name(name, "a Counter")
        if name.startswith(_BUILT_IN):
            raise ValueError(f"{name!r}: names under {name.partition('.')[0]}. are torchrig's own")
        with _lock:
            _totals.setdefault(name, 0)

    def add(self, n: int = 1) -> None:
        """Count `n` more."""
        n = _whole(n, "an amount to add")
        with _lock:
            _totals[self.name] += n

    @property
    def value(self) -> int:
        """The total in this process, of every Counter with this name."""
        return _totals[self.name]


def totals() -> dict[str, int]:
    with _lock:
        return dict(_totals)


def _opaque(method: _Function) -> _Function:
    """Traced by dynamo, it would compile one way while something listens and another after."""
    method._torchdynamo_disable = True  # type: ignore[attr-defined]
    hide_from_dynamo(method, with_callees=True)
    return method


class _Span:
    """One run of a backend's operator."""

    def __init__(self, backend: str, name: str) -> None:
        self._names = backend, name

    @_opaque
    def __enter__(self) -> None:
        self._start = time_ns()

    @_opaque
    def __exit__(self, *_: object) -> None:
        if _listeners:
            _tell(Ran(*self._names, get_native_id(), self._start, time_ns()))


@contextlib.contextmanager
def listening(listener: Callable[[Ran | Moved], object]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _tell(report: Ran | Moved) -> None:
    for listener in tuple(_listeners):
        listener(report)


class Backend:
    """Reports a custom backend's operators and memory to traces, counts and leak checks.

    `device` is where its memory lies. `ops` names operators that may be counted though they have
    never run. Any thread may call its methods.
    """

    __module__ = "torchrig"

    def __init__(self, name: str, device: object = "cpu", *, ops: Iterable[str] = ()) -> None:
        self.name = _name(name, "a Backend")
        if name.partition(":")[0] in DEVICE_TYPES:
            raise ValueError(f"{name!r} is the name of a device; give the Backend another")
        kind, _, index = str(device).partition(":")
        self._device_type = DEVICE_TYPES.get(kind, DEVICE_TYPES["privateuseone"])
        self._device_id = int(index or (-1 if kind == "cpu" else 0))
        self._serial = next(_serials)
        self._blocks: dict[int, int] = {}
        self._allocated = self._reserved = 0
        operators.update((name, each) for each in ([ops] if isinstance(ops, str) else ops))

    @_opaque
    def op(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Return a context that stands for one run of an operator."""
        operators.add((self.name, name))
        return _Span(self.name, str(name))

    def reserved(self, size: int) -> None:
        """Say how many bytes the backend holds in all, in use or not."""
        self._reserved = _whole(size, "a size")

    @_opaque
    def allocated(self, address: int, size: int) -> None:
        """Report a block of `size` bytes. The address must not be in use."""
        address = operator.index(address)
        size = _whole(size, "a size")
        with _lock:
            if address in self._blocks:
                raise ValueError(f"{self.name}: {address:#x} is allocated already")
            self._blocks[address] = size
            _holding.add(self)
            self._move(address, size)

    @_opaque
    def freed(self, address: int) -> None:
        """Report that the block at this address has gone."""
        address = operator.index(address)
        with _lock:
            size = self._blocks.pop(address, None)
            if size is None:
                raise ValueError(f"{self.name}: {address:#x} is not allocated")
            if not self._blocks:
                _holding.discard(self)
            self._move(address, -size)

    def _move(self, address: int, change: int) -> None:
        self._allocated += change
        if _listeners:
            state = self._allocated, self._reserved, get_native_id(), time_ns()
            _tell(Moved(self, address, change, *state))


def census_address(backend: Backend, address: int) -> tuple[str, int]:
    """Two backends of one name may use the same numbers."""
    return backend.name, backend._serial << 64 | address


def blocks() -> dict[tuple[str, int], int]:
    with _lock:
        return {
            census_address(backend, address): size
            for backend in list(_holding)
            for address, size in list(backend._blocks.items())
        }


def bytes_by_backend() -> Tally[str]:
    sizes: Tally[str] = Tally()
    for backend in list(_holding):
        sizes[backend.name] += backend._allocated
    return sizes
