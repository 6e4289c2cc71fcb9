"""The worker's side: run the tests that the controller names, and say how each is going."""

import contextlib
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Generator
from typing import Any, NoReturn

import psutil
import pytest

from torchrig._probes import devices, resident
from torchrig._probes.preload import preloadable, rare_collections
from torchrig._probes.seeds import Seeds
from torchrig._process import tree
from torchrig._process.link import Link
from torchrig._process.process import over_cap
from torchrig._pytest import marker, peers, private, wire
from torchrig._pytest.catalogue import Catalogue, NotCollectedError
from torchrig._pytest.messages import (
    Address,
    Done,
    Fatal,
    Identity,
    Missing,
    Phase,
    Reported,
    Run,
    Stop,
    Unwind,
)
from torchrig._pytest.options import Settings
from torchrig._pytest.pollution import Intent, Pollution
from torchrig._records.units import counted


class Worker:
    """A plugin. It is installed in the template, so that no fork pays for that."""

    def __init__(self, link: Link, settings: Settings, catalogue: Catalogue, seeds: Seeds) -> None:
        self._link = link
        self._settings = settings
        self._catalogue = catalogue
        self._seeds = seeds
        self._item: pytest.Item | None = None
        self._working = False
        self._raised = False
        self._cap = 0

    def install(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._pollution = Pollution()
        self._pollution.state.watch_descriptors(private.capture_descriptors(self._config))
        self._visible = len(devices.current.visible())
        self._config.pluginmanager.register(self)
        self._config.pluginmanager.register(peers.TimeoutBridge(self._link, self._settings))

    def work(self, identity: Identity) -> None:
        self._keep_floods_in = identity.keep_floods_in
        self._modules = len(sys.modules)
        self._at_start = resident.sizes()
        self._pollution.begin()
        private.relay_junit(self._config, self._link.post)
        self._working = True
        try:
            while isinstance(order := self._link.receive(), (Run, Unwind)):
                if isinstance(order, Run):
                    self._run(order)
                else:
                    self._unwind(order.upcoming)
        except pytest.exit.Exception as stop:
            self._link.send(Stop("exit", stop.msg, stop.returncode))
            self._tear_down_quietly()
        except BaseException as error:
            detail = f"{type(error).__name__} escaped from pytest's test protocol"
            self._link.send(Fatal("exit", detail, traceback.format_exc()))
            self._tear_down_quietly()
        self._working = False
        private.remove_junit_relay(self._config)

    def _tear_down_quietly(self) -> None:
        with contextlib.suppress(BaseException):
            if self._item is not None:
                private.tear_down(self._item, None)

    def _find(self, address: Address) -> pytest.Item:
        if self._catalogue.must_import(address):
            self._working = False  # The lead has reported what this import has to say.
            with (
                self._pollution.on_purpose(Intent()),
                rare_collections(),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                self._catalogue.import_file(address)
            self._working = True
        return self._catalogue.find(address)

    def _find_upcoming(self, address: Address | None) -> pytest.Item | None:
        with contextlib.suppress(NotCollectedError):
            return None if address is None else self._find(address)
        return None

    def _run(self, order: Run) -> None:
        try:
            item = self._find(order.test)
        except NotCollectedError as error:
            self._link.send(Missing(str(error)))
            return
        upcoming = self._find_upcoming(order.upcoming)
        self._item, self._cap = item, order.max_memory
        if (wanted := marker.arguments(item).get("gpus", 0)) > self._visible:
            reason = f"needs {counted(wanted, 'GPU')}; {self._visible} visible"
            item.add_marker(pytest.mark.skip(reason=reason))
        self._tracks_peak = resident.reset_peak()
        self._seeds.start_test(order.test.id, order.test.file)
        self._config.hook.pytest_runtest_protocol(item=item, nextitem=upcoming)
        self._finish()

    def _unwind(self, address: Address | None) -> None:
        assert self._item is not None
        self._post(private.tear_down(self._item, self._find_upcoming(address)))
        self._finish()

    def _finish(self) -> None:
        if self._raised:
            self._release_frames()
        for how in ("shouldfail", "shouldstop"):
            if reason := getattr(self._session, how):
                self._link.post(Stop(how, str(reason)))
        imported = []
        if len(sys.modules) > self._modules:
            imported = preloadable(list(sys.modules)[self._modules :])
        self._modules = len(sys.modules)
        now, then = resident.sizes(), self._at_start
        growth = now.anonymous - then.anonymous if now and then else 0
        self._link.send(
            Done(self._pollution.left_behind(), self._pollution.stale, imported, growth)
        )

    def _release_frames(self) -> None:
        """pytest keeps a failure's frames for a debugger, and they hold their tensors in cycles."""
        self._raised = False
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        gc.collect()

    def _give_up(self, fatal: Fatal) -> NoReturn:
        self._link.send(fatal)
        peers.save_coverage(self._config)
        self._link.leave(1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        self._link.send(Phase("setup"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self._link.send(Phase("call"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._link.send(Phase("teardown"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Before xfail can excuse it, see whether this phase did the process lasting harm."""
        if call.excinfo is not None and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._raised = True
        if (lost := devices.lost_context()) is not None:
            error = "" if call.excinfo is None else str(item.repr_failure(call.excinfo))
            self._give_up(Fatal("lost-device", lost.partition("\n")[0], error))
        if self._cap and self._tracks_peak:
            self._check_peak()

    def _check_peak(self) -> None:
        """Catch a spike that came and went between the controller's weighings."""
        sizes = resident.sizes()
        if sizes is not None and sizes.peak > self._cap:
            shared = sizes.now - tree.proportional_size(psutil.Process(os.getpid()))
            if sizes.peak - shared > self._cap:
                detail = over_cap(sizes.peak - shared, self._cap)
                self._give_up(Fatal("out-of-memory", detail, "The peak had passed; no stack."))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Only in this hook does a test with failed subtests turn to failed.
        self._config.hook.pytest_report_teststatus(report=report, config=self._config)
        self._raised |= report.failed
        self._post(report)
        if type(report) is not pytest.TestReport:  # A subtest, which must outlive a crash.
            self._link.send(None)

    def _post(self, report: pytest.TestReport) -> None:
        self._link.post(Reported(wire.pack_report(self._config, report, self._keep_floods_in)))

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        if self._working:
            self._link.post(wire.pack_warning(warning_message, when, nodeid))

    @pytest.hookimpl(tryfirst=True)
    def pytest_enter_pdb(self) -> None:
        pytest.fail("a worker has no terminal for a debugger; add --pdb to run in-process")

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        intent, tearing_down = Intent(), contextlib.ExitStack()

        def torn_down() -> None:
            tearing_down.close()
            self._pollution.check_undone(intent)
            self._seeds.torn_down(fixturedef)

        # Finalizers run last first, so these two go round the fixture's own.
        request.addfinalizer(torn_down)
        name = f"{request.node.nodeid}::{fixturedef.argname}[{request.param_index}]"
        try:
            with self._pollution.on_purpose(intent), self._seeds.setting_up(fixturedef, name):
                return (yield)
        finally:
            request.addfinalizer(
                lambda: tearing_down.enter_context(self._pollution.on_purpose(intent))
            )
