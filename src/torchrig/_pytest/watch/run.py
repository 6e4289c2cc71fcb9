"""The processes of a watch: the warm ancestor, and the controller that is forked for each run."""

import importlib.metadata
import os
import sys
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from torchrig._process.fork import packages
from torchrig._process.fork.packages import Lesson
from torchrig._process.fork.preload import preloadable
from torchrig._process.interpreter import be_template
from torchrig._process.link import Link
from torchrig._pytest import plugin  # noqa: F401 (held ready)
from torchrig._pytest.child import session  # noqa: F401 (held ready)
from torchrig._pytest.compat import private
from torchrig._pytest.controller import controller  # noqa: F401 (held ready)
from torchrig._pytest.controller.launcher import WATCHER, Launcher, run_controller
from torchrig._pytest.messages import Collected


@dataclass(frozen=True)
class Outcome:
    lesson: Lesson | None
    """None if the suite could not be collected."""
    roots: set[Path]
    was_stale: bool
    """The suite now sets other variables than the ancestor's packages saw, so nothing was run."""
    was_misused: bool = False


def be_ancestor(link: Link) -> None:
    """By way of this module, so that its imports are held too."""
    be_template(link)


def warm_up(lesson: Lesson) -> dict[str, tuple[int, int]] | None:
    """Return the state of the files that are now held, or None if forking is no longer safe."""
    makers = {entry.dist for entry in importlib.metadata.entry_points(group="pytest11")}
    files = (file for maker in makers if maker is not None for file in maker.files or ())
    plugins = {file.parts[0].removesuffix(".py") for file in files}
    with private.rewriting_plugins(plugins & lesson.packages.keys()):
        hazard = packages.learn(lesson)
    return None if hazard else packages.stamps(packages.loaded_files())


class _Observer:
    __name__ = WATCHER

    def __init__(self, link: Link, expected: dict[str, str] | None, held: set[str]) -> None:
        self._link = link
        self._expected = expected
        self._held = held
        self.has_broken_conftest = False
        self.outcome = Outcome(None, set(), False)

    def stand_by(self) -> None:
        """pytest has loaded its plugins and, unless they did, none of the project. Await a save."""
        self._link.send(packages.stamps(packages.loaded_files() - self._held))
        self._link.receive()
        importlib.invalidate_caches()

    def on_collected(self, config: pytest.Config, collected: Collected) -> None:
        assert collected.lesson is not None
        is_whole = not any(report["outcome"] == "failed" for report in collected.reports)
        is_stale = is_whole and self._expected not in (None, collected.lesson.variables)
        named = {Path(each.partition("::")[0]).absolute() for each in config.args}
        roots = {config.rootpath, *(each if each.is_dir() else each.parent for each in named)}
        roots.update(map(Path, collected.lesson.folders))
        self.outcome = Outcome(collected.lesson if is_whole else None, roots, is_stale)
        if is_stale:
            self._link.send(self.outcome)
            self._link.leave()

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception as error:
            self.has_broken_conftest = not isinstance(error, pytest.UsageError)
            raise

    def on_imported(self, names: list[str]) -> None:
        if self.outcome.lesson is not None:
            self.outcome.lesson.modules += preloadable(names)


def run(args: list[str], seed: int, expected: dict[str, str] | None, link: Link) -> None:
    for descriptor, shared in enumerate(link.terminal):
        os.dup2(shared, descriptor)
    sys.argv[1:] = args
    observer = _Observer(link, expected, packages.loaded_files())
    status = run_controller(args, Launcher(args, [], seed, watched=True), observer)
    is_misuse = status == pytest.ExitCode.USAGE_ERROR and not observer.has_broken_conftest
    link.send(replace(observer.outcome, was_misused=is_misuse and not observer.outcome.roots))
