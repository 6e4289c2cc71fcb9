"""What is known of the accelerators' memory. A device is named as in `CUDA_VISIBLE_DEVICES`."""

import re
from typing import NamedTuple

_NO_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED|_OUT_OF_MEMORY")
_A_DEVICES_ERROR = re.compile(
    r"\b(CUDA|HIP|cuDNN|cuFFT|cusolver|cuSPARSE|NCCL|MIOpen)"
    r"( driver| runtime| Frontend)? error(:| in)"
    r"|\b(CU|HIP)[A-Z]+_STATUS_(?!SUCCESS)|\b(CUFFT|CUDA)_(INTERNAL_)?ERROR|\b(cuda|hip)Error[A-Z]"
    r"|Triton Error \[|miopenStatus|unable to find an engine|Unable to find a valid cuDNN"
    r"|(CUDA|HIP) out of memory|OutOfMemoryError|RESOURCE_EXHAUSTED|ncclUnhandledCudaError"
)
_A_FAULT_OF_THE_CODE = re.compile(
    r"assert triggered|illegal[ _]?(memory|instruction|address)|misaligned[ _]?address|ERROR_ASSERT"
    r"|launch[ _]?fail|hardware[ _]?stack|invalid[ _]?(program counter|pc\b|address|configuration)"
    r"|stream is capturing|during capture|stream_?capture",
    re.IGNORECASE,
)


def tells_of_no_memory(text: str) -> bool:
    return bool(_NO_MEMORY.search(text))


def tells_of_crowding(text: str) -> bool:
    """Say whether it holds a device's error that may be for want of room.

    Libraries have many words for that, such as `NOT_INITIALIZED` and `INTERNAL_ERROR`, so any
    error counts but a fault of a kernel or a capture. A pass alone must not hide one of those.
    """
    return bool(_A_DEVICES_ERROR.search(text)) and not _A_FAULT_OF_THE_CODE.search(text)


class Room(NamedTuple):
    """One device, in bytes."""

    total: int
    others: int
    """What other jobs hold."""
    context: int
    """What a process pays for using it at all."""
    is_exclusive: bool = False
    """It takes one process at a time."""
    is_unified: bool = False
    """Its memory is the host's, so `others` counts every program on the machine."""

    @property
    def free(self) -> int:
        return self.total - self.others

    @property
    def is_filled(self) -> bool:
        """Say whether it is mostly someone else's."""
        return self.others > self.free


class Use(NamedTuple):
    """One worker's part of one device as a test ends, in bytes."""

    peak: int
    """The most that its allocator had reserved during the test."""
    held: int
    taken: int
    """By every process together."""
    total: int


class Usage(NamedTuple):
    """What one attempt did with the devices."""

    uses: dict[str, Use]
    size: int | None
    """What it needs of a device beyond a context, if that could be seen."""
    ran_out: bool = False
    """It did not pass, and an allocation had failed, or a device or its library had an error."""
    picks_devices: bool = False
    """It read its worker's id or the list of devices, and so may have picked a device by them."""
    is_misplaced: bool = False
    """It did so when the driver had already taken the devices in its lane's own order."""
    counts_others: bool = False
    """The driver cannot tell this process's memory from that of others."""
