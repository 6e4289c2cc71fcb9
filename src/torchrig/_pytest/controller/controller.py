"""The controller: the user's own pytest process, which decides and reports but runs no test."""

import argparse
import contextlib
import gc
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Generator, Iterator
from datetime import datetime, timezone
from typing import Any

import pytest

import torchrig
from torchrig._process import debug_log, tasks
from torchrig._process.fork.preload import rare_collections
from torchrig._process.process import CannotStartError, NoResourcesError
from torchrig._pytest.compat import covering, peers
from torchrig._pytest.controller import lane
from torchrig._pytest.controller.launcher import Launcher, draw_seed
from torchrig._pytest.controller.machines import Local, OnCluster
from torchrig._pytest.controller.planning import History, Plan
from torchrig._pytest.controller.replay import Replay, replay_collection
from torchrig._pytest.controller.settings import resolve
from torchrig._pytest.controller.worker_handle import Shared
from torchrig._pytest.messages import Collected
from torchrig._pytest.options import HEAD_START, WATCHER
from torchrig._records import run
from torchrig._records.files import printable
from torchrig._records.shards import Shard
from torchrig._records.status import StartMethod
from torchrig._records.units import counted
from torchrig._report import outputs
from torchrig._report.terminal import summary
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.resources import Reservations


def _machines(config: pytest.Config, given: dict[str, Any]) -> Local | OnCluster:
    early, seed = config.pluginmanager.get_plugin(HEAD_START), given.get("seed")
    if "ray" in given and config.pluginmanager.has_plugin(WATCHER):
        raise pytest.UsageError("--watch and --ray cannot be used together")
    if isinstance(early, Launcher):
        if seed in (None, early.seed) and "ray" not in given:
            for process in early.site.hub.live:  # These began before the log did.
                process.note_start()
            return Local(early)
        early.close()
    invocation = config.invocation_params
    args = list(map(str, invocation.args))
    named = [plugin for plugin in invocation.plugins or () if isinstance(plugin, str)]
    if "ray" in given:
        return OnCluster(config, given["ray"], args, named, draw_seed(seed))
    return Local(Launcher(args, named, seed))


class Controller:
    """A plugin that has other processes collect and run the tests, and reports as if it had."""

    def __init__(
        self, config: pytest.Config, options: argparse.Namespace, given: dict[str, Any]
    ) -> None:
        self._config = config
        log = contextlib.ExitStack()
        config.add_cleanup(log.close)
        log.enter_context(debug_log.writing(given.get("debug_log"), sys.argv[1:]))
        self._machines = machines = _machines(config, given)
        config.add_cleanup(machines.close)
        given |= {"seed": machines.seed}
        self._settings = settings = resolve(options, given, machines.slots)
        peers.before_conftests(config, plans=settings.plan, is_child=False)
        self._started = time.time()
        self._record = run.RunRecord(
            torchrig=torchrig.__version__,
            python=platform.python_version(),
            arguments=[printable(str(word)) for word in config.invocation_params.args],
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            seed=settings.seed,
            jobs=settings.jobs,
            isolate=settings.isolate,
            shard=settings.shard and Shard(settings.shard.index, settings.shard.count),
        )
        self._hub = machines.hub
        machines.prepare(settings, self._record)
        self._importing = contextlib.ExitStack()
        self._importing.enter_context(rare_collections())
        config.add_cleanup(self._importing.close)
        self._collected = Collected()
        self._blocking_errors = 0
        self._env_before_hooks = dict(os.environ)

    @property
    def _reporter(self) -> Any:
        return self._config.pluginmanager.get_plugin("terminalreporter")

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._env_before_hooks = dict(os.environ)
        if self._config.pluginmanager.has_plugin(WATCHER):
            config.option.failedfirst = True
        peers.share_seed(config, self._settings.seed)
        return (yield)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Take Ctrl-C only between reports, so that every reporter is left whole."""
        previous: dict[int, Any] = {}

        def on_signal(number: int, frame: object) -> None:
            signal.signal(number, previous[number])  # A second one does not wait.
            self._hub.interrupt()

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:
                    previous[number] = signal.signal(number, on_signal)
        try:
            yield
        except (CannotStartError, NoResourcesError) as error:
            if self._reporter is not None:
                self._reporter.write_line(f"torchrig: {error}", red=True)
            pytest.exit("torchrig could not start a process", pytest.ExitCode.INTERNAL_ERROR)
        finally:
            for each, handler in previous.items():
                signal.signal(each, handler)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        if not gc.get_freeze_count():  # pytest ends with collections, slow once torch is loaded.
            gc.freeze()
            self._importing.callback(gc.unfreeze)
        covering.before_collection(self._config)
        before = self._env_before_hooks
        added = {name: value for name, value in os.environ.items() if before.get(name) != value}
        self._machines.configure(self._config, added)
        if self._reporter is not None:
            self._reporter.pytest_collection()
        with self._watching():
            tasks.run(self._hub, self._machines.ready(0, bool, to_run=False))
        self._collected = collected = self._machines.of(0).collected
        if (observer := self._config.pluginmanager.get_plugin(WATCHER)) is not None:
            observer.on_collected(self._config, collected)
        self._blocking_errors = replay_collection(
            session, collected, self._record, self._machines.of(0).collector.faults
        )
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        option, tests = self._config.option, self._collected.tests
        plan = Plan(self._config, self._settings, self._collected)
        settings, gpus = self._settings, 0 if self._settings.ray else len(self._collected.devices)
        # A worker may start a test before its last one has been reported.
        sends_early = getattr(option, "capture", None) == "fd" and not (
            settings.ray or self._collected.devices or getattr(option, "maxfail", None)
        )
        rules = settings.retries, settings.leaks, settings.allow_leak, settings.blame, sends_early
        replay = Replay(self._config, tests, self._record, self._started)
        dispatcher = Dispatcher(tests, plan.queue(), *rules)
        shared = Shared(session, settings, self._machines, replay, dispatcher, Reservations(gpus))
        blocked = self._blocking_errors and not option.continue_on_collection_errors
        with self._watching():
            if self._settings.plan:
                for line in plan.lines() if self._reporter is not None else ():
                    self._reporter.write_line(line)
            elif tests and not (blocked or option.collectonly or shared.is_stopping()):
                self._run(shared)
            tasks.run(self._hub, self._machines.finish())
        for stop in shared.stops:
            if stop.how == "exit":
                pytest.exit(stop.reason, stop.status)
            setattr(session, stop.how, stop.reason)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
        if blocked:
            raise session.Interrupted(f"{counted(session.testsfailed, 'error')} during collection")
        return True

    def _run(self, shared: Shared) -> None:
        tasks.run(self._hub, self._machines.ready(0, bool))
        if self._record.start is not StartMethod.AFTER_COLLECTION:
            shared.dispatcher.queue.head_starts = self._collected.import_seconds
        reporter = self._reporter
        if reporter is not None:
            if reporter.verbosity >= -1 and not reporter.no_header:
                reporter.write_line(summary.header(self._record))
                reporter.flush()
            if self._settings.jobs > 1:
                reporter.showfspath = False
        lane.run_lanes(shared, reporter)

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, Any] | None:
        return ("rerun", "R", ("RERUN", {"yellow": True})) if report.outcome == "rerun" else None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if lines := list(summary.summary(self._record, self._settings.hungriest)):
            terminalreporter.write_sep("=", "torchrig")
            for line in lines:
                terminalreporter.write_line(line)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._machines.close()
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._collected.elsewhere:
            session.exitstatus = pytest.ExitCode.OK  # An empty shard.
        status: int = pytest.ExitCode.INTERNAL_ERROR
        try:
            yield
            status = session.exitstatus
        except pytest.exit.Exception as stop:
            status = session.exitstatus if stop.returncode is None else stop.returncode
            raise
        finally:  # A closed pipe or another reporter's failure must not cost the record.
            self._save(int(status))

    def _save(self, status: int) -> None:
        record = self._record
        History(self._config).add(record, self._collected)
        record.exit_status, record.complete = status, True
        record.duration_s = round(time.time() - self._started, 3)
        failures = []
        for kind in ("json", "html"):
            try:
                outputs.write(record, {kind: (path := getattr(self._settings, kind))})
            except OSError as error:
                failures.append(f"could not write {path}: {error.strerror}")
        if failures:
            pytest.exit("; ".join(failures), pytest.ExitCode.INTERNAL_ERROR)
