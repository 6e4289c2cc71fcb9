"""The accelerators. All that the rest may ask of them is in the public methods of `current`."""

import importlib
import subprocess
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torchrig._probes.devices.cuda import Cuda
from torchrig._records.devices import tells_of_crowding, tells_of_no_memory

current = Cuda()
_FINISHED_CHILDREN = (subprocess.CompletedProcess, subprocess.CalledProcessError)


def lost_context(*, waits: bool = True) -> str | None:
    """Probe each used device, and describe the first whose context is dead.

    Unless it `waits`, work that is still queued may yet kill one.
    """
    probe = current.synchronize if waits else current.poll
    for name, index in in_use().items():
        try:
            probe(index)
        except Exception as error:
            return f"{name}: {error}"
    return None


def why_unavailable(device: str) -> str | None:
    kind, _, index = device.partition(":")
    if kind == "cpu":
        return None
    if kind == current.kind:
        count = len(current.visible())
        return None if int(index or 0) < count else f"no {device} device ({count} visible)"
    try:
        importlib.import_module("torch").empty(1, device=device)
    except Exception as error:
        return f"no {device} device ({str(error).strip().splitlines()[0][:120]})"
    return None


def in_use() -> dict[str, int]:
    """Return the index of each device that has a context, under a name such as `cuda:0`."""
    return {f"{current.kind}:{index}": index for index in current.used()}


def seed(number: int) -> None:
    """Seed each kind of accelerator that torch is built for. None starts for it but MPS."""
    torch = sys.modules["torch"]
    if torch._C._has_cuda:
        torch.cuda.manual_seed_all(number)
    if torch._C._has_xpu:
        torch.xpu.manual_seed_all(number)
    if torch._C._has_mps and not torch.mps._is_in_bad_fork():
        torch.mps.manual_seed(number)


def spoiled_by_fork() -> str | None:
    """In a fork, name the kind of accelerator that its parent has taken from it."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    # A torch that has looked for GPUs and found none calls its forks bad too.
    if torch.cuda._is_in_bad_fork() and torch.version.hip and torch.cuda.device_count():
        return "ROCm"
    if torch.cuda._is_in_bad_fork() and current.visible():
        return "CUDA"
    return "XPU" if torch.xpu._is_in_bad_fork() else None


def _with_its_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    pending = [error]
    while pending:
        each = pending.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        members = each.exceptions if type(each).__name__.endswith("ExceptionGroup") else ()  # type: ignore[attr-defined]
        pending += [each.__cause__, each.__context__, *members]


def _messages(error: BaseException) -> Iterator[str]:
    return (text for text in error.args if isinstance(text, str))


def _output_of_children(error: BaseException) -> Iterator[str]:
    """Yield that of each finished process that it, or one of its frames, holds."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    held: list[Any] = [error]
    held += [value for frame in frames for value in list(frame.f_locals.values())]
    for each in held:
        if issubclass(type(each), _FINISHED_CHILDREN):
            yield f"{each.stdout}\n{each.stderr}"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only torch's allocator has a type for it. The runtime, cuBLAS and cuDNN have their words."""
    torchs = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
    return any(
        isinstance(each, torchs) or any(map(tells_of_no_memory, _messages(each)))
        for each in _with_its_causes(error)
    )


def may_come_of_sharing(error: BaseException) -> bool:
    """Say whether it tells of a device's error that another process could have caused."""
    texts: list[str] = []
    for each in _with_its_causes(error):
        texts += [*_messages(each), *_output_of_children(each)]
    return is_out_of_memory(error) or tells_of_crowding("\n".join(texts))
