"""The controller: the user's own pytest process, which decides and reports but runs no test."""

import argparse
import contextlib
import gc
import os
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pytest

from torchrig._process import debug_log, tasks
from torchrig._process.fork.preload import rare_collections
from torchrig._process.process import CannotStartError, NoResourcesError
from torchrig._process.warm import current
from torchrig._pytest import registry
from torchrig._pytest.compat import covering, end_hooks, peers, private, xdist
from torchrig._pytest.controller import lane
from torchrig._pytest.controller.collection_reports import report_collection
from torchrig._pytest.controller.collector_handle import Listener
from torchrig._pytest.controller.ending.exit_status import ExitStatus
from torchrig._pytest.controller.ending.farewell import unsaid
from torchrig._pytest.controller.ending.saving import RecordSaver
from torchrig._pytest.controller.ending.stops import deciding_exit, raise_stops
from torchrig._pytest.controller.gpus import Gpus
from torchrig._pytest.controller.interrupts import Interrupts
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.controller.machines import OnCluster, choose_machines
from torchrig._pytest.controller.planning import History, Plan, known_timings
from torchrig._pytest.controller.repeating.command import Command
from torchrig._pytest.controller.repeating.place import RecordPlace
from torchrig._pytest.controller.results import Results
from torchrig._pytest.controller.settings import new_record, resolve, threads_for
from torchrig._pytest.controller.worker_handle import LaneContext
from torchrig._pytest.hooks import ControllerContext, ControllerPart
from torchrig._pytest.messages import Collected
from torchrig._pytest.options import Need
from torchrig._pytest.plugin_names import REPLAY, WATCHER
from torchrig._records import account
from torchrig._records.ending import Ending
from torchrig._records.status import (
    FAILED,
    FINE,
    INTERRUPTED,
    NOTHING_RAN,
    WRONG_USAGE,
    StartMethod,
)
from torchrig._records.units import counted
from torchrig._report import outputs
from torchrig._report.terminal import summary
from torchrig._schedule.dispatcher import Dispatcher
from torchrig._schedule.events import Address, Test

_HOOKS_RUN_EVERYWHERE = (
    "As under xdist, a session's hooks run in each worker and in the controller. If one makes or "
    'removes a shared file, have it return when hasattr(config, "workerinput").'
)


def _raise_if_misuse(ending: Ending | None) -> None:
    """Pass on a usage error that the controller's own pytest did not raise."""
    if ending is None or (ending.cause, ending.status) != ("exit", WRONG_USAGE):
        return
    raise pytest.UsageError(
        f"{ending.stderr.strip().removeprefix('ERROR: ')}\n"
        "A worker said this, and plugins take torchrig's workers for xdist's. "
        "To run the tests in one process, use pytest --no-rig."
    )


class Controller:
    """A plugin that has other processes collect and run the tests, and reports as if it had."""

    def __init__(
        self, config: pytest.Config, options: argparse.Namespace, given: dict[str, Any]
    ) -> None:
        self._config = config
        self._options = options
        self._replay: Any = config.pluginmanager.get_plugin(REPLAY)
        log = contextlib.ExitStack()
        config.add_cleanup(log.close)
        log.enter_context(debug_log.writing(given.get("debug_log"), sys.argv[1:]))
        self._machines = choose_machines(config, given)
        config.add_cleanup(self._machines.close)
        self._hub = self._machines.hub
        self._interrupts = Interrupts(self._hub.interrupt)
        config.add_cleanup(self._interrupts.close)

        self._given = {**given, "seed": self._machines.seed}
        settings = resolve(options, self._given, self._machines.slots)
        plans = settings.plan or self._replay is not None
        peers.before_conftests(config, plans=plans, is_child=False)
        self._record = new_record(config, vars(settings))
        self._context = ControllerContext(
            config=config,
            settings=settings,
            record=self._record,
            machines=self._machines,
            heeding_interrupts=self._heeding_interrupts,
        )
        self._parts = self._make_parts()
        for part in self._parts:
            values = part.rig_values()
            self._given |= values
            settings = settings.with_values(values)
        self._settings = settings
        self._is_idle = any(part.rig_has_nothing_to_run() for part in self._parts)
        self._started = time.time()
        self._start_collector()

        self._importing = contextlib.ExitStack()
        self._importing.enter_context(rare_collections())
        config.add_cleanup(self._importing.close)
        self._env_before_hooks = dict(os.environ)
        self._status = ExitStatus(self._settle)
        self._collected = Collected()
        self._tests_to_draw_on: list[Test] = []
        """In a replay, the failures and then all the tests that may have to run before them."""
        self._lanes: LaneContext | None = None
        self._command: Command | None = None
        self._blocking_errors = 0
        self._owed = 0
        """How many tests must have run for the run to pass."""
        self._wanted_status = 0
        self._is_forgiven = False
        self._saver = RecordSaver(config, settings, self._record, self._started)

    def _make_parts(self) -> list[ControllerPart]:
        """Return each feature's part. None looks at the project before it has been built."""
        classes = registry.parts_for("controller", self._context.settings)
        builders_first = sorted(classes, key=lambda each: not each.changes_the_project)
        made = {each: each(self._context) for each in builders_first}
        return [made[each] for each in classes]

    @contextlib.contextmanager
    def _heeding_interrupts(self) -> Iterator[None]:
        """Let a signal end the run, before there is a session to report that."""
        try:
            with self._interrupts.watching():
                yield
        except KeyboardInterrupt:
            self._machines.close()
            raise SystemExit(INTERRUPTED) from None

    def _start_collector(self) -> None:
        if self._is_idle:
            self._machines.close()
        else:
            selects = self._replay is not None or any(part.selects for part in self._parts)
            listener = Listener(self._hear, self._wanted if selects else None)
            self._machines.prepare(self._settings, self._record, listener, self._parts)
        for part in self._parts:
            part.rig_started()

    def _hear(self, news: object) -> None:
        for part in self._parts:
            part.rig_hear(news)

    def _wanted(self, tests: list[Test], files: list[str]) -> set[Address]:
        wanted = {test.address for test in tests}
        if self._replay is not None:
            wanted &= self._replay.wanted(tests, files)
        for part in self._parts:
            if part.selects:
                wanted &= part.rig_wanted(tests, files)
        return wanted

    @property
    def needs_no_conftest(self) -> bool:
        """Say whether to load no conftest in this process.

        A conftest might wait for other ranks as it loads, or import torch when no test will run.
        """
        return bool(self._settings.ranks) or self._is_idle

    @property
    def _reporter(self) -> Any:
        return self._config.pluginmanager.get_plugin("terminalreporter")

    def _should_collect_here(self) -> bool:
        """Say whether to leave `--collect-only` to pytest itself, as xdist does.

        An editor's plugin sends `session.items` as each session ends, so there must be only one.
        """
        config = self._config
        if not config.option.collectonly or config.pluginmanager.has_plugin(WATCHER):
            return False
        for option in registry.all_options():
            if option.affects_listing and option.is_set(self._settings):
                return False
        return bool(end_hooks.having(config, ["sessionfinish"]))

    def _take_jobs_from_hooks(self) -> None:
        """Use the number of jobs that a conftest has chosen for xdist, if it has."""
        jobs = None if self._is_idle else xdist.jobs_asked_of_hooks(self._config)
        if jobs not in (None, self._settings.jobs):
            self._settings = resolve(self._options, self._given, self._machines.slots, jobs)
            self._record.jobs = self._settings.jobs
            self._machines.prepare_again(self._settings)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        if self._should_collect_here():
            self._machines.close()
            config.pluginmanager.unregister(self)
            return (yield)
        self._env_before_hooks = dict(os.environ)
        if config.pluginmanager.has_plugin(WATCHER):
            config.option.failedfirst = True
        peers.share_seed(config, self._settings.seed)
        self._take_jobs_from_hooks()
        warnings = [peers.check_benchmark_options(config), covering.warning(config)]
        self._record.notes += [warning for warning in warnings if warning]
        self._record.notes += xdist.ignored_hooks(config)
        try:
            status = yield
        except Exception as error:
            if isinstance(error, pytest.UsageError) and "not found: " in str(error):
                status = self._go_on_after(WRONG_USAGE)
                if status != WRONG_USAGE:
                    return status
            if isinstance(error, FileNotFoundError) and self._reporter is not None:
                self._reporter.write_line(f"torchrig: {_HOOKS_RUN_EVERYWHERE}", red=True)
            self._saver.add_late_error(error)
            raise
        if isinstance(status, int):
            status = self._saver.take_last_status(status)
        return self._go_on_after(FINE) if status == FINE else status

    def _go_on_after(self, status: int) -> int:
        """Return the status of the replay that `--after` asks for, or else the one given."""
        if self._settings.after is None or self._config.option.collectonly:
            return status
        from torchrig._pytest.controller.repeating.after import replay_what_passed

        return replay_what_passed(self._config, self._settings.after, self._record, status)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        xdist.show_jobs(config, self._settings.jobs)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        xdist.show_distribution(session.config)
        self._record.exit_status = INTERRUPTED  # Should this process be killed.
        outputs.outdate(self._record, {"json": self._settings.json})
        return (yield)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Heed Ctrl-C, and end the session with a message if no process can be started."""
        try:
            with self._interrupts.watching():
                yield
        except (CannotStartError, NoResourcesError) as error:
            _raise_if_misuse(getattr(error, "ending", None))
            if self._reporter is not None:
                self._reporter.write_line(f"torchrig: {error}", red=True)
                if "FileExistsError" in str(error):
                    self._reporter.write_line(f"torchrig: {_HOOKS_RUN_EVERYWHERE}", red=True)
            pytest.exit("torchrig could not start a process", pytest.ExitCode.INTERNAL_ERROR)

    # Collection.

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        # A warm server has frozen its objects, and to count so many takes long.
        self._has_frozen = not (current.revealers or gc.get_freeze_count())
        if self._has_frozen:  # pytest ends with collections, slow once torch is loaded.
            gc.freeze()
            self._importing.callback(gc.unfreeze)
        covering.before_collection(self._config)
        if self._is_idle:
            self._report_collection(session, self._select(Collected()), {})
            return True
        collected = self._collect()
        if self._replay is not None:
            failures, self._tests_to_draw_on = self._replay.choose(
                collected.tests, self._settings.jobs
            )
            collected = replace(collected, tests=failures)
        self._machines.nodes.collected([test.id for test in collected.tests])
        observer = self._config.pluginmanager.get_plugin(WATCHER)
        if observer is not None:
            observer.on_collected(self._config, collected)
        workers = self._machines.of(0)
        collected = self._select(collected)
        if collected.needs_every_file:
            workers.import_every_file()
        self._report_collection(session, collected, workers.collector.faults)
        return True

    def _collect(self) -> Collected:
        """Let the collector go on, with the variables that hooks have set here, and await it."""
        before = self._env_before_hooks
        added = {name: value for name, value in os.environ.items() if before.get(name) != value}
        for part in self._parts:
            part.rig_before_collection()
        self._machines.configure(self._config, added)
        if self._reporter is not None:
            self._reporter.pytest_collection()
        with self._watching():
            tasks.run(self._hub, self._machines.ready(0, bool, to_run=False))
        self._hub.spare_work = iter(())
        if isinstance(self._machines, OnCluster):
            self._machines.look_for_missing_tests()
        return self._machines.of(0).collected

    def _select(self, collected: Collected) -> Collected:
        for part in self._parts:
            collected = part.rig_select(collected)
        return collected

    def _report_collection(
        self, session: pytest.Session, collected: Collected, faults: Mapping[str, Ending]
    ) -> None:
        self._collected = collected
        self._place = RecordPlace(self._config, self._settings)
        self._saver.place = self._place
        self._command = Command(self._config, self._settings.seed, self._place.name)
        self._blocking_errors = report_collection(
            session, collected, self._record, faults, self._command
        )

    # The tests.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        try:
            if not self._is_idle:
                self._run_tests(session)
        finally:
            self._status.settle_before_hooks(session)
        return True

    def _run_tests(self, session: pytest.Session) -> None:
        option = self._config.option
        tests = self._collected.tests
        known = known_timings(self._config, self._settings, self._collected)
        gpus = Gpus(self._settings, self._collected, known)
        self._add_jobs(gpus)
        self._record.gpus = gpus.remark
        plan = Plan(self._config, self._settings, self._collected, known)
        lanes = self._lanes = self._make_lanes(session, plan, gpus)
        self._owed = 0 if self._context.only_looks else len(tests)
        is_blocked = bool(self._blocking_errors) and not option.continue_on_collection_errors
        with self._watching():
            if self._settings.plan:
                self._show_plan(plan)
            elif tests and not (is_blocked or option.collectonly or lanes.is_stopping()):
                self._run_with_features(lanes)
            tasks.run(self._hub, self._machines.finish())
        session.testsfailed += len(self._record.faults)
        self._wanted_status = lanes.results.wanted_status
        self._is_forgiven = 0 < session.testsfailed == lanes.results.most_forgiven
        if lanes.owed is not None and deciding_exit(lanes.stops) is not None:
            self._owed = lanes.owed
        raise_stops(session, lanes.stops)
        if is_blocked:
            raise session.Interrupted(f"{counted(session.testsfailed, 'error')} during collection")

    def _show_plan(self, plan: Plan) -> None:
        if self._reporter is not None:
            for line in plan.lines():
                self._reporter.write_line(line)

    def _add_jobs(self, gpus: Gpus) -> None:
        """Add the lanes that the GPUs have room for, unless the project has prepared each one."""
        if self._replay is not None or self._machines.nodes.are_prepared:
            return
        jobs = gpus.choose_jobs()
        if jobs != self._settings.jobs:
            self._settings = replace(self._settings, jobs=jobs, threads=threads_for(jobs))
            self._record.jobs = jobs
            self._machines.nodes.grow(jobs)
            self._machines.of(0).settings = self._settings

    def _may_send_early(self) -> bool:
        """Say whether a worker may start a test before its last one has been reported."""
        option = self._config.option
        if getattr(option, "capture", None) != "fd" or getattr(option, "maxfail", None):
            return False
        if self._settings.ray or self._collected.devices.names:
            return False
        return not any(test.ranks for test in self._collected.tests)

    def _make_lanes(self, session: pytest.Session, plan: Plan, gpus: Gpus) -> LaneContext:
        settings = self._settings
        collected = self._collected
        replay = self._replay
        assert self._command is not None
        results = Results(
            config=self._config,
            tests=collected.tests,
            record=self._record,
            started=self._started,
            command=self._command,
            parts=self._parts,
            keeps_symptoms=registry.is_needed(Need.COMPARED_FAILURES, settings),
        )
        dispatcher = Dispatcher(
            self._tests_to_draw_on or collected.tests,
            plan.queue(),
            retries=settings.retries,
            inquires=registry.is_needed(Need.INQUIRIES, settings),
            sends_early=self._may_send_early(),
            ends_together=collected.end_hooks.are_present,
            has_spare_ids=self._machines.nodes.has_spare_ids and not gpus.picks,
            has_devices=bool(collected.devices.names and not settings.ray),
            earlier={} if replay is None else replay.earlier,
        )
        return LaneContext(
            session=session,
            settings=settings,
            machines=self._machines,
            results=results,
            dispatcher=dispatcher,
            gpus=gpus,
            parts=self._parts,
            quick_ids=History(self._config).quick_tests() if settings.longest else set(),
            worker_names={} if replay is None else replay.names,
        )

    def _run_with_features(self, lanes: LaneContext) -> None:
        tasks.run(self._hub, self._machines.ready(0, bool))
        queue = lanes.dispatcher.queue
        if self._record.start is not StartMethod.AFTER_COLLECTION:
            queue.head_starts = self._collected.import_seconds
            queue.goes_back = False
        if self._collected.end_hooks.are_present:  # To go back would end a session early.
            queue.goes_back = False
        self._show_header()
        run = LiveRun(lanes)
        with contextlib.ExitStack() as stack:
            for part in self._parts:
                stack.enter_context(part.rig_around_tests(run))
            self._run_lanes(lanes)
        if self._has_frozen:  # The reports too.
            gc.freeze()

    def _show_header(self) -> None:
        reporter = self._reporter
        if reporter is None:
            return
        if reporter.verbosity >= -1 and not reporter.no_header:
            reporter.write_line(summary.header(self._record))
            reporter.flush()
        if self._settings.jobs > 1:
            reporter.showfspath = False

    def _run_lanes(self, lanes: LaneContext) -> None:
        """Run the tests. Where they are quick, the terminal is flushed only before a wait."""
        reporter = self._reporter
        with contextlib.ExitStack() as stack:
            if reporter is not None and lanes.dispatcher.sends_early:
                flush = stack.enter_context(private.flushing_on_request(reporter))
                self._hub.before_waiting = flush
            lane.run_lanes(lanes, reporter)

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, Any] | None:
        if report.outcome == "rerun":
            return "rerun", "R", ("RERUN", {"yellow": True})
        return None

    # The end.

    @pytest.hookimpl(wrapper=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        with private.copying_output(terminalreporter) as written:
            yield
        if self._lanes is not None:
            self._record.notes += unsaid(self._lanes.results.summaries, written.getvalue())
        saved_as = None
        options = ""
        if self._command is not None and self._replay is None:
            saved_as = self._place.name
            options = self._command.for_replay()
        lines = list(summary.summary(self._record, self._settings.hungriest, saved_as, options))
        if lines:
            terminalreporter.write_sep("=", "torchrig")
        for line in lines:
            terminalreporter.write_line(line)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        status: int = pytest.ExitCode.INTERNAL_ERROR
        try:
            self._status.settle(session)
            self._machines.close()
            self._status.watch_items(session)
            with contextlib.ExitStack() as stack:
                for part in self._parts:
                    stack.enter_context(part.rig_around_last_hooks())
                yield
            warning = self._status.uphold(session, self._record, is_forgiven=self._is_forgiven)
            if warning:
                self._warn(warning)
            status = session.exitstatus
        except pytest.exit.Exception as stop:
            status = session.exitstatus if stop.returncode is None else stop.returncode
            raise
        finally:  # A closed pipe or another reporter's failure must not cost the record.
            self._saver.has_ended = True
            for part in self._parts:
                for warning in part.rig_finish(int(status)):
                    self._warn(warning)
            History(self._config).add(self._record, self._collected)
            self._saver.save(int(status))

    def _settle(self, session: pytest.Session) -> None:
        """Decide the exit status, and show it to every reporter. A hook may yet overrule it."""
        record = self._record
        status = int(session.exitstatus)
        has_left_tests_out = self._collected.other_shards.tests or record.unchanged
        if status == NOTHING_RAN and has_left_tests_out:
            status = FINE
        for part in self._parts:
            part.rig_settle(session)
        if self._replay is not None:
            record.notes += self._replay.remarks(record)
            if status in (FINE, NOTHING_RAN):
                status = NOTHING_RAN if self._replay.gone else FINE
        if status in (FINE, FAILED):
            status = INTERRUPTED if self._interrupts.came else self._wanted_status or status
        status = account.status_of_tests(record, status, owed=self._owed)
        session.exitstatus = status
        record.exit_status = status
        record.complete = account.has_every_verdict(record)
        for number, fault in enumerate(record.faults, start=1):
            private.add_error_to_junit(self._config, f"fault {number}", fault)
            private.count_in_last_line(self._reporter, "failed outside a test")
        if status not in (FINE, NOTHING_RAN) and not account.has_failures(record):
            private.add_error_to_junit(self._config, "run", summary.heading(record))

    def _warn(self, warning: str) -> None:
        """Show and record a warning that has come after the summary."""
        self._record.notes.append(warning)
        if self._reporter is not None:
            self._reporter.write_line(warning, yellow=True)
