"""For tests that must mean the same on a GPU and on the stand-in, whatever the device's size."""

import ctypes
import os

__all__ = ["fault", "raw_malloc", "take", "which"]


def is_standin():
    return "STANDIN_LEDGER" in os.environ


def take(share, device="cuda"):
    import torch

    total = torch.cuda.get_device_properties(torch.device(device).index or 0).total_memory
    return torch.empty(int(share * total), dtype=torch.int8, device=device)


def which(index=0):
    """Use a device, and name it in a way that no order of devices changes."""
    import torch

    torch.empty(1, device=f"cuda:{index}")
    return torch.cuda.get_device_properties(index).pci_bus_id


def raw_malloc(size=1 << 24, index=0):
    import torch

    with torch.cuda.device(index):
        torch.cuda.synchronize()
        pointer, driver = ctypes.c_uint64(), ctypes.CDLL("libcuda.so.1")
        assert driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0


def fault():
    """Kill the context and return at once, as a kernel that will assert does."""
    import torch

    x = torch.ones(2, device="cuda")
    if is_standin():
        ctypes.CDLL("libcuda.so.1").standin_fault()
    else:
        x[torch.tensor([9], device="cuda")]
