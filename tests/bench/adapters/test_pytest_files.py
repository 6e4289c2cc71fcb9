"""Files that were written for pytest-benchmark."""

import json

import pytest
from repositories import commit

CONFTEST = """
    @pytest.fixture(params=[2, 3])
    def size(request):
        yield request.param
        note("torn down")
    @pytest.fixture
    def timed(benchmark): return benchmark
    def pytest_benchmark_update_machine_info(config, machine_info): pass
"""
TESTS = """
    from pytest_benchmark.fixture import BenchmarkFixture
    def test_plain(): note("plain")
    @pytest.mark.benchmark(group="sums", min_rounds=3)
    def test_sum(benchmark: BenchmarkFixture, size, tmp_path):
        (file := tmp_path / "x").write_text("x" * size)
        assert benchmark(file.read_text, encoding="ascii") == "x" * size
        file.unlink()
        benchmark.extra_info.update(size=size, mean=benchmark.stats.stats.mean > 0, odd=range(2))
    class TestMore:
        def test_through_a_fixture(self, timed):
            @timed
            def result(): return 4
            assert result == 4
        def test_pedantic(self, benchmark):
            def setup():
                time.sleep(0.004)
                return ([1],), {}
            after = []
            assert benchmark.pedantic(list.pop, setup=setup, teardown=after.append, rounds=2) == 1
            assert len(after) > 1 and not any(after)
"""


@pytest.mark.parametrize("is_installed", [True, False])
def test_the_cases_are_those_of_pytest_benchmark(project, is_installed):
    project.write("pytest.ini", "[pytest]\naddopts = --strict-markers --benchmark-warmup off")
    project.tests(CONFTEST, "benchmarks/conftest.py")
    project.tests(TESTS, "benchmarks/ops_test.py")
    if is_installed:
        pytest.importorskip("pytest_benchmark", "5.2", "its pedantic has no teardown")
        project.run("pytest", "-p", "benchmark", "--benchmark-max-time=0.001", "--benchmark-json=j")
        theirs = [
            each["fullname"] for each in json.loads((project.path / "j").read_text())["benchmarks"]
        ]
        del project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
        assert project.bench("--list").output.split() == theirs
        project.notes()
    else:
        project.write(
            "hidden/sitecustomize.py", "import sys\nsys.modules['pytest_benchmark'] = None"
        )
        project.env["PYTHONPATH"] += f":{project.path / 'hidden'}"
    run = project.bench()
    assert (run.status, list(run.statuses.values())) == (0, ["ok"] * 4), run.output
    first = run.results["benchmarks/ops_test.py::test_sum[2]"]
    assert (first["params"], first["tags"]) == ({"size": "2"}, ["sums"])
    assert first["extra_info"] == {"size": 2, "mean": True, "odd": "range(0, 2)"}
    assert run.results["benchmarks/ops_test.py::TestMore::test_pedantic"]["median_s"] < 0.004
    assert project.notes() == ["torn down"] * 8


def test_each_way_that_a_test_can_end(project):
    project.tests("""
        @pytest.fixture
        def breaks():
            yield
            raise OSError("in teardown")
        def test_wrong(benchmark): assert benchmark(int) == 1
        def test_raises(benchmark): benchmark(lambda: 1 / 0)
        def test_teardown(benchmark, breaks): benchmark(int)
        def test_fails(benchmark): pytest.fail("on purpose")
        def test_lacks(benchmark, missing): pass
        def test_crashes_after(benchmark): benchmark(int); segfault()
        @pytest.mark.skip(reason="not today")
        def test_skips(benchmark): pass
        def test_unused(benchmark): pass
    """)
    for flags in ([], ["--check"]):
        run = project.bench("test_it.py", *flags)
        found = {name.rpartition("_it.py::test_")[2]: each for name, each in run.results.items()}
        for name, status, said in [
            ("wrong", "failed", "assert 0 == 1"),
            ("raises", "failed", "ZeroDivisionError"),
            ("teardown", "failed", "in teardown"),
            ("fails", "failed", "on purpose"),
            ("lacks", "failed", "fixture 'missing' not found"),
            ("crashes_after", "crashed", "SIGSEGV"),
            ("skips", "skipped", "not today"),
            ("unused", "skipped", "did not call"),
        ]:
            assert (found[name]["status"], said in found[name]["message"]) == (status, True), (
                run.output
            )
        assert run.status == 1
    for source, said in [("import missing", "ModuleNotFoundError"), ("def (", "SyntaxError")]:
        project.write("more/test_bad.py", f"{source}\ndef test_it(benchmark): pass")
        run = project.bench("more")
        assert (run.status, f"more/test_bad.py:1: {said}" in run.output) == (1, True), run.output


def test_in_shards_against_a_ref_from_inside_the_package(project):
    project.write("mylib/__init__.py", "def work(): return sum(range(100))")
    project.write("mylib/tests/__init__.py", "")
    project.write("mylib/tests/test_speed.py", "def test_old(benchmark): pass")
    project.write("conftest.py", "")
    commit(project)
    project.write("mylib/__init__.py", "def work(): return sum(range(20_000))")
    project.tests("import mylib\n@pytest.fixture\ndef work(): return mylib.work", "conftest.py")
    source = "@pytest.mark.parametrize('n', 'ab')\ndef test_it(benchmark, work, n): benchmark(work)"
    project.tests(source, "mylib/tests/test_speed.py")
    found = {}
    for shard in ("1/2", "2/2"):
        flags = "--against=HEAD", "--budget=20", "--margin=300", f"--shard={shard}"
        found |= (run := project.bench("mylib", *flags)).results
        assert (run.status, len(run.results)) == (1, 1), run.output
    assert [each["verdict"] for each in found.values()] == ["slower"] * 2


def test_versions_that_share_a_file_run_in_turn_and_a_rare_failure_stands(project):
    project.tests("""
        def test_shares(benchmark):
            open("shared", "w").close()
            benchmark(int)
            os.unlink("shared")
        def test_rare(benchmark):
            benchmark(int)
            assert not first_time()
    """)
    results = project.bench("test_it.py", "--noise").results
    shares, rare = (results[f"test_it.py::test_{name}"] for name in ("shares", "rare"))
    assert (shares["status"], shares["baseline"]["status"]) == ("ok", "ok")
    assert any("passes alone" in each for each in shares["warnings"])
    assert {rare["status"], rare["baseline"]["status"]} == {"ok", "failed"}
