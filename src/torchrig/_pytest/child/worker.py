"""The worker: it runs the tests that the controller names, and says how each is going."""

import contextlib
import errno
import gc
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, NoReturn

import pytest

from torchrig._probes import devices
from torchrig._probes.peaks import Meter
from torchrig._probes.state import await_threads
from torchrig._process.fork.preload import importing_ahead, preloadable
from torchrig._process.link import Unwinding
from torchrig._process.process import over_cap
from torchrig._pytest import marker, registry, wire
from torchrig._pytest.child import device_watch
from torchrig._pytest.child.catalogue import NotCollectedError
from torchrig._pytest.child.hooks.end import SECONDS_FOR_THREADS
from torchrig._pytest.child.pollution import Intent, Pollution, SharedFixtures
from torchrig._pytest.compat import dependency, end_hooks, peers, plugins, private
from torchrig._pytest.hooks import ChildContext, ChildPart
from torchrig._pytest.messages import (
    Confirm,
    Fatal,
    Identity,
    Import,
    Missing,
    Recall,
    Remark,
    Retire,
    Unwind,
)
from torchrig._pytest.options import Need
from torchrig._schedule.attempts import takes_early
from torchrig._schedule.events import Address, Done, Memory, Run, Stop
from torchrig._schedule.findings import Finding

if TYPE_CHECKING:
    from torchrig._pytest.child.ranks.rank import Rank


def _is_exhaustion(error: BaseException) -> bool:
    """Say whether the process has run out of something, and so would fail the next test too."""
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENOMEM)
    return isinstance(error, MemoryError)


class Worker:
    """Follows the controller's orders. It is installed before any fork, so none pays for it."""

    def __init__(self, context: ChildContext, parts: Sequence[ChildPart]) -> None:
        self._config = context.config
        self._link = context.link
        self._settings = context.settings
        self._catalogue = context.catalogue
        self._seeds = context.seeds
        self._baseline = context.baseline
        self._parts = parts
        self._is_collecting = True
        self._working = False
        self._devices: device_watch.DeviceWatch | None = None
        self._rank: Rank | None = None
        self._failed_reports = 0
        self._has_refused_a_marker = False
        self._takes_early = False
        # These speak of the latest test.
        self._item: pytest.Item | None = None
        self._raised = False
        self._cap = 0
        self._expects_crash = False
        self._is_only = False
        self._posted: SimpleNamespace | None = None
        gc.callbacks.append(self._thaw_for_explicit_collection)

    def save(self) -> None:
        """Have each feature write out what a crash would lose."""
        for part in self._parts:
            part.rig_save()

    def install(self, session: pytest.Session) -> None:
        """Register every plugin that goes round tests. Call this after collection."""
        config = self._config
        manager = config.pluginmanager
        self._session = session
        self._pollution = Pollution()
        self._pollution.state.watch_descriptors(private.own_descriptors(config))
        self._pollution.begin()
        self._visible = len(devices.current.visible())
        manager.register(self)
        self._fixtures = SharedFixtures(self._pollution, self._seeds)
        manager.register(self._fixtures)
        self._is_collecting = False
        self.memory = plugins.Memory(config)
        self._has_end_hooks = bool(end_hooks.at_the_end(config))
        reporter = manager.get_plugin("terminalreporter")
        # The reporter has no hooks here, and other plugins may read its results.
        self._stats = reporter.stats if reporter is not None and self._has_end_hooks else None
        peers.before_tests(config)
        if hasattr(config.hook, "pytest_timeout_set_timer"):
            manager.register(peers.TimeoutBridge(self._link, self._settings))
        if registry.is_needed(Need.COMPARED_FAILURES, self._settings):
            from torchrig._pytest.child import causes

            manager.register(causes)
        self._may_be_excused = registry.is_needed(Need.EXCUSED_FAILURES, self._settings)
        for part in self._parts:
            part.rig_before_tests()

    def _begin(self, identity: Identity) -> None:
        self._keep_floods_in = identity.keep_floods_in
        self._rooms = identity.rooms
        if self._visible:
            self._devices = device_watch.DeviceWatch(self._config, identity)
            self._config.pluginmanager.register(self._devices)
        self._rank = self._become_rank(identity)
        for part in self._parts:
            part.rig_begin_work(self._devices, self._rank)
        self._modules = len(sys.modules)
        self._meter = Meter()
        self.save()
        private.relay_junit(self._config, self._link.post)
        self._working = True
        self._first_threads = set(threading.enumerate())
        self._session.testscollected = self._session.testscollected or 1  # A lazy one has none yet.

    def work(self, identity: Identity) -> Retire:
        """Follow orders until the last, which is returned."""
        self._begin(identity)
        last_order = Retire()
        try:
            last_order = self._follow_orders()
        except pytest.UsageError as error:
            self._tear_down_all()
            self._link.send(Stop("exit", str(error), pytest.ExitCode.USAGE_ERROR))
        except pytest.exit.Exception as stop:
            failure = self._tear_down_all()
            if failure is None:
                self._link.send(Stop("exit", stop.msg, stop.returncode))
            else:
                self._link.send(Stop("exit", f"{stop.msg}; then a teardown failed:\n{failure}", 1))
        except Unwinding:
            self._tear_down_all()
            self._link.leave(1)
        except BaseException as error:
            detail = f"{type(error).__name__} escaped from pytest's test protocol"
            self._link.send(Fatal("exit", detail, traceback.format_exc()))
            self._tear_down_all()
        self._working = False
        self.save()
        private.remove_junit_relay(self._config)
        if self._may_be_excused:
            self._hide_own_failures()
        for part in self._parts:
            part.rig_end_work()
        return last_order

    def _follow_orders(self) -> Retire:
        while True:
            order = self._link.receive()
            takes_early = self._takes_early
            self._takes_early = False
            match order:
                case Run():
                    if takes_early or not order.is_early:
                        self._run(order)
                case Unwind(upcoming):
                    self._unwind(upcoming)
                case Confirm():
                    self._confirm(order)
                case Import(files):
                    for file in files:
                        self._import(file)
                case Recall():
                    self._recall(order)
                case Retire():
                    self._sweep()
                    return order

    def _recall(self, order: Recall) -> None:
        for address, outcomes in order.outcomes:
            item = self._find_upcoming(address)
            if item is not None:
                dependency.recall(item, outcomes)

    def _hide_own_failures(self) -> None:
        """Take them out of the session's count, so that a hook that fails it as well shows."""
        self._session.testsfailed = max(0, self._session.testsfailed - self._failed_reports)
        self._failed_reports = 0

    def _become_rank(self, identity: Identity) -> "Rank | None":
        if identity.rank is None:
            return None
        from torchrig._pytest.child.ranks.rank import Rank

        rank = Rank(self._link, self._config, identity)
        self._seeds.rank = identity.rank.number
        self._config.pluginmanager.register(rank)
        # A suite for torchrun may set these once, in whichever test comes first.
        self._pollution.state.leave_out("default process group", "current CUDA device")
        return rank

    @property
    def has_unexplained_failures(self) -> bool:
        """Say whether a hook has added to the session's count, though no report has failed."""
        if self._is_collecting:  # An error of torchrig's own has ended the collection.
            return False
        is_explained = self._failed_reports or self._catalogue.has_errors
        return bool(self._session.testsfailed) and not is_explained

    def _sweep(self) -> None:
        """Let threads finish and the finalizers of cycles run, and hear them raise."""
        if self._item is None:
            return
        for thread in await_threads(self._first_threads, SECONDS_FOR_THREADS):
            still = f"was still running {SECONDS_FOR_THREADS:g} s after {self._item.nodeid}"
            self._link.post(Remark(f"warning: thread {thread.name!r} {still}, and was ended."))
        gc.collect(2 if gc.get_objects(2) else 1)  # A full one costs a fork many page faults.
        with private.recording_warnings(self._item):
            private.report_stray_exceptions(self._config)
        self._post_stops()

    def _tear_down_all(self) -> str | None:
        try:
            if self._item is not None and (report := private.tear_down(self._item, None)).failed:
                return report.longreprtext
        except BaseException as error:
            return None if getattr(error, "returncode", None) == 0 else repr(error)
        return None

    def _import(self, file: str) -> None:
        if not self._catalogue.must_import(file):
            return
        self._working = False  # The collector has reported what this import has to say.
        with contextlib.ExitStack() as stack:
            for part in self._parts:
                stack.enter_context(part.rig_around_import())
            with self._pollution.on_purpose(Intent()), importing_ahead(keeps_filters=False):
                self._catalogue.import_file(file)
        self._working = True

    def _find(self, address: Address) -> pytest.Item:
        self._import(address.file)
        return self._catalogue.find(address)

    def _find_upcoming(self, address: Address | None) -> pytest.Item | None:
        with contextlib.suppress(NotCollectedError):
            return None if address is None else self._find(address)
        return None

    def _prepare(self, order: Run | Confirm) -> pytest.Item | None:
        """Find a test and get ready for it. If it is not here, say so and return None."""
        if self._item is None and not (isinstance(order, Run) and order.is_only):
            self._pollution.begin()  # Again: handlers may have changed something at the fork.
        try:
            item = self._find(order.test)
        except NotCollectedError as error:
            self._link.send(Missing(str(error)))
            return None
        self._item = item
        if self._baseline is not None:
            self._baseline.reclaim_caches()
        self._marked = marker.arguments(item)
        self._expects_crash = self._marked.get("crashes", False)
        reason = device_watch.why_skipped(self._marked, self._visible, self._rooms)
        if reason:
            item.add_marker(pytest.mark.skip(reason=reason))
        if "ranks" in self._marked and self._settings.ray is not None:
            reason = "rig(ranks=) and --ray cannot be used together"
            item.add_marker(pytest.mark.skip(reason=reason))
        for part in self._parts:
            part.rig_before_test(item, order)
        return item

    def _run(self, order: Run) -> None:
        is_first = self._item is None
        item = self._prepare(order)
        if item is None:
            return
        upcoming = self._find_upcoming(order.upcoming)
        self._cap = order.max_memory
        self._is_only = order.is_only
        self._meter.reset()
        if is_first:  # From here on, its death is no fault of the way that it was started.
            self._link.send("setup")
        self._seeds.start_test(order.test.id, order.test.file)
        with contextlib.ExitStack() as stack:
            if order.keeps_fixtures:
                stack.enter_context(private.keeping_shared_fixtures(item))
            for part in self._parts:
                stack.enter_context(part.rig_around_test(item, order))
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=upcoming)
        self._refuse_late_markers(item, order)
        self._finish(item, is_checked=bool(order.checks))

    def _refuse_late_markers(self, item: pytest.Item, order: Run) -> None:
        if self._has_refused_a_marker:
            return
        text = marker.too_late(item, order.test.rig_marks, self._marked, order.checks)
        if text is not None:
            self._has_refused_a_marker = True
            self._link.post(Remark(text, is_fault=True))

    def _confirm(self, order: Confirm) -> None:
        item = self._prepare(order)
        if item is None:
            return
        for part in self._parts:
            part.rig_confirm(item, order, partial(self._repeat, item, order.test))
        self._finish(item, is_checked=True)

    def _repeat(self, item: pytest.Item, address: Address) -> list[pytest.TestReport]:
        self.pytest_runtest_logstart()
        self._seeds.start_test(address.id, address.file)
        return private.run_unseen(item)

    def _unwind(self, address: Address | None) -> None:
        item = self._item
        assert item is not None
        upcoming = self._find_upcoming(address)
        with contextlib.ExitStack() as stack:
            for part in self._parts:
                stack.enter_context(part.rig_around_late_teardown(item))
            self._post(private.tear_down(item, upcoming))
        self._finish(item, is_checked=False)

    def _thaw_for_explicit_collection(self, phase: str, info: dict[str, int]) -> None:
        """Unfreeze all objects if the suite calls gc.collect(), which should free old cycles."""
        if phase != "start" or info["generation"] != 2:
            return
        if not (self._working or self._is_collecting):
            return
        caller = sys._getframe(1)
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        if "collect" in caller.f_code.co_names and package not in ("torchrig", "_pytest"):
            for part in self._parts:
                part.rig_before_thaw()
            gc.unfreeze()

    def _post_stops(self) -> bool:
        session = self._session
        if session.shouldfail:
            self._link.post(Stop("shouldfail", str(session.shouldfail)))
        if session.shouldstop:
            self._link.post(Stop("shouldstop", str(session.shouldstop)))
        return bool(session.shouldfail or session.shouldstop)

    def _take_imports(self) -> list[str]:
        """Return the modules that have been loaded since the last call, and could be ahead."""
        imported = []
        if len(sys.modules) > self._modules:
            imported = preloadable(list(sys.modules)[self._modules :])
        self._modules = len(sys.modules)
        return imported

    def _is_spoiled_by(self, left_behind: list[str]) -> bool:
        """Say whether to replace this worker. One whose plugins would forget things is mended."""
        if self._pollution.stale:
            return True
        if not left_behind:
            return False
        if self._has_end_hooks or self.memory.followers() or self.memory.changed():
            return not self._pollution.undo()
        return True

    def _finish(self, item: pytest.Item, *, is_checked: bool) -> None:
        """Look at what an attempt has left, and send the last word on it."""
        has_raised = self._raised
        self._raised = False
        self._posted = None
        if has_raised:  # A failure's frames hold its tensors, in cycles.
            private.forget_failure()
            gc.collect()
        stops = self._post_stops()
        imported = self._take_imports()
        memory = Memory(*self._meter.read())
        left_behind = [] if self._is_only else self._pollution.left_behind()
        if private.has_thread_exceptions(self._config):
            self._report_late_thread(item)
        is_spoiled = self._is_spoiled_by(left_behind)
        self.save()
        usage = None if self._devices is None else self._devices.finish(is_checked=is_checked)
        findings: list[Finding] = []
        for part in self._parts:
            findings += part.rig_findings(item, has_raised=has_raised)
        is_spoiled = is_spoiled or any(finding.spoils_worker for finding in findings)
        self._takes_early = takes_early(failed=has_raised, stops=stops, is_spoiled=is_spoiled)
        done = Done(
            is_spoiled=is_spoiled,
            takes_early=self._takes_early,
            pollution=left_behind,
            imported=imported,
            memory=memory,
            fixtures_s=self._fixtures.take_seconds(),
            usage=usage,
            findings=findings,
        )
        self._link.send(done)

    def _report_late_thread(self, item: pytest.Item) -> None:
        """Fail the run for it now. pytest would leave it to the next test, which may excuse it."""
        try:
            with private.recording_warnings(item):
                private.report_stray_exceptions(self._config)
        except Exception:
            text = f"A thread failed just after {item.nodeid}: {traceback.format_exc()}"
            self._link.post(Remark(text, is_fault=True))

    def _give_up(self, fatal: Fatal) -> NoReturn:
        self.save()
        self._link.send(fatal)
        self._link.leave(1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        self._link.send("setup")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self._expects_crash:
            self.save()
        self._link.send("call")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._link.send("teardown")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Before xfail can excuse it, see whether this phase did the process lasting harm."""
        if call.excinfo is not None and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._raised = True
            self._pollution.stale |= _is_exhaustion(call.excinfo.value)
        rank = self._rank
        may_wait = rank is None or rank.may_wait_for_devices(call.when, has_raised=self._raised)
        lost = devices.lost_context(waits=may_wait)
        if lost is not None:
            error = "" if call.excinfo is None else str(item.repr_failure(call.excinfo))
            self._give_up(Fatal("lost-device", lost.partition("\n")[0], error))
        # The controller's weighings can miss a spike.
        if self._cap and (peak := self._meter.unshared_peak_over(self._cap)) is not None:
            detail = over_cap(peak, self._cap)
            self._give_up(Fatal("out-of-memory", detail, "The peak had passed; no stack."))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._raised |= report.failed
        self._failed_reports += report.failed
        if self._raised or self._stats is not None:
            # Only in this hook does a test with failed subtests turn to failed.
            status = self._config.hook.pytest_report_teststatus(report=report, config=self._config)
            if self._stats is not None:
                self._stats.setdefault(status[0], []).append(report)
        self._post(report)
        if type(report) is not pytest.TestReport:  # A subtest, which must outlive a crash.
            self._link.send(None)

    def _post(self, report: pytest.TestReport) -> None:
        data = wire.pack_report(self._config, report, self._keep_floods_in, self._posted)
        self._link.post(data)
        self._posted = SimpleNamespace(keywords=dict(report.keywords), location=report.location)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        if self._working:
            self._link.post(wire.pack_warning(warning_message, when, nodeid))

    @pytest.hookimpl(tryfirst=True)
    def pytest_enter_pdb(self) -> None:
        pytest.fail("a worker has no terminal for a debugger; add --pdb to run in-process")
