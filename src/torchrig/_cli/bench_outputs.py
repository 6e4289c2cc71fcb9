"""Where a benchmark run's results go, as they come and at the end."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from torchrig._cli.options import write_reports
from torchrig._records.bench import BenchRecord, Result
from torchrig._records.files import replace_file, writing_to
from torchrig._records.writing import Journal
from torchrig._report import bench_formats, operator_formats
from torchrig._report.terminal import bench_table
from torchrig._report.text import harmless

LAST_RUN = Path(".pytest_cache", "torchrig", "last-bench.json")


class _Csv:
    def __init__(
        self, path: Path, columns: tuple[str, ...], row: Callable[[Result], str], *, append: bool
    ) -> None:
        self._path, self._columns, self._row = path, columns, row
        self._begun = append and path.is_file() and path.stat().st_size > 0

    def add(self, result: Result) -> None:
        mode = "a" if self._begun else "w"
        with writing_to(self._path), self._path.open(mode, encoding="utf-8", newline="") as file:
            file.write(
                ("" if self._begun else bench_formats.csv_line(self._columns)) + self._row(result)
            )
        self._begun = True


class Outputs:
    def __init__(self, record: BenchRecord, options: dict[str, Any]) -> None:
        self._record = record
        self._options = options
        self._style = style = options["style"]
        self._runs = runs = options["num_runs"] or 1
        self._named_journal = options["json_file"] if style == "table" else None
        self._journal: Journal | None = Journal(record, self._named_journal or LAST_RUN)
        if (
            self._named_journal
            and self._named_journal.exists()
            and not self._named_journal.is_file()
        ):
            raise click.UsageError("--json is rewritten as the run goes, so it must be a real file")

        def operator_csv(path: Path) -> _Csv:
            row = lambda result: operator_formats.csv_row(result, runs)  # noqa: E731
            return _Csv(path, operator_formats.CSV_COLUMNS, row, append=True)

        self._csvs = [operator_csv(path)] if (path := options["output_csv"]) else []
        if (path := options["csv_file"]) and style == "operator-benchmark":
            self._csvs.append(operator_csv(path))
        elif path:
            self._csvs.append(
                _Csv(path, bench_formats.CSV_COLUMNS, bench_formats.csv_row, append=False)
            )

    def add(self, result: Result) -> None:
        self._record.results.append(result)
        self._save()
        for each in self._csvs:
            each.add(result)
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
        record, options = self._record, self._options
        if options["junitxml"] and (record.errors or record.results):
            replace_file(options["junitxml"], bench_formats.junit(record))
        if not record.results and not (record.shard and record.complete):
            return
        self._save()
        if self._journal is not None:
            self._journal.close()
            if not self._named_journal:
                with (
                    contextlib.suppress(OSError),
                    (LAST_RUN.parent / ".gitignore").open("x") as file,
                ):
                    file.write("*\n")
        for path, style in (
            (None if self._named_journal else options["json_file"], self._style),
            (options["output_json"], "operator-benchmark"),
            (options["output_json_for_dashboard"], "pytorch-dashboard"),
        ):
            if path:
                replace_file(path, self._foreign(style).encode())
        write_reports(record, options)
        if self._style == "table":
            print("\n".join(bench_table.table(record)))
        elif self._style != "operator-benchmark":
            print(self._foreign(self._style), end="")
        click.echo("\n".join(bench_table.remarks(record)), err=self._style != "table")
