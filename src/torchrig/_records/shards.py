"""Which part of a suite a run is."""

import re

import msgspec


class Shard(msgspec.Struct):
    """One of the parts that a suite is split into."""

    index: int
    """From 1."""
    count: int
    elsewhere: list[str] = []
    """What this run left to the other shards."""
    parameters: str | msgspec.UnsetType = msgspec.UNSET
    """Digests of the values that hash by address, and after a colon of which id has which."""

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


_VOLATILE = re.compile(r"(?<= at )0x[0-9a-fA-F]+|[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def steady(test_id: str) -> str:
    """Blank out what differs between processes for one and the same parameter."""
    return _VOLATILE.sub("?", test_id)
