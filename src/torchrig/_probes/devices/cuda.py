"""All CUDA code."""

import contextlib
import ctypes
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchrig._probes.devices import cuda_graphs, nvml
from torchrig._probes.installed import file_of
from torchrig._records.devices import Room

_TROUBLE = "TORCHRIG_CUDA_TROUBLE"
_SURVEY = str(Path(__file__).with_name("survey.py"))
_TIME_TO_SURVEY = 120


def _torch_with_cuda() -> Any:
    """Return torch if it is imported and is a CUDA build."""
    torch = sys.modules.get("torch")
    return torch if hasattr(getattr(torch, "_C", None), "_cuda_getDeviceCount") else None


def _library() -> str | None:
    """Find the part of torch that links to CUDA, without importing torch."""
    if "torch" in sys.modules:
        file = file_of(sys.modules["torch"])
    else:
        file = getattr(importlib.util.find_spec("torch"), "origin", None)
    found = Path(file).with_name("lib").glob("*c10_cuda.*") if file else ()
    return next(map(str, found), None)


class Cuda:
    """NVIDIA GPUs. No method may initialise a device that the process has not used."""

    kind = "cuda"
    variable = "CUDA_VISIBLE_DEVICES"

    def __init__(self) -> None:
        # By torch's library, since a benchmark's baseline may have another. Children are told.
        self._troubles: dict[str, str] = {}

    def visible(self) -> list[str]:
        """Name the devices that torch could use, in its order, without importing it."""
        return [] if self.trouble() else self._counted()

    def _counted(self) -> list[str]:
        return [] if _library() is None else self.among(self.chosen())

    def chosen(self) -> str | None:
        return os.environ.get(self.variable)

    def among(self, chosen: str | None) -> list[str]:
        count = nvml.count()
        return [*map(str, range(count))] if chosen is None else visible_among(chosen, count)

    def trouble(self) -> str:
        """Say why CUDA cannot use the devices that NVML counts, if it cannot."""
        self._troubles |= json.loads(os.environ.get(_TROUBLE, "{}"))
        library = _library()
        if library and library not in self._troubles and (names := self._counted()):
            self._troubles[library] = self._survey("trouble", names) or ""
        return self._troubles.get(library or "", "")

    def rooms(self, names: Sequence[str]) -> dict[str, Room]:
        """Measure devices from another process, which takes about as long as two contexts."""
        found = (names and self._survey("rooms", names)) or ()
        return {name: Room(*each) for name, each in zip(names, found, strict=False) if each}

    def _survey(self, question: str, names: Sequence[str]) -> Any:
        """There is no answer from a torch that has the runtime linked into it."""
        with contextlib.suppress(subprocess.SubprocessError):
            answer = subprocess.check_output(
                [sys.executable, "-I", "-S", _SURVEY, str(_library()), question],
                env={**os.environ, self.variable: ",".join(names)},
                stderr=subprocess.DEVNULL,
                timeout=_TIME_TO_SURVEY,
            )
            return json.loads(answer)
        return None

    def environment(self, order: Sequence[str]) -> dict[str, str]:
        """Return the variables under which a process sees the devices in this order.

        With no order, leave the choice of devices to the process itself.
        """
        trouble = self.trouble()
        env = {self.variable: ",".join(order)} if order else {}
        if self._troubles:
            env[_TROUBLE] = json.dumps(self._troubles)
        if self._troubles and not trouble:
            # By default torch.cuda.is_available() starts the driver, which no fork can then use.
            name = "PYTORCH_NVML_BASED_CUDA_CHECK"
            env[name] = os.environ.get(name, "1")
        return env

    def has_started(self) -> bool:
        """Say whether the driver has read its variable, so that it is too late to choose."""
        with contextlib.suppress(OSError, AttributeError):
            driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
            # This succeeds only after cuInit, whichever library called it.
            return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
        return False

    def used(self) -> list[int]:
        """List the devices on which this process has a context."""
        torch = _torch_with_cuda()
        if torch is None or not torch.cuda._initialized:
            return []
        indices = range(torch._C._cuda_getDeviceCount())
        return [index for index in indices if torch._C._cuda_hasPrimaryContext(index)]

    def synchronize(self, index: int) -> None:
        """Wait for a used device. Raises if its context is dead."""
        # Below torch.cuda, whose functions a test may have mocked and not yet restored.
        core = _torch_with_cuda()._C
        previous = core._cuda_exchangeDevice(index)
        try:
            core._cuda_synchronize()
        finally:
            core._cuda_maybeExchangeDevice(previous)

    def settle(self, index: int) -> None:
        """Finish a used device's work and drop its scratch space, so that counts are exact."""
        self.synchronize(index)
        torch = _torch_with_cuda()
        if not cuda_graphs.any_is_alive(torch):  # A graph's replay writes to those workspaces.
            torch._C._cuda_clearCublasWorkspaces()

    def watch_graphs(self) -> None:
        """Call this before any object is frozen, after which a search would miss some."""
        torch = _torch_with_cuda()
        if torch:
            cuda_graphs.any_is_alive(torch)

    def _allocator(self) -> str:
        return str(_torch_with_cuda()._C._cuda_getAllocatorBackend())

    def has_statistics(self) -> bool:
        """An allocator that is plugged in, such as RMM's, has none. Its figures here are all 0."""
        return self._allocator() in ("native", "cudaMallocAsync")

    def _statistics(self, index: int) -> Any:
        # torch.cuda.memory_allocated() flattens and sorts all of these at each call.
        return _torch_with_cuda()._C._cuda_memoryStats(index) if self.has_statistics() else {}

    def _bytes(self, index: int, name: str, which: str) -> int:
        found = self._statistics(index).get(f"{name}_bytes")
        return int(found["all"][which]) if found else 0

    def allocated(self, index: int) -> int:
        return self._bytes(index, "allocated", "current")

    def requested(self, index: int) -> int:
        """The live bytes as they were asked for. Only the native allocator rounds them up."""
        name = "requested" if self._allocator() == "native" else "allocated"
        return self._bytes(index, name, "current")

    def reserved(self, index: int, which: str = "current") -> int:
        return self._bytes(index, "reserved", which)

    def failed_allocations(self, index: int) -> int:
        return int(self._statistics(index).get("num_ooms", 0))

    def blocks(self, index: int) -> dict[int, int] | None:
        """Return each live block's requested size by address, if the allocator lists them."""
        if self._allocator() != "native":
            return None
        torch = _torch_with_cuda()
        workspaces = cuda_graphs.sizes_of_kept_workspaces(torch)
        return {
            block["address"]: block["requested_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == index
            for block in segment["blocks"]
            if block["state"] == "active_allocated" and block["requested_size"] not in workspaces
        }

    def taken_and_total(self, index: int) -> tuple[int, int]:
        free, total = _torch_with_cuda()._C._cudart.cudaMemGetInfo(index)
        return total - free, total

    def own_bytes(self, index: int) -> int | None:
        """Return all that this process has of a device, if the driver tells it from the rest."""
        it = _torch_with_cuda().cuda._get_device_properties(index)
        return nvml.own_bytes(
            f"{it.pci_domain_id:08x}:{it.pci_bus_id:02x}:{it.pci_device_id:02x}.0"
        )

    def empty_cache(self) -> None:
        _torch_with_cuda()._C._cuda_emptyCache()

    def reset_peak(self, index: int) -> None:
        if self.has_statistics():
            _torch_with_cuda()._C._cuda_resetPeakMemoryStats(index)

    def peak(self, index: int) -> int:
        return self._bytes(index, "allocated", "peak")

    def name(self, index: int) -> str:
        return str(_torch_with_cuda().cuda.get_device_name(index))

    def cold_timer(self, index: int) -> Callable[[Callable[[], object], int], list[float]] | None:
        """Return a function that gives the device's seconds for each call, with caches emptied.

        There is none if the device is too full for what empties them.
        """
        torch = _torch_with_cuda()
        # Twice the L2 cache, whose replacement policy is not exactly least-recently-used.
        size = 2 * torch.cuda.get_device_properties(index).L2_cache_size
        try:
            ballast = torch.empty(size, dtype=torch.int8, device=f"cuda:{index}")
        except torch.OutOfMemoryError:
            return None

        def time_calls(call: Callable[[], object], count: int) -> list[float]:
            stream = torch.cuda.current_stream(index)
            events = [
                [torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)
            ]
            for start, end in events:
                ballast.zero_()
                start.record(stream)
                call()
                end.record(stream)
            self.synchronize(index)
            return [start.elapsed_time(end) / 1000 for start, end in events]

        return time_calls


def visible_among(chosen: str, count: int) -> list[str]:
    """Read CUDA_VISIBLE_DEVICES as the driver does: up to the first entry that is invalid."""
    names: list[str] = []
    for name in map(str.strip, chosen.split(",")):
        by_uuid = count > 0 and name.startswith(("GPU-", "MIG-"))
        if name in names:
            return []
        if not by_uuid and not (name.isdecimal() and int(name) < count):
            break
        names.append(name)
    return names
