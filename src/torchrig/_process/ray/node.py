"""Stand-ins for a Hub and its processes on a Ray node, for a controller to use as its own."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torchrig
from torchrig._process import debug_log
from torchrig._process.process import CannotStartError, NodeLostError, serials
from torchrig._process.ray.actor import Actor, Command, Greeting
from torchrig._process.ray.project import Project
from torchrig._records.ending import Ending

_FORWARDED = ("send", "limit_time", "limit_memory", "lift_limits", "end", "interrupt")
Intercept = Callable[[str, object], bool]
"""Gets the project's folder on the node and each message, and says if it has dealt with it."""


class RemoteProcess:
    """A process on a node. What is asked of it is passed on at the cluster's next wait."""

    def __init__(self, node: "Node", role: str) -> None:
        self._node = node
        self.name = f"{role}-{next(serials)}"
        self.inbox: deque[object] = deque()
        self.ending: Ending | None = None

    def __getattr__(self, method: str) -> Callable[..., None]:
        if method not in _FORWARDED:
            raise AttributeError(method)
        return lambda *args, **kwargs: self._node.ask(Command(self.name, method, args, kwargs))

    @property
    def has_news(self) -> bool:
        return bool(self.inbox) or self.ending is not None or self._node.lost is not None

    def next_news(self) -> Any:
        if self.inbox or self.ending is not None:
            return self.inbox.popleft() if self.inbox else self.ending
        raise NodeLostError(self._node.lost)


class Node:
    """Room on one node, held by an actor. It can be used once that has sent its `greeting`."""

    def __init__(
        self, ray: Any, resources: dict[str, float], project: Project, intercept: Intercept
    ) -> None:
        options = {**resources, "max_concurrency": 4, "scheduling_strategy": "SPREAD"}
        self.actor = ray.remote(Actor).options(**options).remote()
        self._ray = ray
        self._intercept = intercept
        self._processes: dict[str, RemoteProcess] = {}
        self._batches = itertools.count()
        self._unsent: list[Command] = []
        self._awaited = self.actor.greet.remote(project)
        self.greeting: Greeting | None = None
        self.lost: str | None = None
        self.can_fork = False
        self.root = ""
        self.keep_floods_in: Path | None = None

    def ask(self, command: Command) -> None:
        if command.method == "send":
            debug_log.note(command.process, "order", *command.args)
        self._unsent.append(command)

    def _make(self, role: str, method: str, *args: object, **kwargs: object) -> RemoteProcess:
        process = RemoteProcess(self, role)
        self._processes[process.name] = process
        debug_log.note(process.name, "start", f"by {method}, on {self.actor}")
        self.ask(Command(process.name, method, args, kwargs))
        return process

    def spawn(self, *args: object, role: str, cwd: Path, path: object, **_: object) -> Any:
        return self._make(role, "spawn", *args, cwd=cwd, path=path)

    def fork(self, parent: RemoteProcess, *env: object, role: str = "worker") -> Any:
        return self._make(role, "fork", parent.name, *env)

    def tie(self, group: Sequence[RemoteProcess]) -> None:
        self.ask(Command("", "tie", tuple(each.name for each in group), {}))

    def flush(self) -> Any:
        """Pass on what has been asked, and return Ray's reference to the next answer."""
        if self._unsent:
            self.actor.do.remote(next(self._batches), self._unsent)
            self._unsent = []
        return self._awaited

    def take_answer(self) -> None:
        try:
            answer = self._ray.get(self._awaited)
        except Exception as error:
            self._lose(error)
            return
        self._awaited = self.actor.news.remote()
        if self.greeting is None:
            self.greeting = answer
            self.can_fork = answer.can_fork
            self.root = answer.root
            return
        for name, message in answer:
            debug_log.note(name, "exit" if isinstance(message, Ending) else "reply", message)
            if isinstance(message, Ending):
                self._processes.pop(name).ending = message
            elif not self._intercept(self.root, message):
                self._processes[name].inbox.append(message)

    def _lose(self, error: BaseException) -> None:
        """Tell a node or an actor that has died from a fault that would only happen again."""
        errors = self._ray.exceptions
        said = str(error).strip().rpartition("\n")[2]
        if isinstance(error, OSError) and not isinstance(error, errors.RayError):
            raise CannotStartError(f"--ray: a connection within the cluster broke: {said}")
        deaths = (errors.RayActorError, errors.WorkerCrashedError, errors.NodeDiedError)
        is_loss = isinstance(error, (*deaths, errors.ObjectLostError, errors.OutOfMemoryError))
        if not is_loss or getattr(error, "actor_init_failed", False):
            raise CannotStartError(
                f"--ray: a node cannot run torchrig {torchrig.__version__}: {said}"
            )
        self.lost = type(error).__name__
        debug_log.note("controller", "exit", f"{self.actor} was lost: {self.lost}")
        self._ray.kill(self.actor)  # In case it is only out of reach.

    def files(self, pattern: str) -> dict[str, bytes]:
        """Fetch files from the actor's scratch folder."""
        try:
            return dict(self._ray.get(self.actor.files.remote(pattern)))
        except self._ray.exceptions.RayActorError as error:
            raise NodeLostError(type(error).__name__) from None

    def ask_to_close(self) -> Any:
        return self.actor.do.remote(next(self._batches), None)
