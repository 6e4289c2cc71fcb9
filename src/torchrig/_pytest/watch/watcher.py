"""`--watch`. This process imports nothing of the project's, and neither does its fork server."""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torchrig._baseline import sources
from torchrig._probes import file_stamps
from torchrig._probes.held import holder
from torchrig._probes.held.events import StaleError
from torchrig._process import tasks
from torchrig._process.fork.fork_server import ForkServer
from torchrig._process.fork.starter import Job, Starter
from torchrig._process.hub import Hub
from torchrig._process.process import Process
from torchrig._process.signals import stop_at_sigterm
from torchrig._pytest import file_log, registry
from torchrig._pytest.controller import launcher
from torchrig._pytest.messages import Building, WatchedRun
from torchrig._pytest.plugin_names import HEAD_START
from torchrig._pytest.project_files import forget_bytecode
from torchrig._pytest.watch import holding, saves
from torchrig._pytest.watch.saves import Edits
from torchrig._records.ending import Ending
from torchrig._records.paths import relative
from torchrig._records.status import INTERRUPTED, WRONG_USAGE, StartMethod
from torchrig._records.units import some_of

_RUN = "torchrig._pytest.watch.run:run"


def _say(text: str) -> None:
    print(f"torchrig: {text}", flush=True)


def _has_changed(stamps: dict[str, tuple[int, int]], saved: set[Path]) -> bool:
    """A file saved between its import and its stamp is known only by the save."""
    names = {path.name for path in saved}
    alike = {Path(file).resolve() for file in stamps if os.path.basename(file) in names}
    return file_stamps.stamps(stamps) != stamps or not alike.isdisjoint(map(Path.resolve, saved))


class _Watch:
    """Runs the suite after each save, in a fork of a process that holds its installed packages."""

    def __init__(self, args: list[str], seed: int, hub: Hub, folder: Path) -> None:
        log = folder / "files.log"
        cut = args.index("--") if "--" in args else len(args)
        added = [option.flag for option in registry.all_options() if option.is_on_in_a_watch]
        self._args = [*added, *args[:cut], "--rig-no-watch", *args[cut:]]
        self._seed = seed
        self._hub = hub
        site = launcher.seeded(launcher.here(hub), seed)
        site = replace(site, env={**site.env, file_log.VARIABLE: str(log)})
        self._log = file_log.FileLog(log)
        self._starter = Starter(site, {StartMethod.AFTER_TORCH: self._bare})
        self._saves = saves.Saves(saves.project_roots())
        self._edits = Edits()
        self._fork_server: ForkServer | None = None
        self._folder = holding.Folder(folder)
        self._folder.imports.touch()
        self._refusals: holder.Refusals = {}
        self._suspect: str | None = None
        """The module that the fork server was replaced for, until a run has used the new one."""

    async def _bare(self) -> ForkServer:
        begin = partial(holding.begin, self._folder, self._refusals, time.time_ns())
        self._fork_server = ForkServer.spawn(self._starter.site, None, [holding.__name__])
        self._fork_server.is_checked = True
        await self._fork_server.perform(begin, 0)
        return self._fork_server

    def _in_the_fork_server(self, function: Callable[[], object]) -> object:
        fork_server = tasks.run(self._hub, self._starter.fork_server())
        return fork_server and tasks.run(self._hub, fork_server.perform(function, 0))

    def _cool(self) -> None:
        """End the fork server. The next will hold only what runs import from now on."""
        if self._fork_server is not None:
            self._end(self._fork_server.process)
        self._folder.imports.write_bytes(b"")

    def _prepare_run(self) -> Process:
        """Start a run, which goes as far as it can without the project's code, and stands by."""

        def job(method: StartMethod) -> Job:
            run = partial(holding.run, self._folder, _RUN, (self._args, self._seed))
            return Job([run], role="controller")

        return tasks.run(self._hub, self._starter.start(job)).process

    def _end(self, run: Process) -> None:
        run.end()
        tasks.run(self._hub, tasks.ended(run))

    def _start_run(self, standby: Process | None, saved: set[Path]) -> Process:
        """Use the run that is standing by, unless anything that it has read has changed."""
        self._log.begin_run()
        change = self._in_the_fork_server(holding.first_change)
        if isinstance(change, str):
            _say(f"{change}, so this run imports anew")
            self._refusals = {}
            self._cool()
        elif standby is not None and not any(map(saves.configures, saved)):
            loaded = self._hub.receive(standby)
            if isinstance(loaded, dict) and not _has_changed(loaded, saved):
                standby.send(None)
                return standby
        if standby is not None:
            self._end(standby)
        for path in saved:  # Again, since the one that stood by may have written some.
            forget_bytecode(path)
        run = self._prepare_run()
        run.send(None)
        return run

    def _warm(self) -> None:
        """Have the fork server import what the runs have had to. One that cannot is replaced."""
        for _ in range(holder.MOST_FRESH_STARTS):
            self._in_the_fork_server(partial(holding.catch_up, self._folder))
            refusals = holding.take(self._folder.refusals)
            if refusals is None:
                return
            self._refusals = refusals

    def _follow(self, run: Process) -> tuple[WatchedRun | Ending | None, set[Path]]:
        """Return how the run ended, if no save cut it short, and what was saved meanwhile."""
        existed = self._saves.files
        heard: set[Path] = set()
        outcome = None
        is_building = False
        while outcome is None:
            latest = self._saves.poll()
            self._hub.wait(0)
            while run.has_news and outcome is None:
                is_building |= isinstance(news := run.next_news(), Building)
                outcome = None if isinstance(news, dict | Building) else news
            if outcome is not None:
                latest |= self._saves.poll(thoroughly=True)
            self._log.catch_up()
            latest -= self._log.written
            heard |= latest
            if outcome is None and not is_building and self._edits.interrupts(latest & existed):
                run.end(dump=True)  # So that a build under way releases its lock.
                self._end(run)
                break
        if isinstance(outcome, WatchedRun) and outcome.has_built:
            return self._follow(self._start_run(None, heard))
        if is_building:  # It failed, and what it wrote is no reason to try again.
            heard = {path for path in heard & existed if sources.is_always_a_source(str(path))}
        self._saves.add_files(self._log.imported - self._log.written)
        return outcome, self._edits.among(heard, existed, _say)

    def _await_save(self) -> set[Path]:
        while not (saved := self._saves.poll()):
            self._hub.wait(0)
        self._edits.note(saved)
        return saved

    def _run_until_fresh(self, run: Process) -> tuple[WatchedRun | Ending | None, set[Path]]:
        outcome, saved = self._follow(run)
        suspect = None
        while (fields := holding.take(self._folder.stale)) is not None:
            error = StaleError(*fields)
            suspect = error.module
            is_repeated = suspect == self._suspect
            self._refusals = holder.for_a_successor(self._refusals, error, is_repeated=is_repeated)
            _say(f"{error}, so this run imports anew")
            self._cool()
            outcome, more = self._follow(self._start_run(None, set()))
            saved |= more
        self._suspect = suspect
        return outcome, saved

    def go(self) -> int:
        run = self._start_run(None, set())
        for number in itertools.count():
            (outcome, saved) = self._run_until_fresh(run)
            was_collected = False
            if isinstance(outcome, Ending):
                _say(outcome.in_full("the run"))
            elif outcome is not None:
                if outcome.was_misused and not number:
                    break
                self._saves.add_roots(outcome.roots)
                was_collected = outcome.was_collected
                self._warm()
            standby = None
            if not saved:
                # One that fails before it stands by would only repeat what has just been shown.
                standby = self._prepare_run() if was_collected else None
                _say("waiting for a save; Ctrl-C ends the watch")
                saved = self._await_save()
            for path in saved:
                forget_bytecode(path)
            print()
            _say(f"{some_of(sorted(map(relative, saved)), 1)} changed")
            run = self._start_run(standby, saved)
        return WRONG_USAGE


def watch(args: list[str], seed: int | None) -> int:
    stop_at_sigterm()
    with (
        tempfile.TemporaryDirectory(prefix="torchrig-") as folder,
        contextlib.closing(Hub()) as hub,
        contextlib.suppress(KeyboardInterrupt),
    ):
        return _Watch(args, launcher.draw_seed(seed), hub, Path(folder)).go()
    return INTERRUPTED


class WatchPlugin:
    """Takes over from pytest, where its own command or configuration asks for a watch."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._env = dict(os.environ)
        self._path = list(sys.path)

    def pytest_cmdline_main(self, config: Any) -> int:
        os.environ.clear()  # Undo what the conftests have done here; each run imports them anew.
        os.environ.update(self._env)
        sys.path[:] = self._path
        early = config.pluginmanager.get_plugin(HEAD_START)
        if early is not None:
            early.close()
        return watch(list(map(str, config.invocation_params.args)), self._seed)
