"""The report pages, in a real browser, and the Markdown, through a real parser."""

import json

from markdown_it import MarkdownIt
from records import bench_record, result, run_record, save

from torchrig._bench.compare import saved
from torchrig._records import run
from torchrig._report import markdown

NASTY = '</script><img src=x onerror=alert(1)><a href="http://localhost/">a</a> | `x` @you **{{ 7 }}** <!--'


def first_cells(page, table):
    return page.locator(f"#{table} tr.row td:first-child").all_text_contents()


def comparison(count):
    def side(slowed):
        sweep = [{"n": str(2 ** (n % 10)), "copy": str(n // 10)} for n in range(count)]
        results = [
            result("op", [t * int(each["n"]) for t in (1, 1.01, 0.99)], params=each)
            for each in sweep
        ]
        named = [
            result(NASTY, [slowed * t for t in (1, 1.01, 0.99)], params={NASTY: NASTY + each})
            for each in "ab"
        ]
        return bench_record(
            [*results, *named, result("broken", [], status="failed", message=NASTY)]
        )

    return saved.compare(side(1), side(3), NASTY, 0.02)


def show(project, record):
    page = project.path / "page.html"
    shown = project.run("torchrig", "show", save(record, project.path / "run.json"), "--html", page)
    assert shown.status == 0, shown.output
    return page


def test_a_comparison_of_ten_thousand_cases(project, visit):
    page = visit(show(project, comparison(10_000)))
    assert NASTY in page.text_content("h1")
    assert (len(first_cells(page, "cases")), page.text_content(".count")) == (
        50,
        "1 to 50 of 10003",
    )
    assert page.locator("#ratios .point").count() == 30
    page.select_option("#benchmark", "op")
    assert page.locator("#sweeps .js-plotly-plot").count() == 2
    page.get_by_role("button", name="Next").click()
    assert first_cells(page, "cases")[0] == "op[n=256,copy=4]"
    page.get_by_role("button", name="median").click()
    assert first_cells(page, "cases")[0].startswith("op[n=512,")
    page.get_by_role("searchbox").fill("N=64, copy=999")
    assert first_cells(page, "cases") == ["op[n=64,copy=999]"]
    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="2 slower").click()
    assert first_cells(page, "cases") == [f"{NASTY}[{NASTY}={NASTY}{each}]" for each in "ab"]
    assert page.locator(".distribution path.box").count() == 6
    assert page.locator("#ratios .ytick").first.text_content().startswith("</script><img")
    assert page.locator("img, main a:not(.modebar-btn)").count() == 0


def test_a_real_test_run(project, visit):
    project.tests(f"""
        def test_fine(): pass
        def test_hungry(): b"x" * 200_000_000
        @pytest.mark.parametrize("text", [{NASTY!r}])
        def test_dies(text):
            print(text, flush=True)
            segfault()
    """)
    project.rig("-j2", "--html=page.html")
    page = visit(project.path / "page.html")
    assert page.text_content("h1") == "Tests: 2 passed, 1 crashed"
    assert first_cells(page, "failures") == [f"test_it.py::test_dies[{NASTY}]"]
    for part in ("SIGSEGV", "in test_dies", "reproduce: torchrig test", f"call\n{NASTY}"):
        assert part in page.text_content("#failures pre")
    assert page.locator("#timeline .scatterlayer .js-line").count() == 3
    page.locator("#tests").get_by_role("button", name="resident rise").click()
    assert first_cells(page, "tests")[0] == "test_it.py::test_hungry"
    assert page.locator("#rankings h2").all_text_contents() == [
        "Slowest",
        "Hungriest, by resident rise",
    ]
    assert page.locator("img, main a:not(.modebar-btn)").count() == 0
    shown = project.run(
        "torchrig",
        "show",
        project.scratch.joinpath("record.json").rename(project.path / "run.json"),
    )
    assert "CRASHED test_it.py::test_dies" in shown.output
    assert shown.last_line == "2 passed, 1 crashed"


def test_ten_thousand_tests_and_a_leak(project, visit):
    from torchrig._records.leaks import Kept, LeakCheck

    tests = [
        run.TestRecord(
            id=f"t{n}", outcome="passed", started_s=n / 2, duration_s=n / 1e4, worker=f"gw{n % 2}"
        )
        for n in range(10_000)
    ]
    tests[7].leak_check = LeakCheck(
        "leaked", {"cpu": 4000}, 10, [Kept("cpu", 4000, 1, NASTY, line="a.py:3")]
    )
    page = visit(show(project, run_record(tests)))
    assert page.locator("#leaks tr.row td").all_text_contents() == [
        "t7",
        "leaked",
        "4 kB on cpu",
        NASTY,
    ]
    assert "allocated at a.py:3" in page.text_content("#leaks pre")
    assert page.locator("#timeline .ytick").all_text_contents() == ["gw0", "gw1"]
    assert page.locator("#rankings .ytick").first.text_content() == "t9999"


def test_markdown_keeps_text_as_text_and_fits_in_a_comment():
    failure = run.Failure(outcome="failed", phase="call", message=NASTY, details="")
    tests = run_record([run.TestRecord(id=NASTY, outcome="failed", failures=[failure])] * 2000)
    for record in (comparison(2000), tests):
        text = markdown.comment(record)
        assert len(text) < 65_536
        assert " more." in text
        tokens = [
            child
            for token in MarkdownIt().enable("table").parse(text)
            for child in token.children or ()
        ]
        assert {token.type for token in tokens} == {"text", "code_inline"}
        assert NASTY in [token.content for token in tokens if token.type == "code_inline"]
        assert not any("@you" in token.content for token in tokens if token.type == "text")


def test_markdown_leaves_colours_out():
    failure = run.Failure(outcome="failed", phase="call", message="\x1b[31mred\x1b[0m", details="")
    record = run_record([run.TestRecord(id="it", outcome="failed", failures=[failure])])
    assert "`red`" in markdown.comment(record)


def test_a_memory_timeline(project, visit):
    def event(**fields):
        return {"pid": 1, "tid": 1, **fields}

    events = [
        event(ph="X", cat="module", name=name, ts=n * 50_000, dur=49_999)
        for n, name in enumerate([NASTY, "b.c"])
    ]
    for step in range(100_000):
        size = (10**6 if step // 2 == 40_000 else 1000) * (-1 if step % 2 else 1)
        events.append(event(ph="i", name="[memory]", ts=step, args={"Addr": 1, "Bytes": size}))
    project.write("t.json", json.dumps(events))
    project.run("torchrig", "show", "t.json", "--html=page.html")
    page = visit(project.path / "page.html")
    assert page.locator("#timeline .annotation").text_content() == "peak: 1 MB"
    assert sorted(
        each[:9] for each in page.locator("#timeline .legendtext").all_text_contents()
    ) == ["</script>", "b"]
    assert page.locator("#alive tr.row td").all_text_contents() == [
        "1 MB",
        "1",
        "activation",
        "b.c",
        "(no operator)",
        "",
    ]
    highest = "Math.max(...document.getElementById('timeline').data.flatMap(trace => trace.y))"
    assert page.evaluate(highest) == 10**6
    box = page.locator("#timeline .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 50, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 100, steps=3)
    page.mouse.up()
    page.locator("#timeline .annotation").wait_for(state="detached")
    assert page.evaluate(highest) == 1000
    assert page.locator("img, main a:not(.modebar-btn)").count() == 0
