"""The layout of `--help`: options stand under headings, and no summary is cut off."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import click

from torchrig._pytest.options import Heading

Row = tuple[str, str]
"""An option as it is typed, and what it does."""
_Function = TypeVar("_Function", bound=Callable[..., Any])


class HeadedOption(click.Option):
    """An option that knows the heading which it stands under."""

    def __init__(self, *args: Any, heading: Heading, **attributes: Any) -> None:
        super().__init__(*args, **attributes)
        self.heading = heading


def options_under(heading: Heading) -> Callable[..., Callable[[_Function], _Function]]:
    """Return a `click.option` whose options stand under this heading."""
    return partial(click.option, cls=HeadedOption, heading=heading)


class Command(click.Command):
    """A command whose help groups its options."""

    def get_short_help_str(self, limit: int = 45) -> str:
        """Return the whole first paragraph. click would end it in dots where the line is full."""
        summary = inspect.cleandoc(self.help or "").partition("\n\n")[0]
        return " ".join(summary.split())

    def option_rows(self, ctx: click.Context) -> Iterator[tuple[Heading, Row]]:
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row is not None and isinstance(parameter, click.Option):
                yield getattr(parameter, "heading", Heading.OTHER), row

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[Heading, list[Row]] = {heading: [] for heading in Heading}
        for heading, row in self.option_rows(ctx):
            rows[heading].append(row)
        for heading in Heading:
            if rows[heading]:
                with formatter.section(heading.value):
                    formatter.write_dl(rows[heading], col_max=24)


class Group(Command, click.Group):
    """A command that has subcommands, which its help lists first."""

    command_class = Command

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        super().format_options(ctx, formatter)
