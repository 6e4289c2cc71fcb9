"""`--watch`. This process imports nothing of the project's, and neither does the warm ancestor."""

import contextlib
import itertools
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

from torchrig._process.fork import packages
from torchrig._process.fork.packages import Lesson
from torchrig._process.hub import Hub
from torchrig._process.interpreter import by_name
from torchrig._process.process import Process
from torchrig._process.serving import Perform
from torchrig._pytest.controller import launcher
from torchrig._pytest.watch import saves
from torchrig._pytest.watch.edits import Edits
from torchrig._records.ending import Ending
from torchrig._records.status import INTERRUPTED, WRONG_USAGE
from torchrig._records.units import some_of
from torchrig._report import evidence

_SIDE = "torchrig._pytest.watch.run"
_MOST_STALE_RUNS = 3


def _say(text: str) -> None:
    print(f"torchrig: {text}", flush=True)


def _has_changed(stamps: dict[str, tuple[int, int]], saved: set[Path]) -> bool:
    """A file saved between its import and its stamp is known only by the save."""
    names = {path.name for path in saved}
    alike = {Path(file).resolve() for file in stamps if os.path.basename(file) in names}
    return packages.stamps(stamps) != stamps or not alike.isdisjoint(map(Path.resolve, saved))


class _Watch:
    def __init__(self, args: list[str], seed: int, hub: Hub) -> None:
        cut = args.index("--") if "--" in args else len(args)
        self._args = [*args[:cut], "--rig-no-watch", *args[cut:]]
        self._seed = seed
        self._hub = hub
        self._terminal = launcher.terminal()
        self._saves = saves.Saves(saves.project_roots())
        self._ancestor: Process | None = None
        self._lesson: Lesson | None = None
        """What the ancestor has learnt; None while it is bare."""
        self._held: dict[str, tuple[int, int]] = {}
        self._may_warm = True
        self._stale_runs = 0
        self._edits = Edits()

    def _spawn(self, function: str, *args: object) -> Process:
        env = launcher.hash_seed(self._seed) | dict(os.environ)
        return self._hub.spawn(
            partial(by_name, _SIDE, function, *args), env, terminal=self._terminal
        )

    def _cool(self) -> None:
        if self._ancestor is not None:
            self._ancestor.end()
        self._ancestor, self._lesson, self._held = None, None, {}

    def _prepare_run(self) -> Process:
        """Start a run, which goes as far as it can without the project's code, and stands by."""
        if not self._hub.can_fork:
            return self._spawn("run", self._args, self._seed, None)
        if self._ancestor is None or self._ancestor.ending is not None:
            self._cool()
            self._ancestor = self._spawn("be_ancestor")
        run, expected = self._hub.fork(self._ancestor), self._lesson and self._lesson.variables
        run.send(partial(by_name, _SIDE, "run", self._args, self._seed, expected))
        return run

    def _end(self, run: Process) -> None:
        run.end()
        while not isinstance(self._hub.receive(run), Ending):
            pass

    def _start_run(self, standby: Process | None, saved: set[Path]) -> Process:
        """Use the run that is standing by, unless anything that it has read has changed."""
        if any(map(saves.configures, saved)) or _has_changed(self._held, saved):
            self._may_warm = True
            self._cool()
        elif standby is not None:
            loaded = self._hub.receive(standby)
            if isinstance(loaded, dict) and not _has_changed(loaded, saved):
                standby.send(None)
                return standby
        if standby is not None:
            self._end(standby)
        for path in saved:  # Again, since the one that stood by may have written some.
            saves.forget_bytecode(path)
        run = self._prepare_run()
        run.send(None)
        return run

    def _warm(self, lesson: Lesson) -> None:
        known = self._lesson
        if self._ancestor is None or not self._may_warm:
            return
        if known is None or not set(lesson.modules) <= set(known.modules):
            self._ancestor.send(Perform(partial(by_name, _SIDE, "warm_up", lesson)))
            lesson.modules += known.modules if known else []
            if isinstance(held := self._hub.receive(self._ancestor), dict):
                self._lesson, self._held = lesson, held | self._held
            else:
                _say("an installed package starts a thread or a device, so every run imports anew")
                self._may_warm = False
                self._cool()

    def _follow(self, run: Process) -> tuple[Any, set[Path]]:
        """Return how the run ended, if no save cut it short, and what was saved meanwhile."""
        existed, heard, outcome = self._saves.files, set[Path](), None
        while outcome is None:
            self._hub.wait(0)
            while run.has_news and outcome is None:
                outcome = None if isinstance(news := run.next_news(), dict) else news
            latest = self._saves.poll()
            heard |= latest
            if outcome is None and self._edits.interrupts(latest & existed):
                self._end(run)
                break
        return outcome, self._edits.among(heard, existed, _say)

    def _await_save(self) -> set[Path]:
        while not (saved := self._saves.poll()):
            self._hub.wait(0)
        self._edits.note(saved)
        return saved

    def _run_until_fresh(self, run: Process) -> tuple[Any, set[Path]]:
        outcome, saved = self._follow(run)
        if not getattr(outcome, "was_stale", False):
            self._stale_runs = 0
            return outcome, saved
        self._stale_runs += 1
        self._may_warm = self._stale_runs < _MOST_STALE_RUNS
        _say("the suite sets other environment variables now, so this run imports anew")
        self._cool()
        outcome, more = self._follow(self._start_run(None, set()))
        return outcome, saved | more

    def go(self) -> int:
        run = self._start_run(None, set())
        for number in itertools.count():
            outcome, saved = self._run_until_fresh(run)
            if isinstance(outcome, Ending):
                _say(evidence.in_full(outcome, "the run"))
            elif outcome is not None:
                if outcome.was_misused and not number:
                    break
                self._saves.add_roots(outcome.roots)
                if outcome.lesson is not None:
                    self._warm(outcome.lesson)
            standby = None
            if not saved:
                # One that fails before it stands by would only repeat what has just been shown.
                standby = self._prepare_run() if getattr(outcome, "lesson", None) else None
                _say("waiting for a save; Ctrl-C ends the watch")
                saved = self._await_save()
            for path in saved:
                saves.forget_bytecode(path)
            print()
            _say(f"{some_of(sorted(map(os.path.relpath, saved)), 1)} changed")
            run = self._start_run(standby, saved)
        return WRONG_USAGE


def watch(args: list[str], seed: int | None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.closing(Hub()) as hub, contextlib.suppress(KeyboardInterrupt):
        return _Watch(args, launcher.draw_seed(seed), hub).go()
    return INTERRUPTED


class Starter:
    """A plugin, for a watch that pytest's own command or configuration asks for."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._env, self._path = dict(os.environ), list(sys.path)

    def pytest_cmdline_main(self, config: Any) -> int:
        os.environ.clear()  # Undo what the conftests have done here; each run imports them anew.
        os.environ.update(self._env)
        sys.path[:] = self._path
        if (early := config.pluginmanager.get_plugin(launcher.HEAD_START)) is not None:
            early.close()
        return watch(list(map(str, config.invocation_params.args)), self._seed)
