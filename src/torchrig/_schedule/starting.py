"""Which start method is in force, when a fork server is given up, and when to stop trying."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from torchrig._records.ending import Ending
from torchrig._records.status import StartMethod

MOST_IMPORTS_TO_WAIT_FOR = 3
_MOST_LOSSES_IN_A_ROW = 4
_FALSE_STARTS_OF_A_SICK_ONE = 2
_MOST_SICK = 3
_MOST_TRIES = 5
_TRIES_FOR_A_HANG = 3


@dataclass(frozen=True)
class Choice:
    """The start methods that are left, fastest first, and the health of their fork servers."""

    methods: tuple[StartMethod, ...]
    reason: str = "a throwaway fork was healthy"
    generation: int = 0
    """It goes up whenever the fork server must be replaced."""
    preloads: bool = True
    losses: int = 0
    false_starts: int = 0
    sick: int = 0

    @property
    def method(self) -> StartMethod:
        return self.methods[0]


class Unsafe(NamedTuple):
    methods: tuple[StartMethod, ...]
    why: str


class Health(Enum):
    """News of the fork server."""

    READY = auto()
    LOST = auto()
    HARMED_BY_IMPORTS = auto()  # It died, or became unfit, importing ahead of its workers.


class LoadFailed(NamedTuple):
    """A new worker ended before it had loaded the user's code."""

    method: StartMethod
    was_killed: bool
    has_patience: bool


class Started(NamedTuple):
    """A new worker has reached its first test or, unless it `worked`, has died on the way."""

    worked: bool
    generation: int


Event = Unsafe | Health | LoadFailed | Started


def decide(choice: Choice, event: Event) -> Choice:
    forks = choice.methods[:-1]
    replaced = choice.generation + 1
    match event:
        case Unsafe(methods, why):
            left = (*(each for each in forks if each not in methods), StartMethod.SPAWN)
            if left[0] is choice.method:
                return replace(choice, methods=left)
            return replace(choice, methods=left, reason=why, generation=replaced)
        case Health.LOST if choice.losses + 1 == _MOST_LOSSES_IN_A_ROW:
            return decide(choice, Unsafe(forks, "the fork server kept dying"))
        case Health.LOST:
            return replace(choice, generation=replaced, losses=choice.losses + 1)
        case Health.READY:
            return replace(choice, losses=0)
        case Health.HARMED_BY_IMPORTS:
            return replace(choice, generation=replaced, preloads=False)
        case LoadFailed(method, was_killed=False):
            return decide(choice, Unsafe((method,), "the code would not load after torch"))
        case LoadFailed(method, has_patience=False):
            return decide(choice, Unsafe((method,), "forks kept being killed"))
        case Started(worked=True):
            return replace(choice, false_starts=0, sick=0)
        case Started() if event.generation != choice.generation:
            return choice
        # Forks inherit whatever ails their fork server, so give up one whose forks keep dying.
        case Started() if choice.false_starts + 1 < _FALSE_STARTS_OF_A_SICK_ONE:
            return replace(choice, false_starts=choice.false_starts + 1)
        case Started() if choice.sick + 1 == _MOST_SICK:
            return decide(choice, Unsafe(forks, "forks kept dying before their first test"))
        case Started():
            return replace(choice, generation=replaced, false_starts=0, sick=choice.sick + 1)
    return choice


def worth_preloading(imports: Mapping[str, int], workers_started: int) -> list[str]:
    """Wait until several workers have imported a module: each makes every fork a little slower."""
    enough = MOST_IMPORTS_TO_WAIT_FOR - (workers_started < 20)
    return [name for name, count in imports.items() if count >= enough]


class Patience:
    """The tries left for one start. They are renewed whenever the figure of `progress` moves."""

    def __init__(self, progress: Callable[[], int]) -> None:
        self._progress = progress
        self._seen = progress()
        self._tries = 0

    def outlasts(self, ending: Ending) -> bool:
        if self._seen != self._progress():
            self._seen = self._progress()
            self._tries = 0
        self._tries += _TRIES_FOR_A_HANG if ending.cause == "timeout" else 1
        return self._tries < _MOST_TRIES
