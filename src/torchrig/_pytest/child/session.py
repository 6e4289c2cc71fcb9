"""A pytest process that the controller started: the collector, or a worker with its own session."""

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable, Generator
from functools import cached_property, partial
from typing import Any

import pytest

from torchrig._probes import devices, machine
from torchrig._probes.imports import after_import, before_import
from torchrig._probes.seeds import Seeds
from torchrig._process import output
from torchrig._process.fork.preload import is_inert, rare_collections
from torchrig._process.interpreter import run_job
from torchrig._process.leaving import flush_streams
from torchrig._process.link import Link
from torchrig._process.serving import serve
from torchrig._process.warm import current
from torchrig._pytest import registry
from torchrig._pytest.child import parameters
from torchrig._pytest.child.catalogue import Catalogue
from torchrig._pytest.child.collector import Collector
from torchrig._pytest.child.hooks import echoes
from torchrig._pytest.child.hooks.end import SessionEnd
from torchrig._pytest.child.hooks.results import MuteReporter
from torchrig._pytest.child.hooks.start import SessionStart
from torchrig._pytest.child.worker import Worker
from torchrig._pytest.compat import covering, peers, private
from torchrig._pytest.file_log import note_files
from torchrig._pytest.hooks import ChildContext, ChildPart
from torchrig._pytest.messages import Configure, Identity, Launch, Prepare, Retire, Role, Serve
from torchrig._pytest.plugin_names import CHILD
from torchrig._pytest.settings import Settings

registry.import_usual_parts("child")


def run_pytest(launch: Launch, link: Link) -> None:
    sys.argv = launch.argv
    if launch.watched:
        note_files()
    if launch.code is not None:
        os.chdir(launch.cwd or os.curdir)
        launch.code.install()
    child = Child(link, launch)
    status = pytest.main(launch.args, plugins=[*launch.plugins, child, *child.early_plugins])
    if not child.collected:
        link.leave(status or 1)
    child.finish()


class Child:
    """Takes pytest's session over, and does as the controller says."""

    __name__ = CHILD
    _config: Any

    def __init__(self, link: Link, launch: Launch) -> None:
        self._link = link
        # At the last moment, so that a conftest's `setdefault` still comes first.
        before_import("numpy", partial(self._default_threads, "OPENBLAS_NUM_THREADS"))
        before_import("torch", partial(self._default_threads, "OMP_NUM_THREADS"))
        self._importing = contextlib.ExitStack()
        self._importing.enter_context(rare_collections())
        self.collected = False
        for name in ("torch", "torch._dynamo"):
            # These imports make most of a suite's objects, but little garbage and no open file.
            if name not in sys.modules:
                before_import(name, partial(self._unless_collected, link.freeze))
                after_import(name, partial(self._unless_collected, gc.freeze))
        self._threads_at_import = 0
        after_import("torch", self._on_torch)
        self._seeds = Seeds(launch.seed)
        self._baseline = launch.code
        self._is_watched = launch.watched
        self._parts: list[ChildPart] = []
        """The features', which join once the settings are known."""
        self._catalogue = Catalogue(link, launch, self._seeds)
        self._start = SessionStart()
        self._end = SessionEnd(link, self._start, self._parts)
        self.early_plugins: list[object] = [self._catalogue, parameters, self._end]
        self._collector = None
        if launch.role is Role.COLLECTOR:
            self._collector = Collector(
                link, self._catalogue, self._seeds, self._start, self._parts, watched=launch.watched
            )
            self.early_plugins.append(self._collector)
        if any(word.startswith("--rig-ranks") for word in launch.args):
            self._settings  # noqa: B018 (so that even plugins load with the rank's variables)

    def _on_torch(self) -> None:
        self._threads_at_import = sys.modules["torch"].get_num_threads()
        devices.current.watch_graphs()

    def _lower_threads(self, count: int) -> None:
        """Jobs or ranks came after torch had sized its threads. The suite's own number stays."""
        torch = sys.modules.get("torch")
        is_ours = machine.default_threads(count, "OMP_NUM_THREADS")
        if torch and is_ours and count < torch.get_num_threads() == self._threads_at_import:
            torch.set_num_threads(count)

    def _unless_collected(self, action: Callable[[], None]) -> None:
        if not self.collected:
            action()

    @cached_property
    def _settings(self) -> Settings:
        """Wait for the controller, which may have started this process before it knew them."""
        order: Prepare = self._link.receive()
        os.environ.update(order.env)
        return order.settings

    def _default_threads(self, variable: str) -> None:
        if self._settings.threads:
            machine.default_threads(self._settings.threads, variable)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, None, None]:
        settings = self._settings
        self._start.note_cleanups(early_config)
        importlib.invalidate_caches()  # In a watch, that may have been a long wait.
        context = ChildContext(
            config=early_config,
            settings=settings if self._baseline is None else registry.for_a_baseline(settings),
            link=self._link,
            seeds=self._seeds,
            catalogue=self._catalogue,
            is_collector=self._collector is not None,
            baseline=self._baseline,
        )
        self._worker = Worker(context, self._parts)
        for part_class in registry.parts_for("child", context.settings):
            self._parts.append(part_class(context))
        if settings.ranks:
            from torchrig._pytest.child.ranks import store

            store.serve()
        peers.before_conftests(early_config, plans=settings.plan)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._config = config
        order: Configure = self._link.receive()
        self._identity = identity = order.identity
        os.environ.update(order.env)
        self._catalogue.left_out = order.left_out
        workerinput = identity.workerinput
        if identity.seed is not None and workerinput["randomly_seed"] == self._settings.seed:
            workerinput["randomly_seed"] = identity.seed
        if self._collector is not None:
            self._collector.begin(config, self._settings, order)
            workerinput = self._collector.watch.watched(workerinput, order.varying)
        # This tells pytest and its plugins to leave the reports and the cache to the controller.
        self._config.workerinput = workerinput
        self._config.workeroutput = {}
        basetemp = identity.basetemp and str(identity.basetemp)
        vars(config.option).update(
            basetemp=basetemp, log_file_mode="a", maxfail=0, cacheclear=False
        )
        if self._is_watched:
            config.option.failedfirst = True
        peers.before_configure(config)
        covering.before_session(config)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        self._link.arm_stack_dumps()  # pytest has pointed them at its own standard error.
        yield
        manager = session.config.pluginmanager
        self._reporter = manager.get_plugin("terminalreporter")
        if self._reporter is not None:
            manager.unregister(self._reporter)
            manager.register(MuteReporter(self._reporter), "terminalreporter")
        if echoes.are_possible(session.config):
            manager.register(echoes)
        self._capture(self._identity)
        self._show_output(self._collector is not None)

    def _capture(self, identity: Identity) -> None:
        take = partial(output.take, keep_in=identity.keep_floods_in)
        private.capture_into(self._config, (self._link.stdout, self._link.stderr), take)

    def _show_output(self, shown: bool) -> None:
        """What is printed outside collection and tests would repeat the controller's own."""
        flush_streams()
        link = self._link
        streams = link.terminal[1:] if shown else (link.stdout, link.stderr)
        with contextlib.suppress(OSError):
            private.uncaptured_output_to(self._config, streams)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._session = session
        self._importing.close()
        self._start.finish()
        self.collected = True
        for revealer in current.revealers:
            revealer.limit_to(is_inert)
        self._worker.save()  # Once, before any fork, so that no crash can lose what imports did.
        if self._collector is not None:
            self._collector.report(session, self._reporter)
        else:
            self._link.send(None)  # It has started.
        self._worker.install(session)
        self._link.freeze()
        order = self._link.receive()
        if isinstance(order, Serve):
            self._serve()
        elif isinstance(order, Identity):
            self._work(order)
        self._show_output(False)
        return True

    def _serve(self) -> None:
        """Be the fork server. This returns in each process that is to end the session."""
        for part in self._parts:
            part.rig_before_serving()
        is_fork = serve(self._link)
        order = self._link.receive()
        if is_fork:
            self._live_as_fork(order)
        elif isinstance(order, Identity):  # No fork would do, so this is the first worker.
            self._work(order)
        elif self._end.has_hooks(self._config):
            self._link.leave()  # The forks have ended this session, and its hooks know no more.

    def _live_as_fork(self, order: Identity | Callable[[Link], object]) -> None:
        if not isinstance(order, Identity):
            run_job(self._link, order)
        peers.after_fork(self._config)
        last_order = self._work(order)
        if last_order.is_rerun or not self._end.has_hooks(self._config):
            self.finish()  # pytest's own last hooks would only cost time.
            self._link.leave()

    def _work(self, identity: Identity) -> Retire:
        """Run tests until told to retire, and return that order."""
        os.environ.update(identity.env)
        self._settings = identity.settings
        if (self._settings.most_jobs or identity.rank) and self._settings.threads:
            self._lower_threads(self._settings.threads)
        self._default_threads("OMP_NUM_THREADS")
        if self._settings.threads:
            machine.default_compile_processes(self._settings.threads)
        self._config.workerinput.update(identity.workerinput)
        if identity.seed is not None:
            peers.change_seed(self._config, self._settings.seed, identity.seed)
            self._seeds.seed = identity.seed
        private.set_basetemp(self._config, identity.basetemp)
        self._capture(identity)
        self._show_output(True)
        is_only = self._settings.jobs == 1 and not (identity.rank and identity.rank.number)
        if is_only and self._config.getoption("capture", None) == "no":
            os.dup2(self._link.terminal[0], 0)
        last_order = self._worker.work(identity)
        self._end.begin(self._config, self._worker.memory, last_order)
        if not private.has_own_descriptors(self._config) and not self._end.has_hooks(self._config):
            self.finish()  # A test has closed them, and pytest's own end would die of that.
            self._link.leave()
        return last_order

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        if not self.collected:  # The controller will say why.
            self._show_output(False)
        return (yield)

    def finish(self) -> None:
        is_unexplained = self._worker.has_unexplained_failures
        self._end.report(self._config, has_unexplained_failures=is_unexplained)
