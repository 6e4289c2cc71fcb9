"""The controller: the user's own pytest process, which decides and reports but runs no test."""

import argparse
import contextlib
import gc
import os
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from torchrig._process import debug_log, tasks
from torchrig._process.fork.preload import rare_collections
from torchrig._process.process import CannotStartError, NoResourcesError
from torchrig._pytest.compat import covering, end_hooks, peers, private, xdist
from torchrig._pytest.controller import lane
from torchrig._pytest.controller.ending.exit_status import ExitStatus
from torchrig._pytest.controller.ending.farewell import unsaid
from torchrig._pytest.controller.gpus import Gpus
from torchrig._pytest.controller.interrupts import Interrupts
from torchrig._pytest.controller.launcher import Launcher, draw_seed
from torchrig._pytest.controller.machines import Local, OnCluster
from torchrig._pytest.controller.planning import History, Plan, known_timings
from torchrig._pytest.controller.repeating.command import Command
from torchrig._pytest.controller.repeating.place import RecordPlace
from torchrig._pytest.controller.reruns.seeds import SeedSearch
from torchrig._pytest.controller.results import Results, report_collection
from torchrig._pytest.controller.settings import new_record, resolve, threads_for
from torchrig._pytest.controller.worker_handle import Shared
from torchrig._pytest.messages import Collected
from torchrig._pytest.options import HEAD_START, REPLAY, WATCHER
from torchrig._records import account, credentials
from torchrig._records.ending import Ending
from torchrig._records.files import printable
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
from torchrig._schedule import tolerances
from torchrig._schedule.dispatcher import Dispatcher

if TYPE_CHECKING:
    from torchrig._pytest.controller.changed.taking_part import Changed
    from torchrig._pytest.controller.reruns.baselines import Baselines

_HOOKS_RUN_EVERYWHERE = (
    "As under xdist, a session's hooks run in each worker and in the controller. If one makes or "
    'removes a shared file, have it return when hasattr(config, "workerinput").'
)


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
        log = contextlib.ExitStack()
        config.add_cleanup(log.close)
        log.enter_context(debug_log.writing(given.get("debug_log"), sys.argv[1:]))
        self._machines = machines = _machines(config, given)
        config.add_cleanup(machines.close)
        given |= {"seed": machines.seed}
        self._settings = settings = resolve(options, given, machines.slots)
        peers.before_conftests(
            config, plans=settings.plan or config.pluginmanager.has_plugin(REPLAY), is_child=False
        )
        self._hub = machines.hub
        self._interrupts = Interrupts(self._hub.interrupt)
        config.add_cleanup(self._interrupts.close)
        self._baselines = self._prepare_versions()
        self._store = settings.store or private.cache_folder(config) / "d/torchrig/store.json"
        self._changed: Changed | None = None
        if settings.changed:
            from torchrig._pytest.controller.changed import taking_part

            self._changed = taking_part.Changed(config, settings, self._store)
            given |= {"logs_of_inputs": self._changed.logs}
            self._settings = settings = replace(settings, logs_of_inputs=self._changed.logs)
        self._selection = None if self._changed is None else self._changed.selection
        self._is_idle = self._selection is not None and self._selection.has_nothing_to_run
        self.needs_no_conftest = bool(settings.ranks) or self._is_idle
        """One might wait for other ranks as it loads, or import torch for nothing."""
        self._started = time.time()
        self._given, self._options = given, options
        self._record = new_record(config, vars(settings))
        self._replay: Any = config.pluginmanager.get_plugin(REPLAY)
        if self._is_idle:
            machines.close()
        else:
            machines.prepare(settings, self._record)
        if self._baselines is not None:
            self._record.baseline = printable(self._baselines.label)
        if self._selection is not None and settings.build is None:
            self._record.notes += filter(None, [self._selection.warning_of_old_extension()])
        self._importing = contextlib.ExitStack()
        self._importing.enter_context(rare_collections())
        config.add_cleanup(self._importing.close)
        self._collected = Collected()
        self._shared: Shared | None = None
        self._command: Command | None = None
        self._has_ended = self._is_forgiven = False
        self._blocking_errors = self._owed = self._wanted_status = 0
        self._status = ExitStatus(self._settle)
        self._env_before_hooks = dict(os.environ)

    def _prepare_versions(self) -> "Baselines | None":
        """Build the working tree if that is asked for, and find the baseline if there is one."""
        settings = self._settings
        if (settings.build, settings.against, settings.against_python) == (None, None, None):
            return None
        from torchrig._pytest.controller.reruns import preparing

        assert isinstance(self._machines, Local)
        try:
            with self._interrupts.watching():
                return preparing.prepare(self._config, settings, self._machines)
        except KeyboardInterrupt:
            self._machines.close()
            raise SystemExit(INTERRUPTED) from None

    @property
    def _reporter(self) -> Any:
        return self._config.pluginmanager.get_plugin("terminalreporter")

    def _should_collect_here(self) -> bool:
        """Say whether to leave `--collect-only` to pytest itself, as xdist does.

        An editor's plugin sends `session.items` as each session ends, so there must be only one.
        """
        config = self._config
        needs_controller = ("shard", "changed", "plan", "ranks", "ray", "json", "html")
        if not config.option.collectonly or any(map(self._given.get, needs_controller)):
            return False
        is_watched = config.pluginmanager.has_plugin(WATCHER)
        return bool(end_hooks.having(config, ["sessionfinish"])) and not is_watched

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        if self._should_collect_here():
            self._machines.close()
            config.pluginmanager.unregister(self)
            return (yield)
        self._env_before_hooks = dict(os.environ)
        if self._config.pluginmanager.has_plugin(WATCHER):
            config.option.failedfirst = True
        peers.share_seed(config, self._settings.seed)
        jobs = None if self._is_idle else xdist.jobs_asked_of_hooks(config)
        if jobs not in (None, self._settings.jobs):
            self._settings = resolve(self._options, self._given, self._machines.slots, jobs)
            self._record.jobs = self._settings.jobs
            self._machines.prepare_again(self._settings)
        self._record.notes += filter(
            None, [peers.check_benchmark_options(config), covering.warning(config)]
        )
        self._record.notes += xdist.ignored_hooks(config)
        try:
            status = yield
        except Exception as error:
            is_not_found = isinstance(error, pytest.UsageError) and "not found: " in str(error)
            if is_not_found and (status := self._go_on_after(WRONG_USAGE)) != WRONG_USAGE:
                return status
            self._add_late_error(error)
            raise
        if self._has_ended and isinstance(status, int):
            status = self._take_last_status(status)
        return self._go_on_after(FINE) if status == FINE else status

    def _take_last_status(self, status: int) -> int:
        """Return the run's status, which a hook may have changed after the record was saved."""
        if status == FINE and self._record.faults:
            return self._record.exit_status or FAILED
        if status != self._record.exit_status:
            with contextlib.suppress(pytest.exit.Exception):
                self._save(status)
        return status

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

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        self._has_frozen = not gc.get_freeze_count()
        if self._has_frozen:  # pytest ends with collections, slow once torch is loaded.
            gc.freeze()
            self._importing.callback(gc.unfreeze)
        covering.before_collection(self._config)
        before = self._env_before_hooks
        added = {name: value for name, value in os.environ.items() if before.get(name) != value}
        if self._is_idle:
            return self._report_collection(session, Collected(), {})
        if self._changed is not None:
            self._changed.before_collection()
            self._machines.of(0).collector.recorded = self._changed.selection.recorded
            if self._settings.jobs > 1:
                self._hub.spare_work = self._changed.selection.read_ahead()
        selector = self._selection or self._replay
        if selector is not None:
            self._machines.of(0).collector.select = selector.wanted
        self._machines.configure(self._config, added)
        if self._reporter is not None:
            self._reporter.pytest_collection()
        with self._watching():
            tasks.run(self._hub, self._machines.ready(0, bool, to_run=False))
        self._hub.spare_work = iter(())
        if isinstance(self._machines, OnCluster):
            self._machines.look_for_missing_tests()
        collected = self._machines.of(0).collected
        self._tests = collected.tests
        if self._replay is not None:
            failures, self._tests = self._replay.choose(collected.tests, self._settings.jobs)
            collected = replace(collected, tests=failures)
        self._machines.nodes.collected([test.id for test in collected.tests])
        if (observer := self._config.pluginmanager.get_plugin(WATCHER)) is not None:
            observer.on_collected(self._config, collected)
        return self._report_collection(session, collected, self._machines.of(0).collector.faults)

    def _report_collection(
        self, session: pytest.Session, collected: Collected, faults: Mapping[str, Ending]
    ) -> bool:
        if self._selection is not None:
            collected = self._selection.choose(collected, self._record)
            self._tests = collected.tests
        self._collected = collected
        self._place = place = RecordPlace(self._config, self._settings)
        self._command = command = Command(self._config, self._settings.seed, place.name)
        self._blocking_errors = report_collection(session, collected, self._record, faults, command)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        try:
            return self._is_idle or self._run_tests(session)
        finally:
            self._status.settle_before_hooks(session)

    def _run_tests(self, session: pytest.Session) -> bool:
        option, tests = self._config.option, self._collected.tests
        known = known_timings(self._config, self._settings, self._collected)
        gpus = Gpus(self._settings, self._collected, known)
        self._add_jobs(gpus)
        self._record.gpus, settings = gpus.remark, self._settings
        plan = Plan(self._config, settings, self._collected, known)
        # A worker may start a test before its last one has been reported.
        sends_early = getattr(option, "capture", None) == "fd" and not (
            settings.ray or self._collected.devices or getattr(option, "maxfail", None)
        )
        sends_early &= not any(test.ranks for test in tests)
        rules = settings.retries, settings.leaks, settings.allow_leak, settings.blame, sends_early
        assert self._command is not None
        results = Results(self._config, tests, self._record, self._started, self._command)
        results.keeps_symptoms = bool(settings.seeds or self._baselines)
        dispatcher = Dispatcher(self._tests, plan.queue(), *rules)
        dispatcher.ends_together = self._collected.has_end_hooks
        dispatcher.has_spare_ids = self._machines.nodes.has_spare_ids and not gpus.picks
        dispatcher.has_devices = bool(self._collected.devices and not settings.ray)
        quick = History(self._config).quick_tests() if settings.longest else set()
        shared = Shared(session, settings, self._machines, results, dispatcher, gpus, quick)
        self._shared = shared
        if self._replay is not None:
            dispatcher.earlier, shared.names = self._replay.earlier, self._replay.names
        self._owed = 0 if self._only_looks else len(tests)
        blocked = self._blocking_errors and not option.continue_on_collection_errors
        with self._watching():
            if self._settings.plan:
                for line in plan.lines() if self._reporter is not None else ():
                    self._reporter.write_line(line)
            elif tests and not (blocked or option.collectonly or shared.is_stopping()):
                with self._around_tests(shared):
                    self._run(shared)
            tasks.run(self._hub, self._machines.finish())
        session.testsfailed += len(self._record.faults)
        self._wanted_status = results.wanted_status
        self._is_forgiven = 0 < session.testsfailed == results.most_forgiven
        if exits := [stop for stop in shared.stops if stop.how == "exit"]:
            worst = max(exits, key=lambda stop: INTERRUPTED if stop.status is None else stop.status)
            if len(exits) == len(shared.stops) or worst.status != FINE:
                self._owed = self._owed if shared.owed is None else shared.owed
                pytest.exit(worst.reason, worst.status)
        for stop in shared.stops:
            if stop.how != "exit":
                setattr(session, stop.how, stop.reason)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
        if blocked:
            raise session.Interrupted(f"{counted(session.testsfailed, 'error')} during collection")
        return True

    def _around_tests(self, shared: Shared) -> contextlib.AbstractContextManager[None]:
        if self._changed is None or self._only_looks:
            return contextlib.nullcontext()
        return self._changed.around_tests(shared)

    def _add_jobs(self, gpus: Gpus) -> None:
        """A project that has prepared each of xdist's nodes has settled their number."""
        if self._replay is not None or self._machines.nodes.are_prepared:
            return
        if (jobs := gpus.choose_jobs()) != self._settings.jobs:
            self._settings = replace(self._settings, jobs=jobs, threads=threads_for(jobs))
            self._record.jobs = jobs
            self._machines.nodes.grow(jobs)
            self._machines.of(0).settings = self._settings

    def _run(self, shared: Shared) -> None:
        tasks.run(self._hub, self._machines.ready(0, bool))
        if self._record.start is not StartMethod.AFTER_COLLECTION:
            shared.dispatcher.queue.head_starts = self._collected.import_seconds
            shared.dispatcher.queue.goes_back = False
        if self._collected.has_end_hooks:  # To go back would end a session early.
            shared.dispatcher.queue.goes_back = False
        reporter = self._reporter
        if reporter is not None:
            if reporter.verbosity >= -1 and not reporter.no_header:
                reporter.write_line(summary.header(self._record))
                reporter.flush()
            if self._settings.jobs > 1:
                reporter.showfspath = False
        with contextlib.ExitStack() as stack:
            if reporter is not None and shared.dispatcher.sends_early:
                self._hub.before_waiting = stack.enter_context(
                    private.flushing_on_request(reporter)
                )
            stack.callback(self._add_tolerances, shared.results)
            search = SeedSearch(shared) if self._settings.seeds else None
            if search is not None:
                stack.callback(search.release_all)
            lane.run_lanes(shared, reporter)
            if search is not None:
                search.finish()
        if self._baselines is not None:
            from torchrig._pytest.controller.reruns.against import Comparison

            Comparison(shared, self._baselines).judge()
        if self._has_frozen:  # The reports too.
            gc.freeze()

    def _add_tolerances(self, results: Results) -> None:
        has_seeds = bool(self._settings.seeds)
        self._record.tolerances = tolerances.summarise(results.shares, has_seeds=has_seeds)
        if self._settings.tolerances and not results.shares:
            results.note("--tolerances saw no numeric assertion with a tolerance.")

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, Any] | None:
        return ("rerun", "R", ("RERUN", {"yellow": True})) if report.outcome == "rerun" else None

    @pytest.hookimpl(wrapper=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        with private.copying_output(terminalreporter) as written:
            yield
        if self._shared is not None:
            self._record.notes += unsaid(self._shared.results.summaries, written.getvalue())
        saved_as, options = None, ""
        if self._command is not None and self._replay is None:
            saved_as, options = self._place.name, self._command.for_replay()
        if lines := list(
            summary.summary(self._record, self._settings.hungriest, saved_as, options)
        ):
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
            with self._changed.around_last_hooks() if self._changed else contextlib.nullcontext():
                yield
            if warning := self._status.uphold(session, self._record, is_forgiven=self._is_forgiven):
                self._warn(warning)
            status = session.exitstatus
        except pytest.exit.Exception as stop:
            status = session.exitstatus if stop.returncode is None else stop.returncode
            raise
        finally:  # A closed pipe or another reporter's failure must not cost the record.
            self._has_ended = True
            self._keep_inputs(int(status))
            History(self._config).add(self._record, self._collected)
            self._save(int(status))

    def _settle(self, session: pytest.Session) -> None:
        """Decide the exit status, and show it to every reporter. A hook may yet overrule it."""
        record, status = self._record, int(session.exitstatus)
        if status == NOTHING_RAN and (self._collected.elsewhere or record.unchanged):
            status = FINE  # An empty shard, or nothing changed.
        private.count_in_last_line(self._reporter, "unchanged", len(record.unchanged))
        if self._selection is not None:
            record.notes += self._selection.notes(record)
        if self._replay is not None:
            record.notes += self._replay.remarks(record)
            if status in (FINE, NOTHING_RAN):
                status = NOTHING_RAN if self._replay.gone else FINE
        if status in (FINE, FAILED):
            status = INTERRUPTED if self._interrupts.came else self._wanted_status or status
        self._note_other_failures(session)
        session.exitstatus = status = account.status_of_tests(record, status, owed=self._owed)
        record.exit_status, record.complete = status, account.has_every_verdict(record)
        for number, fault in enumerate(record.faults, start=1):
            private.add_error_to_junit(self._config, f"fault {number}", fault)
            private.count_in_last_line(self._reporter, "failed outside a test")
        if status not in (FINE, NOTHING_RAN) and not account.has_failures(record):
            private.add_error_to_junit(self._config, "run", summary.heading(record))

    def _note_other_failures(self, session: pytest.Session) -> None:
        """A baseline excuses a test's own failure, and not a plugin's, such as a coverage gate."""
        if self._shared is None or not account.has_only_old_failures(self._record):
            return
        if session.testsfailed > self._shared.results.failed_reports:
            fault = "A plugin has failed the run, as a coverage gate does. That is never excused."
            self._record.faults.append(fault)

    def _keep_inputs(self, status: int) -> None:
        record = self._record
        if self._changed is None:
            if any(test.failures for test in record.tests) and self._store.exists():
                from torchrig._pytest.controller.changed.selection import add_failures

                add_failures(self._store, self._collected.tests, record)
        elif not self._only_looks:
            for warning in self._changed.save(record, status):
                self._warn(warning)

    @property
    def _only_looks(self) -> bool:
        option = self._config.option
        return bool(
            self._settings.plan or option.collectonly or getattr(option, "setuponly", False)
        )

    def _warn(self, warning: str) -> None:
        """For when the summary has been written."""
        self._record.notes.append(warning)
        if self._reporter is not None:
            self._reporter.write_line(warning, yellow=True)

    def _add_late_error(self, error: Exception) -> None:
        """Mend the record of a run that is about to end with a hook's exception."""
        if isinstance(error, FileNotFoundError) and self._reporter is not None:
            self._reporter.write_line(f"torchrig: {_HOOKS_RUN_EVERYWHERE}", red=True)
        if self._has_ended and not isinstance(error, OSError):
            self._record.faults.append(printable(f"A hook raised {error!r} as the session ended."))
            with contextlib.suppress(pytest.exit.Exception):
                self._save(WRONG_USAGE if isinstance(error, pytest.UsageError) else FAILED)

    def _save(self, status: int) -> None:
        record = self._record
        record.exit_status = status
        record.duration_s = round(time.time() - self._started, 3)
        if mask := credentials.masking_those_in(map(str, self._config.invocation_params.args)):
            record.rewrite_evidence(mask)
        if self._command is not None:
            self._place.keep(record)
        failures = []
        for kind in ("json", "html"):
            try:
                outputs.write(record, {kind: (path := getattr(self._settings, kind))})
            except OSError as error:
                failures.append(f"could not write {path}: {error.strerror}")
        if failures:
            pytest.exit("; ".join(failures), pytest.ExitCode.INTERNAL_ERROR)
