"""What a benchmark file uses. Nothing here imports torch or runs a set-up."""

import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import FrameType
from typing import Any, TypeVar, overload

MODES = ("forward", "backward", "eval", "train")
_Function = TypeVar("_Function", bound=Callable[..., Any])
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Workload:
    """A callable to time, with the work that one call does."""

    __module__ = "torchrig"
    fn: Callable[[], Any]
    _: KW_ONLY
    flops: float | None = None
    bytes: float | None = None


@dataclass(frozen=True)
class Model:
    """A module to time in `eval` and `train`.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. `loss` takes the module's
    output, and `optimizer` its parameters.
    """

    __module__ = "torchrig"
    module: Any
    inputs: Any
    _: KW_ONLY
    loss: Callable[[Any], Any] | None = None
    optimizer: Callable[[Any], Any] | None = None


class Grid:
    """Every combination of its axes, last axis fastest, made only as each is asked for."""

    def __init__(self, axes: dict[str, Sequence[Any]]) -> None:
        self._axes = axes
        self._size = math.prod(map(len, axes.values()))

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._row, range(self._size))

    def _row(self, number: int) -> dict[str, Any]:
        row = dict.fromkeys(self._axes)
        for name, values in reversed(self._axes.items()):
            number, position = divmod(number, len(values))
            row[name] = values[position]
        return row

    def sample(self, n: int, *, seed: int = 0) -> list[dict[str, Any]]:
        """Draw `n` different rows, or all if there are fewer; the same ones for the same seed."""
        draw = random.Random(seed)
        numbers: set[int] = set()
        while len(numbers) < min(n, self._size):
            numbers.add(draw.randrange(self._size))
        return [self._row(number) for number in sorted(numbers)]


def grid(**axes: Iterable[Any]) -> Grid:
    """Sweep every combination: `grid(n=[64, 512], dtype=[torch.float32])`."""
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"grid axis {name} must list its values: {name}=[{values!r}]")
    return Grid(
        {name: each if isinstance(each, range) else list(each) for name, each in axes.items()}
    )


@dataclass(frozen=True)
class Benchmark:
    """One use of `@benchmark`."""

    function: Callable[..., Any]
    rows: Iterable[Row]
    tags: tuple[str, ...]
    devices: tuple[str, ...]
    modes: tuple[str, ...]
    compilers: tuple[str, ...]
    rtol: float | None
    atol: float | None
    file: str
    line: int


REGISTERED: list[Benchmark] = []


def _names(given: Iterable[object] | str) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(map(str, given)))


def _declaring_frame() -> FrameType:
    """Find the file's own statement, even where it calls a helper that decorates."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    return frame


@overload
def benchmark(rows: _Function, /) -> _Function: ...
@overload
def benchmark(
    rows: Iterable[Row] | None = None,
    /,
    *,
    tags: Iterable[str] = (),
    devices: Iterable[str] = (),
    modes: Iterable[str] = (),
    compilers: Iterable[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> Callable[[_Function], _Function]: ...
def benchmark(
    rows: Any = None,
    /,
    *,
    tags: Iterable[str] = (),
    devices: Iterable[str] = (),
    modes: Iterable[str] = (),
    compilers: Iterable[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> Any:
    """Declare a function that sets a case up, once for each row, and returns what to time.

    It returns a callable, a Workload, a Model, or a dict of those: rival variants, which must
    agree with the first within `rtol` and `atol`.
    """
    if callable(rows) and not isinstance(rows, Iterable):
        return benchmark()(rows)
    if rows is not None and (isinstance(rows, Mapping | str) or not isinstance(rows, Iterable)):
        raise TypeError("benchmark() takes a grid(...) or an iterable of dicts, one for each case")
    names = _names(tags), _names(devices), _names(modes), _names(compilers)
    unknown = set(names[2]) - set(MODES)
    if unknown:
        raise ValueError(f"unknown mode {unknown.pop()!r}; the modes are {', '.join(MODES)}")

    def declare(function: _Function) -> _Function:
        frame = _declaring_frame()
        where = frame.f_code.co_filename, frame.f_lineno
        REGISTERED.append(
            Benchmark(function, [{}] if rows is None else rows, *names, rtol, atol, *where)
        )
        return function

    return declare
