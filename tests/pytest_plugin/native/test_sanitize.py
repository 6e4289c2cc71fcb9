"""`--sanitize`, on the CPU."""

import shutil
import textwrap

import pytest
from projects import ROOT

HEADER = "import torch\nfrom native import call\n"


def write(project, text):
    project.tests(HEADER + textwrap.dedent(text))


def test_fresh_memory_reads_as_nan_and_keeps_its_alignment(project):
    project.tests("""
        import torch
        @pytest.mark.parametrize("name", "float64 float32 float16 bfloat16 float8_e4m3fn".split())
        def test_it(name):
            x = torch.empty(7, dtype=getattr(torch, name))
            assert x.data_ptr() % 64 == 0 and x.float().isnan().all()
        def test_too_much():
            with pytest.raises(RuntimeError, match="allocate"): torch.empty(1 << 60, dtype=torch.int8)
    """)
    project.rig("--sanitize", "-j1").assert_passed(6)


def test_kinds_of_overrun_and_the_tests_after_them(kernels):
    write(
        kernels,
        """
        def test_before():
            call("fill", torch.zeros(2, 3), -2, 6, 1.0)
        def test_far():
            call("fill", torch.zeros(8), 10, 13, 1.0)
        def test_on_a_thread():
            thread = threading.Thread(target=lambda: call("fill", torch.zeros(9), 0, 10, 1.0))
            thread.start(); thread.join()
        def test_from_one_guard_to_another():
            x, out = torch.zeros(5), torch.zeros(5)
            ctypes.memmove(out.data_ptr(), x.data_ptr(), 24)
        def test_adding_to_a_guard():
            ctypes.c_float.from_address((x := torch.zeros(5)).data_ptr() + 20).value += 1
        def test_adding_before_the_start():
            ctypes.c_float.from_address((x := torch.zeros(8)).data_ptr() - 4).value += 1
        def test_adding_in_float64():
            x = torch.zeros(5, dtype=torch.float64)
            ctypes.c_double.from_address(x.data_ptr() + 40).value += 1
        def test_a_row_too_many(): call("fill", torch.zeros(4, 2048), 0, 5 * 2048, 1.0)
        def test_and_then_a_crash():
            call("fill", torch.zeros(7), 0, 8, 1.0)
            ctypes.string_at(0)
        def test_in_an_operator():
            torch.zeros(3, dtype=torch.int64)[torch.tensor([0])]
            torch.ops.ours.spill(torch.ones(2))
        @torch.library.custom_op("ours::spill", mutates_args=())
        def spill(x: torch.Tensor) -> torch.Tensor:
            call("fill", out := torch.empty(4, 4), 0, 17, 1.0)
            return out
        @pytest.mark.xfail
        def test_expected_to_fail():
            call("fill", torch.zeros(8), 0, 9, 1.0)
            assert False
        def test_sound(): call("fill", torch.zeros(8), 0, 8, 1.0)
    """,
    )
    run = kernels.rig("--sanitize", "-j1")
    assert run.outcomes["test_sound"] == "passed"
    said = {
        name: run.tests[name]["failures"][0]["message"]
        for name in run.tests
        if name != "test_sound"
    }
    assert said.pop("test_a_row_too_many").startswith("wrote at least 4096 bytes past the end")
    assert said == {
        "test_before": "wrote 8 bytes before the start of float32[2, 3] on cpu",
        "test_far": "wrote 12 bytes past the end of float32[8] on cpu, 8 bytes away from it",
        "test_on_a_thread": "wrote 4 bytes past the end of float32[9] on cpu",
        "test_from_one_guard_to_another": "wrote 4 bytes past the end of float32[5] on cpu",
        "test_adding_to_a_guard": "wrote 4 bytes past the end of float32[5] on cpu",
        "test_adding_before_the_start": "wrote 4 bytes before the start of float32[8] on cpu",
        "test_adding_in_float64": "wrote 8 bytes past the end of float64[5] on cpu",
        "test_and_then_a_crash": "wrote 4 bytes past the end of float32[7] on cpu",
        "test_in_an_operator": "wrote 4 bytes past the end of float32[4, 4] on cpu",
        "test_expected_to_fail": "wrote 4 bytes past the end of float32[8] on cpu",
    }
    assert "allocated at test_it.py:33 in spill" in run.failure("test_in_an_operator")["details"]


def test_the_search_for_the_line_takes_an_import_in_one_step(kernels):
    kernels.write("heavy.py", "import sys\nIS_STEPPED = sys._getframe().f_trace is not None")
    write(
        kernels,
        """
        def test_it():
            import heavy
            assert not heavy.IS_STEPPED
            call("fill", torch.zeros(8), 0, 9, 1.0)
    """,
    )
    details = kernels.rig("--sanitize").failure("test_it")["details"]
    assert "its guard was first broken by native.py" in details


def test_a_search_for_the_line_that_is_cut_short_says_so(kernels):
    write(
        kernels,
        """
        def test_it():
            if sys.gettrace(): os._exit(1)
            call("fill", torch.zeros(8), 0, 9, 1.0)
    """,
    )
    failure = kernels.rig("--sanitize").failure("test_it")
    assert failure["message"].startswith("wrote 4 bytes past the end")
    assert "did not get that far" in failure["details"]


@pytest.mark.parametrize("flags", [[], ["--sanitize"], ["--sanitize", "--start=spawn"]])
def test_the_marker_opts_in_and_out(kernels, flags):
    write(
        kernels,
        """
        @pytest.mark.rig(sanitize=True)
        def test_in(): call("fill", torch.zeros(8), 0, 9, 1.0)
        @pytest.mark.rig(sanitize=True)
        def test_filled(): assert torch.empty(10**7).isnan().all()
        @pytest.mark.rig(sanitize=False)
        def test_out(): assert not torch.empty(10**7).isnan().all()
    """,
    )
    run = kernels.rig("-j1", *flags)
    assert list(run.outcomes.values()) == ["failed", "passed", "passed"], run.output


def test_what_no_test_did_fails_the_run(kernels):
    write(
        kernels,
        """
        call("fill", torch.zeros(8), 0, 9, 1.0)
        def test_it(): pass
    """,
    )
    run = kernels.rig("--sanitize")
    assert (run.status, run.outcomes) == (1, {"test_it": "passed"})
    assert "as the tests were imported wrote 4 bytes past the end" in run.output


def test_a_workspace_from_the_import_that_is_read_unwritten(project):
    project.tests("""
        import torch
        OTHER = torch.empty(5)
        WORKSPACE = torch.empty(100)
        def test_it(): assert (WORKSPACE * 0).sum() == 0
    """)
    details = project.rig("--sanitize").failure("test_it")["details"]
    assert "passes without" in details
    assert "float32[100] on cpu that was never written.\n  allocated at test_it.py:7" in details


def test_a_failure_that_needs_an_earlier_test_is_not_put_down_to_the_fill(project):
    project.tests("""
        import torch
        SEEN = []
        def test_first(): SEEN.append(torch.empty(3))
        def test_second(): assert not SEEN
    """)
    run = project.rig("--sanitize", "-j1")
    assert (run.outcomes["test_second"], "passes without" in run.output) == ("failed", False)


def test_a_crash_or_a_hang_that_the_fill_brings_about(project):
    project.tests("""
        import torch
        def test_crash():
            if torch.empty(10**7)[-1].isnan(): ctypes.string_at(0)
        @pytest.mark.rig(timeout=2)
        def test_hang():
            if torch.empty(10**7)[-1].isnan(): hang()
        def test_crash_anyway(): ctypes.string_at(0)
        @pytest.mark.rig(crashes=True)
        def test_meant(): ctypes.string_at(0)
    """)
    run = project.rig("--sanitize", "-j2")
    assert list(run.outcomes.values()) == ["crashed", "timeout", "crashed", "passed"]
    said = [run.failure(name)["details"] for name in list(run.tests)[:3]]
    assert [each.startswith("passes without") for each in said] == [True, True, False]
    assert "in test_crash" in said[0]


def test_every_rank_is_covered(kernels):
    write(
        kernels,
        """
        import torch.distributed as dist
        @pytest.mark.rig(ranks=2)
        def test_overrun(): call("fill", torch.zeros(8), 0, 8 + dist.get_rank(), 1.0)
        @pytest.mark.rig(ranks=2)
        def test_unwritten():
            x = torch.empty(10**7) if dist.get_rank() else torch.zeros(1)
            assert x.sum() == 0
            dist.barrier()
    """,
    )
    run = kernels.rig("--sanitize", "-j2")
    assert run.failure("test_overrun")["message"].startswith("rank 1 wrote 4 bytes past the end")
    details = run.failure("test_unwritten")["details"]
    assert "passes without --sanitize, and fails with it: rank 1" in details
    assert "float32[10000000] on cpu that was never written" in details


def test_a_pass_without_it_does_not_stand_for_one_with_it(kernels, warm):
    write(kernels, "def test_it(): assert torch.empty(10**7).sum() == 0")
    warm.warm_up("--changed")
    run = warm.run("--changed", "--sanitize")
    assert "passes without" in run.failure("test_it")["message"]


def test_a_check_of_benchmarks(kernels):
    kernels.benchmarks("""
        import torch
        from native import call
        @benchmark(grid(end=[8, 9]))
        def case(end):
            out = torch.zeros(8)
            return lambda: call("fill", out, 0, end, 1.0)
        @benchmark
        def unwritten(): return lambda: torch.empty(10**7)
    """)
    run = kernels.bench("bench_it.py", "--check", "--sanitize")
    assert list(run.statuses.values()) == ["ok", "failed", "failed"], run.output
    assert "4 bytes past the end of float32[8] on cpu\n" in run.results["case[end=9]"]["message"]
    run = kernels.bench("bench_it.py", "--sanitize")
    assert (run.status, "add --check" in run.output) == (4, True)


def test_with_no_compiler_it_is_refused_and_other_runs_go_on(project):
    shutil.copytree(ROOT / "src", project.scratch / "src", ignore=shutil.ignore_patterns("*.so"))
    project.env["PYTHONPATH"] += f":{project.scratch / 'src'}"
    project.env["CC"] = "no-such-compiler"
    project.tests("def test_it(): ctypes.string_at(0)")
    run = project.rig("--sanitize")
    assert (run.status, len(run.output.strip().splitlines())) == (4, 1), run.output
    assert "it needs a C compiler" in run.output
    assert "in test_it" in project.rig().failure("test_it")["details"]
    project.tests("@pytest.mark.rig(sanitize=True)\ndef test_it(): pass")
    run = project.rig()
    assert (run.status, "Tests ran unsanitized" in run.output) == (1, True)
