"""What only a real GPU can show: kernels that compute, take time and fill CUPTI's buffers."""

import pytest
from repositories import commit

pytestmark = [pytest.mark.gpu, pytest.mark.cuda]


def test_a_graph_replays_rightly_between_leak_checks(project):
    project.tests("""
        import torch
        @pytest.fixture(scope="module")
        def captured():
            x, graph = torch.ones(256, 256, device="cuda"), torch.cuda.CUDAGraph()
            x @ x
            with torch.cuda.graph(graph): y = x @ x
            return x, y, graph
        @pytest.mark.parametrize("n", range(4))
        def test_replay(captured, n):
            x, y, graph = captured
            other = torch.full((1 << 23,), 7.0, device="cuda")
            x.fill_(n)
            graph.replay()
            assert y.unique().tolist() == [256 * n * n] and other.unique().tolist() == [7]
    """)
    project.rig("--leaks", "-j1").assert_passed(4)


def test_autotuning_is_neither_counted_nor_a_leak(project):
    project.tests("""
        import torch, torchrig, torch._inductor.utils
        def test_it():
            x = torch.randn(512, 512, device="cuda")
            step = torch.compile(lambda x: (x.sin() + 1).sum(0), mode="max-autotune-no-cudagraphs")
            with torch._inductor.utils.fresh_cache(), torchrig.count() as first: step(x)
            with torchrig.count() as second: step(x)
            assert first["cuda.kernels"] == second["cuda.kernels"] > 0
    """)
    project.rig("--leaks", "-j1").assert_passed(1)


@pytest.mark.parametrize("step", ["x + x", "x @ x"])
def test_the_device_time_agrees_with_tritons(project, step):
    set_up = "x = torch.randn(4096, 4096, device='cuda', dtype=torch.half)"
    project.benchmarks(f"""
        import torch
        @benchmark(devices=["cuda"])
        def case(device):
            {set_up}
            return lambda: {step}
    """)
    (result,) = project.bench(".", "--budget=0").results.values()
    by_triton = project.python(f"""
        import torch, triton.testing
        {set_up}
        print(triton.testing.do_bench(lambda: {step}, return_mode="median") / 1000)
    """)
    assert result["device_median_s"] == pytest.approx(float(by_triton.output), rel=0.2)


def test_a_slower_case_is_explained_by_its_kernels(project):
    project.benchmarks("""
        import lib, torch
        @benchmark(devices=["cuda"])
        def case(device):
            torch.empty(1, device=device)
            return lambda: torch.cuda._sleep(lib.CYCLES)
    """)
    project.write("lib.py", "CYCLES = 200_000")
    commit(project)
    project.write("lib.py", "CYCLES = 2_000_000")
    run = project.bench(".", "--against=main")
    assert "kernel spin_kernel" in run.output


def test_running_out_inside_cublas_earns_a_run_alone(project):
    project.tests("""
        import torch
        def test_holds():
            meet("has a context")
            free, _ = torch.cuda.mem_get_info()
            x = torch.empty(free - (6 << 20), dtype=torch.int8, device="cuda")
            meet("full")
            meet("tried")
        def test_crowded():
            x = torch.ones(8, 8, device="cuda")
            torch.empty(1 << 27, dtype=torch.int8, device="cuda")  # The cache keeps it.
            if not first_time(): return (x @ x) is None or None
            meet("has a context", "other")
            meet("full", "other")
            try: x @ x
            finally: meet("tried", "other")
    """)
    project.env["STANDIN_CUBLAS_MIB"] = "100"
    run = project.rig("-j2", "--timeout=60")
    run.assert_passed(2)
    assert run.tests["test_crowded"]["ran_again_alone"]


def test_a_count_that_overflows_cupti_raises(project):
    project.env["KINETO_CONFIG"] = str(
        project.write("config", "ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=1")
    )
    run = project.python("""
        import torch, torchrig
        x = torch.ones(1, device="cuda")
        with torchrig.count() as ran:
            for _ in range(60_000): x.add_(1)
        print(ran["cuda.kernels"])
    """)
    assert run.output == "60000\n" or "CUPTI's buffers filled up" in run.output, run.output
