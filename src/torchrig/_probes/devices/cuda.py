"""All CUDA code."""

import contextlib
import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _torch_with_cuda() -> Any:
    """Return torch if it is imported and is a CUDA build."""
    torch = sys.modules.get("torch")
    return torch if hasattr(getattr(torch, "_C", None), "_cuda_getDeviceCount") else None


class Cuda:
    """NVIDIA GPUs. No method may initialise a device that the process has not used."""

    kind = "cuda"

    def visible(self) -> list[str]:
        """Name the devices that torch would see, in its order, without importing it."""
        if not self._torch_is_built_for_cuda():
            return []
        count = self._count_with_nvml()
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        if chosen is None:
            return [str(index) for index in range(count)]
        return visible_among(chosen, count)

    def _torch_is_built_for_cuda(self) -> bool:
        if "torch" in sys.modules:
            return _torch_with_cuda() is not None
        spec = importlib.util.find_spec("torch")
        folders = (spec and spec.submodule_search_locations) or ()
        return any(any(Path(folder, "lib").glob("*c10_cuda.*")) for folder in folders)

    def _count_with_nvml(self) -> int:
        """NVML, unlike the CUDA driver, leaves a process free to fork."""
        count = ctypes.c_uint(0)
        with contextlib.suppress(OSError):
            nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
            if nvml.nvmlInit_v2() == 0:
                nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
                nvml.nvmlShutdown()
        return count.value

    def environment(self, order: list[str]) -> dict[str, str]:
        """Return the variables under which a process sees the devices in this order.

        With no order, leave the choice of devices to the process itself.
        """
        # By default torch.cuda.is_available() starts the driver, which no fork can then use.
        nvml = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        chosen = {"CUDA_VISIBLE_DEVICES": ",".join(order)} if order else {}
        return {"PYTORCH_NVML_BASED_CUDA_CHECK": nvml, **chosen}

    def fork_hazard(self) -> str | None:
        """Say why a fork of this process could not use the devices, if that is known here."""
        with contextlib.suppress(OSError):
            driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
            # This succeeds only after cuInit, whichever library called it.
            if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
                return "CUDA was initialised"
        return None

    def spoiled_by_fork(self) -> bool:
        """In a fork, say whether its parent had taken the devices from it."""
        torch = _torch_with_cuda()
        return torch is not None and bool(torch.cuda._is_in_bad_fork()) and bool(self.visible())

    def seed(self, seed: int) -> None:
        if torch := _torch_with_cuda():
            torch.cuda.manual_seed_all(seed)  # Deferred until CUDA starts, if it ever does.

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
        _torch_with_cuda()._C._cuda_clearCublasWorkspaces()

    def _statistic(self, index: int, name: str, which: str) -> int:
        # torch.cuda.memory_allocated() flattens and sorts all of these at each call.
        return int(_torch_with_cuda()._C._cuda_memoryStats(index)[name]["all"][which])

    def allocated(self, index: int) -> int:
        return self._statistic(index, "allocated_bytes", "current")

    def blocks(self, index: int) -> dict[int, int]:
        """Return the size of each live block, by address."""
        return {
            block["address"]: block["size"]
            for segment in _torch_with_cuda().cuda.memory_snapshot()
            if segment["device"] == index
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        }

    def outside_allocator(self, index: int) -> int:
        """Return the bytes that the driver has given to anyone but this allocator."""
        free, total = _torch_with_cuda().cuda.mem_get_info(index)
        return int(total - free) - self._statistic(index, "reserved_bytes", "current")

    def reset_peak(self, index: int) -> None:
        _torch_with_cuda()._C._cuda_resetPeakMemoryStats(index)

    def peak(self, index: int) -> int:
        return self._statistic(index, "allocated_bytes", "peak")

    def name(self, index: int) -> str:
        return str(_torch_with_cuda().cuda.get_device_name(index))

    def cold_timer(self, index: int) -> Callable[[Callable[[], object], int], list[float]]:
        """Return a function that gives the device's seconds for each call, with caches emptied."""
        torch = _torch_with_cuda()
        # Twice the L2 cache, whose replacement policy is not exactly least-recently-used.
        size = 2 * torch.cuda.get_device_properties(index).L2_cache_size
        ballast = torch.empty(size, dtype=torch.int8, device=f"cuda:{index}")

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
