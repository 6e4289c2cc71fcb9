"""Recording for `--changed` in any pytest process: what the session's own hooks depend on."""

from collections.abc import Generator
from typing import Any

import pytest

from torchrig._pytest.features.changed.probes.calls import CannotFollowError
from torchrig._pytest.features.changed.probes.recorder import Recorder
from torchrig._records.inputs import AT_THE_END, EVERY_TEST


class SessionInputs:
    """Records what a session's hooks depend on. Make it before any conftest loads."""

    def __init__(self, config: pytest.Config) -> None:
        try:
            self.recorder = Recorder(str(config.rootpath))
        except CannotFollowError as error:
            raise pytest.UsageError(f"--changed cannot be used, since {error}") from None
        self.recorder.slots.add_object(config, "config")
        self.recorder.slots.add_value("stash", config.stash, "")

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.recorder.slots.add_object(session, "session")

    def _only_telling(self) -> Generator[None, Any, Any]:
        """What such a hook reads decides no outcome, unless it keeps something for later."""
        __tracebackhide__ = True
        with self.recorder.scope(uses_children=False) as scope:
            lines = yield
        if scope.left:
            self.recorder.add_to_files([EVERY_TEST], scope.everything())
        return lines

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, Any, Any]:
        return (yield from self._only_telling())

    @pytest.hookimpl(wrapper=True)
    def pytest_report_collectionfinish(self) -> Generator[None, Any, Any]:
        return (yield from self._only_telling())

    def ending(self) -> Any:
        """Return the scope of the hooks that run as the session ends."""
        return self.recorder.scope(AT_THE_END)
