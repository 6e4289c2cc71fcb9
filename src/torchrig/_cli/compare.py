"""`torchrig compare`."""

from pathlib import Path
from typing import Any

import click

from torchrig._cli.helping import Command
from torchrig._cli.options import (
    CSV,
    JSON,
    keep_inputs,
    margin_options,
    output_option,
    report_options,
    warn,
)
from torchrig._records.files import printable, replace_file
from torchrig._records.status import FAILED


@click.command(cls=Command)
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@margin_options
@output_option(
    "--json", type=JSON, help="Save the comparison, for `torchrig show` or your scripts."
)
@output_option("--csv", type=CSV, help="Write a table with a row for each case.")
@report_options
def compare(old: Path, new: Path, margin: float, memory_margin: float | None, **files: Any) -> int:
    """Compare two runs that `torchrig bench --json` saved.

    The machine's speed drifts between runs, so this finds only large changes.
    `torchrig bench --against` times two versions in turn, and finds small ones.
    The exit status is 1 if a case is slower or newly fails.

    \b
    Example:
      torchrig compare monday.json friday.json --html report.html
    """
    from torchrig._bench.compare import saved
    from torchrig._records import account, reading
    from torchrig._records.bench import BenchRecord
    from torchrig._report import bench_formats, outputs
    from torchrig._report.terminal import bench_table

    keep_inputs([old, new], files)
    if not old.exists() and not old.suffix:
        raise click.UsageError(f"{old}: no such file. For a git ref, use bench --against")
    records = [reading.read(path, warn, BenchRecord) for path in (old, new)]
    for path, each in zip((old, new), records, strict=True):
        if each.check:
            raise click.UsageError(f"{path} is from a run with --check, and holds no times")
    record = saved.compare(records[0], records[1], printable(str(old)), margin, memory_margin)
    if files["csv"]:
        rows = map(bench_formats.csv_row, record.results)
        text = "".join([bench_formats.csv_line(bench_formats.CSV_COLUMNS), *rows])
        replace_file(files["csv"], text.encode())
    outputs.write(record, files)
    print("\n".join([*bench_table.table(record), *bench_table.remarks(record)]))
    gap = account.gap(record)
    if gap:
        click.echo(f"ERROR: {gap}", err=True)
    return FAILED if record.has_failed else account.status_of_benchmarks(record)
