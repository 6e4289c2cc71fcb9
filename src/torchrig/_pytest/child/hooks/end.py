"""The end of a child's session, at which every plugin's hooks run on what its tests have left."""

import contextlib
import os
import threading
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from torchrig._probes import effects
from torchrig._probes.effects import Act, Effect
from torchrig._probes.installed import short_path
from torchrig._probes.state import await_threads
from torchrig._process.link import Link
from torchrig._pytest import wire
from torchrig._pytest.child.hooks import results
from torchrig._pytest.child.hooks.start import SessionStart
from torchrig._pytest.compat import end_hooks, peers, plugins, private
from torchrig._pytest.compat.plugins import Plugin
from torchrig._pytest.hooks import ChildPart
from torchrig._pytest.messages import ClearsUp, Finished, Remark, Retire, Summary

SECONDS_FOR_THREADS = 5.0


class SessionEnd:
    """A plugin that goes round the others' last hooks, and tells the controller what they did."""

    def __init__(self, link: Link, start: SessionStart, parts: Sequence[ChildPart]) -> None:
        self._link = link
        self._parts = parts
        self._start = start
        self._memory: plugins.Memory | None = None
        self._order = Retire()
        self._own_paths: list[Path] = []
        self._listening = contextlib.ExitStack()
        self._threads: set[threading.Thread] | None = None
        self._changed: list[Plugin] = []
        self._status = self._forgiven = 0
        self._finished: tuple[pytest.Session, int] | None = None
        """The session, and its exit status after `pytest_sessionfinish`."""
        self._has_asked = False

    def has_hooks(self, config: pytest.Config) -> bool:
        """Say whether to end the session matters to anything but pytest and the known plugins."""
        return bool(self._start.acting_at_the_end(config)) or peers.judges_at_the_end(config)

    def begin(self, config: pytest.Config, memory: plugins.Memory, order: Retire) -> None:
        """Call this after a worker's last test."""
        self._config = config
        self._memory = memory
        self._order = order
        if memory.followers() or self.has_hooks(config):
            self._changed = memory.changed()
        if not (self.has_hooks(config) and (order.is_heard or order.is_rerun)):
            return
        self._own_paths = self._start.own_paths()
        if config.option.basetemp is not None:
            self._own_paths.append(Path(os.path.realpath(config.option.basetemp)))
        self._listening.enter_context(effects.hearing(self._hear))
        reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
        if order.is_heard and reporter is not None:
            reporter.get_stats_from(partial(results.of_the_run, config, self._link))

    def _may_harm_others(self, effect: Effect) -> bool:
        if plugins.is_known(effect.package):
            return False
        if effect.act is Act.REMOVES:
            return not any(map(Path(effect.subject).is_relative_to, self._own_paths))
        # After a start that ran a program, this is taken to stop that same program.
        is_program = effect.act in (Act.RUNS, Act.SIGNALS)
        return is_program and not self._start.has_run_a_program(self._config)

    def _hear(self, effect: Effect) -> None:
        """Hold a hook that is about to clear up until no other worker's test can need the thing."""
        if effect.act is Act.MAKES and not os.path.lexists(effect.subject):
            self._own_paths.append(Path(effect.subject))
        if self._has_asked or not self._may_harm_others(effect):
            return
        self._has_asked = True
        if self._order.is_rerun:  # The run's own workers and the controller will do it.
            self.report(self._config)
            self._link.leave()
        self._link.send(ClearsUp(f"{effect.act.value} {short_path(effect.subject)}"))
        self._link.receive()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        before = session.exitstatus
        self._threads = set(threading.enumerate())
        try:
            yield
            if self._memory is not None:
                self._summarise(session)
        except pytest.exit.Exception as stop:
            self._status = stop.returncode or self._status
            raise
        self._note_status(session, before)
        self._finished = session, session.exitstatus

    def _note_status(self, session: pytest.Session, before: int) -> None:
        if session.exitstatus not in (before, pytest.ExitCode.OK):
            self._status = int(session.exitstatus)
        elif session.exitstatus != before:
            self._forgiven = session.testsfailed

    def _summarise(self, session: pytest.Session) -> None:
        """Call each `pytest_terminal_summary`, and pass on what the controller's could not say."""
        config = session.config
        reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None:
            return
        arguments = {"terminalreporter": reporter, "exitstatus": session.exitstatus}
        for plugin in reversed(end_hooks.having(config, ["terminal_summary"])):
            hook = "pytest_terminal_summary"
            with private.writing_to_text(reporter._reporter) as text:
                try:
                    plugins.call(config, hook, [plugin.value], config=config, **arguments)
                except (LookupError, ZeroDivisionError) as error:
                    if self._is_only_known_here(plugin):
                        raise
                    # This worker has only a share of the results. The controller will have all.
                    trouble = f"{hook} in {plugin.label} raised {error!r}"
                    self._link.post(Remark(f"warning: with one worker's results, {trouble}"))
            if self._is_only_known_here(plugin):
                self._link.post(Summary(text.getvalue()))

    def _is_only_known_here(self, plugin: Plugin) -> bool:
        """The tests have changed its variables, and the controller's copy will not hear of that."""
        informed = end_hooks.having(self._config, ["runtest_logreport", "testnodedown"])
        is_informed = any(each.package == plugin.package for each in informed)
        return plugin.is_projects and plugin in self._changed and not is_informed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_unconfigure(self) -> Generator[None, None, None]:
        """Wait for the hooks' threads, since pytest is about to look for their exceptions."""
        yield
        if self._threads is not None:
            await_threads(self._threads, SECONDS_FOR_THREADS)

    def report(self, config: Any, *, has_unexplained_failures: bool = False) -> None:
        self._listening.close()
        if self._finished is not None:  # pytest_unconfigure and the cleanups have run since.
            self._note_status(*self._finished)
        peers.before_finish(config)
        followers = self._memory.followers() if self._memory else []
        finishing = end_hooks.having(config, ["sessionfinish"]) if self._changed else []
        finished = Finished(
            workeroutput=wire.plain(config.workeroutput),
            status=self._status or int(has_unexplained_failures),
            remembering=[p.label for p in self._changed if p.is_projects and p in followers],
            partly_informed=[p.label for p in finishing if self._is_only_known_here(p)],
            forgiven=self._forgiven,
        )
        for part in self._parts:
            part.rig_end_session()
        self._link.send(finished)
