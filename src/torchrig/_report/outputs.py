"""Writing a record in each format that was asked for. Only those formats' code is loaded."""

from collections.abc import Mapping
from pathlib import Path

from torchrig._records import writing
from torchrig._records.bench import BenchRecord
from torchrig._records.files import replace_file
from torchrig._records.run import RunRecord


def write(record: BenchRecord | RunRecord, files: Mapping[str, Path | None]) -> None:
    if path := files.get("json"):
        writing.write(record, path)
    if path := files.get("markdown"):
        from torchrig._report import markdown

        replace_file(path, markdown.comment(record).encode())
    if path := files.get("html"):
        from torchrig._report.pages import bench_page, run_page

        page = bench_page.page(record) if isinstance(record, BenchRecord) else run_page.page(record)
        replace_file(path, page.encode())
