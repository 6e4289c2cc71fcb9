"""Telling what a test left behind from what a shared fixture set on purpose."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchrig._probes.state import TorchState, stray_threads


@dataclass
class Intent:
    """What one shared fixture changed: the values from before, and the threads that it began."""

    replaced: dict[str, object] = field(default_factory=dict)
    started: set[threading.Thread] = field(default_factory=set)


class Pollution:
    """The process-wide state that each test should find, and leave."""

    def __init__(self) -> None:
        self._expected: dict[str, object] = {}
        self._threads: set[threading.Thread] = set()
        self.state = TorchState(on_torch=self._expected.update)
        self.stale = False
        """Later tests would depend on order, as when a fixture has gone but not its changes."""

    def begin(self) -> None:
        self._expected.update(self.state.read())
        self._threads = set(threading.enumerate())

    @contextlib.contextmanager
    def on_purpose(self, intent: Intent) -> Iterator[None]:
        before, running = self.state.read(), set(threading.enumerate())
        try:
            yield
        finally:
            for name, value in self.state.read().items():
                old = before.get(name, self._expected[name])  # torch may be new.
                if value != old:
                    intent.replaced.setdefault(name, old)
                    self._expected[name] = value
            started = set(threading.enumerate()) - running
            intent.started |= started
            self._threads |= started

    def check_undone(self, intent: Intent) -> None:
        changed = any(self._expected[name] != old for name, old in intent.replaced.items())
        if changed or (
            intent.started and stray_threads(set(threading.enumerate()) - intent.started)
        ):
            self.stale = True

    def left_behind(self) -> list[str]:
        changes = [
            f"{name}: {self._expected[name]} -> {value}"
            for name, value in self.state.read().items()
            if value != self._expected[name]
        ]
        return changes + [
            f"thread {each.name!r} still running" for each in stray_threads(self._threads)
        ]
