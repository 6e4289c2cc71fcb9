"""Whether a held import would still find the modules that it found, and find them as they were."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from operator import is_
from types import FunctionType
from typing import Any

from torchrig._probes.held import modules
from torchrig._probes.held.events import StaleError
from torchrig._probes.held.modules import Origin
from torchrig._probes.installed import file_of, is_installed, short_path


def _names_in_the_projects_folders() -> set[str] | None:
    """Return None if one of them is an archive."""
    names: set[str] = set()
    for folder in sys.path:
        if isinstance(folder, str) and not is_installed(folder):
            try:
                names.update(each.partition(".")[0] for each in os.listdir(folder or "."))
            except NotADirectoryError:
                return None
            except OSError:
                continue
    return names


def _is_the_projects(value: object) -> bool:
    """Say whether it is a mock, or a function, a class or an object of the project's own."""
    if type(value) is FunctionType:
        return not modules.is_holdable(
            file_of(sys.modules.get(value.__globals__.get("__name__", "")))
        )
    kind = value if issubclass(type(value), type) else type(value)
    home = type.__getattribute__(kind, "__module__")
    return home == "unittest.mock" or not modules.is_holdable(file_of(sys.modules.get(home)))


def _found_now(name: str) -> Origin:
    with contextlib.suppress(Exception):
        return modules.origin_of(importlib.util._find_spec(name, None))  # type: ignore[attr-defined]
    return "nowhere"


def moved(lookups: Mapping[str, Origin], *, is_same_path: bool) -> Iterator[tuple[str, StaleError]]:
    """Yield the top-level modules that would now be found elsewhere."""
    present = _names_in_the_projects_folders()
    has_own_finder = any(map(_is_the_projects, sys.meta_path))
    is_any_in_doubt = present is None or has_own_finder or not is_same_path
    for name, then in lookups.items():
        if is_any_in_doubt or name in (present or ()) or not modules.is_holdable(then):
            now = _found_now(name)
            if now != then:
                where = f"as {short_path(now)}" if isinstance(now, str) else "elsewhere"
                reason = f"{name} is now found {where}" if now else f"{name} is no longer found"
                yield name, StaleError(reason, is_lasting=has_own_finder)


def patched(name: str, then: dict[str, Any]) -> str | None:
    """Name a variable of a module that the project has replaced, and an import might copy."""
    now = modules.namespace_of(sys.modules[name])
    if all(map(is_, then.values(), now.values())):
        return None
    is_pythons = name.partition(".")[0] in sys.stdlib_module_names
    for key, before in then.items():
        value = now.get(key, before)
        if value is before:
            continue
        is_setting = type(before) in (str, bool, int) and (key == "__version__" or key[0] != "_")
        if _is_the_projects(value) or (is_setting and not is_pythons):
            return f"{name}.{key}"
    return None
