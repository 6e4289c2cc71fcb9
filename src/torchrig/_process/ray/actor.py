"""A Ray actor that holds a Hub, and starts and watches processes as a controller asks."""

import os
import queue
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

from torchrig._process.hub import Hub
from torchrig._process.process import Process
from torchrig._process.ray.project import Project
from torchrig._records.ending import Ending


class Command(NamedTuple):
    process: str
    method: str
    """`spawn` or `fork`, which make the process of this name; `tie`; or a method of the process."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Greeting(NamedTuple):
    root: str
    cwd: Path
    path: list[str]
    env: dict[str, str]
    scratch: Path
    can_fork: bool


class Actor:
    """Ray calls it on several threads. One of its own does all the work on the Hub."""

    def __init__(self) -> None:
        self._hub = Hub()
        self._processes: dict[str, Process] = {}
        self._batches: dict[int, list[Command] | None] = {}
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._scratch = Path(tempfile.mkdtemp(prefix="torchrig-"))
        self._terminal = tuple(os.open(os.devnull, os.O_RDWR) for _ in range(3))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def greet(self, project: Project) -> Greeting:
        return Greeting(*project.on_this_node(), self._scratch, self._hub.can_fork)

    def do(self, number: int, commands: list[Command] | None) -> None:
        """Batches are numbered, since they may overtake each other. None ends the actor."""
        self._batches[number] = commands
        self._hub.wake_up()
        if commands is None:
            self._thread.join()

    def files(self, pattern: str) -> dict[str, bytes]:
        return {each.name: each.read_bytes() for each in self._scratch.glob(pattern)}

    def news(self) -> list[tuple[str, object]]:
        """Wait for messages and Endings, each with its process's name."""
        news: list[tuple[str, object]] = []
        while not news or not self._news.empty():
            more = self._news.get()
            if isinstance(more, BaseException):
                raise more
            news += more
        return news

    def _obey(self, command: Command) -> None:
        name, method, args, kwargs = command
        if method == "spawn":
            self._processes[name] = self._hub.spawn(*args, **kwargs, terminal=self._terminal)
        elif method == "fork" and args[0] in self._processes:
            self._processes[name] = self._hub.fork(self._processes[args[0]], *args[1:])
        elif method == "fork":
            self._news.put([(name, Ending("lost-parent"))])
        elif method == "tie":
            self._hub.tie([self._processes[each] for each in args if each in self._processes])
        elif name in self._processes:
            getattr(self._processes[name], method)(*args, **kwargs)

    def _report(self) -> None:
        news: list[tuple[str, object]] = []
        for name, process in list(self._processes.items()):
            while process.channel.inbox:
                news.append((name, process.next_news()))
            if process.ending is not None:
                news.append((name, self._processes.pop(name).ending))
        if news:
            self._news.put(news)

    def _serve(self) -> None:
        number = 0
        try:
            while True:
                while number in self._batches:
                    commands = self._batches.pop(number)
                    if commands is None:
                        return
                    number += 1
                    for command in commands:
                        self._obey(command)
                self._report()
                self._hub.wait()
        except Exception as error:
            self._news.put(error)
        finally:
            self._hub.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
