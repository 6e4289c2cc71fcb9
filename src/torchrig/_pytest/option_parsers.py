"""Turning what was typed, configured or put in a marker into an option's value.

Each parser raises ValueError with the reason, and its caller adds the option's name.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torchrig._records.files import output_file

if TYPE_CHECKING:
    from torchrig._records.shards import Shard
    from torchrig._records.timings import Timings

_MOST_RANKS = 64
_MOST_SHARDS = 10_000
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


def parse_switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in (*_TRUE_WORDS, *_FALSE_WORDS):
        raise ValueError(f"{value!r} is not true or false")
    return text in _TRUE_WORDS


def strict_switch(value: object) -> bool:
    """Parse a marker's argument, where a string such as "no" would be a mistake."""
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not True or False")
    return value


def whole_number(least: int, most: int | None = None) -> Callable[[object], int]:
    def parse(value: object) -> int:
        text = str(value).strip()
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"{value!r} is not a whole number of at least {least}")
        if most is not None and int(text) > most:
            raise ValueError(f"{value!r} is more than the limit of {most}")
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return str(value)

    return parse


number_of_ranks = whole_number(1, _MOST_RANKS)
log_file = partial(output_file, suffix=".log")


def parse_shard(value: object) -> "Shard":
    from torchrig._records.shards import Shard  # The idle plugin loads no msgspec.

    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(value))
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"{value!r} is not I/N with I from 1 to N, such as 1/4")
    if int(match[2]) > _MOST_SHARDS:
        raise ValueError(f"{value!r} asks for more than the limit of {_MOST_SHARDS} shards")
    return Shard(int(match[1]), int(match[2]))


def timings_file(value: object) -> "Timings":
    from torchrig._records import timings

    if not Path(str(value)).exists():
        raise ValueError(
            f"there is no {value}. Run once with --json in place of --timings, and then "
            "`torchrig show RECORD... --timings FILE`"
        )
    return timings.read(Path(str(value)))


def number_of_jobs(value: object) -> int:
    """Return 0 for "auto", which leaves the choice to torchrig."""
    if value == "auto":
        return 0
    return whole_number(1)(value)
