"""The controller's side of a sweep: one file, one case and one process at a time."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from torchrig._bench import host
from torchrig._bench.plan import BadInputError, Method, Selection
from torchrig._bench.trial import Order, Sample, Trying
from torchrig._probes import forking
from torchrig._probes.preload import preload
from torchrig._process.hub import Hub
from torchrig._process.process import Process
from torchrig._process.server import Perform
from torchrig._records.bench import CaseInfo, Machine, Result, Status
from torchrig._records.ending import Ending
from torchrig._report import evidence

_TIME_TO_IMPORT = 300.0
_CANARY_SECONDS = 5.0
_LISTED_AT_ONCE = 2_000


class FileSweep:
    """Close it to end every process that it started."""

    def __init__(
        self, path: Path, selection: Selection, method: Method, env: Mapping[str, str]
    ) -> None:
        self._path = path
        self._selection = selection
        self._method = method
        self._env = env
        self._hub = Hub()
        self._number = -1
        self._imports: list[str] = []
        self.hazard: str | None = None
        """Why each process must import the file for itself, if it must."""

    def close(self) -> None:
        self._hub.close()

    def open(self, *, to_run: bool) -> int | None:
        """Import the file, and return the number of its cases if that is known."""
        job = partial(host.host, self._path, self._selection, self._method, to_run)
        self._host = self._hub.spawn(job, self._env)
        opened: host.Opened = self._answer("import")
        if to_run:
            self.hazard = opened.hazard if self._hub.can_fork else "this system cannot fork safely"
            self.hazard = self.hazard or self._try_a_fork()
        return opened.count

    def _answer(self, during: str) -> Any:
        timeout = self._method.timeout
        self._host.limit_time(
            timeout and max(timeout, _TIME_TO_IMPORT if during != "import" else 10)
        )
        self._host.limit_memory(self._method.max_memory)
        answer = self._hub.receive(self._host)
        self._host.lift_limits()
        if isinstance(answer, Ending):
            raise BadInputError(
                f"{os.path.relpath(self._path)}: {evidence.in_full(answer, during)}"
            )
        if isinstance(answer, BadInputError):
            raise answer
        return answer

    def _perform(self, function: Callable[[], object], during: str) -> Any:
        self._host.send(Perform(function))
        return self._answer(during)

    def _try_a_fork(self) -> str | None:
        canary = self._hub.fork(self._host)
        canary.send(host.canary)
        canary.limit_time(_CANARY_SECONDS)
        verdict: str | Ending | None = self._hub.receive(canary)
        return (
            evidence.headline(verdict, "a trial fork") if isinstance(verdict, Ending) else verdict
        )

    def listing(self) -> Iterator[list[CaseInfo]]:
        count = 1  # The first at once, however slowly the file makes them.
        while infos := self._perform(partial(host.advance, count), "making its cases"):
            yield infos
            count = min(4 * count, _LISTED_AT_ONCE)

    def cases(self) -> Iterator[CaseInfo]:
        while infos := self._perform(partial(host.advance, 1), "making its cases"):
            self._number += 1
            # Making a case runs the file's own code, which may start a device or a thread.
            self.hazard = self.hazard or self._perform(forking.hazard, "making its cases")
            yield infos[0]

    def measure(self, info: CaseInfo, machine: Machine) -> Iterator[Result]:
        """Measure the case that `cases` has just given."""
        from torchrig._bench.results import Gathered  # Listing needs no SciPy.

        modes = [info.mode]
        for mode in modes:
            gathered, spent = Gathered(info, self._method), 0.0
            while not gathered.is_enough(spent):
                is_first = not gathered.has_samples
                process = self._start(Order(mode, is_first, frozenset(gathered.ended)))
                started = monotonic()
                trying, outcome = self._follow(process)
                spent += monotonic() - started
                gathered.variants = trying.variants or gathered.variants
                gathered.mode = trying.mode or mode
                if isinstance(outcome, Ending):
                    guilty = gathered.running if trying.variant is None else [trying.variant]
                    gathered.add(dict.fromkeys(guilty, _died(outcome)))
                    continue
                gathered.add(outcome.samples or {"": Sample("failed", "its variants changed")})
                machine.torch = machine.torch or outcome.torch
                machine.devices |= outcome.devices
                self._imports += outcome.imported
                if outcome.also_trains and "train" not in modes:
                    modes.append("train")
            yield from gathered.results()

    def _start(self, order: Order) -> Process:
        if self.hazard is None and self._imports:
            names, self._imports = self._imports, []
            self.hazard = self._perform(partial(preload, names), "importing torch's modules")
        if self.hazard is None:
            process = self._hub.fork(self._host)
            process.send(partial(host.try_current, order))
            return process
        where = (self._path, self._selection, self._method, self._number)
        return self._hub.spawn(partial(host.try_afresh, *where, order), self._env)

    def _follow(self, process: Process) -> tuple[Trying, host.Tried | Ending]:
        timeout, trying = self._method.timeout, None
        process.limit_time(timeout and max(timeout, _TIME_TO_IMPORT))
        process.limit_memory(self._method.max_memory)
        while isinstance(message := self._hub.receive(process), Trying):
            if trying is None:  # The clock starts with the set-up.
                process.limit_time(timeout)
            trying = message
        if not isinstance(message, Ending):
            # Its memory must be free, and its threads still, before the next is timed.
            process.limit_time(_CANARY_SECONDS)
            self._hub.receive(process)
        return trying or Trying(None, [], ""), message


def _died(ending: Ending) -> Sample:
    outcome = evidence.outcome(ending)
    status: Status = outcome if outcome == "timeout" or outcome == "out-of-memory" else "crashed"
    headline, _, details = evidence.in_full(ending, "its process").partition("\n\n")
    return Sample(status, headline, details)
