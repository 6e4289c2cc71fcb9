"""The controller's hold on one collector of a benchmark file, and on the workers for its cases."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from torchrig._baseline.limits import Witness
from torchrig._bench.cases import Key
from torchrig._bench.messages import BenchFile, Order, Tried, Trying
from torchrig._bench.plan import BadInputError, Method
from torchrig._probes import forking
from torchrig._process import tasks
from torchrig._process.fork.fork_server import ForkServer, Site
from torchrig._process.fork.starter import Job, Starter, WarmUp
from torchrig._process.hub import Hub
from torchrig._process.interpreter import ByName
from torchrig._process.process import Process, time_to_import
from torchrig._process.serving import Perform
from torchrig._records.bench import CaseInfo
from torchrig._records.ending import Ending
from torchrig._records.paths import relative
from torchrig._records.status import FORKS, StartMethod
from torchrig._schedule.starting import Unsafe

_TIME_TO_EXIT = 5.0
_LEAST_TIME_TO_LOAD = 10.0
_MOST_SECONDS_FOR_CONTEXTS = 5.0


def in_collector(function: str, *args: object) -> ByName:
    return ByName(f"torchrig._bench.child.collector:{function}", *args)


def limit_loading(process: Process, method: Method) -> None:
    process.limit_time(method.timeout and max(method.timeout, _LEAST_TIME_TO_LOAD))
    process.limit_memory(method.max_memory)


class CollectorHandle:
    """A process that imports the file, and steps through its cases. `open` waits for it."""

    def __init__(
        self,
        site: Site,
        process: Process,
        file: BenchFile,
        after_torch: WarmUp,
        witness: Witness,
        *,
        is_first: bool,
    ) -> None:
        """The first of a version also counts the cases, and is heard by the `witness` as it works.

        The others do the same work, and beside today's version.
        """
        self._witness = witness
        self._own_witness = witness if is_first else Witness(())
        self._hub = site.hub
        self._process = process
        self._file = file
        warm_ups = dict(zip(FORKS, (self._itself, after_torch), strict=True))
        self._starter = Starter(site, warm_ups, time_to_import(file.method.timeout))
        self._has_served = False
        self.at: Key | None = None
        """The case that it has been made ready for."""
        self._own_witness.begin()
        process.send(in_collector("collect", file, is_first))

    async def _itself(self) -> ForkServer | str:
        has_served = self._has_served
        self._has_served = True
        if has_served:  # Another would have to make every case again.
            return "the collector can no longer be forked"
        return await ForkServer(self._hub, self._process).tried()

    @property
    def _is_forked(self) -> bool:
        return self._starter.choice.method is StartMethod.AFTER_COLLECTION

    def close(self) -> None:
        """End it, and any worker that it has under way."""
        self._process.end()
        tasks.run(self._hub, tasks.ended(self._process))

    def open(self) -> int | None:
        """Return the number of the file's cases, if that is known."""
        limit_loading(self._process, self._file.method)
        count: int | None = self._answer("import")
        return count

    def _answer(self, during: str) -> Any:
        answer = self._hub.receive(self._process)
        self._own_witness.end(is_lasting=True)
        self._process.lift_limits()
        if isinstance(answer, Ending):
            raise BadInputError(f"{relative(self._file.path)}: {answer.in_full(during)}")
        if isinstance(answer, BadInputError):
            raise answer
        return answer

    def perform(self, function: Callable[[], object], during: str = "making its cases") -> Any:
        self._own_witness.begin()
        self._process.send(Perform(function))
        self._process.limit_time(time_to_import(self._file.method.timeout))
        self._process.limit_memory(self._file.method.max_memory)
        return self._answer(during)

    def advance(self, count: int) -> list[CaseInfo]:
        """Make the next cases. Workers started from now on run the last of them."""
        return list(self.perform(in_collector("advance", count)))

    def seek(self, key: Key, *, keeping: bool = True) -> bool:
        """Go to a case that another collector has made, and say whether this one has it too."""
        return bool(self.perform(in_collector("seek", key, keeping)))

    def note_imports(self, names: list[str]) -> None:
        if self._is_forked:  # Any other fork server serves other files too.
            self._starter.note_imports(names)
            self._starter.hurry_imports()

    def get_ready(self, key: Key) -> None:
        """Making a case runs the file's own code, which may start a device or a thread."""
        if self.at != key and self._is_forked and (hazard := self.perform(forking.hazard)):
            self._starter.tell(Unsafe((StartMethod.AFTER_COLLECTION,), hazard))
        self.at = key
        tasks.run(self._hub, self._starter.fork_server())

    def start(self, order: Order) -> "WorkerHandle":
        def job(method: StartMethod) -> Job:
            if method is StartMethod.AFTER_COLLECTION:
                return Job([in_collector("try_current", order)])
            confirms = method is StartMethod.AFTER_TORCH
            return Job([in_collector("try_afresh", self._file, self.at, order, confirms)], confirms)

        self._witness.look_again()
        self._witness.begin()
        worker = tasks.run(self._hub, self._starter.start(job))
        return WorkerHandle(self._hub, worker.process, self._file.method, self._witness)


class WorkerHandle:
    """One worker. Its time limit runs only while it is being waited for."""

    outcome: Tried | Ending

    def __init__(self, hub: Hub, process: Process, method: Method, witness: Witness) -> None:
        self._witness = witness
        self._hub = hub
        self._timeout = method.timeout
        self.process = process
        self.trying: Trying | None = None
        self.is_over = False
        self.seconds_on_contexts = 0.0
        """To start and end them. The start is somewhere in the set-up, so all of that counts."""
        process.limit_memory(method.max_memory)

    def resume(self, order: object) -> None:
        self._witness.begin()
        self.process.send(order)
        self.process.resume()

    def hear(self) -> Any:
        """Return what it says next or, once it has ended and `outcome` is set, None."""
        message = self._next_message()
        self._witness.end()
        return message

    def _next_message(self) -> Any:
        process = self.process
        timeout = self._timeout
        process.limit_time(timeout if self.trying else time_to_import(timeout))
        while isinstance(message := self._hub.receive(process), Trying):
            if self.trying is None:  # The clock starts with the set-up.
                process.limit_time(timeout)
            self.trying = message
        if not isinstance(message, Tried | Ending):
            process.limit_time(0)
            return message
        self.outcome = message
        self.is_over = True
        if isinstance(message, Tried):
            # Its memory must be free, and its threads still, before the next is timed.
            process.limit_time(_TIME_TO_EXIT)
            finished = monotonic()
            self._hub.receive(process)
            if message.gpus:
                seconds = message.set_up_s + monotonic() - finished
                self.seconds_on_contexts = min(seconds, _MOST_SECONDS_FOR_CONTEXTS)
        return None
