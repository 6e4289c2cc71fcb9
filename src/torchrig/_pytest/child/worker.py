"""The worker: it runs the tests that the controller names, and says how each is going."""

import contextlib
import errno
import gc
import sys
import threading
import traceback
import warnings
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, NoReturn

import pytest

from torchrig._probes import devices
from torchrig._probes.peaks import Meter
from torchrig._probes.seeds import Seeds
from torchrig._probes.state import await_threads
from torchrig._process.fork.preload import importing_ahead, preloadable
from torchrig._process.link import Link, Unwinding
from torchrig._process.process import over_cap
from torchrig._pytest import marker, wire
from torchrig._pytest.child import device_watch
from torchrig._pytest.child.catalogue import Catalogue, NotCollectedError
from torchrig._pytest.child.hooks.end import SECONDS_FOR_THREADS
from torchrig._pytest.child.pollution import Intent, Pollution, SharedFixtures
from torchrig._pytest.compat import dependency, end_hooks, peers, plugins, private
from torchrig._pytest.compat.covering import Saver
from torchrig._pytest.messages import (
    Confirm,
    Fatal,
    HasLoaded,
    Identity,
    Import,
    Missing,
    Recall,
    Remark,
    Retire,
    Unwind,
)
from torchrig._pytest.options import Settings
from torchrig._records.leaks import LeakCheck
from torchrig._records.status import Draws
from torchrig._schedule.attempts import takes_early
from torchrig._schedule.events import Address, Done, Run, Stop

if TYPE_CHECKING:
    from torchrig._baseline.imports import CodePaths
    from torchrig._pytest.child.inputs import Inputs
    from torchrig._pytest.child.leak_watch import LeakWatch
    from torchrig._pytest.child.ranks.rank import Rank
    from torchrig._pytest.child.tolerances import Tolerances


_TRACES = "torchrig-traces"


def _is_exhaustion(error: BaseException) -> bool:
    """A process that has run out of something would fail the next test too."""
    numbers = (errno.EMFILE, errno.ENOMEM)
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in numbers)


class Worker:
    """A plugin. It is installed in the fork server, so that no fork pays for that."""

    def __init__(
        self,
        link: Link,
        settings: Settings,
        catalogue: Catalogue,
        seeds: Seeds,
        code: "CodePaths | None",
    ) -> None:
        self._code = code
        self._loaded: HasLoaded | None = None
        self.inputs: Inputs | None = None
        self._tolerances: Tolerances | None = None
        self._fixture_names: set[str] = set()
        self._link = link
        self._settings = settings
        self._catalogue = catalogue
        self._seeds = seeds
        self._item: pytest.Item | None = None
        self._working = False
        self._raised = False
        self._cap = 0
        self._is_rerun = False
        self._posted: SimpleNamespace | None = None
        self._expects_crash = self._takes_early = self._is_only = self._has_refused = False
        self._failed_reports = 0
        self._leaks: LeakWatch | None = None
        self._devices: device_watch.DeviceWatch | None = None
        self._rank: Rank | None = None
        self._is_collecting = True
        gc.callbacks.append(self._thaw_for_explicit_collection)

    def save_imported_lines(self, config: pytest.Config) -> None:
        """Once, before any fork, so that no crash can lose them."""
        self._coverage = Saver(config, self._link, ships=self._settings.ray is not None)
        self._coverage.save()

    def install(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._pollution = Pollution()
        self._pollution.state.watch_descriptors(private.own_descriptors(self._config))
        self._pollution.begin()
        self._visible = len(devices.current.visible())
        self._config.pluginmanager.register(self)
        self._fixtures = SharedFixtures(self._pollution, self._seeds)
        self._config.pluginmanager.register(self._fixtures)
        self._is_collecting = False
        self.memory = plugins.Memory(self._config)
        self._has_end_hooks = bool(end_hooks.at_the_end(self._config))
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        # The reporter has no hooks here, and other plugins may read its results.
        self._stats = reporter.stats if reporter is not None and self._has_end_hooks else None
        peers.before_tests(self._config)
        if hasattr(self._config.hook, "pytest_timeout_set_timer"):
            self._config.pluginmanager.register(peers.TimeoutBridge(self._link, self._settings))
        if self._settings.leaks:
            self._watch_for_leaks()
        if self._settings.seeds or self._settings.against or self._settings.against_python:
            from torchrig._pytest.child import causes

            self._config.pluginmanager.register(causes)
        if self._settings.tolerances:
            from torchrig._pytest.child.tolerances import Tolerances

            self._tolerances = Tolerances(self._config)
            self._config.pluginmanager.register(self._tolerances)
        if self._settings.traces is not None:
            from torchrig._pytest.child.traces import Traces

            self._config.pluginmanager.register(
                Traces(self._link, self._settings, self._catalogue, self._seeds), _TRACES
            )

    def work(self, identity: Identity) -> Retire:
        """Follow orders until the last, which is returned."""
        last_order = Retire()
        self._keep_floods_in, self._rooms = identity.keep_floods_in, identity.rooms
        if self._visible:
            self._devices = device_watch.DeviceWatch(self._config, identity)
            self._config.pluginmanager.register(self._devices)
        if identity.rank is not None:
            self._become_rank(identity, identity.rank.number)
        if self.inputs is not None:
            self.inputs.begin_work()
        self._modules = len(sys.modules)
        self._meter = Meter()
        self._coverage.save()
        private.relay_junit(self._config, self._link.post)
        self._working, self._first_threads = True, set(threading.enumerate())
        self._session.testscollected = self._session.testscollected or 1  # A lazy one has none yet.
        try:
            while not isinstance(order := self._link.receive(), Retire):
                is_welcome, self._takes_early = self._takes_early, False
                if isinstance(order, Unwind):
                    self._unwind(order.upcoming)
                elif isinstance(order, Import):
                    for file in order.files:
                        self._import(file)
                elif isinstance(order, Recall):
                    for address, outcomes in order.outcomes:
                        if (item := self._find_upcoming(address)) is not None:
                            dependency.recall(item, outcomes)
                elif is_welcome or not (isinstance(order, Run) and order.is_early):
                    self._run(order)
            self._sweep()
            last_order = order
        except pytest.UsageError as error:
            self._tear_down_all()
            self._link.send(Stop("exit", str(error), pytest.ExitCode.USAGE_ERROR))
        except pytest.exit.Exception as stop:
            if (failure := self._tear_down_all()) is None:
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
        self._coverage.save()
        private.remove_junit_relay(self._config)
        if self._settings.against or self._settings.against_python:
            self._hide_own_failures()
        return last_order

    def _hide_own_failures(self) -> None:
        """They may yet be excused, and must not mask a hook that fails the session as well."""
        self._session.testsfailed = max(0, self._session.testsfailed - self._failed_reports)
        self._failed_reports = 0

    def _become_rank(self, identity: Identity, number: int) -> None:
        from torchrig._pytest.child.ranks.rank import Rank

        self._rank, self._seeds.rank = Rank(self._link, self._config, identity), number
        self._config.pluginmanager.register(self._rank)
        # A suite for torchrun may set these once, in whichever test comes first.
        self._pollution.state.leave_out("default process group", "current CUDA device")

    @property
    def has_unexplained_failures(self) -> bool:
        """A hook has added to the session's count, though no report has failed."""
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
        if self._catalogue.must_import(file):
            self._working = False  # The collector has reported what this import has to say.
            self._coverage.leave_context()
            with self._pollution.on_purpose(Intent()), importing_ahead(keeps_filters=False):
                self._catalogue.import_file(file)
            if self._leaks is not None:
                self._leaks.screen.caches.look_again()
            self._working = True

    def _find(self, address: Address) -> pytest.Item:
        self._import(address.file)
        return self._catalogue.find(address)

    def _find_upcoming(self, address: Address | None) -> pytest.Item | None:
        with contextlib.suppress(NotCollectedError):
            return None if address is None else self._find(address)
        return None

    def _run(self, order: Run | Confirm) -> None:
        is_first = self._item is None
        if is_first and not (isinstance(order, Run) and order.is_only):
            self._pollution.begin()  # Again: handlers may have changed something at the fork.
        try:
            item = self._item = self._find(order.test)
        except NotCollectedError as error:
            self._link.send(Missing(str(error)))
            return
        if self._code is not None:
            self._code.reclaim_caches()
        self._tell_what_is_loaded()
        marked = marker.arguments(item)
        self._expects_crash = marked.get("crashes", False)
        if isinstance(order, Confirm) or order.unseen:
            self._coverage.switch_off()
            self._config.pluginmanager.set_blocked(_TRACES)
        if reason := device_watch.why_skipped(marked, self._visible, self._rooms):
            item.add_marker(pytest.mark.skip(reason=reason))
        if "ranks" in marked and self._settings.ray is not None:
            reason = "rig(ranks=) and --ray cannot be used together"
            item.add_marker(pytest.mark.skip(reason=reason))
        if order.leaks and self._leaks is None:
            self._watch_for_leaks()
        if self._leaks is not None:
            self._leaks.screen.thaw()
        if isinstance(order, Confirm):
            assert self._leaks is not None
            repeat = partial(self._repeat, item, order.test)
            self._finish(*self._leaks.confirm(item, order, repeat, self._rank))
            return
        upcoming = self._find_upcoming(order.upcoming)
        self._cap, self._is_only = order.max_memory, order.is_only
        self._is_rerun = order.unseen
        self._meter.reset()
        check = None
        if is_first:  # From here on, its death is no fault of the way that it was started.
            self._link.send("setup")
        self._seeds.start_test(order.test.id, order.test.file)
        run = partial(self._run_protocol, item, upcoming, order.keeps_fixtures)
        if self._leaks is not None and order.leaks:
            check = self._leaks.check(item, order.leaks, run, self._devices)
        else:
            run()
        if not self._has_refused and (
            text := marker.too_late(item, order.test.rig_marks, marked, order.leaks)
        ):
            self._has_refused = True
            self._link.post(Remark(text, is_fault=True))
        if self._raised:
            self._loaded = None
            self._tell_what_is_loaded()
        self._finish(check)

    def _tell_what_is_loaded(self) -> None:
        if self._code is None or self._code.copy is None:
            return
        if self._loaded is None:
            from torchrig._baseline.loaded import loaded

            self._loaded = HasLoaded(list(map(str, loaded().files)))
        self._link.post(self._loaded)

    def _run_protocol(self, item: pytest.Item, upcoming: pytest.Item | None, keep: bool) -> None:
        keeping = private.keeping_shared_fixtures(item) if keep else contextlib.nullcontext()
        with keeping, self._recording(item):
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=upcoming)

    def _recording(self, item: pytest.Item) -> contextlib.AbstractContextManager[None]:
        return self.inputs.running(item) if self.inputs else contextlib.nullcontext()

    def _thaw_for_explicit_collection(self, phase: str, info: dict[str, int]) -> None:
        """A test that calls gc.collect() expects it to free old cycles too, even frozen ones."""
        if phase == "start" and info["generation"] == 2 and (self._working or self._is_collecting):
            caller = sys._getframe(1)
            package = str(caller.f_globals.get("__name__")).partition(".")[0]
            if "collect" in caller.f_code.co_names and package not in ("torchrig", "_pytest"):
                if self._leaks is not None:
                    self._leaks.screen.excuse_the_frozen()
                gc.unfreeze()

    def _watch_for_leaks(self) -> None:
        from torchrig._pytest.child.leak_watch import LeakWatch

        self._leaks = LeakWatch()
        self._config.pluginmanager.register(self._leaks)

    def _repeat(self, item: pytest.Item, address: Address) -> list[pytest.TestReport]:
        self.pytest_runtest_logstart()
        self._seeds.start_test(address.id, address.file)
        return private.run_unseen(item)

    def _unwind(self, address: Address | None) -> None:
        assert self._item is not None
        upcoming = self._find_upcoming(address)
        with self._recording(self._item):
            self._post(private.tear_down(self._item, upcoming))
        self._finish(None)

    def _post_stops(self) -> bool:
        session = self._session
        if session.shouldfail:
            self._link.post(Stop("shouldfail", str(session.shouldfail)))
        if session.shouldstop:
            self._link.post(Stop("shouldstop", str(session.shouldstop)))
        return bool(session.shouldfail or session.shouldstop)

    def _finish(self, leak: LeakCheck | None, fails_alone: bool = False) -> None:
        failed, self._raised, self._posted = self._raised, False, None
        if failed:  # A failure's frames hold its tensors, in cycles.
            private.forget_failure()
            gc.collect()
        stops, imported = self._post_stops(), []
        if len(sys.modules) > self._modules:
            imported = preloadable(list(sys.modules)[self._modules :])
        self._modules = len(sys.modules)
        usage = self._meter.read()
        left_behind = [] if self._is_only else self._pollution.left_behind()
        if self._item is not None and private.has_thread_exceptions(self._config):
            self._report_late_thread(self._item)
        is_spoiled = bool(left_behind or self._pollution.stale)
        if is_spoiled and (self._has_end_hooks or self.memory.followers() or self.memory.changed()):
            is_spoiled = self._pollution.stale or not self._pollution.undo()  # They would forget.
        self._takes_early = takes_early(failed=failed, stops=stops, is_spoiled=is_spoiled)
        state = left_behind, is_spoiled, self._takes_early, imported
        self._coverage.save()
        on_devices = self._devices.finish(checks_leaks=leak is not None) if self._devices else None
        seconds = self._fixtures.take_seconds()
        draws = self._seeds.drawn_by_test(lambda fixture: fixture.argname in self._fixture_names)
        if draws is not None and self._item is not None:
            draws = max(draws, self._drawn_unseen(self._item))
        shares = self._tolerances.take() if self._tolerances else ()
        done = Done(*state, *usage, seconds, leak, fails_alone, on_devices, draws, shares)
        if self.inputs is not None:
            recorded = list(filter(None, [self.inputs.recorder.take()]))
            done = done._replace(inputs=self.inputs.take(), recorded=recorded)
        self._link.send(done)

    def _drawn_unseen(self, item: pytest.Item) -> Draws:
        """Say what was drawn for a test, though not from a generator that was watched as it ran."""
        if self._is_rerun:  # This worker may have imported the file, and the collector not.
            return self._seeds.drawn_at_import(self._catalogue.addresses[item].file)
        return Draws.FIXED if peers.is_generated_by_hypothesis(item) else Draws.NOTHING

    def _report_late_thread(self, item: pytest.Item) -> None:
        """pytest would leave it to the next test, which differs by schedule and may excuse it."""
        try:
            with private.recording_warnings(item):
                private.report_stray_exceptions(self._config)
        except Exception:
            text = f"A thread failed just after {item.nodeid}: {traceback.format_exc()}"
            self._link.post(Remark(text, is_fault=True))

    def _give_up(self, fatal: Fatal) -> NoReturn:
        self._coverage.save()
        self._link.send(fatal)
        self._link.leave(1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        self._link.send("setup")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self._expects_crash:
            self._coverage.save()
        self._link.send("call")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._link.send("teardown")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Before xfail can excuse it, see whether this phase did the process lasting harm."""
        if self._settings.seeds:
            self._fixture_names = private.fixture_names(item)
        if call.excinfo is not None and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._raised = True
            self._pollution.stale |= _is_exhaustion(call.excinfo.value)
        if (lost := devices.lost_context()) is not None:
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
