"""Stand-ins for a Hub and its processes on a Ray node, for a controller to use as its own."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from torchrig._process.process import NodeLostError
from torchrig._process.ray.actor import Command, Greeting, Station
from torchrig._process.ray.cluster import Cluster
from torchrig._records.ending import Ending

_LONGEST_WAIT = 0.2  # Ray's wait cannot be woken, and Ctrl-C must be heard.
_TIME_TO_CLOSE = 10.0
_FORWARDED = ("send", "limit_time", "limit_memory", "lift_limits", "end", "interrupt")


class RemoteProcess:
    def __init__(self, hub: "RemoteHub", serial: int) -> None:
        self._hub = hub
        self.serial = serial
        self.inbox: deque[object] = deque()
        self.ending: Ending | None = None

    def __getattr__(self, method: str) -> Callable[..., None]:
        if method not in _FORWARDED:
            raise AttributeError(method)
        return lambda *args, **kwargs: self._hub.ask(Command(self.serial, method, args, kwargs))

    @property
    def has_news(self) -> bool:
        return bool(self.inbox) or self.ending is not None or self._hub.lost is not None

    def next_news(self) -> Any:
        if self.inbox or self.ending is not None:
            return self.inbox.popleft() if self.inbox else self.ending
        raise NodeLostError(self._hub.lost)


class RemoteHub:
    """One actor. It can be used once it has sent its `greeting`."""

    def __init__(
        self, cluster: Cluster, resources: dict[str, float], intercept: Callable[..., bool]
    ) -> None:
        """`intercept` gets the greeting and each message, and says whether it has dealt with it."""
        actor = cluster.ray.remote(Station).options(
            **resources, max_concurrency=4, scheduling_strategy="SPREAD"
        )
        self._actor = actor.remote()
        self._cluster = cluster
        self._intercept = intercept
        self._processes: dict[int, RemoteProcess] = {}
        self._serials, self._batches = itertools.count(), itertools.count()
        self._unsent: list[Command] = []
        self.awaited: Any = self._actor.greet.remote(cluster.project)
        self.greeting: Greeting | None = None
        self.lost: str | None = None
        self.can_fork = False
        self.keep_floods_in: Path | None = None

    def ask(self, command: Command) -> None:
        self._unsent.append(command)

    def _make(self, method: str, *args: object, **kwargs: object) -> RemoteProcess:
        process = RemoteProcess(self, next(self._serials))
        self._processes[process.serial] = process
        self.ask(Command(process.serial, method, args, kwargs))
        return process

    def spawn(self, job: object, env: object, *, cwd: Path, path: object, **_: object) -> Any:
        return self._make("spawn", job, env, cwd=cwd, path=path)

    def fork(self, template: RemoteProcess) -> Any:
        return self._make("fork", template.serial)

    def flush(self) -> None:
        if self._unsent:
            self._actor.do.remote(next(self._batches), self._unsent)
            self._unsent = []

    def take_answer(self) -> None:
        try:
            answer = self._cluster.ray.get(self.awaited)
        except Exception as error:
            if not self._cluster.is_loss(error):
                raise self._cluster.refusal(error) from None
            self.lost = type(error).__name__
            self._cluster.ray.kill(self._actor)  # In case it is only out of reach.
            return
        self.awaited = self._actor.news.remote()
        if self.greeting is None:
            self.greeting, self.can_fork = answer, answer.can_fork
            return
        for serial, message in answer:
            if isinstance(message, Ending):
                self._processes.pop(serial).ending = message
            elif not self._intercept(self.greeting, message):
                self._processes[serial].inbox.append(message)

    def files(self, pattern: str) -> dict[str, bytes]:
        """Fetch files from the actor's scratch folder."""
        try:
            return dict(self._cluster.ray.get(self._actor.files.remote(pattern)))
        except self._cluster.ray.exceptions.RayActorError as error:
            raise NodeLostError(type(error).__name__) from None

    def ask_to_close(self) -> Any:
        return self._actor.do.remote(next(self._batches), None)


class Switchboard:
    """One wait over all the actors, in the place of a Hub's."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._interrupted = False
        self.hubs: list[RemoteHub] = []

    def interrupt(self) -> None:
        self._interrupted = True

    def wait(self, until: float = math.inf) -> None:
        self.hubs = [hub for hub in self.hubs if hub.lost is None]
        for hub in self.hubs:
            hub.flush()
        awaited, ray = {hub.awaited: hub for hub in self.hubs}, self._cluster.ray
        seconds = max(0.0, min(until - monotonic(), _LONGEST_WAIT))
        if awaited and ray.wait(list(awaited), timeout=seconds)[0]:
            for ready in ray.wait(list(awaited), num_returns=len(awaited), timeout=0)[0]:
                awaited[ready].take_answer()
        if self._interrupted:
            self._interrupted = False
            raise KeyboardInterrupt

    def close(self) -> None:
        hubs, self.hubs = self.hubs, []
        if closing := [hub.ask_to_close() for hub in hubs if hub.greeting and hub.lost is None]:
            self._cluster.ray.wait(closing, num_returns=len(closing), timeout=_TIME_TO_CLOSE)
