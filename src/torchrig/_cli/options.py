"""Options that several commands share."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click

from torchrig._records.files import keep_apart, output_file
from torchrig._records.units import parse_margin


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A value that one of torchrig's own parsers reads."""

    def __init__(self, name: str, parse: Callable[[Any], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._parse(value)
        except (ValueError, OSError) as error:
            self.fail(str(error), param, ctx)


JSON, CSV, HTML, MARKDOWN, XML = (
    Parsed("file", partial(output_file, suffix=suffix))
    for suffix in (".json", ".csv", ".html", ".md", ".xml")
)


def margin_options(command: Any) -> Any:
    percent = Parsed("percent", parse_margin)
    command = click.option(
        "--memory-margin", type=percent, help="Fail a case that needs this much more memory."
    )(command)
    return click.option(
        "--margin",
        type=percent,
        default="2",
        help="The largest change that counts as none (default: 2).",
    )(command)


def report_options(command: Any) -> Any:
    command = click.option("--html", type=HTML, help="Write a page that works offline.")(command)
    return click.option("--markdown", type=MARKDOWN, help="Write a pull request comment.")(command)


def keep_inputs(inputs: Iterable[Path | None], options: Mapping[str, Any]) -> None:
    """Refuse to write a report over what it is made from, or over another report."""
    flags = {f"--{name.removesuffix('_file').replace('_', '-')}": options[name] for name in options}
    try:
        keep_apart(inputs, flags)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def warn(text: str) -> None:
    click.echo(f"warning: {text}", err=True)
