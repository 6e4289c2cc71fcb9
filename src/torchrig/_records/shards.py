"""Which part of a suite a run is."""

import re

import msgspec


class Shard(msgspec.Struct):
    index: int
    """From 1."""
    count: int
    elsewhere: list[str] = []
    """What this run left to the other shards."""

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


_MOST_SHARDS = 10_000
_VOLATILE = re.compile(r"(?<= at )0x[0-9a-fA-F]+|[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def steady(test_id: str) -> str:
    """Blank out what differs between processes for one and the same parameter."""
    return _VOLATILE.sub("?", test_id)


def parse_shard(value: object) -> Shard:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(value))
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"{value!r} is not I/N with I from 1 to N, such as 1/4")
    if int(match[2]) > _MOST_SHARDS:
        raise ValueError(f"{value!r} asks for more than the limit of {_MOST_SHARDS} shards")
    return Shard(int(match[1]), int(match[2]))
