"""The controller that a watch forks for each run."""

import contextlib
import importlib
import os
import sys
from collections.abc import Generator
from functools import partial
from pathlib import Path

import pytest

from torchrig._probes.file_stamps import stamps
from torchrig._probes.hash_seeds import hash_seed
from torchrig._probes.held.modules import is_holdable
from torchrig._probes.installed import loaded_files
from torchrig._process.hub import Hub
from torchrig._process.link import Link
from torchrig._pytest.controller.launcher import Launcher
from torchrig._pytest.controller.main import run_controller
from torchrig._pytest.file_log import note_files
from torchrig._pytest.messages import Building, Collected, WatchedRun
from torchrig._pytest.plugin_names import WATCHER


class _Observer:
    """A plugin that tells the watch how far one run has got, and where its code is."""

    __name__ = WATCHER

    def __init__(self, link: Link) -> None:
        self._link = link
        self.can_be_mended = False
        self.outcome = WatchedRun(False, set())

    def stand_by(self) -> None:
        """pytest has loaded its plugins and, unless they did, none of the project. Await a save."""
        self._link.send(stamps(file for file in loaded_files() if not is_holdable(file)))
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
        named = {Path(each.partition("::")[0]).absolute() for each in config.args}
        roots = {config.rootpath, *(each if each.is_dir() else each.parent for each in named)}
        roots.update(map(Path, collected.forking.project_folders))
        self.outcome = WatchedRun(not collected.reports.failed_ids, roots)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception as error:
            self.can_be_mended |= not isinstance(error, pytest.UsageError)
            raise


def _unwind_workers(hub: Hub) -> None:
    """A save has cut the run short. End it with no report, once its tests have let go of locks."""
    hub.unwind_all()
    os._exit(1)


def run(args: list[str], seed: int, link: Link) -> None:
    for descriptor, shared in enumerate(link.terminal):
        os.dup2(shared, descriptor)
    sys.argv[1:] = args
    if os.environ.get("PYTHONHASHSEED") == hash_seed(seed):
        del os.environ["PYTHONHASHSEED"]  # The watch has set it, so it is no input of the tests.
    note_files()
    observer = _Observer(link)
    with contextlib.closing(Launcher(args, [], seed, watched=True, as_copy=True)) as launcher:
        link.before_unwinding = partial(_unwind_workers, launcher.site.hub)
        status = run_controller(args, launcher, observer)
    is_misuse = status == pytest.ExitCode.USAGE_ERROR and not observer.can_be_mended
    link.send(observer.outcome._replace(was_misused=is_misuse and not observer.outcome.roots))
