"""`Worker` and `isolated`, as their caller has them."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from time import monotonic
from typing import Any, ClassVar, ParamSpec, TypeVar, cast, overload

import cloudpickle

from torchrig._process import tasks
from torchrig._process.channel import GarbledError
from torchrig._process.fork.preload import TorchImport
from torchrig._process.fork.starter import Job, Needs
from torchrig._process.process import TIME_TO_IMPORT, time_to_import
from torchrig._records.ending import Ending
from torchrig._records.units import parse_duration, parse_memory_cap
from torchrig._worker import payloads, remote
from torchrig._worker.errors import WorkerError, error_for
from torchrig._worker.starting import Lease, surroundings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Self = TypeVar("_Self", bound="Worker")

_TIME_TO_EXIT = 2.0
_MOST_REMEMBERED = 64


class Worker:
    """A fresh process that runs calls one at a time, and keeps its state between them.

    `timeout` limits each call, in seconds. `max_memory`, such as "4GB", caps what the process
    and its descendants have resident. `env` adds to the environment, and `preload` names
    modules to import before any call is timed.
    """

    __module__ = "torchrig"
    _lease: Lease | None
    _function: object = None
    """For an isolated function, which counts as part of the start-up."""
    _torch_imports: ClassVar[dict[object, TorchImport | None]] = {}
    """How earlier start-ups imported torch, if they did, by their surroundings and `preload`."""

    def __init__(
        self,
        *,
        timeout: float | str | None = None,
        max_memory: int | str | None = None,
        env: Mapping[str, str] | None = None,
        preload: Iterable[str] = (),
    ) -> None:
        self._timeout = parse_duration(timeout or 0)
        self._cap = parse_memory_cap(max_memory or 0)
        self._env = dict(env or {})
        self._preload = [preload] if isinstance(preload, str) else list(preload)
        self._lock = threading.RLock()
        self._start()

    def _start(self) -> None:
        given = {**os.environ, **self._env}
        env = {name: value for name, value in given.items() if not name.startswith("PYTEST_")}
        needs = Needs({name: given[name] for name in given.keys() - env.keys()})
        key = surroundings(env), *self._preload
        known = self._torch_imports
        job = Job([functools.partial(remote.answer_calls, self._cap)])
        # A fork is charged for only a share of torch's memory, so a cap would mean something else.
        importing = None if self._cap else known.get(key)
        self._lease = lease = Lease.take(env, importing)
        self._hub = lease.hub
        self._owner = os.getpid()
        self._is_new = True
        try:
            self._process = tasks.run(self._hub, lease.starter.start(lambda _: job, needs)).process
            while self._process.pid is None and self._process.ending is None:
                self._hub.wait()
            self._exchange((remote.preload, (self._preload,), {}), TIME_TO_IMPORT, "start-up")
            found = self._exchange((remote.hold, (self._function,), {}), TIME_TO_IMPORT, "start-up")
            known.setdefault(key, found)
            if len(known) > _MOST_REMEMBERED:
                known.pop(next(iter(known)), None)
        except BaseException as error:
            self._let_go(is_sound=False)
            if importing is None or not isinstance(error, Exception):
                raise
            known[key] = None  # Its modules may need to come before torch.
            self._start()
        self._is_new = True

    def _let_go(self, *, is_sound: bool) -> None:
        lease = self._lease
        self._lease = None
        if lease is not None:
            lease.give_back() if is_sound else lease.close()

    @property
    def pid(self) -> int:
        """The id of the process, which changes at each restart."""
        assert self._process.pid is not None
        return self._process.pid

    def call(
        self,
        function: Callable[_Arguments, _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        """Call a function in the worker, and print here what it prints there."""
        with self._lock:
            result: _Result = self._exchange((function, args, kwargs), self._timeout, None)
            return result

    def store(self, name: str, value: object) -> None:
        """Set a variable for `run`."""
        self.call(remote.store, name, value)

    def run(self, source: str) -> None:
        """Execute statements among the stored variables."""
        self.call(remote.run, source)

    def load(self, name: str) -> Any:
        """Return a variable that was stored, or set by `run`."""
        return self.call(remote.load, name)

    def restart(self) -> None:
        """Replace the process, dead or alive, by a fresh one with no state."""
        self.close()
        with self._lock:
            self._let_go(is_sound=False)
            self._start()

    def close(self) -> None:
        """End the process and all its descendants. A call in another thread is cut short."""
        if os.getpid() != self._owner:
            return
        if not self._lock.acquire(blocking=False):
            self._process.end("killed", "the worker was closed")
            self._lock.acquire()
        try:
            if self._lease is not None and self._lease.close.alive and self._process.ending is None:
                self._process.send(None)  # Let it flush its files and run its exit handlers.
                latest = monotonic() + _TIME_TO_EXIT
                while self._process.ending is None and monotonic() < latest:
                    self._hub.wait(latest)
        finally:
            self._let_go(is_sound=self._process.ending is not None)
            self._lock.release()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(self, call: tuple[Any, Any, Any], timeout: float, during: str | None) -> Any:
        if self._lease is None or not self._lease.close.alive:
            raise WorkerError("the worker has ended; restart() gives a fresh one")
        if os.getpid() != self._owner:
            raise WorkerError("the worker belongs to the process that made it, not to its forks")
        request = payloads.pack_call(*call)
        try:
            reply = self._converse(request, timeout)
        except BaseException:  # Such as Ctrl-C: the call may be running still.
            self._let_go(is_sound=False)
            raise
        if isinstance(reply, Ending):
            self._let_go(is_sound=True)
            raise error_for(reply, during or f"{getattr(call[0], '__name__', 'a call')}()")
        kind, answer, printed = reply
        if kind == remote.RETURNED:
            if printed is not None:
                print(printed[0], end="")
                print(printed[1], end="", file=sys.stderr)
            return payloads.unpack(answer)
        if kind == remote.MISSING_MODULE:
            name, answer = answer
            if _send_by_value(name):
                return self._exchange(call, timeout, during)
        output = "".join(printed or ())
        story = f"\n{answer.traceback}" + (f"\nOutput of the call:\n{output}" if output else "")
        raise answer.rebuild() from payloads.RemoteTraceback(story.rstrip())

    def _converse(self, request: payloads.Packed, timeout: float) -> Any:
        process = self._process
        is_new = self._is_new
        self._is_new = False
        # Unpickling a first call may import torch, which is not the call's own time.
        process.send([*request, is_new])
        channel = process.channel
        # A quick call need not pay for deadlines and the hub.
        if not is_new and not self._cap and not channel.has_unsent and channel.is_readable_soon():
            try:
                channel.read()
            except GarbledError as error:
                process.end("broken-channel", str(error))
            if channel.inbox:
                return channel.inbox.popleft()
        process.limit_time(time_to_import(timeout) if is_new else timeout)
        process.limit_memory(self._cap)
        reply = self._hub.receive(process)
        if type(reply) is tuple and reply[0] == remote.LOADED:
            process.limit_time(timeout)
            reply = self._hub.receive(process)
        process.lift_limits()
        if type(reply) is tuple and reply[0] == remote.OVERRAN:
            return replace(self._hub.receive(process), cause="out-of-memory", detail=reply[1])
        return reply


def _send_by_value(missing: str | None) -> bool:
    """From now on send the code of a module that is loaded here but cannot be imported there."""
    done = cloudpickle.list_registry_pickle_by_value()
    found = False
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{missing}.") and name not in done:
            with contextlib.suppress(ValueError):
                cloudpickle.register_pickle_by_value(module)
                found |= module.__name__ not in done
    return found


@overload
def isolated(function: Callable[_Arguments, _Result], /) -> Callable[_Arguments, _Result]: ...
@overload
def isolated(
    *,
    timeout: float | str | None = None,
    max_memory: int | str | None = None,
    env: Mapping[str, str] | None = None,
    preload: Iterable[str] = (),
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]: ...
def isolated(
    function: Any = None,
    /,
    *,
    timeout: float | str | None = None,
    max_memory: int | str | None = None,
    env: Mapping[str, str] | None = None,
    preload: Iterable[str] = (),
) -> Any:
    """Run each call of the decorated function in a fresh Worker with these settings."""
    if function is not None and not callable(function):
        raise TypeError("isolated() takes its settings as keywords, such as timeout=30")
    seconds = parse_duration(timeout or 0)
    cap = parse_memory_cap(max_memory or 0)
    modules = [preload] if isinstance(preload, str) else list(preload)

    def decorate(plain: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        class ItsWorker(Worker):
            """One that knows its function, and so whether loading that imports torch."""

            _function = staticmethod(plain)
            _torch_imports = {}  # noqa: RUF012 (one for each function, shared by its workers)

        @functools.wraps(plain)
        def in_worker(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with ItsWorker(timeout=seconds, max_memory=cap, env=env, preload=modules) as worker:
                call = (remote.call_held, args, kwargs)
                during = f"{in_worker.__name__}()"
                return cast(_Result, worker._exchange(call, seconds, during))

        return in_worker

    return decorate if function is None else decorate(function)
