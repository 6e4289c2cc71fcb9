"""The worker itself: it calls what arrives, and sends back the result with its output."""

import importlib
import io
import linecache
import os
import sys
import textwrap
from io import SEEK_END
from typing import Any

from torchrig._probes.imports import before_import
from torchrig._probes.peaks import Meter
from torchrig._process import output
from torchrig._process.fork.preload import TorchImport
from torchrig._process.link import Link
from torchrig._process.process import over_cap
from torchrig._worker import payloads

LOADED, RETURNED, RAISED, MISSING_MODULE, OVERRAN = range(5)

_namespace: dict[str, Any] = {"__name__": "__main__"}
_torch_import: list[TorchImport] = []
_held: list[Any] = []


def store(name: str, value: object) -> None:
    _namespace[name] = value


def load(name: str) -> object:
    if name not in _namespace:
        raise NameError(f"the worker has no variable {name!r}")
    return _namespace[name]


def run(source: str) -> None:
    source = textwrap.dedent(source)
    name = f"<Worker.run {hash(source) % 10**6}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), _namespace)


def preload(names: list[str]) -> None:
    torch = sys.modules.get("torch")
    if torch:  # A fork, which would draw what its siblings do.
        torch.default_generator.seed()
    random = sys.modules.get("numpy.random")
    if random:
        random.seed()
    env = dict(os.environ)

    def note_import() -> None:
        if os.environ == env:
            _torch_import.append(TorchImport.now())

    before_import("torch", note_import)
    for name in names:
        importlib.import_module(name)


def hold(function: Any) -> TorchImport | None:
    """End the start-up, and say how it imported torch, if it did so under unchanged variables."""
    _held.append(function)
    return next(iter(_torch_import), None)


def call_held(*args: object, **kwargs: object) -> object:
    return _held[0](*args, **kwargs)


def answer_calls(cap: int, link: Link) -> None:
    # Unbuffered, so that a crash loses nothing.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.FileIO(each, "w", closefd=False),
            "utf-8",
            "backslashreplace",
            newline="\n",  # The caller's own stream will translate it.
            write_through=True,
        )
        for each in (1, 2)
    )
    logs = [io.FileIO(each, "r+", closefd=False) for each in (link.stdout, link.stderr)]
    meter = Meter()
    link.channel.takes_descriptors = False  # A plain read is quicker.
    while (request := link.receive()) is not None:
        if cap:
            meter.reset()
        kind, answer = _answer(link, request)
        if cap and (peak := meter.unshared_peak_over(cap)) is not None:
            link.send((OVERRAN, over_cap(peak, cap), None))
            return
        silent = not (os.lseek(link.stdout, 0, SEEK_END) or os.lseek(link.stderr, 0, SEEK_END))
        link.send((kind, answer, None if silent else [output.take(log, None) for log in logs]))
        del answer
        link.channel.is_readable_soon()


def _answer(link: Link, request: list[Any]) -> tuple[int, object]:
    wants_notice = request.pop()
    try:
        try:
            function, args, kwargs = payloads.unpack(request)
        except ModuleNotFoundError as error:
            return MISSING_MODULE, (error.name, payloads.Raised.of(error))
        finally:
            request.clear()
        if wants_notice:
            link.send((LOADED, None, None))
        return RETURNED, payloads.pack(function(*args, **kwargs))
    except SystemExit as exit_:  # Passed on, it would quietly end the caller too.
        if not isinstance(exit_.code, int | None):
            print(exit_.code, file=sys.stderr)
        link.leave(exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None))
    except BaseException as error:
        return RAISED, payloads.Raised.of(error)
