"""`torchrig show`."""

import contextlib
import gc
from pathlib import Path
from typing import Any

import click

from torchrig._cli.helping import Command
from torchrig._cli.options import JSON, keep_inputs, output_option, report_options, warn
from torchrig._records.files import UnreadableError, printable, replace_file
from torchrig._records.status import FAILED, FINE
from torchrig._records.units import counted


def _show_trace(file: Path, html: Path | None) -> None:
    from torchrig._records.traces import trace_file, trace_memory
    from torchrig._records.traces.trace_spans import Spans
    from torchrig._report.terminal import trace_summary

    gc.disable()  # Millions of objects, in no cycle.
    spans = Spans(trace_file.read(file, warn))
    pools = trace_memory.replay(spans)
    if html is not None:
        from torchrig._report.pages import trace_page

        replace_file(html, trace_page.page(printable(file.name), spans, pools).encode())
    print("\n".join(trace_summary.summary(spans, pools)))
    if html is not None:
        print(f"\nWritten to {html}")


def _show_history(files: tuple[Path, ...], outputs: dict[str, Any]) -> int:
    from torchrig._bench.history import assembling, commits
    from torchrig._records import reading
    from torchrig._records.bench import BenchRecord
    from torchrig._report.terminal import history_table

    for name in ("json", "timings"):
        if outputs[name]:
            raise click.UsageError(f"--{name} is for one run, and these are of several commits")
    gc.disable()  # Each collection would go through every record so far.
    records = [commits.without_samples(reading.read(file, warn, BenchRecord)) for file in files]
    history = assembling.history(records)
    if not history.commits:
        raise click.UsageError("these records are from runs with --check, and hold no times")
    if outputs["markdown"]:
        from torchrig._report import markdown

        replace_file(outputs["markdown"], markdown.comment(history).encode())
    if outputs["html"]:
        from torchrig._report.pages import history_page

        replace_file(outputs["html"], history_page.page(history).encode())
    print(history_table.text(history))
    return FAILED if history.lacks_a_latest_shard else FINE


def _are_of_several_commits(files: tuple[Path, ...]) -> bool:
    """Say whether they are benchmark runs that make a history. It reads no more than it must."""
    from torchrig._bench.history.commits import commit_of
    from torchrig._records import reading
    from torchrig._records.bench import BenchRecord

    seen = set()
    for file in files:
        record = reading.read(file, str)
        if not isinstance(record, BenchRecord):
            return False
        seen.add(commit_of(record))
        if len(seen - {None}) > 1:
            return True
    return False


def _show_records(files: tuple[Path, ...], outputs: dict[str, Any]) -> int:
    from torchrig._records import account, merging, reading, timings
    from torchrig._records.bench import BenchRecord
    from torchrig._report.outputs import write
    from torchrig._report.terminal import bench_table, summary
    from torchrig._report.text import harmless

    for path in filter(None, (outputs["json"], outputs["timings"])):
        with contextlib.suppress(UnreadableError):
            if path.is_file() and reading.read(path, str).shard is not None:
                raise click.UsageError(f"{path} is a shard's record, and would be overwritten")
    record = reading.read(files[0], warn)
    problems: list[str] = []
    is_bench = isinstance(record, BenchRecord)
    if len(files) > 1 or record.shard is not None:
        records = [record, *(reading.read(file, warn, type(record)) for file in files[1:])]
        record, problems = (merging.merge_benchmarks if is_bench else merging.merge_tests)(records)
    if outputs["timings"] and problems:
        warn(f"{outputs['timings']} was not written, since these are not the whole run")
    elif outputs["timings"]:
        measured = timings.of_benchmarks(record) if is_bench else timings.of_tests(record)
        timings.write(measured, outputs["timings"])
    write(record, outputs)
    if is_bench:
        print("\n".join([*bench_table.table(record), *bench_table.remarks(record)]))
    else:
        saved_as = printable(str(files[0])) if len(files) == 1 else None
        print(harmless("\n".join(summary.in_full(record, saved_as))))
    if problems:
        return FAILED
    if is_bench and record.comparison is not None and (gap := account.gap(record)):
        click.echo(f"ERROR: {gap}", err=True)
        return account.status_of_benchmarks(record)
    return FINE


def _merge_stores(files: tuple[Path, ...], into: Path) -> int:
    from torchrig._records import store

    merged = store.Store()
    if into.exists():
        files = (*files, into)
    for file in files:
        merged.add(store.read(file))
    store.write(merged, into)
    print(f"Written to {into}, with the passes of {counted(len(merged.tests), 'test')}")
    return FINE


@click.command(cls=Command)
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@output_option(
    "--timings",
    type=JSON,
    help="Write how long each test or case took, for the --timings of `torchrig test` and "
    "`torchrig bench`.",
)
@output_option("--json", type=JSON, help="Save the runs as one, such as the shards of a suite.")
@output_option(
    "--store",
    type=JSON,
    help="Show nothing. Merge FILES, which `torchrig test --changed --store` wrote, into this one.",
)
@report_options
def show(files: tuple[Path, ...], **outputs: Any) -> int:
    """Show a run that --json saved, or any PyTorch trace, in the terminal or as a web page.

    Benchmark runs of several commits give each case's history. Other runs are merged, as the
    shards of one suite. The exit status says whether the run is whole, and not whether it passed.
    It is not 0 if a shard or a test is missing or ran twice, or if a comparison was cut short or
    compared nothing.

    \b
    Example:
      torchrig show run.json --html report.html
      torchrig show shard-*.json --timings timings.json
      torchrig show history/*.json --html history.html
      torchrig show step.json.gz
    """
    from torchrig._records.traces.trace_file import NotATraceError

    merged = outputs.pop("store")
    if merged is not None:
        return _merge_stores(files, merged)
    keep_inputs(files, outputs)
    if len(files) == 1 and not any(outputs[name] for name in ("markdown", "timings", "json")):
        try:
            _show_trace(files[0], outputs["html"])
            return FINE
        except NotATraceError:
            if files[0].suffix == ".gz":
                raise
    if len(files) > 1 and _are_of_several_commits(files):
        return _show_history(files, outputs)
    return _show_records(files, outputs)
