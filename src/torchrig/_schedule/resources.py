"""Dividing cores, memory and devices among lanes."""

import statistics
from collections.abc import Sequence

from torchrig._records.devices import Room

_MOST_JOBS = 8
_ASSUMED_WORKER_BYTES = 1 << 30
_MOST_JOBS_ON_A_CORE = 4
_SHARE_THAT_MUST_FIT = 0.9


def default_jobs(*, cores: int, memory: int, cap: int, devices: int) -> int:
    fitting = memory // (cap or _ASSUMED_WORKER_BYTES)
    return max(1, min(cores, devices or _MOST_JOBS, fitting))


def most_jobs_on_devices(*, cores: int, memory: int, cap: int) -> int:
    """Such workers often wait for their device, and the driver doubles their size."""
    return min(_MOST_JOBS_ON_A_CORE * cores, memory // (cap or 2 * _ASSUMED_WORKER_BYTES))


def usual_size(sizes: Sequence[int], seconds: Sequence[float]) -> int:
    """What a lane holds on average over time."""
    weighted = statistics.fmean(
        size * (each + 1e-9) for size, each in zip(sizes, seconds, strict=True)
    )
    return round(weighted / (statistics.fmean(seconds) + 1e-9))


def jobs_that_fit(rooms: Sequence[Room], sizes: Sequence[int], usual: int) -> int:
    """Each lane costs a context, which all but the largest tests must fit beside."""
    large = sorted(sizes)[int(_SHARE_THAT_MUST_FIT * (len(sizes) - 1))]
    fitting = [
        min(room.free // (room.context + usual or 1), (room.free - large) // (room.context or 1))
        for room in rooms
    ]
    if any(room.is_exclusive for room in rooms):
        return len(rooms)
    # Lanes go round the devices, so the fullest sets the number.
    return len(rooms) * max(1, min([_MOST_JOBS, *fitting]))


def rotated(devices: list[str], lane: int) -> list[str]:
    """Every lane sees every device, so `device_count()` holds, but each has its own first."""
    start = lane % len(devices) if devices else 0
    return devices[start:] + devices[:start]
