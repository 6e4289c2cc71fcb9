"""The terminal, the Markdown comment and the page tell the same things."""

import html

import pytest
from records import run_record

from torchrig._records import run
from torchrig._records.leaks import Kept, LeakCheck
from torchrig._report import markdown
from torchrig._report.pages import run_page
from torchrig._report.terminal import summary

REPORTS = {
    "terminal": lambda record: "\n".join(summary.in_full(record)),
    "markdown": markdown.comment,
    "page": lambda record: html.unescape(run_page.page(record)),
}


def failed(name, outcome, **more):
    failure = run.Failure(outcome=outcome, phase="call", message="it broke", details="")
    return run.TestRecord(id=name, outcome=outcome, failures=[failure], **more)


@pytest.mark.parametrize("report", REPORTS)
def test_each_report_has_the_command_the_holder_and_the_blame(report):
    kept = [Kept("cpu", 4000, 1, "mylib.py: HISTORY -> [3]")]
    record = run_record(
        [
            failed(
                "a",
                "leaked",
                reproduce="torchrig test a",
                leak_check=LeakCheck("leaked", {"cpu": 4000}, 10, kept),
            ),
            failed(
                "b",
                "failed",
                blame=run.Blame(verdict="order", culprits=["c"], command="torchrig test c b"),
            ),
        ]
    )
    record.notes.append("Some note.")
    record.faults.append("Some fault.")
    text = REPORTS[report](record)
    wanted = ["Repeat a failure: torchrig test a", "mylib.py: HISTORY", "fails after c"]
    wanted += ["see it: torchrig test c b", "Some note.", "ERROR: Some fault."]
    assert [each for each in wanted if each not in text] == []


def test_the_page_points_to_a_table_where_the_terminal_has_a_list():
    record = run_record([run.TestRecord(id="a", outcome="passed", pollution=["default dtype"])])
    assert "which no later test saw (see below)" in REPORTS["page"](record)


def test_the_hungriest_include_one_that_ran_out_of_memory():
    light = run.TestRecord(id="light", outcome="passed", peak_bytes={"resident": 1000})
    lines = list(summary.summary(run_record([light, failed("greedy", "out-of-memory")]), 1))
    assert "Out of memory, and so of unknown peak: greedy" in lines


def test_a_flood_of_notes_crowds_no_fault_out_of_the_comment():
    record = run_record([failed("a", "failed")])
    record.notes += [f"Note {number}" for number in range(20_000)]
    record.faults.append("Some fault.")
    text = markdown.comment(record)
    assert len(text) < 65_536
    assert "Some fault." in text
