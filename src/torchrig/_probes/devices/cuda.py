"""All that is asked of torch's CUDA devices, which on ROCm are AMD's."""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any

import psutil

from torchrig._probes import libraries
from torchrig._probes.devices import cuda_graphs, nvml
from torchrig._probes.devices.finding import Finder


def _torch_with_cuda() -> Any:
    """Return torch if it is imported and is a CUDA build."""
    torch = sys.modules.get("torch")
    return torch if hasattr(getattr(torch, "_C", None), "_cuda_getDeviceCount") else None


class Cuda(Finder):
    """No method may initialise a device that the process has not used."""

    kind = "cuda"

    def __init__(self) -> None:
        super().__init__()
        self._is_caching = True
        self.comes_to_rest: Callable[[], bool] = lambda: True
        """Says whether a wait would end. In a rank, queued work may need calls yet to be made."""

    def has_started(self) -> bool:
        """Say whether the driver has read its variable, so that it is too late to choose."""
        torch = _torch_with_cuda()
        if torch is not None and torch.version.hip:
            return bool(torch.cuda._initialized)
        with contextlib.suppress(OSError, AttributeError):
            driver = libraries.if_loaded(libraries.CUDA_DRIVER)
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

    def poll(self, index: int) -> None:
        """Raise if a used device's context is dead by now, and wait for nothing."""
        _torch_with_cuda().cuda.default_stream(index).query()

    def leave_exclusive_devices(self) -> None:
        """End the contexts of a process that runs no test, where they keep the workers out."""
        used = self.used()
        if not (used and self.may_be_exclusive()):
            return
        if self.rooms([name for index, name in enumerate(self.visible()) if index in used]):
            return  # Another process could make a context there.
        with contextlib.suppress(OSError, AttributeError):
            driver = libraries.if_loaded(libraries.CUDA_DRIVER)
            for index in used:
                driver.cuDeviceGet(ctypes.byref(device := ctypes.c_int()), index)
                driver.cuDevicePrimaryCtxReset_v2(device)

    def settle(self, index: int) -> None:
        """Finish a used device's work and drop its scratch space, so that counts are exact."""
        self.synchronize(index)
        torch = _torch_with_cuda()
        if not cuda_graphs.any_is_alive():  # A graph's replay writes to those workspaces.
            torch._C._cuda_clearCublasWorkspaces()

    def watch_graphs(self) -> None:
        """Call this before any object is frozen, after which a search would miss some."""
        if _torch_with_cuda():
            cuda_graphs.any_is_alive()

    def _allocator(self) -> str:
        return str(_torch_with_cuda()._C._cuda_getAllocatorBackend())

    def has_statistics(self) -> bool:
        """An allocator that is plugged in, such as RMM's, has none. Its figures here are all 0."""
        return self._is_caching and self._allocator() in ("native", "cudaMallocAsync")

    def has_its_usual_allocator(self) -> bool:
        return self._allocator() == "native"

    def set_caching(self, *, is_on: bool) -> bool:
        """Say whether it could. With no cache, each tensor is one uncounted `cudaMalloc`."""
        if not self.has_its_usual_allocator():
            return False
        _torch_with_cuda()._C._cuda_cudaCachingAllocator_enable(is_on)
        self._is_caching = is_on
        return True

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
        blocks = self.blocks(index) if cuda_graphs.any_is_alive() else None
        if blocks is not None:  # These leave out cuBLAS's workspaces.
            return sum(blocks.values())
        name = "requested" if self._allocator() == "native" else "allocated"
        return self._bytes(index, name, "current")

    def reserved(self, index: int, which: str = "current") -> int:
        return self._bytes(index, "reserved", which)

    def failed_allocations(self, index: int) -> int:
        return int(self._statistics(index).get("num_ooms", 0))

    def blocks(self, index: int) -> dict[int, int] | None:
        """Return each live block's requested size by address, if the allocator lists them."""
        if not (self._is_caching and self.has_its_usual_allocator()):
            return None
        torch = _torch_with_cuda()
        workspaces = cuda_graphs.sizes_of_kept_workspaces(index)
        return {
            block["address"]: block["requested_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == index
            for block in segment["blocks"]
            if block["state"] == "active_allocated" and block["requested_size"] not in workspaces
        }

    def taken_and_total(self, index: int) -> tuple[int, int]:
        torch = _torch_with_cuda()
        free, total = torch._C._cudart.cudaMemGetInfo(index)
        if torch.cuda._get_device_properties(index).is_integrated:
            # The driver counts the page cache as taken.
            free = min(max(free, psutil.virtual_memory().available), total)
        return total - free, total

    def _bus_id(self, index: int) -> str:
        it = _torch_with_cuda().cuda._get_device_properties(index)
        return f"{it.pci_domain_id:08x}:{it.pci_bus_id:02x}:{it.pci_device_id:02x}.0"

    def own_bytes(self, index: int) -> int | None:
        """Return all that this process has of a device, if the driver tells it from the rest."""
        return nvml.own_bytes(self._bus_id(index))

    def clock(self, index: int) -> tuple[int, bool]:
        """Return its MHz, or 0 if that is not known, and whether heat or a brake lowers it."""
        return nvml.clock(self._bus_id(index))

    def empty_cache(self) -> None:
        _torch_with_cuda()._C._cuda_emptyCache()

    def reset_peak(self, index: int) -> None:
        if self.has_statistics():
            _torch_with_cuda()._C._cuda_resetPeakMemoryStats(index)

    def peak(self, index: int) -> int:
        return self._bytes(index, "allocated", "peak")

    def name(self, index: int) -> str:
        return str(_torch_with_cuda().cuda.get_device_name(index))
