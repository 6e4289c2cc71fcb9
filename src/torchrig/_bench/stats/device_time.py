"""When a case's device time is judged beside its wall time, and which of the two decides."""

import math
import statistics
from collections.abc import Sequence

from torchrig._records.bench import ProcessSamples, Verdict

_RESOLUTION_S = 1e-6
_BY_WEIGHT: tuple[Verdict, ...] = ("same", "inconclusive", "faster", "slower")


def can_be_compared(*versions: Sequence[ProcessSamples]) -> bool:
    """A device time that includes the host's says nothing that the wall time does not."""
    every = (each for processes in versions for each in processes)
    return all(each.device_is_held is True and each.device_times_s for each in every)


def log_ratio(new: Sequence[float], old: Sequence[float]) -> float:
    """Compare the medians. A difference finer than the device's events can tell is none."""
    ours = max(statistics.median(new), _RESOLUTION_S)
    theirs = max(statistics.median(old), _RESOLUTION_S)
    return math.log(ours / theirs) if abs(ours - theirs) > _RESOLUTION_S else 0.0


def decides(device: Verdict, wall: Verdict) -> bool:
    """Either can make a case slower. It is faster only if its wall time is not in doubt."""
    if (device, wall) == ("faster", "inconclusive"):
        return False
    return _BY_WEIGHT.index(device) > _BY_WEIGHT.index(wall)
