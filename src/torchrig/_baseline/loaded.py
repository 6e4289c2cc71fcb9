"""What code a process has loaded."""

import contextlib
import gc
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import psutil

from torchrig._baseline.imports import EXTENSIONS_VARIABLE
from torchrig._probes.installed import file_of, is_installed
from torchrig._process.interpreter import AT_START

# What every process has, whatever it runs. A fork server may have gone on to import torch.
_STANDARD = {*sys.stdlib_module_names, *AT_START, "cloudpickle", "msgspec", "operator_benchmark"}
_NATIVE = (".so", ".pyd", ".dylib", ".dll")


def is_native(path: str) -> bool:
    return path.endswith(_NATIVE) or ".so." in os.path.basename(path)


@dataclass(frozen=True)
class Loaded:
    """The code that one process has loaded."""

    modules: dict[str, str]
    """The real path of each package, and of each module that is not an installed package's."""
    libraries: list[str]
    """The compiled code in the process, however it was loaded."""
    sources: list[str]
    """The files of all functions and on-the-fly extensions, imported or loaded by their path."""
    python: str


_sources: set[str] = set()


def note_sources() -> None:
    """Call this before objects are frozen, after which they cannot be seen."""
    _sources.update(
        each.__code__.co_filename for each in gc.get_objects() if type(each) is FunctionType
    )
    for recipe in Path(os.environ.get(EXTENSIONS_VARIABLE, os.devnull)).rglob("build.ninja"):
        _sources.update(
            re.findall(r"^build \S+ \w*compile (.+)$", recipe.read_text(), re.MULTILINE)
        )


def note_all_sources() -> None:
    """Hear of each file as it runs, in a process that freezes its objects as it goes."""

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event == "exec":
            _sources.add(getattr(args[0], "co_filename", ""))

    sys.addaudithook(hear)


def loaded() -> Loaded:
    modules: dict[str, str] = {}
    for name, module in sorted(sys.modules.items()):
        package = name.partition(".")[0]
        if package in _STANDARD:
            continue
        if package in modules and is_installed(modules[package]):
            continue
        if (file := file_of(module)) is not None and os.path.isfile(file):
            modules[name] = os.path.realpath(file)
    note_sources()
    sources = [os.path.realpath(each) for each in _sources if not is_installed(each)]
    mapped: list[str] = []
    with contextlib.suppress(AttributeError):  # macOS cannot list them.
        mapped = [each.path for each in psutil.Process().memory_maps()]
    return Loaded(
        modules, list(filter(is_native, {*mapped, *modules.values()})), sources, sys.version
    )
