"""Coroutines over a Hub, so that a conversation with a process reads from top to bottom.

asyncio would bring a second event loop, which cannot start inside a notebook's.
"""

import math
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from time import monotonic
from typing import Any, TypeVar

from torchrig._process.hub import Hub
from torchrig._process.process import Process
from torchrig._records.ending import Ending

_Result = TypeVar("_Result")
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


async def receive_any(processes: Sequence[Process]) -> tuple[Process, Any]:
    await until(lambda: any(each.has_news for each in processes))
    process = next(each for each in processes if each.has_news)
    return process, process.next_news()


async def answer(process: Process, seconds: float) -> Any:
    """Receive from a process that has `seconds` to answer, and is resumed if it is stopped."""
    process.limit_time(seconds, resumes=True)
    message = await receive(process)
    process.lift_limits()
    return message


async def ended(process: Process) -> Ending:
    """Wait for the end. Messages are dropped, since unread ones would hold off its deadline."""
    while not isinstance(message := await receive(process), Ending):
        pass
    return message


def as_finished(hub: Hub, *tasks: Coroutine[Any, Any, _Result]) -> Generator[_Result, None, None]:
    """Run tasks together, and yield each one's result. An exception in one closes the rest."""
    waiting: dict[Any, _Wish] = dict.fromkeys(tasks, (lambda: True, math.inf))
    try:
        while waiting:
            moved = False
            for task, (condition, latest) in list(waiting.items()):
                if condition() or monotonic() >= latest:
                    moved = True
                    try:
                        waiting[task] = task.send(None)
                    except StopIteration as stop:
                        del waiting[task]
                        yield stop.value
            if not moved:
                hub.wait(min(latest for _, latest in waiting.values()))
    finally:
        for task in tasks:
            task.close()


def run(hub: Hub, *tasks: Coroutine[Any, Any, _Result]) -> _Result:
    """Run tasks together to their ends, and return the result of the last to finish."""
    return list(as_finished(hub, *tasks))[-1]
