"""What code a process has loaded."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from torchrig._baseline.sources import is_library
from torchrig._probes.installed import file_of, is_installed
from torchrig._process.interpreter import AT_START

# What every process has, whatever it runs. A fork server may have gone on to import torch.
_STANDARD = {*sys.stdlib_module_names, *AT_START, "cloudpickle", "msgspec", "operator_benchmark"}


@dataclass(frozen=True)
class Loaded:
    """The code that one process has loaded."""

    modules: dict[str, str]
    """The real path of each package, and of each module that is not an installed package's."""
    libraries: list[str]
    """The compiled code in the process, however it was loaded."""
    python: str

    @property
    def files(self) -> set[Path]:
        return set(map(Path, (*self.modules.values(), *self.libraries)))


def _mapped_files() -> set[str]:
    """macOS does not list them."""
    if sys.platform == "linux":  # psutil would weigh each too, which takes ten times as long.
        with contextlib.suppress(FileNotFoundError):
            lines = Path("/proc/self/maps").read_bytes().splitlines()
            return set(map(os.fsdecode, {line.split(maxsplit=5)[-1] for line in lines}))
    if sys.platform == "win32":
        return {each.path for each in psutil.Process().memory_maps()}
    return set()


def loaded() -> Loaded:
    modules: dict[str, str] = {}
    for name, module in sorted(sys.modules.copy().items()):
        package = name.partition(".")[0]
        if package in _STANDARD:
            continue
        if package in modules and is_installed(modules[package]):
            continue
        file = file_of(module)
        if file is not None and os.path.isfile(file):
            modules[name] = os.path.realpath(file)
    libraries = filter(is_library, {*_mapped_files(), *modules.values()})
    return Loaded(modules, list(libraries), sys.version)
