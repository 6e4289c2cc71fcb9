"""Writes the reference of the command line as Markdown, from what each `--help` would print."""

import inspect
import re
from collections.abc import Iterable, Iterator

import click

from torchrig._cli.commands import cli
from torchrig._pytest.registry import all_options

_CODE_OR_FLAG = re.compile(r"(`[^`]*`|(?<![\w-])--?[a-z][a-z-]*)")
_UNWRAPPED = "\b\n"
"""With this, click marks a paragraph whose lines are to be kept as they are."""


def _as_markdown(words: str) -> str:
    """Put flags in backquotes, and escape what Markdown would take for markup."""
    pieces = []
    for piece in _CODE_OR_FLAG.split(" ".join(words.split())):
        if _CODE_OR_FLAG.fullmatch(piece):
            pieces.append(f"`{piece.strip('`')}`")
        else:
            pieces.append(re.sub(r"([*_<\[])", r"\\\1", piece))
    return "".join(pieces)


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = []
    for cells in (heads, ("---",) * len(heads), *rows):
        escaped = [cell.replace("|", r"\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


class _MarkdownFormatter(click.HelpFormatter):
    """Turns a help's paragraphs into Markdown's, and its lists of options into tables."""

    def __init__(self) -> None:
        super().__init__(width=1000)
        self._heading = ""

    def write_usage(self, prog: str, args: str = "", prefix: str | None = None) -> None:
        self.write(f"```text\n{prog} {args}\n```\n\n")

    def write_heading(self, heading: str) -> None:
        self._heading = heading

    def write_text(self, text: str) -> None:
        for paragraph in inspect.cleandoc(text).split("\n\n"):
            if _UNWRAPPED in paragraph:
                self.write(f"```text\n{paragraph.replace(_UNWRAPPED, '')}\n```\n\n")
            else:
                self.write(f"{_as_markdown(paragraph)}\n\n")

    def write_dl(
        self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2
    ) -> None:
        cells = [(f"`{name}`", _as_markdown(meaning)) for name, meaning in rows]
        self.write(f"{_table((self._heading, 'Meaning'), cells)}\n\n")


def _sections(name: str, command: click.Command, parent: click.Context) -> Iterator[str]:
    context = click.Context(command, info_name=name, parent=parent)
    formatter = _MarkdownFormatter()
    command.format_help(context, formatter)
    depth = len(context.command_path.split())
    yield f"{'#' * depth} {context.command_path}\n\n{formatter.getvalue()}"
    if isinstance(command, click.Group):
        for inner_name, inner in command.commands.items():
            yield from _sections(inner_name, inner, context)


def commands() -> str:
    """Return a section for each command."""
    root = click.Context(cli, info_name="torchrig", **cli.context_settings)
    sections: list[str] = []
    for name, command in cli.commands.items():
        sections += _sections(name, command, root)
    return "\n".join(sections)


def pytest_names() -> str:
    """Return a table of each `test` option's names under plain pytest."""
    heads = ("After `torchrig test`", "After `pytest --rig`", "In the configuration")
    rows = []
    for option in all_options():
        rows.append((f"`--{option.name}`", f"`{option.flag}`", f"`{option.key}`"))
    return _table(heads, sorted(rows))


def filled_in(page: str) -> str:
    """Return the page with each of its two placeholders replaced."""
    page = page.replace("<!-- generated: commands -->", commands())
    return page.replace("<!-- generated: pytest names -->", pytest_names())
