"""Coroutines over a Hub, so that a conversation with a process reads from top to bottom.

asyncio would bring a second event loop, which cannot start inside a notebook's.
"""

import math
import types
from collections.abc import Callable, Coroutine, Generator
from time import monotonic
from typing import Any, TypeVar

from torchrig._process import interpreter
from torchrig._process.hub import Hub
from torchrig._process.process import Process
from torchrig._records.ending import Ending

_Result = TypeVar("_Result")
_CANARY_SECONDS = 5.0
_Wish = tuple[Callable[[], object], float]


@types.coroutine
def until(
    condition: Callable[[], object], latest: float = math.inf
) -> Generator[_Wish, None, None]:
    """Pause until `condition` holds, or the monotonic clock reads `latest`."""
    if not condition():
        yield condition, latest


async def receive(process: Process) -> Any:
    """Return a process's next message or, after its last, its Ending."""
    await until(lambda: process.has_news)
    return process.next_news()


async def ended(process: Process) -> Ending:
    """Wait for the end. Messages are dropped, since unread ones would hold off its deadline."""
    while not isinstance(message := await receive(process), Ending):
        pass
    return message


async def trial_fork(hub: Hub, template: Process) -> str | Ending | None:
    """Try in a throwaway fork what forking can break. None means that all is well."""
    canary = hub.fork(template)
    canary.send(interpreter.canary)
    canary.limit_time(_CANARY_SECONDS)
    verdict: str | Ending | None = await receive(canary)
    if verdict is not None:
        await ended(canary)
    return verdict


def run(hub: Hub, *tasks: Coroutine[Any, Any, _Result]) -> list[_Result]:
    """Run tasks side by side to their ends. An exception in one closes the rest."""
    waiting: dict[int, _Wish] = dict.fromkeys(range(len(tasks)), (lambda: True, math.inf))
    results: dict[int, _Result] = {}
    try:
        while waiting:
            moved = False
            for number, (condition, latest) in list(waiting.items()):
                if condition() or monotonic() >= latest:
                    moved = True
                    try:
                        waiting[number] = tasks[number].send(None)
                    except StopIteration as stop:
                        results[number] = stop.value
                        del waiting[number]
            if not moved:
                hub.wait(min(latest for _, latest in waiting.values()))
    finally:
        for task in tasks:
            task.close()
    return [results[number] for number in range(len(tasks))]
