"""How a run's workers started, and how its command ended. It loads nothing heavy."""

from enum import Enum, IntEnum

# The exit statuses, which are pytest's.
FINE, FAILED, INTERRUPTED, INTERNAL_ERROR, WRONG_USAGE, NOTHING_RAN = range(6)


class StartMethod(str, Enum):
    """How a worker comes to be, fastest first. The values are those that records store."""

    AFTER_COLLECTION = "collected-template"
    AFTER_TORCH = "torch-template"
    SPAWN = "spawn"


FORKS = (StartMethod.AFTER_COLLECTION, StartMethod.AFTER_TORCH)


class Draws(IntEnum):
    """What code has taken from the global random generators."""

    NOTHING = 0
    FIXED = 1  # Only after it had seeded them itself.
    VARYING = 2
