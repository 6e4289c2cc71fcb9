"""Sizes and durations, as people type and read them."""

import math
import re
from collections.abc import Sequence

_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
_SMALLEST_CAP = 10**6


def _quantity(value: object, units: dict[str, int] | dict[str, float]) -> float | None:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if match is None or match[2] not in units:
        return None
    amount = float(match[1]) * units[match[2]]
    return amount if math.isfinite(amount) else None


def parse_memory_cap(value: object) -> int:
    """Return bytes, with 0 for no cap. `1GB` is 10^9; `1GiB` and `1g` are 2^30."""
    size = 0 if str(value).lower() == "none" else _quantity(value, _BYTES)
    if size is None:
        raise ValueError(f"{value!r} is not a size such as 500MB, 4GB or 2GiB")
    if 0 < size < _SMALLEST_CAP:
        raise ValueError(f"{value!r} is less than any process needs; add a unit such as MB or GB")
    return round(size)


def parse_duration(value: object) -> float:
    """Return seconds, with 0 for no limit."""
    seconds = _quantity(value, _SECONDS)
    if seconds is None:
        raise ValueError(f"{value!r} is not a duration such as 30, 2.5s or 10m (0 is no limit)")
    return seconds


def parse_margin(value: object) -> float:
    """Return a percentage, with or without its sign, as a fraction."""
    percent = _quantity(str(value).strip().removesuffix("%"), {"": 1})
    if percent is None:
        raise ValueError(f"{value!r} is not a percentage such as 2 or 5%")
    return percent / 100


def format_size(size: float, unit: str = "B") -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if abs(size) < 999.5:
            return f"{size:.3g} {prefix}{unit}"
        size /= 1000
    return f"{size:.3g} P{unit}"


def format_duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"
    return f"{seconds:.2f} s"


def counted(number: int, noun: str, plural: str = "") -> str:
    """Put the number before the noun, or before its `plural` where that is more than an s."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {plural or noun + 's'}"


def some_of(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
