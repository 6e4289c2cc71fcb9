"""The controller's hold on one host process, and on the trials that it forks."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torchrig._baseline import imports
from torchrig._baseline.versions import Side
from torchrig._bench.cases import Key
from torchrig._bench.child import collector
from torchrig._bench.messages import Order, Trying
from torchrig._bench.plan import BadInputError, Method
from torchrig._probes import forking
from torchrig._process import tasks
from torchrig._process.fork.preload import preload
from torchrig._process.hub import Hub
from torchrig._process.process import TIME_TO_IMPORT, Process
from torchrig._process.serving import Perform
from torchrig._records.bench import CaseInfo
from torchrig._records.ending import Ending
from torchrig._report import evidence

_TIME_TO_EXIT = 5.0
_MAKING_CASES = "making its cases"


class Host:
    """It starts to import the file at once; `open` waits for that."""

    def __init__(
        self,
        hub: Hub,
        source: collector.Source,
        side: Side,
        survey: bool,
        ancestor: Process | None = None,
    ) -> None:
        self._hub = hub
        self._method = source.method
        self._side = side
        self._source = source
        self._imports: list[str] = []
        self.hazard: str | None = None
        """Why each process must import the file for itself, if it must."""
        self._ancestor = ancestor
        self._process = self._begin(partial(collector.host, source, survey))

    def _begin(self, job: Callable[..., object]) -> Process:
        side = self._side
        if self._ancestor is None:
            return self._hub.spawn(job, side.env, cwd=side.cwd, path=side.path, python=side.python)
        process = self._hub.fork(self._ancestor)
        process.send(job)
        return process

    def close(self) -> None:
        """End it, and any trial that it has under way."""
        self._process.end()
        tasks.run(self._hub, tasks.ended(self._process))

    def loaded(self) -> imports.Loaded:
        loaded: imports.Loaded = self._perform(imports.loaded, "listing its modules")
        return loaded

    def open(self, *, to_run: bool) -> int | None:
        """Return the number of the file's cases, if that is known."""
        opened: collector.Opened = self._answer("import")
        if to_run:
            self.hazard = opened.hazard if self._hub.can_fork else "this system cannot fork safely"
            if self.hazard is None:
                (verdict,) = tasks.run(self._hub, tasks.trial_fork(self._hub, self._process))
                self.hazard = evidence.of_trial_fork(verdict)
        return opened.count

    def _answer(self, during: str) -> Any:
        timeout = self._method.timeout
        self._process.limit_time(
            timeout and max(timeout, TIME_TO_IMPORT if during != "import" else 10)
        )
        self._process.limit_memory(self._method.max_memory)
        answer = self._hub.receive(self._process)
        self._process.lift_limits()
        if isinstance(answer, Ending):
            where = os.path.relpath(self._source.path)
            raise BadInputError(f"{where}: {evidence.in_full(answer, during)}")
        if isinstance(answer, BadInputError):
            raise answer
        return answer

    def _perform(self, function: Callable[[], object], during: str) -> Any:
        self._process.send(Perform(function))
        return self._answer(during)

    def advance(self, count: int) -> list[CaseInfo]:
        """Make the next cases. Trials started from now on run the last of them."""
        infos: list[CaseInfo] = self._perform(partial(collector.advance, count), _MAKING_CASES)
        return infos

    def seek(self, key: Key, *, keeping: bool = True) -> bool:
        """Go to a case that another host has made, and say whether this one has it too."""
        return bool(self._perform(partial(collector.seek, key, keeping), _MAKING_CASES))

    def look_for_hazard(self) -> None:
        """Making a case runs the file's own code, which may start a device or a thread."""
        self.hazard = self.hazard or self._perform(forking.hazard, _MAKING_CASES)

    def note_imports(self, names: list[str]) -> None:
        self._imports += names

    def preload(self) -> None:
        """Import what earlier trials have had to, so that later ones need not."""
        if self.hazard is None and self._imports:
            names, self._imports = self._imports, []
            self.hazard = self._perform(partial(preload, names), "importing torch's modules")

    def start(self, key: Key, order: Order) -> "Running":
        if self.hazard is None:
            process = self._hub.fork(self._process)
            process.send(partial(collector.try_current, order))
        else:
            process = self._begin(partial(collector.try_afresh, self._source, key, order))
        return Running(self._hub, process, self._method)


class Running:
    """One trial. Its time limit runs only while it is being waited for."""

    def __init__(self, hub: Hub, process: Process, method: Method) -> None:
        self._hub = hub
        self._timeout = method.timeout
        self.process = process
        self.trying: Trying | None = None
        self.outcome: collector.Tried | Ending | None = None
        process.limit_memory(method.max_memory)

    def hear(self) -> Any:
        """Return what it says next or, once it has ended and `outcome` is set, None."""
        process, timeout = self.process, self._timeout
        process.limit_time(timeout if self.trying else timeout and max(timeout, TIME_TO_IMPORT))
        while isinstance(message := self._hub.receive(process), Trying):
            if self.trying is None:  # The clock starts with the set-up.
                process.limit_time(timeout)
            self.trying = message
        if not isinstance(message, collector.Tried | Ending):
            process.limit_time(0)
            return message
        self.outcome = message
        if isinstance(message, collector.Tried):
            # Its memory must be free, and its threads still, before the next is timed.
            process.limit_time(_TIME_TO_EXIT)
            self._hub.receive(process)
        return None
