"""What an import may not do in a fork server, since it could be neither hidden nor repeated."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, SupportsIndex

from torchrig import _patches
from torchrig._probes import forking, machine
from torchrig._probes.held.modules import namespace_of
from torchrig._probes.state import TorchState

_STARTING_CUDA = ("_cuda_init", "_cuda_getDeviceCount")


def _generators(*, has_torch: bool) -> dict[str, object]:
    """Read the state of each global random generator. Half of torch can make no tensor."""
    states: dict[str, object] = {}
    python = namespace_of(sys.modules.get("random")).get("getstate")
    if python is not None:
        states["random"] = python()
    numpy = namespace_of(sys.modules.get("numpy.random")).get("get_state")
    if numpy is not None:
        _, key, *rest = numpy()
        states["numpy"] = key.tobytes(), rest
    if has_torch:
        state = sys.modules["torch"].default_generator.get_state()
        states["torch"] = ctypes.string_at(state.data_ptr(), state.numel())
    return states


def _handlers() -> list[object]:
    return list(map(signal.getsignal, signal.valid_signals()))


class Fitness(contextlib.ExitStack):
    """Watches imports until it is closed. It calls `refuse` where waiting would be too late."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._refuse = refuse
        self._generators = _generators(has_torch="torch" in sys.modules)
        self._handlers = _handlers()
        self._children = set(machine.children(os.getpid()))
        self._settings: tuple[TorchState, dict[str, object]] | None = None
        self._guard_arguments()
        if "torch" in sys.modules:
            self._guard_cuda()
            self._note_settings()

    def _guard_arguments(self) -> None:
        refuse = self._refuse

        class Arguments(list[str]):
            """`sys.argv`, of which only the program's name is the same in every run."""

            def _read(self, *_: object) -> NoReturn:
                refuse("it reads the command's arguments")

            def __getitem__(self, index: SupportsIndex | slice) -> Any:
                return super().__getitem__(0) if index == 0 else self._read()

            def __iter__(self) -> Iterator[str]:
                self._read()

            def __contains__(self, word: object) -> bool:
                self._read()

        self.callback(setattr, sys, "argv", sys.argv)
        sys.argv = Arguments(["pytest"])

    def _guard_cuda(self) -> None:
        def start(*_: object) -> NoReturn:
            self._refuse("it starts CUDA")

        core = sys.modules["torch._C"]
        guards = {name: start for name in _STARTING_CUDA if hasattr(core, name)}
        self.enter_context(_patches.CUDA_START.during(core, **guards))

    def _note_settings(self) -> None:
        state = TorchState()
        state.leave_out("working directory")
        self._settings = state, state.read()

    def after_a_module(self, name: str) -> None:
        if name == "torch":
            self._guard_cuda()
            self._note_settings()
        before = self._generators
        self._generators = _generators(has_torch=self._settings is not None)
        if any(self._generators.get(each) != state for each, state in before.items()):
            self._refuse("it seeds or draws from a global random generator")

    def after_an_import(self) -> str | None:
        if self._settings is not None and self._settings[0].read() != self._settings[1]:
            return "it changes torch's global settings"
        if _handlers() != self._handlers:
            return "it handles a signal"
        if set(machine.children(os.getpid())) - self._children:
            return "it starts a process"
        return forking.hazard()
