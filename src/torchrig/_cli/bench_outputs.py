"""Where a benchmark run's results go, as they come and at the end."""

import json
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import click

import torchrig
from torchrig._bench.controller.run import describe_machine
from torchrig._records import credentials
from torchrig._records.bench import BenchRecord, Result
from torchrig._records.files import printable, replace_file, writing_to
from torchrig._records.writing import Journal
from torchrig._report import bench_formats, operator_formats, outputs
from torchrig._report.terminal import bench_table
from torchrig._report.text import harmless

LAST_RUN = Path(".pytest_cache", "torchrig", "last-bench.json")
_GITIGNORE = LAST_RUN.parents[1] / ".gitignore"  # pytest writes it only in a folder that it made.


def outdate_reports(options: dict[str, Any]) -> None:
    """Or a run that cannot start would leave the last one's reports for CI to read."""
    record = BenchRecord(
        torchrig=torchrig.__version__,
        arguments=list(map(printable, credentials.masked(options["arguments"]))),
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        commit=None,
        check=options["check"],
        machine=describe_machine(),
    )
    own = options["json_file"] if options["style"] == "table" else None
    outputs.outdate(record, options | {"json": own})


class Outputs:
    """Every file and stream that a run was asked to write."""

    def __init__(self, record: BenchRecord, options: dict[str, Any]) -> None:
        self._record = record
        self._options = options
        self._style = options["style"]
        self._runs = options["num_runs"] or 1
        self._named_journal = named = options["json_file"] if self._style == "table" else None
        self._journal: Journal | None = Journal(record, named or LAST_RUN)
        if named and named.exists() and not named.is_file():
            raise click.UsageError("--json is rewritten as the run goes, so it must be a real file")

    def _add_row(self, path: Path, result: Result, *, as_operators: bool) -> None:
        """operator_benchmark adds to an earlier run's file. Our own format starts afresh."""
        has_header = len(self._record.results) > 1
        columns = bench_formats.CSV_COLUMNS
        row = bench_formats.csv_row(result)
        if as_operators:
            has_header |= path.is_file() and path.stat().st_size > 0
            columns = operator_formats.CSV_COLUMNS
            row = operator_formats.csv_row(result, self._runs)
        mode, header = ("a", "") if has_header else ("w", bench_formats.csv_line(columns))
        with writing_to(path), path.open(mode, encoding="utf-8", newline="") as file:
            file.write(header + row)

    def add(self, result: Result) -> None:
        self._record.results.append(result)
        self._save()
        path = self._options["output_csv"]
        if path:
            self._add_row(path, result, as_operators=True)
        path = self._options["csv_file"]
        if path:
            self._add_row(path, result, as_operators=self._style == "operator-benchmark")
        aibench = bool(self._options["report_aibench"])
        if self._style == "operator-benchmark" or aibench:
            if len(self._record.results) == 1:
                options = self._options
                tag = options["tag_filter"] or ",".join(options["tags"]) or "short"
                print(operator_formats.header(None if options["test_name"] else tag))
            text = "\n".join(operator_formats.text(result, self._runs, aibench))
            print(harmless(text), flush=True)

    def _save(self) -> None:
        try:
            if self._journal is not None:
                self._journal.update()
                if not self._named_journal and not _GITIGNORE.exists():
                    _GITIGNORE.write_text("*\n")
        except OSError:
            if self._named_journal:
                raise
            self._journal = None  # A read-only checkout need not stop a run.

    def _foreign(self, style: str) -> str:
        if style == "operator-benchmark":
            entries = operator_formats.as_json(self._record, self._runs)
        elif style == "github-action-benchmark":
            entries = bench_formats.github_action(self._record)
        else:
            name = self._options["benchmark_name"] or "PyTorch operator benchmark"
            entries = operator_formats.dashboard(self._record, name)
        return json.dumps(entries, indent=2) + "\n"

    def close(self) -> None:
        record = self._record
        options = self._options
        if options["junitxml"] and (record.errors or record.results):
            replace_file(options["junitxml"], bench_formats.junit(record))
        if not record.results and not (record.shard and record.complete):
            if record.errors and self._named_journal and self._journal is not None:
                self._save()  # A history needs to know that this commit could not be measured.
                self._journal.close()
            return
        self._save()
        if self._journal is not None:
            self._journal.close()
        for path, style in (
            (None if self._named_journal else options["json_file"], self._style),
            (options["output_json"], "operator-benchmark"),
            (options["output_json_for_dashboard"], "pytorch-dashboard"),
        ):
            if path:
                replace_file(path, self._foreign(style).encode())
        outputs.write(record, options)
        if self._style == "table":
            print("\n".join(bench_table.table(record)))
        elif self._style != "operator-benchmark":
            print(self._foreign(self._style), end="")
        click.echo("\n".join(bench_table.remarks(record)), err=self._style != "table")
