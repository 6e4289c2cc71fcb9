"""Options that several commands share."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click

from torchrig._cli.helping import options_under
from torchrig._pytest.options import Heading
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


comparing_option = options_under(Heading.COMPARING)
output_option = options_under(Heading.OUTPUT)


def margin_options(command: Any) -> Any:
    percent = Parsed("percent", parse_margin)
    command = comparing_option(
        "--memory-margin",
        type=percent,
        help="Fail if a case needs this many percent more memory (default: only report it).",
    )(command)
    return comparing_option(
        "--margin",
        type=percent,
        default="2",
        help="Count a change of up to this many percent as none (default: 2).",
    )(command)


def report_options(command: Any) -> Any:
    command = output_option(
        "--html", type=HTML, help="Write the results as one web page that works offline."
    )(command)
    return output_option(
        "--markdown", type=MARKDOWN, help="Write a summary to post on a pull request."
    )(command)


def keep_inputs(inputs: Iterable[Path | None], options: Mapping[str, Any]) -> None:
    """Refuse to write a report over what it is made from, or over another report."""
    flags = {f"--{name.removesuffix('_file').replace('_', '-')}": options[name] for name in options}
    try:
        keep_apart(inputs, flags)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def warn(text: str) -> None:
    click.echo(f"warning: {text}", err=True)
