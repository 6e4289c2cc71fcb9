"""pytest-dependency, which skips a test unless its own process has seen others pass."""

import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import pytest

from torchrig._schedule.bundles import Bond


def is_remembered(item: pytest.Item) -> bool:
    config = item.config
    plugin = sys.modules.get("pytest_dependency")
    if plugin is None or not config.pluginmanager.is_registered(plugin):
        return False
    return bool(item.get_closest_marker("dependency") or config.getini("automark_dependency"))


def spans_files(items: Sequence[pytest.Item]) -> bool:
    """A test that calls `depends` may name any other as it runs."""
    marks = (mark for item in items for mark in item.iter_markers("dependency"))
    return any(mark.kwargs.get("scope") in ("session", "package") for mark in marks) or any(
        "depends"
        in getattr(getattr(getattr(item, "function", None), "__code__", None), "co_names", ())
        for item in items
    )


def bond(file: str, *, across_files: bool) -> Bond:
    return Bond("scope", "pytest-dependency" if across_files else file)


def recall(item: pytest.Item, outcomes: Mapping[str, str]) -> None:
    """Tell it how a test went in another worker."""
    manager = sys.modules["pytest_dependency"].DependencyManager
    mark = item.get_closest_marker("dependency")
    for scope in filter(None, (manager.getManager(item, scope) for scope in manager.ScopeCls)):
        for when, outcome in outcomes.items():
            report = SimpleNamespace(when=when, outcome=outcome)
            scope.addResult(item, mark and mark.kwargs.get("name"), report)
