"""What a session's start has made outside its process, and so would share with every fork."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from torchrig import _patches
from torchrig._probes import effects
from torchrig._probes.effects import Act, Effect
from torchrig._probes.installed import short_path
from torchrig._pytest.compat import end_hooks, plugins
from torchrig._pytest.compat.plugins import Plugin


def _may_undo(plugin: Plugin, effect: Effect) -> bool:
    """The project's hooks may know of all that the project does, and a package's of its own."""
    if plugin.is_projects:
        return effect.is_projects
    return effect.package == plugin.package


class SessionStart:
    """Listens from before the first plugin is imported until the end of collection."""

    def __init__(self) -> None:
        self._heard: dict[Effect, bool] = {}
        """Each effect, and whether it was new: a folder that is asked for may exist already."""
        self._cleaners: list[Plugin] = []
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(effects.hearing(self._hear))

    def _hear(self, effect: Effect) -> None:
        if effect.act is Act.MAKES:
            self._heard.setdefault(effect, not os.path.lexists(effect.subject))
        elif effect.act in (Act.RUNS, Act.CONNECTS):
            self._heard[effect] = True

    def note_cleanups(self, config: pytest.Config) -> None:
        """Learn who adds cleanups to the configuration. They are hooks for the end too."""
        add_cleanup = config.add_cleanup

        def add_and_note(function: Callable[[], None]) -> None:
            namespace = sys._getframe(1).f_globals
            cleaner = plugins.describe(None, namespace.get("__name__"), namespace.get("__file__"))
            if cleaner is not None:
                self._cleaners.append(cleaner)
            add_cleanup(function)

        _patches.CLEANUPS.put(config, add_cleanup=add_and_note)

    def finish(self) -> None:
        self._listening.close()
        self._heard = {
            effect: is_new
            for effect, is_new in self._heard.items()
            if effect.act is not Act.MAKES or os.path.lexists(effect.subject)
        }

    def acting_at_the_end(self, config: pytest.Config) -> list[Plugin]:
        return end_hooks.at_the_end(config) + self._cleaners

    def why_unshareable(self, config: pytest.Config) -> str | None:
        """Name something new that one fork's end could clear away, and the next one's miss."""
        ending = self.acting_at_the_end(config)
        for effect, is_new in self._heard.items():
            for plugin in ending:
                if is_new and _may_undo(plugin, effect):
                    deed = f"{effect.act.value} {short_path(effect.subject)}"
                    return f"{plugin.label} acts as a session ends, and its start {deed}"
        return None

    def has_prepared(self, config: pytest.Config) -> bool:
        """Say whether it asked for anything that an end could clear away, new or not."""
        ending = self.acting_at_the_end(config)
        return any(_may_undo(plugin, effect) for effect in self._heard for plugin in ending)

    def own_paths(self) -> list[Path]:
        """List those that no other worker uses. One with a fixed name may be shared, new or not."""
        return [Path(effect.subject) for effect in self._heard if effect.has_random_name]

    def has_run_a_program(self, config: pytest.Config) -> bool:
        ending = self.acting_at_the_end(config)
        programs = [effect for effect in self._heard if effect.act is Act.RUNS]
        return any(_may_undo(plugin, effect) for effect in programs for plugin in ending)
