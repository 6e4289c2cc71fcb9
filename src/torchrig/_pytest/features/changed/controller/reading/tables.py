"""A digest that is a table of named digests, so that a message can name the one that differs."""

from collections.abc import Mapping

from torchrig._records.files import printable

_MARK = "\n"


def packed(table: Mapping[str, str]) -> str:
    rows = (f"{' '.join(printable(name).split())}={value}" for name, value in sorted(table.items()))
    return _MARK + "\n".join(rows)


def unpacked(text: str) -> dict[str, str]:
    """Anything that is no table gives an empty one."""
    rows = text.splitlines()[1:] if text.startswith(_MARK) else []
    return {name: value for name, _, value in (row.rpartition("=") for row in rows)}


def differing(then: str, now: str) -> list[str]:
    return sorted({name for name, _ in unpacked(then).items() ^ unpacked(now).items()})
