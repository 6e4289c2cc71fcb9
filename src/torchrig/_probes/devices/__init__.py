"""The accelerators. All that the rest may ask of them is in the public methods of `current`."""

import importlib
import sys

from torchrig._probes.devices.cuda import Cuda

current = Cuda()
_NO_MEMORY = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "_OUT_OF_MEMORY")


def lost_context() -> str | None:
    """Probe each used device, and describe the first whose context is dead."""
    for name, index in in_use().items():
        try:
            current.synchronize(index)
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


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only torch's allocator has a type for it. The runtime, cuBLAS and cuDNN have their words."""
    torchs = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
    seen = set()
    pending = [error]
    while pending:
        each = pending.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        texts = [text for text in each.args if isinstance(text, str)]
        if isinstance(each, torchs) or any(word in text for text in texts for word in _NO_MEMORY):
            return True
        members = each.exceptions if type(each).__name__.endswith("ExceptionGroup") else ()  # type: ignore[attr-defined]
        pending += [each.__cause__, each.__context__, *members]
    return False
