"""Noticing whether code draws random numbers, and whether the run's seed decides them.

A draw shows as a change of state, so each generator is looked at just before it is seeded or
restored, and at the end.
"""

import _random
import contextlib
import os
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchrig import _patches
from torchrig._probes import at_fork, machine
from torchrig._probes.imports import after_import
from torchrig._probes.installed import is_installed
from torchrig._probes.leaks.census import unobserved
from torchrig._probes.profiling.compilers import hide_from_dynamo
from torchrig._records.status import Draws

_GO_BETWEENS = (__name__, "random", "secrets", "torch.random")


@dataclass
class _Stream:
    """One global generator."""

    read: Callable[[], int]
    prepare: Callable[[], object] = bool
    state: int = 0
    varies: bool = True
    """Its state comes from the run's seed."""


def _caller(depth: int) -> Any:
    frame: Any = sys._getframe(depth + 1)
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame


def _digest(tensor: Any) -> int:
    with unobserved():
        return hash(bytes(tensor.tolist()))


class DrawWatch:
    """It must be told of the run's own seeding."""

    def __init__(self, *, reseeds: bool) -> None:
        """If the run `reseeds`, the suite's own seeds vary with the run's."""
        self._reseeds = reseeds
        self.is_importing = True
        self._streams = {"random": _Stream(lambda: hash(random.getstate()[1]))}
        self._varying: set[int] = set()
        self._found = Draws.NOTHING
        self._is_ours = False
        self._children = machine.multiprocessing_count()
        for name in _patches.RANDOM.names:
            method = self._around(getattr(_random.Random, name), self._of_random, name)
            _patches.RANDOM.force(_random.Random, **{name: method})
        self._watch_the_system()
        after_import("numpy.random", self._watch_numpy)
        after_import("torch", self._watch_torch)
        at_fork.register(before=self.vary)  # What a child draws is not seen.

    def vary(self) -> None:
        self._found = Draws.VARYING

    def _look(self, stream: _Stream) -> None:
        state = stream.read()
        if state != stream.state and stream.state:
            self._found = max(self._found, Draws.VARYING if stream.varies else Draws.FIXED)
        stream.state = state

    def take(self) -> Draws:
        """Say what has been drawn since the last time."""
        for stream in list(self._streams.values()):
            self._look(stream)
        children = machine.multiprocessing_count()
        if children != self._children:  # One that is spawned draws unseen too.
            self._children = children
            self.vary()
        found = self._found
        self._found = Draws.NOTHING
        return found

    @contextlib.contextmanager
    def seeding(self, *, restores: bool = False) -> Iterator[None]:
        """Within this, generators get the run's own seed, or a state that they have had."""
        found = self.take()
        self._is_ours = True
        try:
            yield
        finally:
            self._found = found
            self._is_ours = False
            for stream in list(self._streams.values()):
                stream.prepare()
                state = stream.read()
                if state != stream.state:
                    stream.state = state
                    stream.varies = not restores or state in self._varying
                    if stream.varies:
                        self._varying.add(state)

    def _of_random(self, generator: object) -> _Stream | None:
        return self._streams["random"] if generator is random.seed.__self__ else None  # type: ignore[attr-defined]

    def _of_torch(self, generator: Any) -> _Stream | None:
        torch = sys.modules["torch"]
        if generator is torch.default_generator:
            return self._streams["torch"]
        if not any(generator is each for each in torch.cuda.default_generators):
            return None
        stream = _Stream(lambda: hash((generator.initial_seed(), generator.get_offset())))
        return self._streams.setdefault(str(generator.device), stream)

    def _around(self, method: Any, find: Callable[[Any], _Stream | None], name: str) -> Any:
        restores = "state" in name

        def watched(generator: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._is_ours:
                return method(generator, *args, **kwargs)
            stream = find(generator)
            caller = _caller(0)
            is_entropy = not restores and next(iter((*args, *kwargs.values())), None) is None
            is_reseeded = self._reseeds and not restores
            is_projects = not is_installed(caller.f_code.co_filename)
            if is_reseeded and self.is_importing and (stream is not None or is_projects):
                self.vary()  # Each seed needs an import of its own, or it would inherit this state.
            if stream is None:
                is_torchs = name == "manual_seed"
                if is_reseeded and not self.is_importing and (is_projects or is_torchs):
                    self.vary()
                is_copy = name == "set_state" and args and _digest(args[0]) in self._varying
                if is_copy or (is_entropy and is_projects):
                    self.vary()
                result = method(generator, *args, **kwargs)
                if is_entropy and isinstance(generator, random.Random):
                    self._follow_private(generator, caller)
                return result
            self._look(stream)
            result = method(generator, *args, **kwargs)
            stream.state = stream.read()
            by_plugin = caller.f_globals.get("__name__") == "pytest_randomly"
            is_again = (
                str(getattr(generator, "device", "cpu")) != "cpu" and self._streams["torch"].varies
            )
            is_new = is_entropy or is_reseeded or by_plugin
            stream.varies = is_new or is_again or stream.state in self._varying
            if stream.varies:
                self._varying.add(stream.state)
            return result

        hide_from_dynamo(watched, with_callees=True)
        return watched

    def _follow_private(self, generator: random.Random, maker: Any) -> None:
        """A library may keep an unseeded generator of its own, as SymPy does."""
        package = str(maker.f_globals.get("__name__")).partition(".")[0]
        if package in sys.stdlib_module_names or maker.f_code.co_name != "<module>":
            return
        stream = _Stream(lambda: hash(_random.Random.getstate(generator)))
        stream.state = stream.read()
        self._streams[f"{package} {id(generator)}"] = stream

    def _watch_the_system(self) -> None:
        """`SystemRandom` and `secrets` have no state, and read `os.urandom` by a name of theirs."""
        urandom = os.urandom

        def watched(size: int, /) -> bytes:
            if not is_installed(_caller(0).f_code.co_filename):
                self.vary()
            return urandom(size)

        hide_from_dynamo(watched, with_callees=True)
        _patches.URANDOM.put(os, urandom=watched)
        _patches.SYSTEM_RANDOM.put(random, _urandom=watched)

    def _watch_torch(self) -> None:
        torch = sys.modules["torch"]
        kind = torch.Generator
        initial_seed = torch.Generator.initial_seed
        with self.seeding():
            self._streams["torch"] = _Stream(lambda: _digest(torch.default_generator.get_state()))

        def told(generator: Any) -> int:
            is_users = not str(_caller(0).f_globals.get("__name__")).startswith("torchrig.")
            if is_users and (stream := self._of_torch(generator)) and stream.varies:
                self.vary()
            return int(initial_seed(generator))

        hide_from_dynamo(told, with_callees=True)
        names = ("manual_seed", "seed", "set_state")
        methods = {name: self._around(getattr(kind, name), self._of_torch, name) for name in names}
        _patches.GENERATOR.force(kind, **methods, initial_seed=told)

    def _watch_numpy(self) -> None:
        module = sys.modules["numpy.random"]
        plain = module.MT19937
        bits = module.bit_generator.randbits

        def read() -> int:
            state = module.get_bit_generator().state["state"]
            return hash(
                tuple(
                    each.tobytes() if hasattr(each, "tobytes") else each for each in state.values()
                )
            )

        stream = self._streams["numpy"] = _Stream(read)
        around = partial(
            self._around, find=lambda each: stream if each is module.get_bit_generator() else None
        )

        class MT19937(plain):  # type: ignore[misc,valid-type]
            """NumPy's global generator calls these two as it is seeded or restored."""

            _legacy_seeding = around(plain._legacy_seeding, name="seed")
            state = property(plain.state.__get__, around(plain.state.__set__, name="state"))

            def __reduce__(self) -> Any:
                (copy := plain(0)).state = self.state
                return copy.__reduce__()

        def take_over() -> None:
            usual = module.get_bit_generator()
            if type(usual) is plain and usual._seed_seq is not None:
                plain.state.__set__(ours := MT19937(0), usual.state)
                module.set_bit_generator(ours)

        stream.prepare = take_over
        with self.seeding():
            pass

        def entropy(count: int) -> object:
            self.vary()
            return bits(count)

        _patches.ENTROPY.put(module.bit_generator, randbits=entropy)
