"""The accelerators. All that the rest may ask of them is in the public methods of `current`."""

import importlib

from torchrig._probes.devices.cuda import Cuda

current = Cuda()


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
