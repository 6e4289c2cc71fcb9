"""The controller's part in `--build` and `--against`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from torchrig._baseline.building import in_place
from torchrig._baseline.building.command import Builder, BuildError
from torchrig._baseline.versions import RefusedError
from torchrig._process.git import GitError
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.controller.machines import Local
from torchrig._pytest.features.against import AGAINST, AGAINST_PYTHON, BUILD
from torchrig._pytest.features.against.controller.baselines import Baselines
from torchrig._pytest.features.against.controller.comparison import Comparison
from torchrig._pytest.hooks import ControllerContext, ControllerPart
from torchrig._pytest.plugin_names import WATCHER
from torchrig._records import account
from torchrig._records.files import printable
from torchrig._report.text import harmless

_BY_A_PLUGIN = "A plugin has failed the run, as a coverage gate does. That is never excused."


class OtherVersions(ControllerPart):
    """Builds the project and finds the baseline before any conftest loads, and judges later."""

    changes_the_project = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        assert isinstance(context.machines, Local)
        self._machines = context.machines
        self._watch: Any = context.config.pluginmanager.get_plugin(WATCHER)
        self._has_interrupted_dots = False
        self._run: LiveRun | None = None
        try:
            with context.heeding_interrupts():
                self._baselines = self._prepare()
        except GitError as error:
            raise pytest.UsageError(harmless(f"--against: {error}")) from None
        except BuildError as error:
            raise pytest.UsageError(harmless(f"--build: {error}")) from None
        except RefusedError as error:
            raise pytest.UsageError(harmless(str(error))) from None
        if self._baselines is not None:
            context.record.baseline = printable(self._baselines.label)

    def _prepare(self) -> Baselines | None:
        """Refuse a bad ref or environment, build the working tree, and give it its own caches."""
        settings = self.context.settings
        builder = self._builder()
        baselines = None
        if AGAINST.is_set(settings) or AGAINST_PYTHON.is_set(settings):
            baselines = Baselines(self.context.config, settings, self._machines, builder)
        if baselines is not None and baselines.checkouts is not None:
            has_built = baselines.checkouts.has_built
            self._machines.launcher.add_variables(baselines.checkouts.todays_caches)
        else:
            has_built = builder is not None and in_place.build_alone(builder.folder, builder)
        if has_built:  # The collector has loaded the plugins, and the project may be one.
            if self._watch is not None:
                self._watch.on_built()
            self._machines.launcher.start_again()
        return baselines

    def _builder(self) -> Builder | None:
        build = self.context.settings[BUILD]
        if build is None:
            return None
        command, folder = build
        hub = self._machines.hub
        return Builder(command, folder, self._say, check_interrupt=lambda: hub.wait(0))

    def _say(self, text: str) -> None:
        """Show a line about a build, before the session or after its tests."""
        line = f"torchrig: {harmless(text)}"
        reporter = self.context.config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None:
            if self._watch is not None:
                self._watch.on_build()
            print(line, file=sys.stderr, flush=True)
            return
        if not self._has_interrupted_dots:
            self._has_interrupted_dots = True
            line = f"\n{line}"
        reporter.write_line(line)
        reporter.flush()

    @contextlib.contextmanager
    def rig_around_tests(self, run: LiveRun) -> Iterator[None]:
        self._run = run
        yield
        if self._baselines is not None:
            Comparison(run, self._baselines).judge()

    def rig_settle(self, session: pytest.Session) -> None:
        """Fail a run that something other than its tests has failed. No baseline excuses that."""
        record = self.context.record
        if self._run is None or not account.has_only_old_failures(record):
            return
        if session.testsfailed > self._run.failed_reports:
            record.faults.append(_BY_A_PLUGIN)
