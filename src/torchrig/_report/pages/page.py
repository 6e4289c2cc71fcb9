"""One self-contained page. Its data travels as JSON, and its scripts put it in as text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jinja2
import msgspec
from plotly.offline import get_plotlyjs

from torchrig._report.text import harmless, legible


@dataclass
class Table:
    """Rows that a page can sort and filter."""

    columns: list[str]
    figures: list[str]
    """The columns that hold numbers."""
    rows: list[dict[str, Any]] = field(default_factory=list)

    def add(
        self, cells: Iterable[str], keys: Mapping[str, float | None], tone: str = "", **more: Any
    ) -> None:
        """`keys` are what the figures sort by. `tone` colours the row, and can be filtered on."""
        order = [keys.get(title) for title in self.columns]
        self.rows.append({"cells": list(map(legible, cells)), "keys": order, "tone": tone, **more})


def render(kind: str, title: str, facts: Iterable[str], notes: Iterable[str], data: object) -> str:
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader("torchrig._report", "pages"), autoescape=True
    )
    return jinja.get_template(f"{kind}.html").render(
        title=harmless(title),
        facts=list(map(harmless, filter(None, facts))),
        notes=list(map(legible, notes)),
        # With no "<", nothing in it can end the script element.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
    )
