"""Each counter moves where it should and stays where it should not. Real torch, in this process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kineto_events import call, stretch
from torch.nn import functional as F

import torchrig
from torchrig._probes.profiling import profiler, routes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def counted(call, *prefixes):
    with torchrig.count() as ran:
        call()
    return {name: ran[name] for name in ran if name.startswith(prefixes)}


@pytest.mark.parametrize("fullgraph", [False, True])
def test_frames_recompiles_and_runs(fresh_dynamo, fullgraph):
    graphs = []
    step = torch.compile(
        lambda x: x.sin(),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=fullgraph,
    )
    x = torch.ones(3)
    names = "compile.", "aten::sin"
    assert counted(lambda: step(x), *names) == {
        "compile.frames": 1,
        "compile.executed": 1,
        "aten::sin": 1,
    }
    assert counted(lambda: (step(x), step(x)), "compile.") == {"compile.executed": 2}
    assert counted(lambda: step(x.double()), "compile.") == {
        "compile.frames": 1,
        "compile.recompiles": 1,
        "compile.executed": 1,
    }
    assert counted(x.sin, "compile.") == {}
    assert len(graphs) == 2


def test_graph_breaks_survive_a_clearing_of_dynamos_counters(fresh_dynamo):
    @torch.compile(backend="eager")
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    with torchrig.count() as ran:
        broken(torch.ones(3))
        torch._dynamo.utils.counters.clear()
    assert (ran["compile.graph_breaks"], ran["compile.executed"]) == (1, 2)
    assert "graph break: Call to `torch._dynamo.graph_break()`" in repr(ran)
    assert counted(lambda: broken(torch.ones(3)), "compile.") == {"compile.executed": 2}


@pytest.mark.skipif(torch.__version__ >= (2, 13), reason="this torch can count them")
def test_an_older_torch_refuses_to_count_fallbacks():
    with torchrig.count() as ran, pytest.raises(KeyError, match="cannot count"):
        ran["compile.fallbacks"]


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="this torch cannot count them")
def test_a_function_past_the_recompile_limit(fresh_dynamo):
    step, x = torch.compile(lambda x, name: x + len(name), backend="eager"), torch.ones(3)
    with torch._dynamo.config.patch(recompile_limit=2), torchrig.count() as ran:
        for name in "abcd":
            step(x, name)
    assert [
        ran[f"compile.{name}"] for name in ("frames", "recompiles", "executed", "fallbacks")
    ] == [2, 1, 2, 2]
    assert "name == 'a'" in repr(ran)
    assert counted(lambda: step(x, "e"), "compile.") == {"compile.fallbacks": 1}
    assert counted(lambda: step(x, "a"), "compile.") == {"compile.executed": 1}


def test_inductor_keeps_created_apart_from_cached_and_executed(project):
    project.env["TORCHINDUCTOR_CACHE_DIR"] = str(project.scratch / "inductor")
    run = project.python("""
        import torch._inductor.config, torchrig
        from helpers import note
        torch._inductor.config.cpp.vec_isa_ok = False  # Or it compiles a probe for each instruction set.
        torch._inductor.config.cpp_cache_precompile_headers = False
        x, fused, library = torch.ones(4, 4), lambda x: x * 2 + 1, lambda x: x @ x
        def tell(function, calls):
            with torchrig.count() as ran:
                for _ in range(calls): function(x)
            note({name[9:]: ran[name] for name in ran if name.startswith("inductor.")})
            assert ran["inductor.triton.created"] == ran["inductor.triton.executed"] == 0
        (early := torch.compile(library))(x)
        tell(early, 1)
        tell(torch.compile(fused), 2)
        torch.compiler.reset()
        tell(torch.compile(fused), 1)
        tell(torch.compile(fused, backend="eager"), 1)
    """)
    assert project.notes() == [
        {"executed": 1},
        {"created": 1, "cpp.created": 1, "executed": 2, "cpp.executed": 2},
        {"cache_hits": 1, "executed": 1, "cpp.executed": 1},
        {},
    ], run.output


@pytest.mark.torchscript
def test_nnc(project):
    run = project.python("""
        import torch, torchrig
        from helpers import note
        @torch.jit.script
        def fusable(x): return (x * 2 + 1).relu()
        @torch.jit.script
        def unfused(x): return (x * 3 + 1).relu()
        def tell(function, x, calls):
            with torchrig.count() as ran:
                for _ in range(calls): function(x)
            note([ran[name] for name in ("nnc.created", "nnc.executed", "nnc.fallbacks", "aten::relu")])
        x = torch.ones(8)
        torch._C._jit_override_can_fuse_on_cpu(False)
        tell(unfused, x, 3)
        torch._C._jit_override_can_fuse_on_cpu(True)
        torch._C._jit_set_te_must_use_llvm_cpu(False)
        tell(fusable, x, 3)
        tell(fusable, x, 2)
        tell(fusable, x.double(), 1)
        class Net(torch.nn.Module):
            def forward(self, x): return (x * 4 + 1).relu()
        tell(torch.jit.script(Net()), x, 3)
    """)
    assert project.notes() == [
        [0, 0, 0, 3],
        [1, 2, 0, 1],
        [0, 2, 0, 0],
        [0, 0, 1, 1],
        [1, 2, 0, 1],
    ], run.output


def test_attention_and_convolution_routes():
    q = torch.randn(1, 2, 8, 16)
    assert counted(lambda: F.scaled_dot_product_attention(q, q, q), "sdpa") == {"sdpa.flash": 1}
    assert counted(lambda: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), "sdpa") == {
        "sdpa.math": 1
    }
    image, kernel = torch.randn(8, 4, 32, 32), torch.randn(4, 4, 3, 3)
    for x, w in ((image, kernel), (image.double(), kernel.double())):
        chosen = torch._C._select_conv_backend(x, w, None, [1], [0], [1], False, [0], 1).name
        expected = {"Mkldnn": "conv.mkldnn", "Slow2d": "conv.native"}[chosen]
        assert counted(lambda: F.conv2d(x, w), "conv") == {expected: 1}  # noqa: B023
    with torchrig.count() as ran:
        F.conv_transpose2d(image, kernel)
    assert [
        ran[name] for name in ("conv.mkldnn", "conv.cudnn", "sdpa.efficient", "sdpa.cudnn")
    ] == [1, 0, 0, 0]


def test_a_custom_operator_under_compile_and_round_a_graph_break(fresh_dynamo):
    double = torch.library.custom_op(
        "mylib::double", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    double.register_fake(torch.empty_like)

    @torch.compile(backend="aot_eager")
    def step(x):
        x = double(x)
        torch._dynamo.graph_break()
        return double(x)

    for frames in (2, 0):
        with torchrig.count() as ran:
            step(torch.ones(2))
        assert (ran["mylib::double"], ran["compile.frames"]) == (2, frames)


def test_operators_by_name_and_nested_blocks():
    fused = torch.library.custom_op(
        "mylib::fused", lambda x: x @ x, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    x = torch.ones(2, 2)
    with torchrig.count() as outer:
        fused(x)
        assert (outer["mylib::fused"], outer["aten::mm"], outer["aten::sum"]) == (1, 1, 0)
        with torch.profiler.record_function("label"):
            with torchrig.count() as inner:
                x.sum()
                fused(x)
            assert inner["mylib::fused"] == 1
        fused(x)
    fused(x)
    assert (outer["mylib::fused"], outer["aten::sum"], inner["aten::mm"], inner["aten::sum"]) == (
        3,
        1,
        1,
        1,
    )


def test_reads_where_the_profiler_cannot_start_again_are_loud():
    x, seen = torch.ones(2, requires_grad=True), []
    peek = torch.library.custom_op(
        "mylib::peek",
        lambda x: seen.append(ran["aten::sum"]),
        mutates_args=(),
        schema="(Tensor x) -> ()",
    )
    x.register_hook(lambda _: seen.append(ran["aten::sum"]))
    with torchrig.count() as ran:
        with pytest.raises(RuntimeError, match="inside a backward pass"):
            x.sum().backward()
        peek(x.detach())
    assert seen == [1]
    with pytest.raises(RuntimeError, match="was not counted throughout"):
        ran["aten::sum"]


def test_a_counter_loses_nothing_across_threads():
    launches = torchrig.Counter("npu.launches")
    launches.add(5)
    threads = [
        threading.Thread(target=lambda: [launches.add() for _ in range(20_000)]) for _ in range(4)
    ]
    with torchrig.count() as ran:
        assert ran["npu.launches"] == 0
        for thread in threads:
            thread.start()
        torchrig.Counter("npu.launches").add(2)
        for thread in threads:
            thread.join()
    assert ran["npu.launches"] == 80_002
    with pytest.raises(ValueError, match="torchrig's own"):
        torchrig.Counter("compile.executed")


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("inductor.excuted", "inductor.executed"),
        ("aten::matmull", "aten::matmul"),
        ("mm", "aten::mm"),
        ("aten::addcmul.out", "aten::addcmul"),
    ],
)
def test_a_wrong_name_never_reads_zero(name, nearest):
    with torchrig.count() as ran, pytest.raises(KeyError, match=f"the nearest is '{nearest}'"):
        ran[name]


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without CUDA")
def test_a_missing_source_never_reads_zero():
    with torchrig.count() as ran, pytest.raises(KeyError, match="it sees no CUDA device"):
        ran["cuda.kernels"]


@pytest.mark.parametrize("ours", [torchrig.count, torchrig.trace])
@pytest.mark.parametrize("theirs", [torch.profiler.profile, torch.autograd.profiler.profile])
def test_another_profiler_is_a_clear_error_either_way_round(ours, theirs):
    with theirs() as profile:
        with pytest.raises(RuntimeError, match="another profiler is running"), ours():
            pass
        torch.ones(1)
    assert "aten::ones" in [each.key for each in profile.key_averages()]
    with ours(), pytest.raises(RuntimeError, match="another profiler was started inside"), theirs():
        pass
    assert counted(lambda: torch.ones(1), "aten::ones") == {"aten::ones": 1}


def test_a_scheduled_profiler_that_is_warming_up_is_left_whole():
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)
    ) as profile:
        with pytest.raises(RuntimeError, match="another profiler is running"), torchrig.count():
            pass
        profile.step()
        torch.ones(1)
    assert "aten::ones" in [each.key for each in profile.key_averages()]


def test_a_break_in_a_loop_counts_and_a_function_named_like_a_kernel_does_not(fresh_dynamo):
    class fused_twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    @torch.compile(backend="eager")
    def looping(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    with torchrig.count() as ran:
        fused_twice.apply(looping(torch.ones(2)))
    assert (ran["compile.graph_breaks"] > 0, ran["compile.executed"], ran["nnc.executed"]) == (
        True,
        0,
        0,
    )
    assert dict(ran)["aten::sin"] == 2


def test_a_backend_compiles_alike_whether_or_not_anything_listens(fresh_dynamo):
    npu, runs = torchrig.Backend("npu"), []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    @torch.compile(backend=backend)
    def step(x):
        x = x.cos()
        with npu.op("sin"):
            return x.sin()

    step(torch.ones(2))
    each_call = len(runs)
    with torchrig.count() as ran:
        step(torch.ones(2))
    step(torch.ones(2))
    assert (len(runs), ran["npu::sin"], ran["compile.recompiles"]) == (3 * each_call, 1, 0)


def test_watching_changes_neither_fast_paths_nor_compilation(fresh_dynamo, recwarn):
    layer, x = (
        torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(),
        torch.ones(1, 2, 8),
    )
    with torch.no_grad(), torchrig.trace(model=layer):
        assert counted(lambda: layer(x), "aten::_transformer") == {
            "aten::_transformer_encoder_layer_fwd": 1
        }
    early, late = (
        torch.compile(torch.nn.Sequential(torch.nn.Linear(8, n)), backend="eager", dynamic=False)
        for n in (1, 2)
    )
    early(x)
    with torchrig.trace():
        assert counted(lambda: early(x), "compile.") == {"compile.executed": 1}
        assert counted(lambda: late(x), "compile.gr", "compile.fr") == {"compile.frames": 1}
    assert counted(lambda: (early(x), late(x)), "compile.") == {"compile.executed": 2}
    assert [each for each in recwarn if "hook" in str(each.message)] == []


def test_a_failed_assertion_shows_what_ran(project):
    project.tests("""
        import torch, torchrig
        def test_after():
            with torchrig.count() as ran: torch.ones(2).tanh()
            assert ran["compile.executed"] == 1 and ran["aten::tanh"]
        def test_unrelated(): assert False
    """)
    run = project.rig("-j1")
    assert "aten::tanh = 1" in run.failure("test_after")["details"]
    assert "What ran" not in run.failure("test_unrelated")["details"]
    assert "aten::tanh = 1" in project.pytest().output


@pytest.mark.gpu
def test_cuda_counters(project):
    run = project.python("""
        import torch._inductor.utils, torchrig
        from torch.nn import functional as F
        from torch.nn.attention import SDPBackend, sdpa_kernel
        def counted(call, *names):
            call()
            with torchrig.count() as ran: call()
            return [ran[name] for name in names]
        x, names = torch.ones(8, device="cuda"), ("cuda.kernels", "cuda.syncs", "cuda.copies")
        assert counted(lambda: x + 1, *names) == [1, 0, 0]
        assert counted(x.cpu, *names) == [0, 1, 1]
        assert counted(lambda: torch.ones(8) + 1, *names) == [0, 0, 0]
        q = torch.randn(2, 2, 128, 64, device="cuda", dtype=torch.half)
        routes = {"sdpa.flash": "FLASH_ATTENTION", "sdpa.efficient": "EFFICIENT_ATTENTION", "sdpa.cudnn": "CUDNN_ATTENTION"}
        for route, backend in routes.items():
            with sdpa_kernel(getattr(SDPBackend, backend)):
                assert counted(lambda: F.scaled_dot_product_attention(q, q, q), *routes) == [each == route for each in routes]
        for enabled in (True, False):
            with torch.backends.cudnn.flags(enabled=enabled):
                assert counted(lambda: F.conv2d(q, q[..., :3, :3]), "conv.cudnn", "conv.native") == [enabled, not enabled]
        with torch._inductor.utils.fresh_cache(), torchrig.count() as ran:
            torch.compile(lambda x: x.sin() + 1)(x)
        assert [ran[f"inductor.{name}"] for name in ("triton.created", "triton.executed", "cpp.executed")] == [1, 1, 0]
    """)
    assert run.status == 0, run.output


def test_kernels_that_a_compiler_launches_to_tune_itself_are_left_out():
    calls = [
        call(0, 10, "CachingAutotuner.benchmark_all_configs (dynamo_timed)", 1),
        call(1, 2, "cuLaunchKernel", 7),
        call(3, 4, "cudaDeviceSynchronize", 8),
        call(11, 12, "cuLaunchKernel", 9),
        call(13, 14, "triton_poi_fused_0", 7, "CUDA"),
        call(15, 16, "triton_poi_fused_0", 9, "CUDA"),
        call(21, 22, "cudaDeviceSynchronize", 10),
    ]
    assert +routes.count(stretch(calls, ended=20)) == {"cuda.kernels": 1, routes.LAUNCHES: 1}


@pytest.mark.parametrize("dropped", [None, "the last wait", "a kernel"])
def test_a_count_that_overflowed_cuptis_buffers_raises(monkeypatch, dropped):
    calls = {
        "a launch": call(1, 2, "cudaLaunchKernel", 1),
        "another launch": call(3, 4, "cudaLaunchKernel", 2),
        "the first kernel": call(5, 6, "add", 1, "CUDA"),
        "a kernel": call(7, 8, "add", 2, "CUDA"),
        "the last wait": call(21, 22, "cudaDeviceSynchronize", 3),
    }
    calls.pop(dropped, None)
    with torchrig.count() as ran:
        monkeypatch.setattr(profiler.Listener, "take", lambda _: [stretch(calls.values(), 20)])
    monkeypatch.setattr(profiler, "watches_cuda", lambda: True)
    if dropped is None:
        assert ran["cuda.kernels"] == 2
    else:
        with pytest.raises(profiler.ProfilerError, match="CUPTI's buffers filled up"):
            ran["cuda.kernels"]


@pytest.mark.parametrize("is_started_before", [False, True])
def test_a_count_that_another_thread_may_have_added_to_raises(is_started_before):
    x = torch.ones(200, 200)
    with ThreadPoolExecutor(1, "helper") as pool:
        if is_started_before:
            pool.submit(int).result()
        with torchrig.count() as ran:
            pool.submit(torch.mm, x, x).result()
    with pytest.raises(RuntimeError, match="helper_0 ran"):
        ran["aten::mm"]
