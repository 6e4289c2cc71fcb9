"""The controller: the user's own pytest process, which decides and reports but runs no test."""

import argparse
import contextlib
import gc
import os
import platform
import signal
import threading
import time
from collections.abc import Generator, Iterator
from datetime import datetime, timezone
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

import torchrig
from torchrig._probes.preload import rare_collections
from torchrig._process import tasks
from torchrig._process.process import ClusterError, NoResourcesError
from torchrig._pytest import covering, peers, private, wire
from torchrig._pytest.command import Command
from torchrig._pytest.lane import Lane
from torchrig._pytest.launcher import HEAD_START, WATCHER, Launcher, draw_seed
from torchrig._pytest.messages import Collected, Retire
from torchrig._pytest.planning import History, Plan
from torchrig._pytest.replay import Replay, failure_of
from torchrig._pytest.seat import Shared
from torchrig._pytest.settings import resolve
from torchrig._pytest.source import CannotStartError
from torchrig._pytest.sources import Local, Sources
from torchrig._records import run, writing
from torchrig._records.files import printable, replace_file
from torchrig._records.shards import Shard
from torchrig._records.timings import Timings
from torchrig._records.units import counted
from torchrig._report import evidence, summary
from torchrig._schedule.resources import Reservations

SLOW_NOTICE_SECONDS = 60.0
_TIME_TO_TEAR_DOWN = 0.4


def _sources(config: pytest.Config, given: dict[str, Any]) -> Sources:
    early, seed = config.pluginmanager.get_plugin(HEAD_START), given.get("seed")
    if "ray" in given and config.pluginmanager.has_plugin(WATCHER):
        raise pytest.UsageError("--watch and --ray cannot be used together")
    if isinstance(early, Launcher):
        if seed in (None, early.seed) and "ray" not in given:
            return Local(early)
        early.close()
    invocation = config.invocation_params
    args = list(map(str, invocation.args))
    named = [plugin for plugin in invocation.plugins or () if isinstance(plugin, str)]
    if "ray" in given:
        from torchrig._pytest.fleet import Fleet

        return Fleet(config, given["ray"], args, named, draw_seed(seed))
    return Local(Launcher(args, named, seed))


def _write_page(record: run.RunRecord, path: Path) -> None:
    from torchrig._report import run_page

    replace_file(path, run_page.page(record).encode())


class Controller:
    def __init__(
        self, config: pytest.Config, options: argparse.Namespace, given: dict[str, Any]
    ) -> None:
        self._config = config
        self._sources = sources = _sources(config, given)
        config.add_cleanup(sources.close)
        self._settings = settings = resolve(options, given | {"seed": sources.seed}, sources.slots)
        if settings.plan:
            peers.without_coverage(config)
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
        self._hub = sources.hub
        sources.prepare(settings, self._record)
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
        except (CannotStartError, ClusterError, NoResourcesError) as error:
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
        self._sources.configure(self._config, added)
        if self._reporter is not None:
            self._reporter.pytest_collection()
        with self._watching():
            (collected,) = tasks.run(self._hub, self._sources.collect())
        self._collected, self._record.torch = collected, collected.torch
        self._record.leak_caveat = collected.leak_caveat
        self._record.imports_s = {printable(k): v for k, v in collected.import_seconds.items()}
        if self._record.shard is not None:
            self._record.shard.elsewhere = list(map(printable, collected.elsewhere))
        if (observer := self._config.pluginmanager.get_plugin(WATCHER)) is not None:
            observer.on_collected(self._config, collected)
        session.testscollected = len(collected.tests)
        for data in collected.reports:
            self._replay_collect_report(wire.unpack_report(self._config, data))
        for warned in collected.warnings:
            wire.replay_warning(self._config, warned)
        self._remember_ids()
        if self._reporter is not None:
            self._show_collection(session)
        return True

    def _replay_collect_report(self, report: pytest.CollectReport) -> None:
        if report.failed:
            ending = self._sources.faults.get(report.nodeid)
            if ending is not None:
                file = str(self._config.rootpath / report.fspath)
                command = Command(self._config, self._settings.seed).for_file(file)
                report.longrepr = f"{report.longrepr}\n\nreproduce: {command}"
            failure = failure_of(report)
            if ending is not None:
                failure.outcome = evidence.outcome(ending)
                failure.message = evidence.headline(ending, "collection")
            error = run.CollectionError(id=printable(report.nodeid), failure=failure)
            self._record.collection_errors.append(error)
            self._blocking_errors += not hasattr(report, "rig_fault")
        self._config.hook.pytest_collectreport(report=report)

    def _remember_ids(self) -> None:
        """Do what `--nf` does in a hook that only the lead runs."""
        config = self._config
        if config.pluginmanager.has_plugin("nfplugin") and not config.option.collectonly:
            config.pluginmanager.unregister(name="nfplugin")
            known = set(config.cache.get("cache/nodeids", []))
            seen = {*(test.id for test in self._collected.tests), *self._collected.deselected}
            if not seen <= known:
                with contextlib.suppress(OSError):
                    config.cache.set("cache/nodeids", sorted(known | seen))

    def _show_collection(self, session: pytest.Session) -> None:
        reporter, collected = self._reporter, self._collected
        deselected = [SimpleNamespace(nodeid=nodeid) for nodeid in collected.deselected]
        private.announce_collection(reporter, len(collected.tests), deselected)
        for line in collected.lines:
            reporter.write_line(line)
        if collected.listing:
            reporter.write(("\n" if reporter.verbosity >= 0 else "") + collected.listing)
        if self._config.getini("console_output_style") == "times":
            stand_ins: list[Any] = [
                SimpleNamespace(nodeid=each.id, location=each.location) for each in collected.tests
            ]
            session.items = stand_ins

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        option, tests = self._config.option, self._collected.tests
        known = self._settings.timings
        if known is None:  # One lane runs in collection order, and needs none.
            known = (
                History(self._config).read()
                if self._settings.jobs > 1 or self._settings.plan
                else Timings()
            )
        plan = Plan(self._config, self._settings, self._collected, known)
        shared = Shared(
            session,
            self._settings,
            tests,
            self._sources,
            Replay(self._config, tests, self._record, self._started),
            plan.queue(),
            Reservations(0 if self._settings.ray else len(self._collected.devices)),
            sends_early=not (
                self._settings.ray
                or self._collected.devices
                or bool(getattr(option, "maxfail", None))
                or getattr(option, "capture", None) != "fd"
            ),
        )
        blocked = self._blocking_errors and not option.continue_on_collection_errors
        with self._watching():
            if self._settings.plan:
                for line in plan.lines() if self._reporter is not None else ():
                    self._reporter.write_line(line)
            elif tests and not (blocked or option.collectonly or shared.stopping):
                self._run(shared)
            tasks.run(self._hub, self._sources.finish())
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
        tasks.run(self._hub, self._sources.choose_rung())
        reporter = self._reporter
        if reporter is not None:
            if reporter.verbosity >= -1 and not reporter.no_header:
                reporter.write_line(summary.header(self._record))
                reporter.flush()
            if self._settings.jobs > 1:
                reporter.showfspath = False
        lanes = [Lane(number, shared) for number in range(self._settings.jobs)]
        try:
            slow_notices = self._name_slow_tests(lanes, shared)
            tasks.run(self._hub, *(lane.run() for lane in lanes), slow_notices)
        except KeyboardInterrupt:
            self._interrupt(lanes, shared)
            raise KeyboardInterrupt from None

    async def _name_slow_tests(self, lanes: list[Lane], shared: Shared) -> None:
        def finished() -> bool:
            return all(lane.finished for lane in lanes)

        due: dict[tuple[str, float], float] = {}
        while not finished():
            now = time.monotonic()
            running = [(test.id, since) for test, since in shared.running.values()]
            due = {each: due.get(each, each[1] + SLOW_NOTICE_SECONDS) for each in running}
            for (test_id, since), when in due.items():
                if now >= when:
                    due[test_id, since] = since + 2 * (when - since)
                    if self._reporter is not None:
                        line = f"\ntorchrig: still running after {when - since:g} s: {test_id}"
                        self._reporter.write_line(line, yellow=True)
                        self._reporter.flush()
            await tasks.until(finished, min([now + SLOW_NOTICE_SECONDS, *due.values()]))

    def _interrupt(self, lanes: list[Lane], shared: Shared) -> None:
        """Give fixtures a moment to clean up, as Ctrl-C does under plain pytest."""
        for lane in lanes:
            lane.abandon()
        for test, _ in shared.running.values():
            shared.replay.note(f"Interrupted while running {test.id}")
        for worker in shared.workers:
            worker.interrupt()
            worker.send(Retire())
        latest = time.monotonic() + _TIME_TO_TEAR_DOWN
        while any(each.ending is None for each in shared.workers) and time.monotonic() < latest:
            self._hub.wait(latest)

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, Any] | None:
        return ("rerun", "R", ("RERUN", {"yellow": True})) if report.outcome == "rerun" else None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if lines := list(summary.summary(self._record, self._settings.hungriest)):
            terminalreporter.write_sep("=", "torchrig")
            for line in lines:
                terminalreporter.write_line(line)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._sources.close()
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
        for path, write in (
            (self._settings.json, writing.write),
            (self._settings.html, _write_page),
        ):
            try:
                if path is not None:
                    write(record, path)
            except OSError as error:
                failures.append(f"could not write {path}: {error.strerror}")
        if failures:
            pytest.exit("; ".join(failures), pytest.ExitCode.INTERNAL_ERROR)
