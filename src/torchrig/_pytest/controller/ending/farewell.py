"""Hearing a worker out as it ends its session, and answering what its last hooks ask."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torchrig._process import tasks
from torchrig._process.process import Process
from torchrig._pytest import wire
from torchrig._pytest.controller.results import Results
from torchrig._pytest.core_options import DEFAULT_TIMEOUT
from torchrig._pytest.messages import AskResults, ClearsUp, Fatal, Finished
from torchrig._records.ending import Ending

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Farewell:
    """The last messages of a worker, or of its ranks, whose hooks may wait for each other."""

    def __init__(self, processes: Sequence[Process], results: Results, timeout: float) -> None:
        self._living = list(processes)
        self._results = results
        self._seconds = max(timeout, DEFAULT_TIMEOUT / 10)
        self._held: list[Process] = []
        self._stats: dict[str, list[Any]] | None = None
        self.messages: list[tuple[Process, object]] = []

    async def hear(self, *, holds_clearing: bool) -> str | None:
        """Listen until all have ended. If it `holds_clearing`, return what a hook waits to do."""
        for process in self._living:
            process.limit_time(self._seconds, resumes=True)
        while self._held:
            self._held.pop().send(None)
        while self._living:
            process, message = await tasks.receive_any(self._living)
            match message:
                case AskResults(category):
                    process.send(self._answer(category))
                case ClearsUp(deed) if holds_clearing:
                    self._held.append(process)
                    for each in self._living:
                        each.lift_limits()
                    return deed
                case ClearsUp():
                    process.send(None)
                case Ending():
                    self._living.remove(process)
            self.messages.append((process, message))
        return None

    def _answer(self, category: str | None) -> object:
        if self._stats is None:
            self._stats = self._results.by_category()
        if category is None:
            return {name: len(entries) for name, entries in self._stats.items()}
        return [wire.pack_result(self._results.config, each) for each in self._stats[category]]

    def troubles(self) -> Iterator[str]:
        """Yield the evidence for each process that did not end in good order."""
        finished = [process for process, said in self.messages if isinstance(said, Finished)]
        fatal = {process: said for process, said in self.messages if isinstance(said, Fatal)}
        for process, said in self.messages:
            if not isinstance(said, Ending):
                continue
            if said.status != 0 or process not in finished:
                yield said.in_full("its exit")
            elif process in fatal:
                yield fatal[process].traceback


def unsaid(summaries: Iterable[str], written: str) -> list[str]:
    """Return the lines of the workers' summaries that the controller's hooks have not `written`."""

    def gist(line: str) -> str:
        return line.strip("=-_*! ")  # A rule is as long as its terminal is wide.

    seen = set(map(gist, written.splitlines()))
    kept: list[str] = []
    for text in summaries:
        new = [line for line in _COLOUR.sub("", text).splitlines() if gist(line) not in seen]
        seen.update(map(gist, new))
        kept += [line for line in new if line.strip()]
    return kept
