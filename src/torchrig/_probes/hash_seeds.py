"""The seeds that derive from a run's own, and which runs share a hash seed."""

import hashlib
import random

FAMILIES = 1000
_SEEDS_IN_A_FAMILY = 1000
_IN_FAMILIES = range(10**9 - FAMILIES * _SEEDS_IN_A_FAMILY, 10**9)
"""A warm server has one hash seed for life. So its runs draw seeds that all derive that one."""


def derive(seed: int, name: str) -> int:
    digest = hashlib.blake2b(f"{seed}:{name}".encode(errors="replace"), digest_size=4).digest()
    return int.from_bytes(digest, "big")


def hash_seed(seed: int) -> str:
    """Return the value of PYTHONHASHSEED for a run."""
    if seed in _IN_FAMILIES:
        seed -= seed % _SEEDS_IN_A_FAMILY
    return str(derive(seed, "hash"))


def seed_in(family: int) -> int:
    """Draw one of the seeds that share a hash seed."""
    member = random.SystemRandom().randrange(_SEEDS_IN_A_FAMILY)
    return _IN_FAMILIES[family * _SEEDS_IN_A_FAMILY + member]
