"""The controller's part in `--changed`, from before the first conftest to the last hook."""

import contextlib
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import pytest

from torchrig._pytest import registry
from torchrig._pytest.compat import private
from torchrig._pytest.controller.live_run import LiveRun
from torchrig._pytest.features.against import BUILD
from torchrig._pytest.features.changed import LOGS
from torchrig._pytest.features.changed.controller.following_up import FollowUp
from torchrig._pytest.features.changed.controller.selection import CLOCKS_GRAIN, Selection
from torchrig._pytest.features.changed.controller.voiding import store_path
from torchrig._pytest.features.changed.findings import observed_in
from torchrig._pytest.hooks import ControllerContext, ControllerPart
from torchrig._pytest.messages import Collected
from torchrig._pytest.options import Need
from torchrig._records.inputs import Observed, Recorded
from torchrig._schedule.events import Address, Test
from torchrig._schedule.findings import Finding

if TYPE_CHECKING:
    from torchrig._pytest.features.changed.session_inputs import SessionInputs


class Selector(ControllerPart):
    """Chooses the tests that a change can reach, and stores the inputs of those that ran."""

    selects = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        if BUILD.is_set(context.settings):
            time.sleep(CLOCKS_GRAIN)  # Or what the build wrote last would count as a later edit.
        self._selection = Selection(context.config, context.settings, store_path(context))
        self._follow_up: FollowUp | None = None
        self._inputs: dict[int, Observed] = {}
        """By the index of each test that has run."""
        self._distinct_inputs: dict[Observed, Observed] = {}
        """Many tests have the same, and share one copy."""
        self._logs = tempfile.TemporaryDirectory(prefix="torchrig-", ignore_cleanup_errors=True)
        context.config.add_cleanup(self._logs.cleanup)
        self._own_hooks = self._record_own_hooks()
        self._paused = contextlib.ExitStack()

    def _record_own_hooks(self) -> "SessionInputs | None":
        """Start to record this process too, since a hook may have a branch for it alone."""
        config = self.context.config
        if self._selection.has_nothing_to_run:
            return None
        from torchrig._pytest.features.changed.session_inputs import SessionInputs

        plugin = SessionInputs(config)
        config.pluginmanager.register(plugin)
        return plugin

    def _take_inputs_of_own_hooks(self) -> None:
        if self._own_hooks is not None:
            self._own_hooks.recorder.settle()
            self.rig_hear(self._own_hooks.recorder.take())

    def rig_values(self) -> Mapping[str, object]:
        return {LOGS.name: self._logs.name}

    def rig_has_nothing_to_run(self) -> bool:
        return self._selection.has_nothing_to_run

    def rig_started(self) -> None:
        if BUILD.is_set(self.context.settings):
            return
        warning = self._selection.warning_of_old_extension()
        if warning:
            self.context.record.notes.append(warning)

    def rig_before_collection(self) -> None:
        self._take_inputs_of_own_hooks()
        if self._own_hooks is not None:
            self._paused.enter_context(self._own_hooks.recorder.reads.paused())
        if self.context.record.jobs > 1:
            self.context.machines.hub.spare_work = self._selection.read_ahead()

    def rig_hear(self, news: object) -> None:
        if isinstance(news, Recorded):
            self._selection.recorded.append(news)

    def rig_wanted(self, tests: Sequence[Test], files: Sequence[str]) -> set[Address]:
        return self._selection.wanted(tests, files)

    def rig_select(self, collected: Collected) -> Collected:
        return self._selection.choose(collected, self.context.record)

    @contextlib.contextmanager
    def rig_around_tests(self, run: LiveRun) -> Iterator[None]:
        if self.context.only_looks:
            yield
            return
        self._follow_up = FollowUp(run, self._selection, self._inputs)
        if not registry.is_needed(Need.COMPARED_FAILURES, run.settings):  # Those judge first.
            self._follow_up.hold_doubtful_failures()
        try:
            yield
            self._follow_up.run()
        finally:
            self._follow_up.release_held()

    def rig_credit(self, index: int, findings: Sequence[Finding]) -> None:
        observed = observed_in(findings, self._inputs.get(index))
        if observed is not None:
            self._inputs[index] = self._distinct_inputs.setdefault(observed, observed)

    def rig_settle(self, session: pytest.Session) -> None:
        record = self.context.record
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        private.count_in_last_line(reporter, "unchanged", len(record.unchanged))
        record.notes += self._selection.notes(record)

    @contextlib.contextmanager
    def rig_around_last_hooks(self) -> Iterator[None]:
        self._paused.close()
        if self._own_hooks is None:
            yield
            return
        with self._own_hooks.ending():
            yield
        self._take_inputs_of_own_hooks()

    def rig_finish(self, status: int) -> Iterable[str]:
        if self.context.only_looks:
            return ()
        if self._follow_up is not None:
            self._follow_up.learn_of_the_chosen()
            self._follow_up.forget_the_unconfirmed()
        return list(self._selection.save(self.context.record, status))
