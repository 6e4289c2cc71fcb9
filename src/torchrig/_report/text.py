"""Putting users' text in a terminal."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence

_HARMFUL = re.compile(r"[^\t\n -~\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_COLOURS = re.compile(r"\x1b\[[0-9;:]*[mK]")


def harmless(text: str) -> str:
    """Spell out the control characters that a terminal would act on, or XML refuse."""
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], text)


def legible(text: str) -> str:
    """Leave a terminal's colours out, and spell out its other control characters."""
    return harmless(_COLOURS.sub("", text))


def aligned(columns: Mapping[str, Sequence[str]], figures: Container[str]) -> Iterator[str]:
    """Yield a table's rows. They are never wrapped, so that an id can be copied or searched for."""
    from rich.cells import cell_len  # A test run's controller needs none of rich.

    padded = []
    for title, cells in columns.items():
        width = max(map(cell_len, [title, *cells]))
        gaps = [(cell, " " * (width - cell_len(cell))) for cell in [title, *cells]]
        padded.append([gap + cell if title in figures else cell + gap for cell, gap in gaps])
    for row in zip(*padded, strict=True):
        yield "  ".join(row).rstrip()


def first_line(text: str) -> str:
    """Return the first that says anything. NumPy begins each message on a line of its own."""
    first, _, rest = text.strip().partition("\n")
    if re.fullmatch(r"[\w.]+:\s*", first):
        return f"{first.rstrip()} {rest.strip()}".partition("\n")[0].rstrip()
    return first
