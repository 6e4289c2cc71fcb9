"""Following every rank through one attempt, and ending those that can no longer help."""

import math
from collections.abc import Sequence
from time import monotonic

from torchrig._process import tasks
from torchrig._process.process import Process
from torchrig._pytest.controller.attempt import Attempt
from torchrig._pytest.controller.ranks.merging import RankAttempt, merge
from torchrig._pytest.messages import Again
from torchrig._records.ending import Ending
from torchrig._schedule import deadlocks, ranks
from torchrig._schedule.deadlocks import State, Whereabouts

_SECONDS_TO_TEAR_DOWN = 5.0


class Group:
    """The ranks' processes, and what is heard of each in one attempt."""

    def __init__(self, processes: Sequence[Process], attempt: Attempt) -> None:
        self._processes = processes
        self._attempt = attempt
        self._began = monotonic()
        facts = attempt.test, attempt.config, attempt.worker_name, attempt.start_method
        self._heard = [
            RankAttempt(Attempt(*facts, attempt.phase, longest=attempt.longest)) for _ in processes
        ]
        self._wants_again: dict[int, bool] = {}
        self._ended: set[int] = set()

    async def follow(self) -> bool:
        """Fill the attempt in, and say whether the ranks have had to be ended."""
        latest = math.inf
        is_deadlock = False
        while not all(each.is_over for each in self._heard) and not is_deadlock:
            await self._hear(latest if monotonic() < latest else math.inf)
            progress = [each.progress() for each in self._heard]
            if latest == math.inf and ranks.is_decided(progress):
                latest = monotonic() + ranks.SECONDS_OF_GRACE
            if monotonic() >= latest and not ranks.may_finish(progress):
                break
            is_deadlock = deadlocks.is_deadlock([each.where for each in self._heard])
        must_end = any(each.attempt.done is None for each in self._heard)
        if must_end:
            await self._end(is_deadlock)
        elif any(each.trouble for each in self._heard):
            await self._await_whereabouts()
        for process in self._processes:
            process.lift_limits()
        merge(self._heard, self._attempt, is_deadlock=is_deadlock)
        return must_end

    async def _hear(self, latest: float) -> None:
        alive = {n: each for n, each in enumerate(self._processes) if n not in self._ended}
        await tasks.until(lambda: any(each.has_news for each in alive.values()), latest)
        for rank, process in alive.items():
            while process.has_news and rank not in self._ended:
                self._take(rank, process, process.next_news())

    def _take(self, rank: int, process: Process, message: object) -> None:
        heard = self._heard[rank]
        if isinstance(message, Whereabouts):
            if message.state is State.RETURNED:
                is_stale = not (heard.is_over or rank in self._wants_again)
            else:
                is_stale = message.at < self._began
            heard.move_to(None if is_stale else message)
        elif isinstance(message, Again):
            self._wants_again[rank] = message.is_wanted
            if len(self._wants_again) == len(self._processes):
                for each, other in zip(self._processes, self._heard, strict=True):
                    each.send(Again(any(self._wants_again.values())))
                    other.where = None
                self._wants_again.clear()
        else:
            if isinstance(message, Ending):
                self._ended.add(rank)
            heard.take(message, process)

    async def _await_whereabouts(self) -> None:
        """A rank that lost its connection can be explained only by where the others had got to."""
        latest = monotonic() + ranks.SECONDS_OF_GRACE
        while (
            not ranks.is_decided([each.progress() for each in self._heard]) and monotonic() < latest
        ):
            await self._hear(latest)

    async def _end(self, is_deadlock: bool) -> None:
        """The rank that failed first goes last, so that its fixtures can clean up."""
        cause = ranks.first_cause([each.progress() for each in self._heard])
        for rank, (process, heard) in enumerate(zip(self._processes, self._heard, strict=True)):
            if rank != cause or is_deadlock:
                heard.is_dismissed = process.verdict is None and process.ending is None
                process.end()
        latest = monotonic() + _SECONDS_TO_TEAR_DOWN
        if cause is not None:
            while not self._heard[cause].is_over and monotonic() < latest:
                await self._hear(latest)
            self._heard[cause].is_dismissed |= (
                self._processes[cause].verdict is None and cause not in self._ended
            )
            self._processes[cause].end()
        while len(self._ended) < len(self._processes):
            await self._hear(math.inf)
