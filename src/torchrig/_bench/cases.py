"""Turning declarations into cases, one at a time and without any set-up."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchrig._bench.api import Benchmark, Row
from torchrig._bench.plan import BadInputError, Selection
from torchrig._probes import devices
from torchrig._records.bench import CaseInfo
from torchrig._records.files import printable
from torchrig._records.paths import relative

_GIVEN = ("device", "mode")
_LONGEST_VALUE = 60
Key = tuple[str, str, str, str]


@dataclass(frozen=True)
class Rounds:
    """A call whose blocks have a fixed length, and untimed work around each."""

    call: Callable[[], object]
    around: Callable[[], AbstractContextManager[object]]
    length: int
    warm_ups: int


Measure = Callable[[object], tuple[object, list[float]]]
"""Takes what to time, and returns its first result and this process's times."""


@dataclass(frozen=True)
class Test:
    """A case that a test hands over half-way, and checks afterwards."""

    info: CaseInfo
    run: Callable[[Measure], dict[str, Any]]
    """Returns the test's `extra_info`."""


@dataclass(frozen=True)
class Case:
    """One thing to measure, with what sets it up."""

    info: CaseInfo
    set_up: Callable[[str], object]
    """Takes the mode."""
    rtol: float | None = None
    atol: float | None = None
    handles_mode: bool = False
    """What it returns already does the mode's work, and only needs timing."""


def spell(value: object) -> str:
    """Name a value for an id, the same way in every process."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, tuple | list):
        inside = ",".join(map(spell, value))
        return f"({inside})" if isinstance(value, tuple) else f"[{inside}]"
    name = getattr(value, "__name__", None)
    if isinstance(name, str):
        return name
    if getattr(value, "ndim", 0):
        return f"{type(value).__name__}{spell(tuple(value.shape))}"  # type: ignore[attr-defined]
    text = str(value).removeprefix("torch.")
    if " at 0x" in text or "\n" in text or len(text) > _LONGEST_VALUE:
        return type(value).__name__
    return printable(re.sub(r"([,:]) ", r"\1", text))


def place(file: str, line: int) -> str:
    return f"{relative(file)}:{line}"


def _choose(declared: tuple[str, ...], asked: tuple[str, ...], default: list[str]) -> list[str]:
    """A flag picks among what a benchmark declares; where it declares nothing, the flag rules."""
    if declared:
        return [each for each in declared if not asked or each in asked]
    return list(asked or default)


class _Expander:
    """The cases of one declaration that a selection wants."""

    def __init__(self, declared: Benchmark, selection: Selection) -> None:
        self._declared = declared
        self._selection = selection
        self._name = getattr(declared.function, "__name__", type(declared.function).__name__)
        self._where = place(declared.file, declared.line)
        self._signature = inspect.signature(declared.function)
        self._asks = [name for name in _GIVEN if name in self._signature.parameters]
        self._checked: set[tuple[str, ...]] = set()
        self._modes = _choose(declared.modes, selection.modes, [""])
        self._compilers = _choose(declared.compilers, selection.compilers, ["eager"])
        if declared.devices or "device" not in self._asks:
            self._devices = list(filter(selection.wants_device, declared.devices or ["cpu"]))
        else:
            usual = ["cpu", devices.current.kind] if devices.current.visible() else ["cpu"]
            self._devices = list(selection.devices or usual)

    def _fault_in(self, row: object) -> str | None:
        if not isinstance(row, Mapping):
            return f"each case of {self._name} must be a dict, not {row!r}"
        names = tuple(row)
        if names not in self._checked:
            parameters = self._signature.parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            if not takes_any and (extra := [name for name in names if name not in parameters]):
                return f"{self._name}() does not take the axis {extra[0]!r}"
            try:
                self._signature.bind(**dict.fromkeys([*names, *self._asks]))
            except TypeError as error:
                return f"{self._name}(): {error}"
            self._checked.add(names)
        return None

    def _set_up(self, row: Row, device: str, mode: str) -> object:
        given = {"device": device, "mode": mode or "forward"}
        return self._declared.function(**{name: given[name] for name in self._asks} | dict(row))

    def __iter__(self) -> Iterator[Case]:
        declared = self._declared
        selection = self._selection
        for row in declared.rows:
            fault = self._fault_in(row)
            if fault:
                raise BadInputError(f"{self._where}: {fault}")
            params = {name: spell(value) for name, value in row.items()}
            inside = ",".join(f"{name}={text}" for name, text in params.items())
            case_id = f"{self._name}[{inside}]" if row else self._name
            if not selection.wants_id(case_id):
                continue
            places = self._devices
            if "device" in row:
                places = list(filter(selection.wants_device, [params["device"]]))
            for device, mode, compiler in itertools.product(places, self._modes, self._compilers):
                info = CaseInfo(
                    id=case_id,
                    name=self._name,
                    params=params,
                    tags=declared.tags,
                    device=device,
                    mode=mode,
                    compiler=compiler,
                    location=self._where,
                )
                is_told = "mode" in self._asks and "mode" not in row and mode in ("eval", "train")
                set_up = partial(self._set_up, row, device)
                yield Case(info, set_up, declared.rtol, declared.atol, handles_mode=is_told)


def expand(declared: Benchmark, selection: Selection) -> Iterator[Case]:
    if not selection.tags or "all" in selection.tags or {*selection.tags} & {*declared.tags}:
        yield from _Expander(declared, selection)


def key(info: CaseInfo) -> Key:
    return info.id, info.device, info.mode, info.compiler


def duplicate(info: CaseInfo, first: str) -> BadInputError:
    also = "" if first == info.location else f" (the first is at {first})"
    return BadInputError(f"{info.location}: two cases have the id {info.id}{also}")
