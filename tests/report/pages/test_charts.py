"""What the charts of sweeps and of a history show."""

from records import at_commit, bench_record, result

from torchrig._bench.compare import saved
from torchrig._bench.history.assembling import history
from torchrig._report.pages import bench_page, history_page

CHARTS = """[...sweeps.children].map(chart => ({
    title: chart.layout.xaxis.title.text, labels: chart.layout.xaxis.ticktext, traces: chart.data,
    curvesEnd: chart.layout.yaxis.domain[1], crossesBegin: chart.layout.yaxis2.domain[0],
}))"""


def charts_of(open_page, record, **settings):
    return open_page(lambda: bench_page.page(record), **settings).evaluate(CHARTS)


def test_parameters_that_rise_together_make_one_whole_curve(open_page):
    sizes = [2**power for power in range(14)]
    cases = [
        result("op", params={"m": str(size), "n": str(size * 3), "dtype": dtype})
        for size in sizes
        for dtype in ("half", "float")
    ]
    by_size, by_dtype = charts_of(open_page, bench_record(cases))
    assert by_size["title"] == "m, and with it n"
    assert [trace["x"] for trace in by_size["traces"]] == [sizes, sizes]
    assert by_dtype["labels"] == ["half", "float"]


def test_arguments_that_make_no_grid_still_get_a_chart(open_page):
    rows = [(1, 1, 1), (1, 2, 2), (2, 1, 2), (2, 2, 1)]
    cases = [result("op", params=dict(zip("mnk", map(str, row), strict=True))) for row in rows]
    (chart,) = charts_of(open_page, bench_record(cases))
    assert chart["labels"] == ["1, 1, 1", "1, 2, 2", "2, 1, 2", "2, 2, 1"]


def test_shapes_keep_their_order_whatever_their_verdicts(open_page):
    shapes = ["(8, 8)", "(64, 64)", "(512, 512)"]

    def side(last):
        times = [(1, 1.01, 0.99), (1, 1.01, 0.99), (last, last * 1.01, last * 0.99)]
        pairs = zip(shapes, times, strict=True)
        return bench_record([result("op", each, params={"shape": shape}) for shape, each in pairs])

    (chart,) = charts_of(open_page, saved.compare(side(1), side(5), "main", 0.02))
    assert chart["labels"] == shapes
    assert chart["traces"][0]["y"] == [1, 1, 5]


def test_names_that_shorten_alike_are_still_apart(open_page):
    names = [f"organisation/{size}-instruct-v0.2-hf" for size in ("small", "base", "large")]
    cases = [result("op", params={"model": name}) for name in names]
    (chart,) = charts_of(open_page, bench_record(cases), width=390)
    assert chart["traces"][0]["x"] == [0, 1, 2]
    assert [
        name in text.replace("<br>", "")
        for name, text in zip(names, chart["traces"][0]["hovertext"], strict=True)
    ] == [True] * 3


def test_each_variant_has_its_own_colour_and_its_cross_is_clear_of_the_curves(open_page):
    cases = [result("op", params={"n": n}, variant=f"v{v}") for n in "12" for v in range(12)]
    cases.append(result("op", (), params={"n": "3"}, variant="v11", status="crashed"))
    (chart,) = charts_of(open_page, bench_record(cases))
    *curves, cross = chart["traces"]
    colours = {each["name"]: each["marker"]["color"] for each in curves}
    assert len(set(colours.values())) == 12
    assert (cross["name"], cross["marker"]["color"]) == ("v11 failed", colours["v11"])
    assert chart["curvesEnd"] <= chart["crossesBegin"] < 1


def test_rows_say_which_file_they_are_from(open_page):
    cases = [result(name, location=f"bench_{name}.py:3") for name in "ab"]
    page = open_page(lambda: bench_page.page(bench_record(cases)))
    page.get_by_role("searchbox").fill("bench_b.py")
    assert page.locator("#cases tr.row td:last-child").all_text_contents() == ["bench_b.py"]


def test_a_history_opens_on_a_step_and_keeps_titles_as_text(open_page):
    records = [
        at_commit(n, ratio=1.1 if n == 5 else 1.0, held_bytes=1000 if n < 8 else 3000)
        for n in range(1, 11)
    ]
    records[4].commit_facts.title = "<img src=x onerror=alert(1)>"
    page = open_page(lambda: history_page.page(history(records)), width=390)
    lines = (
        "[...document.querySelectorAll('.js-plotly-plot')].map(c => c.layout.shapes.map(s => s.x0))"
    )
    assert page.evaluate(lines) == [[4], [7]]
    assert "<img src=x" in page.locator("#steps tr.row").nth(1).text_content()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
