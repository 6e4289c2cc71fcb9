"""How a feature declares itself, and how the core finds it without importing it.

Every pytest run loads each feature's declaration, to add its options. The code behind it is
named in strings, and is imported only by the process that needs it, in a run that uses it.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from torchrig._pytest.core_options import CORE_OPTIONS
from torchrig._pytest.options import Need, Option

if TYPE_CHECKING:
    import pytest

    from torchrig._pytest.settings import Settings
    from torchrig._records.run import RunRecord

_FEATURES = "torchrig._pytest.features"
Side = Literal["child", "controller"]


@dataclass(frozen=True)
class Part:
    """Names a subclass of `ChildPart` or `ControllerPart`."""

    name: str
    """As "module:Class", below the feature's folder. It begins with `child` or `controller`."""
    when: Sequence[Option[Any]] = ()
    """It takes part if any of these is set. With none, it takes part in every run."""

    def is_wanted(self, settings: "Settings") -> bool:
        return not self.when or any(option.is_set(settings) for option in self.when)


def _says_nothing(*arguments: object) -> Iterable[str]:
    return ()


@dataclass(frozen=True, kw_only=True)
class Feature:
    """All that the core knows of a feature. Its `__init__.py` has one, as `FEATURE`."""

    parts: Sequence[Part]
    options: Sequence[Option[Any]] = ()
    marker_arguments: Mapping[str, Callable[[object], Any]] = field(default_factory=dict)
    """What it adds to `pytest.mark.rig`, each with its parser. A true value asks for a check."""
    replay_arguments: Callable[["RunRecord"], Iterable[str]] = _says_nothing
    """Returns what to add to the command that replays this record."""
    notes_without_workers: Callable[["pytest.Config", list["pytest.Item"]], Iterable[str]] = (
        _says_nothing
    )
    """Returns what to tell a user who has asked for it, where tests run in pytest's process."""


@functools.cache
def features() -> dict[str, Feature]:
    """Return each declaration, by the name of the module that holds it."""
    names = importlib.import_module(_FEATURES).NAMES
    modules = [f"{_FEATURES}.{name}" for name in names]
    return {module: importlib.import_module(module).FEATURE for module in modules}


@functools.cache
def all_options() -> list[Option[Any]]:
    options = list(CORE_OPTIONS.values())
    for feature in features().values():
        options += feature.options
    return options


def option_with(need: Need, settings: "Settings") -> Option[Any] | None:
    """Return an option of this run that has this need, if there is one."""
    for option in all_options():
        if need in option.needs and option.is_set(settings):
            return option
    return None


def is_needed(need: Need, settings: "Settings") -> bool:
    return option_with(need, settings) is not None


def for_a_baseline(settings: "Settings") -> "Settings":
    """Return the settings without the options that speak of today's code alone."""
    dropped = [option for option in all_options() if option.on_baselines == "dropped"]
    return settings.with_values({option.field: option.default for option in dropped})


def _classes(side: Side, is_wanted: Callable[[Part], bool]) -> list[Any]:
    classes = []
    for package, feature in features().items():
        for part in feature.parts:
            if part.name.startswith(side) and is_wanted(part):
                module, _, name = part.name.partition(":")
                classes.append(getattr(importlib.import_module(f"{package}.{module}"), name))
    return classes


def parts_for(side: Side, settings: "Settings") -> list[Any]:
    """Import and return the classes that take part in this run, in the features' order."""
    return _classes(side, lambda part: part.is_wanted(settings))


def import_usual_parts(side: Side) -> None:
    """Import those that are in every run, before pytest would take time to rewrite them."""
    _classes(side, lambda part: not part.when)
