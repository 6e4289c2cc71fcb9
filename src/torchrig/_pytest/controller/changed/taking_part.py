"""The controller's part in `--changed`, from before the first conftest to the last hook."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from torchrig._pytest.controller.changed.following_up import FollowUp
from torchrig._pytest.controller.changed.selection import Selection
from torchrig._pytest.controller.worker_handle import Shared
from torchrig._pytest.options import Settings
from torchrig._records.run import RunRecord

_ACTS_IN_THE_CONTROLLER = re.compile(
    rb"workerinput|xdist|XDIST|pytest_(sessionfinish|terminal_summary|unconfigure|configure_node)"
)


def _may_act_in_the_controller(conftest: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(_ACTS_IN_THE_CONTROLLER.search(conftest.read_bytes()))
    return False


class Changed:
    """The controller calls its methods in the order that they stand in."""

    def __init__(self, config: pytest.Config, settings: Settings, store: Path) -> None:
        self._config = config
        self.selection = Selection(config, settings, store)
        self._follow_up: FollowUp | None = None
        self._recording = None
        self._paused = contextlib.ExitStack()
        folder = tempfile.TemporaryDirectory(prefix="torchrig-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        self.logs = Path(folder.name)
        """Where the children of tests log their inputs."""
        names = (name for name in self.selection.file_names if name.endswith("conftest.py"))
        conftests = (
            [] if self.selection.has_nothing_to_run else [config.rootpath / n for n in names]
        )
        if any(map(_may_act_in_the_controller, conftests)):
            from torchrig._pytest.recording import SessionInputs

            self._recording = SessionInputs(config)
            config.pluginmanager.register(self._recording)

    def _take_recorded(self) -> None:
        if self._recording is not None:
            self._recording.recorder.settle()
            self.selection.recorded += filter(None, [self._recording.recorder.take()])

    def before_collection(self) -> None:
        """Take what the controller's own hooks have read. A branch may be for it alone."""
        self._take_recorded()
        if self._recording is not None:
            self._paused.enter_context(self._recording.recorder.reads.paused())

    @contextlib.contextmanager
    def around_tests(self, shared: Shared) -> Iterator[None]:
        shared.recorded = self.selection.recorded
        self._follow_up = FollowUp(shared, self.selection)
        settings = shared.settings
        if not (settings.seeds or settings.against or settings.against_python):  # They judge first.
            self._follow_up.hold_doubtful_failures()
        try:
            yield
            self._follow_up.run()
        finally:
            self._follow_up.release_held()

    @contextlib.contextmanager
    def around_last_hooks(self) -> Iterator[None]:
        self._paused.close()
        if self._recording is None:
            yield
            return
        with self._recording.ending():
            yield
        self._take_recorded()

    def save(self, record: RunRecord, status: int) -> list[str]:
        """Return any warnings."""
        if self._follow_up is not None:
            self._follow_up.learn_of_the_chosen()
            self._follow_up.forget_the_unconfirmed()
        return list(self.selection.save(record, status))
