"""Handing out workers, for tests, benchmarks, watches and `Worker` alike."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torchrig._probes import devices
from torchrig._process import debug_log, tasks
from torchrig._process.fork.fork_server import ForkServer, Site
from torchrig._process.process import TIME_TO_IMPORT, CannotStartError, Process
from torchrig._records.ending import Ending
from torchrig._records.status import StartMethod
from torchrig._schedule import starting
from torchrig._schedule.starting import Choice, Patience

WarmUp = Callable[[], Awaitable[ForkServer | str]]
"""Makes the fork server of one start method, or says why that method is unsafe."""


class Needs(NamedTuple):
    """What sets one worker's surroundings apart: more variables, and its devices in order."""

    env: Mapping[str, str] = {}
    devices: Sequence[str] = ()

    def variables(self) -> dict[str, str]:
        chosen = devices.current.environment(list(self.devices)) if self.devices else {}
        return {**self.env, **chosen}


class Job(NamedTuple):
    """What a new worker is sent. If it `confirms`, it has started only once it has answered."""

    orders: Sequence[object]
    confirms: bool = False
    role: str = "worker"


class Worker(NamedTuple):
    """A started process, with the choice that was in force as it started."""

    process: Process
    choice: Choice


class Starter:
    """The owner of a fork server: it warms one, replaces it, and falls back on a slower method."""

    def __init__(
        self, site: Site, warm_ups: Mapping[StartMethod, WarmUp], seconds: float = TIME_TO_IMPORT
    ) -> None:
        """`seconds` limits each wait for a process's imports."""
        self.site = site
        self.choice = Choice((*warm_ups, StartMethod.SPAWN))
        self.on_fall_back: Callable[[Choice], object] = id
        self.is_warming = False
        self.started = self.progress = 0
        self._warm_ups = warm_ups
        self._seconds = seconds
        self._fork_server: ForkServer | None = None
        self._imports: Counter[str] = Counter()
        if not site.hub.can_fork:
            self.tell(starting.Unsafe(tuple(warm_ups), "this system cannot fork safely"))

    def tell(self, event: starting.Event) -> None:
        before = self.choice
        self.choice = starting.decide(self.choice, event)
        if self.choice != before:
            debug_log.note("controller", "decision", event, "->", self.choice.method, self.choice)
        if self.choice.generation != before.generation:
            self._fork_server = None  # It lives on for the workers that it has.
        if self.choice.method is not before.method:
            self._imports.clear()
            self.on_fall_back(self.choice)

    def note_imports(self, names: Iterable[str]) -> None:
        """Hear that a worker has made progress, and what it had to import on the way."""
        self.progress += 1
        self._imports.update(names)

    def hurry_imports(self) -> None:
        """Have the next worker find all that any other has had to import."""
        self._imports.update(dict.fromkeys(self._imports, starting.MOST_IMPORTS_TO_WAIT_FOR))

    async def warm_up(self) -> None:
        """Make a fork server for the method in force, or fall back on the next."""
        method = self.choice.method
        made = await self._warm_ups[method]()
        if isinstance(made, str):
            self.tell(starting.Unsafe((method,), made))
        elif self.choice.method is method:
            self._fork_server = made

    async def fork_server(self) -> ForkServer | None:
        """Return one that is fit to fork, or None if workers must be spawned."""
        await tasks.until(lambda: not self.is_warming)
        self.is_warming = True
        try:
            while (method := self.choice.method) is not StartMethod.SPAWN:
                held = self._fork_server
                if held is None:
                    await self.warm_up()
                elif held.process.ending is not None:
                    self.tell(starting.Health.LOST)
                elif await self._preload(held, method) and held is self._fork_server:
                    self.tell(starting.Health.READY)
                    return held
            return None
        finally:
            self.is_warming = False

    async def _preload(self, held: ForkServer, method: StartMethod) -> bool:
        names = starting.worth_preloading(self._imports, self.started)
        for name in names:
            del self._imports[name]
        names = [name for name in names if name not in held.imported]
        if not self.choice.preloads:
            names = []
        elif not held.is_checked:
            names = [*held.first_imports, *names]
        if held.is_checked and not names:
            return True
        hazard = await held.preload(names, self._seconds)
        if hazard is not None and names:
            self.tell(starting.Health.HARMED_BY_IMPORTS)
        elif isinstance(hazard, str):
            self.tell(starting.Unsafe((method,), f"{hazard} by importing torch"))
        return hazard is None

    async def start(self, job: Callable[[StartMethod], Job], needs: Needs = Needs()) -> Worker:  # noqa: B008
        return (await self.start_group(lambda method, _: job(method), [needs]))[0]

    async def start_group(
        self, job: Callable[[StartMethod, int], Job], needs: Sequence[Needs]
    ) -> list[Worker]:
        """Start a worker for each of `needs`: all by one method, or none. They end together."""
        patience = Patience(lambda: self.progress)
        self.started += len(needs)
        while True:
            parent = await self.fork_server()
            choice = self.choice
            jobs = [job(choice.method, rank) for rank in range(len(needs))]
            group = [
                self.site.spawn(role, each.variables())
                if parent is None
                else self.site.hub.fork(parent.process, each.variables(), role=role)
                for each, (*_, role) in zip(needs, jobs, strict=True)
            ]
            if len(group) > 1:
                self.site.hub.tie(group)
            ending = await self._load(group, jobs)
            if ending is None:
                return [Worker(process, choice) for process in group]
            has_patience = patience.outlasts(ending)
            if parent is None and not has_patience:
                raise CannotStartError(ending.in_full("a worker's start-up"), ending)
            self.tell(starting.LoadFailed(choice.method, ending.was_killed, has_patience))

    async def _load(self, group: list[Process], jobs: list[Job]) -> Ending | None:
        """Return the ending that spoiled the group, if any did, once all of it is gone."""
        for process, job in zip(group, jobs, strict=True):
            for order in job.orders:
                process.send(order)
        for process, job in zip(group, jobs, strict=True):
            if job.confirms and isinstance(await tasks.answer(process, self._seconds), Ending):
                endings = [await tasks.ended(each) for each in group]
                return min(endings, key=lambda each: each.cause == "killed")
        return None
