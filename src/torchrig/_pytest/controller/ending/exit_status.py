"""Having other plugins' `pytest_sessionfinish` see torchrig's exit status, and not undo it."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from torchrig._pytest.compat import end_hooks, plugins
from torchrig._records.run import RunRecord
from torchrig._records.status import FAILED, FINE

_UNKNOWN_TO_PYTEST = ("flaky", "crashed", "timeout", "out-of-memory", "leaked")


class _WatchedItems(list[pytest.Item]):
    """The controller's stand-in for the session's items, which notes that the project read it."""

    reader: str | None = None

    def _note_reader(self) -> None:
        namespace = sys._getframe(2).f_globals
        plugin = plugins.describe(None, namespace.get("__name__"), namespace.get("__file__"))
        if plugin is not None and plugin.is_projects:
            self.reader = plugin.label

    def __iter__(self) -> Iterator[pytest.Item]:
        self._note_reader()
        return super().__iter__()

    def __len__(self) -> int:
        self._note_reader()
        return super().__len__()


class ExitStatus:
    """pytest passes its own status to those hooks, and some copy it back into the session."""

    def __init__(self, decide: Callable[[pytest.Session], None]) -> None:
        """`decide` puts torchrig's status in the session."""
        self._decide = decide
        self._ours: int | None = None
        self._passed: int | None = None
        self._items = _WatchedItems()

    def settle(self, session: pytest.Session) -> int:
        if self._ours is None:
            self._passed = int(session.exitstatus)
            self._decide(session)
            self._ours = int(session.exitstatus)
        return self._ours

    def settle_before_hooks(self, session: pytest.Session) -> None:
        """Change the hooks' argument too. Call this after the tests, since it slows every hook."""

        def before(hook: str, implementations: object, arguments: Any) -> None:
            # With any other status, pytest's reporter would expect an interruption or stay silent.
            if hook == "pytest_sessionfinish" and self.settle(session) in (FINE, FAILED):
                self._passed = arguments["exitstatus"] = pytest.ExitCode(self.settle(session))

        session.config.pluginmanager.add_hookcall_monitoring(before, lambda *_: None)

    def watch_items(self, session: pytest.Session) -> None:
        session.items = self._items = _WatchedItems(session.items)

    def uphold(
        self, session: pytest.Session, record: RunRecord, *, is_forgiven: bool
    ) -> str | None:
        """Undo a hook's change that had no grounds, and return any warning about that.

        A hook here has no items, and does not know what went wrong outside the tests. The run
        `is_forgiven` if one worker had every failure, and a hook there has set the status to 0.
        """
        ours = self.settle(session)
        reader = self._items.reader
        was_changed = session.exitstatus != ours
        is_copied = session.exitstatus == self._passed
        if is_copied or reader or (record.faults and session.exitstatus == FINE):
            session.exitstatus = ours
        is_only_for_tests = ours == FAILED and not (record.faults or record.collection_errors)
        is_only_for_tests &= all(test.outcome not in _UNKNOWN_TO_PYTEST for test in record.tests)
        if is_forgiven and is_only_for_tests and (reader or not self._has_had_a_say(session)):
            session.exitstatus = FINE
        if reader is None or (len(record.sequences) < 2 and not was_changed) or is_forgiven:
            return None
        return (
            f"warning: a hook in {reader} read session.items as the session ended. The controller "
            "has none, so a status that it set there was not taken, and each worker had run only "
            "its own. It sees the whole run at once only under pytest --no-rig."
        )

    def _has_had_a_say(self, session: pytest.Session) -> bool:
        """A conftest below the folders that pytest was given is loaded in the workers alone."""
        return bool(end_hooks.having(session.config, ["sessionfinish"]))
