"""Having other plugins' `pytest_sessionfinish` see torchrig's exit status, and not undo it."""

from collections.abc import Callable
from typing import Any

import pytest

from torchrig._records.status import FAILED, FINE


class ExitStatus:
    """pytest passes its own status to those hooks, and some copy it back into the session."""

    def __init__(self, decide: Callable[[pytest.Session], None]) -> None:
        """`decide` puts torchrig's status in the session."""
        self._decide = decide
        self._ours: int | None = None
        self._passed: int | None = None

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

    def uphold(self, session: pytest.Session, *, has_faults: bool) -> None:
        """Undo a change that only copied the argument, or that forgave what it could not see.

        A hook here does not know what went wrong outside the tests, or in a worker's own hooks.
        """
        is_copied = session.exitstatus == self._passed
        if is_copied or (has_faults and session.exitstatus == FINE):
            session.exitstatus = self.settle(session)
