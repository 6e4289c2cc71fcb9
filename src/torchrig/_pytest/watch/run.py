"""The processes of a watch: its fork server, and the controller that is forked for each run."""

import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Generator
from functools import partial
from pathlib import Path

import pytest

from torchrig._process.fork import packages
from torchrig._process.fork.packages import ImportedPackages
from torchrig._process.fork.preload import preloadable
from torchrig._process.hub import Hub
from torchrig._process.link import Link
from torchrig._pytest.compat import private
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.controller.main import run_controller
from torchrig._pytest.file_log import note_files
from torchrig._pytest.messages import Building, Collected, WatchedRun
from torchrig._pytest.options import WATCHER


def warm_up(imported: ImportedPackages) -> dict[str, tuple[int, int]] | None:
    """Return the state of the files that are now held, or None if forking is no longer safe."""
    makers = {entry.dist for entry in importlib.metadata.entry_points(group="pytest11")}
    files = (file for maker in makers if maker is not None for file in maker.files or ())
    plugins = {file.parts[0].removesuffix(".py") for file in files}
    with private.rewriting_plugins(plugins & imported.packages.keys()):
        hazard = packages.import_again(imported)
    return None if hazard else packages.stamps(packages.loaded_files())


class _Observer:
    """A plugin that tells the watch what one run has imported."""

    __name__ = WATCHER

    def __init__(self, link: Link, expected: dict[str, str] | None, held: set[str]) -> None:
        self._link = link
        self._expected = expected
        self._held = held
        self.can_be_mended = False
        self.outcome = WatchedRun(None, set(), False)

    def stand_by(self) -> None:
        """pytest has loaded its plugins and, unless they did, none of the project. Await a save."""
        self._link.send(packages.stamps(packages.loaded_files() - self._held))
        self._link.receive()
        importlib.invalidate_caches()

    def on_build(self) -> None:
        """What changes from now on is the build's work, and a failure of it is no misuse."""
        self.can_be_mended = True
        self._link.send(Building())

    def on_built(self) -> None:
        """End the run, since what it has loaded may be outdated. The watch starts another."""
        self._link.send(self.outcome._replace(has_built=True))
        self._link.leave()

    def on_collected(self, config: pytest.Config, collected: Collected) -> None:
        imported = collected.forking.packages
        assert imported is not None
        is_whole = not collected.reports.failed_ids
        is_stale = is_whole and self._expected not in (None, imported.variables)
        named = {Path(each.partition("::")[0]).absolute() for each in config.args}
        roots = {config.rootpath, *(each if each.is_dir() else each.parent for each in named)}
        roots.update(map(Path, imported.folders))
        self.outcome = WatchedRun(imported if is_whole else None, roots, is_stale)
        if is_stale:
            self._link.send(self.outcome)
            self._link.leave()

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception as error:
            self.can_be_mended |= not isinstance(error, pytest.UsageError)
            raise

    def on_imported(self, names: list[str]) -> None:
        if self.outcome.imported is not None:
            self.outcome.imported.modules += preloadable(names)


def _unwind_workers(hub: Hub) -> None:
    """A save has cut the run short. End it with no report, once its tests have let go of locks."""
    hub.unwind_all()
    os._exit(1)


def run(args: list[str], seed: int, expected: dict[str, str] | None, link: Link) -> None:
    for descriptor, shared in enumerate(link.terminal):
        os.dup2(shared, descriptor)
    sys.argv[1:] = args
    note_files()
    observer = _Observer(link, expected, packages.loaded_files())
    with contextlib.closing(Launcher(args, [], seed, watched=True)) as launcher:
        link.before_unwinding = partial(_unwind_workers, launcher.site.hub)
        status = run_controller(args, launcher, observer)
    is_misuse = status == pytest.ExitCode.USAGE_ERROR and not observer.can_be_mended
    link.send(observer.outcome._replace(was_misused=is_misuse and not observer.outcome.roots))
