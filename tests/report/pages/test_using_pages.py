"""The pages, as a person uses them: by keyboard, on a phone, in the dark, and to find a cause."""

import pytest
import torch
from records import bench_record, result, run_record
from torch import nn

import torchrig
from torchrig._bench.compare import saved
from torchrig._records import run
from torchrig._records.shards import Shard
from torchrig._report.pages import bench_page, run_page, trace_page
from torchrig._report.terminal import trace_summary

COMMAND = "torchrig test --seed 1 'test_it.py::test_both[a b]'"


def failure(phase, message, **more):
    return run.Failure(outcome="failed", phase=phase, message=message, details=message, **more)


def of_tests():
    both = [failure("call", "\x1b[31mred\x1b[0m alert"), failure("teardown", "left open")]
    tests = [
        run.TestRecord(id="both", outcome="failed", failures=both, reproduce=COMMAND),
        run.TestRecord(
            id="long" * 40, outcome="failed", failures=[failure("call", "word " * 9000)]
        ),
        run.TestRecord(id="dirty", outcome="passed", pollution=["default dtype"], started_s=0),
    ]
    error = run.CollectionError(id="broken.py", failure=failure("", "no", output="printed first"))
    used = run.Tolerance("a.py:1", 40.0, False, "both", 0.1, 0.1)
    return run_page.page(run_record(tests, collection_errors=[error], tolerances=[used]))


def of_benchmarks():
    def side(last):
        sweep = [
            result("op", params={"n": n, "k": k}, variant=variant, location="a.py:1")
            for n in "123456"
            for k in "123456"
            for variant in ("ours", "rival")
        ]
        twins = [result("op", params={"m": m}, location="b.py:1") for m in "12"]
        return bench_record(
            [*sweep, *twins, result("op", params={"m": "3"}, location="b.py:1", **last)]
        )

    broken = side({"times": [], "status": "failed", "message": "it broke"})
    return bench_page.page(saved.compare(side({}), broken, "main", 0.02))


def of_trace():
    with torchrig.trace() as trace:
        model = nn.Sequential(
            nn.Sequential(nn.Linear(500, 500), nn.Linear(500, 100)), nn.Linear(100, 1)
        )
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(8, 500)).sum().backward()
        optimizer.step()
    return trace_page.page("step", *trace._found)


def rows(page, table):
    return [row.locator("td").all_text_contents() for row in page.locator(f"#{table} tr.row").all()]


@pytest.mark.parametrize("make", [of_tests, of_benchmarks, of_trace])
def test_on_a_phone_in_the_dark(open_page, make):
    page = open_page(make, width=390, theme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    dark = "rgb(20, 24, 30)"
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == dark
    for plot in page.locator(".js-plotly-plot").all():
        assert plot.locator(".main-svg").first.evaluate("svg => svg.style.background") == dark
        assert plot.locator(".nsewdrag").first.bounding_box()["width"] > 150


def test_the_keyboard_opens_a_row_and_gets_past_it(open_page):
    page = open_page(of_tests)
    (row := page.locator("#failures tr.row").nth(1)).focus()
    page.evaluate("addEventListener('keydown', event => window.kept = event.defaultPrevented)")
    page.keyboard.press("Control+c")
    assert page.evaluate("kept") is False
    page.keyboard.press("Enter")
    assert row.get_attribute("aria-expanded") == "true"
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.textContent") == "Copy"
    page.keyboard.press("Enter")
    (search := page.get_by_role("searchbox").first).focus()
    page.keyboard.press("Control+v")
    assert search.input_value() == COMMAND


def test_the_run_page_opens_on_all_the_evidence(open_page):
    page = open_page(of_tests)
    assert "printed first" in page.text_content("#failures pre")
    assert rows(page, "failures")[1][2:] == [
        "call, teardown",
        "call: red alert\nteardown: left open",
    ]
    assert page.locator("#failures tr.row").nth(2).bounding_box()["height"] < 120
    assert rows(page, "pollution") == [["dirty", "default dtype"]]
    assert page.locator("#pollution").is_visible()
    assert page.evaluate("shares.data[0].hovertext") == ["a.py:1<br>40"]


def test_the_benchmark_page_leads_with_a_new_failure_and_keeps_rivals_together(open_page):
    page = open_page(of_benchmarks)
    assert (rows(page, "cases")[0][0], page.locator("tr.row.new").count()) == ("op[m=3]", 1)
    assert "it broke" in page.text_content("#cases pre")
    assert sorted(page.locator("#benchmark option").all_text_contents()) == [
        "op in a.py",
        "op in b.py",
    ]
    traces = (
        "[...sweeps.children].flatMap(chart => chart.data).map(t => [t.name, t.marker.color, t.x])"
    )
    page.select_option("#benchmark", "op in a.py")
    found = [(name.split()[0], colour) for name, colour, _ in page.evaluate(traces)]
    assert len(set(found)) == len({colour for _, colour in found}) == 2
    assert found.count(found[0]) == len(found) / 2
    page.select_option("#benchmark", "op in b.py")
    assert [x for name, _, x in page.evaluate(traces) if name == "failed"] == [[3]]


def test_the_trace_page_says_which_module_holds_the_peak(open_page):
    page = open_page(of_trace)
    page.fill("#depth", "2")
    by_module = {name: rest for name, *rest in rows(page, "by-module")}
    assert (by_module["0.0"][0], by_module["0.1"][0]) == ("2 MB", "401 kB")
    page.fill("#depth", "1")
    assert {name: size for name, size, *_ in rows(page, "by-module")}["0"] == "2.4 MB"
    assert {name: size for name, size, _ in rows(page, "by-kind")}["optimizer"] == "2.41 MB"
    assert all(module for _, _, _, module, *_ in rows(page, "alive"))
    assert page.evaluate("timeline.layout.shapes.filter(each => each.type === 'rect').length") == 3
    page.select_option("#stacking", "kind")
    page.locator("#timeline .nsewdrag").hover(position={"x": 5, "y": 100})
    box = page.locator("#timeline .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 2, box["y"] + 100)
    page.locator("#timeline .hoverlayer").get_by_text("parameter: 1.2 MB").wait_for()


def many_steps():
    with torchrig.trace() as trace:
        model = nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 50))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(40):
            model(torch.ones(8, 50)).sum().backward()
            optimizer.step()
    return trace._found


def test_the_trace_pages_totals_are_the_terminals(open_page):
    found = many_steps()
    page = open_page(lambda: trace_page.page("steps", *found))
    printed = {" ".join(line.split()) for line in trace_summary.summary(*found)}
    for table in ("by-kind", "by-line"):
        for name, size, share in rows(page, table):
            assert f"{size} {share} {name}" in printed


def test_the_timeline_opens_on_every_step_and_zooms_by_keyboard(open_page):
    spans, pools = many_steps()
    spans.start -= 1e8  # As after long imports.
    page = open_page(lambda: trace_page.page("steps", spans, pools))
    start, end = page.evaluate("timeline.layout.xaxis.range")
    assert start > 0.9 * end
    assert page.evaluate("timeline.data.find(each => each.name === 'optimizer').x.length") == 3 * 40
    page.locator("#timeline").press("+")
    near, far = page.evaluate("timeline.layout.xaxis.range")
    assert far - near == pytest.approx((end - start) / 2)
    page.locator("#timeline").press("Home")
    assert page.evaluate("timeline.layout.xaxis.range") == [start, end]


def test_a_shards_page_says_so_and_leads_with_new_failures(open_page):
    numpys = [failure("call", "AssertionError: \nArrays are not equal\nmore")]
    tests = [
        run.TestRecord(id=name, outcome="failed", failures=numpys, change=name, reproduce="a '  b'")
        for name in ("fails-alike", "newly-fails")
    ]
    record = run_record(tests, unchanged=["left out"], baseline="main", shard=Shard(2, 3))
    page = open_page(lambda: run_page.page(record))
    assert "in shard 2/3 alone" in page.text_content("h1")
    assert [row[0] for row in rows(page, "failures")] == ["newly-fails", "fails-alike"]
    assert rows(page, "failures")[0][3] == "AssertionError: Arrays are not equal"
    assert rows(page, "tests")[-1][:2] == ["left out", "unchanged"]
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("getSelection().toString()") == "a '  b'"


def test_a_row_that_is_cut_can_be_read_whole(open_page):
    row = open_page(of_tests).locator("#failures tr.row").nth(2)
    cut = row.bounding_box()["height"]
    row.press("Enter")
    assert row.bounding_box()["height"] > 10 * cut


def test_a_phone_keeps_the_verdict_in_view_and_a_theme_keeps_the_filter(open_page):
    page = open_page(of_benchmarks, width=390)
    box = page.locator("#cases td.toned").first.bounding_box()
    assert box["x"] + box["width"] <= 390
    page.get_by_role("searchbox").fill("m=2")
    with page.expect_event("load"):
        page.emulate_media(color_scheme="dark")
    assert [row[0] for row in rows(page, "cases")] == ["op[m=2]"]


def test_a_collection_error_has_a_command_to_copy(open_page, project):
    project.tests("import absent")
    assert project.rig("--html=run.html").status == 2
    page = open_page((project.path / "run.html").read_text)
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("getSelection().toString()").endswith(" test_it.py")
