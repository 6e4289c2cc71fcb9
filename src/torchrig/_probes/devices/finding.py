"""Which devices torch could use, found without starting CUDA in this process.

The runtime itself is asked, from a short-lived process. NVML only helps, since it counts whole
cards under MIG, counts cards that a container may not open, and is absent on ROCm and Jetson.
"""

import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from torchrig._probes import libraries
from torchrig._probes.devices import nvml
from torchrig._probes.installed import file_of
from torchrig._records.devices import Room

_OF_CUDA = "CUDA_VISIBLE_DEVICES"
_OF_HIP = "HIP_VISIBLE_DEVICES"
_OF_ROCR = "ROCR_VISIBLE_DEVICES"
_FOUND = "TORCHRIG_DEVICES_FOUND"
_SURVEY = str(Path(__file__).with_name("survey.py"))
_TIME_TO_SURVEY = 120


class _Found(msgspec.Struct, frozen=True):
    """The runtime's answer under one value of the variable that lists devices."""

    surroundings: str
    """torch's library, since a benchmark's baseline may have another, and ROCm's own list."""
    chosen: str | None
    names: tuple[str, ...]
    trouble: str = ""
    any_is_exclusive: bool = False


def _library() -> str | None:
    """Find the part of torch that links to CUDA or to HIP, without importing torch."""
    if "torch" in sys.modules:
        return _library_beside(file_of(sys.modules["torch"]))
    return _library_beside(getattr(importlib.util.find_spec("torch"), "origin", None))


@functools.cache
def _library_beside(file: str | None) -> str | None:
    if file is None:
        return None
    candidates = (libraries.of_torch(file, name) for name in ("c10_cuda", "c10_hip"))
    return next((str(each) for each in candidates if each.exists()), None)


def _is_rocm() -> bool:
    return "c10_hip" in os.path.basename(_library() or "")


@functools.cache
def _has_driver() -> bool:
    """Loading it starts nothing."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(libraries.CUDA_DRIVER)
        return True
    return False


def visible_among(chosen: str | None, count: int) -> list[str]:
    """Read CUDA_VISIBLE_DEVICES as the driver does: up to the first entry that is invalid."""
    if chosen is None:
        return list(map(str, range(count)))
    names: list[str] = []
    for name in map(str.strip, chosen.split(",")):
        by_uuid = count > 0 and name.startswith(("GPU-", "MIG-"))
        if name in names:
            return []
        if not by_uuid and not (name.isdecimal() and int(name) < count):
            break
        names.append(name)
    return names


class Finder:
    """It asks once for each list of devices, and children are told the answers."""

    variables = (_OF_CUDA, _OF_HIP, _OF_ROCR)
    """All by which a suite may choose its devices."""

    def __init__(self) -> None:
        self._found: list[_Found] = []

    @property
    def variable(self) -> str:
        """The one that orders the devices. HIP reads CUDA's only where its own is not set."""
        return _OF_HIP if _OF_HIP in os.environ and _is_rocm() else _OF_CUDA

    def chosen(self) -> str | None:
        return os.environ.get(self.variable)

    def choices(self) -> list[str | None]:
        """Return what each of the variables says."""
        return list(map(os.environ.get, self.variables))

    def visible(self) -> list[str]:
        """Name the devices that torch could use, in its order, without importing it."""
        return self.among(self.chosen())

    def among(self, chosen: str | None) -> list[str]:
        return list(self._find(chosen).names)

    def trouble(self) -> str:
        """Say why CUDA cannot use the devices that NVML counts, if it cannot."""
        return self._find(self.chosen()).trouble

    def _find(self, chosen: str | None) -> _Found:
        listed = visible_among(chosen, sys.maxsize) if chosen is not None else None
        if _library() is None or listed == [] or not (_is_rocm() or _has_driver()):
            return _Found("", chosen, ())
        surroundings = f"{_library()} {os.environ.get(_OF_ROCR)}"
        self._found = self._found or msgspec.json.decode(
            os.environ.get(_FOUND, "[]"), type=list[_Found]
        )
        for known in self._found:
            if known.surroundings == surroundings and known.chosen == chosen:
                return known
            if known.surroundings == surroundings and listed and {*listed} <= {*known.names}:
                return msgspec.structs.replace(known, chosen=chosen, names=tuple(listed))
        by_nvml = visible_among(chosen, nvml.count())
        count, trouble, any_is_exclusive = self._survey("count", chosen) or (
            len(by_nvml),
            "",
            False,
        )
        names = visible_among(None, count) if listed is None else listed[:count]
        found = _Found(
            surroundings, chosen, tuple(names), trouble * bool(by_nvml), any_is_exclusive
        )
        self._found.append(found)
        return found

    def may_be_exclusive(self) -> bool:
        """Say whether some device claims to take one process only. Under MPS it takes more."""
        return self._find(self.chosen()).any_is_exclusive or nvml.any_is_exclusive()

    def may_be_in_use(self) -> bool:
        """Say whether it is worth measuring what other jobs hold."""
        return not nvml.are_all_nearly_empty()

    def rooms(self, names: Sequence[str]) -> dict[str, Room]:
        """Measure devices from another process, which takes about as long as two contexts.

        One that has no room even for a context is taken to be as large as the largest, and full.
        """
        answers = (names and self._survey("rooms", ",".join(names))) or ()
        rooms = {name: Room(*each) for name, each in zip(names, answers, strict=False) if each}
        if not rooms:
            return {}
        total = max(room.total for room in rooms.values())
        return {name: rooms.get(name, Room(total, total, 0)) for name in names}

    def _survey(self, question: str, chosen: str | None) -> Any:
        """There is no answer from a torch that has the runtime linked into it."""
        env = {name: value for name, value in os.environ.items() if name != self.variable}
        with contextlib.suppress(subprocess.SubprocessError):
            answer = subprocess.check_output(
                [sys.executable, "-I", "-S", _SURVEY, str(_library()), question],
                env=env if chosen is None else {**env, self.variable: chosen},
                stderr=subprocess.DEVNULL,
                timeout=_TIME_TO_SURVEY,
            )
            return json.loads(answer)
        return None

    def environment(self, order: Sequence[str]) -> dict[str, str]:
        """Return the variables under which a process sees the devices in this order.

        With no order, leave the choice of devices to the process itself.
        """
        has_any = bool(self.visible())
        env = {self.variable: ",".join(order)} if order else {}
        if self._found:
            env[_FOUND] = msgspec.json.encode(self._found).decode()
        if has_any and not _is_rocm() and visible_among(self.chosen(), nvml.count()):
            # By default torch.cuda.is_available() starts the driver, which no fork can then use.
            name = "PYTORCH_NVML_BASED_CUDA_CHECK"
            env[name] = os.environ.get(name, "1")
        return env
