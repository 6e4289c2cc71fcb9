"""`torchrig show`."""

from pathlib import Path
from typing import Any

import click

from torchrig._cli.options import keep_inputs, report_options, warn, write_reports


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@report_options
def show(file: Path, **outputs: Any) -> int:
    """Show a saved run, in the terminal or as a page.

    \b
    Example:
      torchrig show run.json --html report.html
    """
    from torchrig._records import reading
    from torchrig._records.bench import BenchRecord
    from torchrig._report import bench_table, summary
    from torchrig._report.text import harmless

    keep_inputs([file], outputs)
    try:
        record = reading.read(file, warn)
    except reading.UnreadableError as error:
        raise click.UsageError(str(error)) from None
    write_reports(record, outputs)
    if isinstance(record, BenchRecord):
        print("\n".join([*bench_table.table(record), *bench_table.remarks(record)]))
    else:
        print(harmless("\n".join(summary.in_full(record))))
    return 0
