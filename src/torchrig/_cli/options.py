"""Options that several commands share."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from torchrig._records.files import output_file, replace_file
from torchrig._records.units import parse_margin

if TYPE_CHECKING:
    from torchrig._records.reading import Record


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, name: str, parse: Callable[[Any], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._parse(value)
        except (ValueError, OSError) as error:
            self.fail(str(error), param, ctx)


JSON, CSV, HTML, MARKDOWN, XML = (
    Parsed("file", partial(output_file, suffix=suffix))
    for suffix in (".json", ".csv", ".html", ".md", ".xml")
)
margin_option = click.option(
    "--margin",
    type=Parsed("percent", parse_margin),
    default="2",
    help="The largest change that counts as none (default: 2).",
)


def report_options(command: Any) -> Any:
    command = click.option("--html", type=HTML, help="Write a page that works offline.")(command)
    return click.option("--markdown", type=MARKDOWN, help="Write a pull request comment.")(command)


def keep_inputs(inputs: Any, options: Mapping[str, Any]) -> None:
    """Refuse to write a report over what it is made from."""
    for path in filter(None, options.values()):
        if any(path.exists() and each.exists() and path.samefile(each) for each in inputs):
            raise click.UsageError(f"{path} is being read, and would be overwritten")


def write_reports(record: "Record", options: Mapping[str, Any]) -> None:
    from torchrig._records.bench import BenchRecord

    if options["markdown"]:
        from torchrig._report import markdown

        replace_file(options["markdown"], markdown.comment(record).encode())
    if options["html"]:
        from torchrig._report.pages import bench_page, run_page

        page = bench_page.page(record) if isinstance(record, BenchRecord) else run_page.page(record)
        replace_file(options["html"], page.encode())


def warn(text: str) -> None:
    click.echo(f"warning: {text}", err=True)
