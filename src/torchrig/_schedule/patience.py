"""When to stop trying to start a process."""

from collections.abc import Callable

from torchrig._records.ending import Ending

_MOST_TRIES = 5
_TRIES_FOR_A_HANG = 3


def was_killed(ending: Ending) -> bool:
    """From outside, as when memory runs out."""
    return ending.cause == "lost-parent" or (ending.cause, ending.status) == ("exit", -9)


class Patience:
    """For one start. It is renewed whenever the figure that `progress` gives has moved."""

    def __init__(self, progress: Callable[[], int]) -> None:
        self._progress = progress
        self._seen, self._tries = progress(), 0

    def outlasts(self, ending: Ending) -> bool:
        if self._seen != self._progress():
            self._seen, self._tries = self._progress(), 0
        self._tries += _TRIES_FOR_A_HANG if ending.cause == "timeout" else 1
        return self._tries < _MOST_TRIES
