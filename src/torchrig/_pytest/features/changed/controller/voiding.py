"""Where the store lies, and keeping it true in the runs that do not use it."""

from collections.abc import Iterable
from pathlib import Path

from torchrig._pytest.compat import private
from torchrig._pytest.features.changed import CHANGED, STORE
from torchrig._pytest.hooks import ControllerContext, ControllerPart
from torchrig._pytest.messages import Collected
from torchrig._schedule.events import Test


def store_path(context: ControllerContext) -> Path:
    return context.settings[STORE] or private.cache_folder(context.config) / "d/torchrig/store.json"


class PassVoider(ControllerPart):
    """In a run without `--changed`, voids the stored passes of the tests that have failed."""

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._store = store_path(context)
        self._tests: list[Test] = []

    def rig_select(self, collected: Collected) -> Collected:
        self._tests = collected.tests
        return collected

    def rig_finish(self, status: int) -> Iterable[str]:
        record = self.context.record
        has_failures = any(test.failures for test in record.tests)
        if has_failures and not self.context.settings[CHANGED] and self._store.exists():
            from torchrig._pytest.features.changed.controller.selection import add_failures

            add_failures(self._store, self._tests, record)
        return ()
