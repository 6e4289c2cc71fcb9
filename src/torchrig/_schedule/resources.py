"""Dividing cores, memory and devices among lanes."""

from dataclasses import dataclass

_MOST_JOBS = 8
_ASSUMED_WORKER_BYTES = 1 << 30


def default_jobs(*, cores: int, memory: int, cap: int, devices: int) -> int:
    fitting = memory // (cap or _ASSUMED_WORKER_BYTES)
    return max(1, min(cores, devices or _MOST_JOBS, fitting))


def rotated(devices: list[str], lane: int) -> list[str]:
    """Every lane sees every device, so `device_count()` holds, but each has its own first."""
    start = lane % len(devices) if devices else 0
    return devices[start:] + devices[:start]


@dataclass(frozen=True)
class _Claim:
    """The devices that a test wants, and whether it will share them or the machine."""

    devices: frozenset[int]
    exclusive: bool
    alone: bool

    def clashes_with(self, other: "_Claim") -> bool:
        if self.alone or other.alone:
            return True
        return (self.exclusive or other.exclusive) and bool(self.devices & other.devices)


class Reservations:
    """Admits tests in the order that they ask, so that a large reservation never starves."""

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._claims: dict[int, _Claim] = {}

    def ask(self, lane: int, gpus: int | None, *, alone: bool = False) -> None:
        """Queue for `gpus` devices to itself, or with None for a share of the lane's first."""
        count = min(1 if gpus is None else gpus, self._devices)
        wanted = frozenset((lane + offset) % self._devices for offset in range(count))
        self._claims[lane] = _Claim(wanted, gpus is not None, alone)

    def granted(self, lane: int) -> bool:
        claim = self._claims[lane]
        for other, earlier in self._claims.items():
            if other == lane:
                break
            if claim.clashes_with(earlier):
                return False
        return True

    def release(self, lane: int) -> None:
        self._claims.pop(lane, None)
