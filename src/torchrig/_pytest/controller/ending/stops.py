"""Ending the session as a test or a hook has asked, in whichever process that was."""

import pytest

from torchrig._records.status import (
    FINE,
    INTERRUPTED,
)
from torchrig._schedule.events import Stop


def deciding_exit(stops: list[Stop]) -> Stop | None:
    """Return the worst `pytest.exit` of any worker, unless it would hide another kind of stop."""
    exits = [stop for stop in stops if stop.how == "exit"]
    if not exits:
        return None
    worst = max(exits, key=lambda stop: INTERRUPTED if stop.status is None else stop.status)
    if worst.status == FINE and len(exits) < len(stops):
        return None
    return worst


def raise_stops(session: pytest.Session, stops: list[Stop]) -> None:
    """Raise what pytest would have raised in one process, if anything."""
    deciding = deciding_exit(stops)
    if deciding is not None:
        pytest.exit(deciding.reason, deciding.status)
    for stop in stops:
        if stop.how != "exit":
            setattr(session, stop.how, stop.reason)
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
