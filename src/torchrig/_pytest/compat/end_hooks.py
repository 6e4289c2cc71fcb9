"""Which plugins act as a session ends. Only their hooks' names are looked at."""

from collections.abc import Iterable

import pytest

from torchrig._pytest.compat import plugins
from torchrig._pytest.compat.plugins import Plugin

_AT_THE_END = ("sessionfinish", "terminal_summary", "unconfigure", "runtestloop", "testnodedown")
_OF_COLLECTION = (
    "collectstart",
    "itemcollected",
    "collection_modifyitems",
    "deselected",
    "collection_finish",
)


def having(config: pytest.Config, hooks: Iterable[str]) -> list[Plugin]:
    """List the unknown plugins that have any of these hooks, which are named without `pytest_`."""
    return [
        plugin for hook in hooks for plugin, _ in plugins.implementations(config, f"pytest_{hook}")
    ]


def at_the_end(config: pytest.Config) -> list[Plugin]:
    return having(config, _AT_THE_END)


def may_hear_of_selection(config: pytest.Config) -> bool:
    return bool(having(config, ("deselected", "collection_finish", *_AT_THE_END)))


def needs_every_file(config: pytest.Config) -> bool:
    """Say whether some plugin both follows the collection and acts at the end.

    It may take the tests of a file that was not imported for deleted, as a snapshot plugin does.
    """
    finishing = {plugin.package for plugin in having(config, ["sessionfinish"])}
    return any(plugin.package in finishing for plugin in having(config, _OF_COLLECTION))


def may_read_items(config: pytest.Config) -> bool:
    """Say whether the project has a hook that could look at `session.items` after the tests."""
    return any(plugin.is_projects for plugin in having(config, ["sessionfinish"]))
