"""The part of a worker on another commit: saying which files it has loaded."""

import pytest

from torchrig._pytest.features.against.findings import HasLoaded
from torchrig._pytest.hooks import ChildContext, ChildPart
from torchrig._pytest.messages import Confirm
from torchrig._schedule.events import Run


class LoadedFiles(ChildPart):
    """Lists them before each test, which may crash, and afresh after one that has raised."""

    def __init__(self, context: ChildContext) -> None:
        super().__init__(context)
        self._is_a_checkout = context.baseline is not None and context.baseline.copy is not None
        self._latest: HasLoaded | None = None

    def _look(self) -> HasLoaded:
        from torchrig._baseline.loaded import loaded

        self._latest = HasLoaded([str(file) for file in loaded().files])
        return self._latest

    def rig_before_test(self, item: pytest.Item, order: Run | Confirm) -> None:
        if self._is_a_checkout:
            self.context.link.post(self._latest or self._look())

    def rig_findings(self, item: pytest.Item, *, has_raised: bool) -> list[HasLoaded]:
        if self._is_a_checkout and has_raised:  # Posted, since other ranks may have to be ended.
            self.context.link.post(self._look())
        return []
