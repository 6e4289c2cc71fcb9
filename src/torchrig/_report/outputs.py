"""Writing a record in each format that was asked for. Only those formats' code is loaded."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from torchrig._records import writing
from torchrig._records.bench import BenchRecord
from torchrig._records.files import is_our_output, replace_file
from torchrig._records.run import RunRecord

_WORDS = "The run did not finish."
_UNFINISHED = {
    "markdown": f"### {_WORDS}\n",
    "html": f"<!doctype html><title>torchrig</title><h1>{_WORDS}</h1>\n",
    "junitxml": '<testsuites><testsuite name="torchrig" tests="1" errors="1">'
    f'<testcase classname="torchrig" name="run"><error message="{_WORDS}"/></testcase>'
    "</testsuite></testsuites>\n",
}


def write(record: BenchRecord | RunRecord, files: Mapping[str, Path | None]) -> None:
    path = files.get("json")
    if path:
        writing.write(record, path)
    path = files.get("markdown")
    if path:
        from torchrig._report import markdown

        replace_file(path, markdown.comment(record).encode())
    path = files.get("html")
    if path:
        from torchrig._report.pages import bench_page, run_page

        page = bench_page.page(record) if isinstance(record, BenchRecord) else run_page.page(record)
        replace_file(path, page.encode())


def outdate(record: BenchRecord | RunRecord, files: Mapping[str, Path | None]) -> None:
    """Replace an earlier run's reports by ones that say that this run has not finished."""
    earlier = {kind: files.get(kind) for kind in ("json", *_UNFINISHED)}
    for kind, path in earlier.items():
        if path is None or not path.is_file() or is_our_output(path):
            continue
        with contextlib.suppress(OSError):  # The end of the run will say what cannot be written.
            if kind == "json":
                writing.write(record, path)
            else:
                replace_file(path, _UNFINISHED[kind].encode())
