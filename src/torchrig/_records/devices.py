"""What is known of the accelerators' memory. A device is named as in `CUDA_VISIBLE_DEVICES`."""

from typing import NamedTuple


class Room(NamedTuple):
    """One device, in bytes."""

    total: int
    others: int
    """What other jobs hold."""
    context: int
    """What a process pays for using it at all."""

    @property
    def free(self) -> int:
        return self.total - self.others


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
    """It did not pass, and an allocation had failed."""
    picks_devices: bool = False
    """It read its worker's id or the list of devices, and so may have picked a device by them."""
    is_misplaced: bool = False
    """It did so when the driver had already taken the devices in its lane's own order."""
    counts_others: bool = False
    """The driver cannot tell this process's memory from that of others."""
