"""Leak checks and counters under each allocator, and beside other processes."""

import pytest
from edits import edit, selected
from on_cuda import is_standin

pytestmark = pytest.mark.cuda
IMPORT = "import torch; from on_cuda import *; KEPT = []"
PLUGGED_IN = """
    int cudaMalloc(void **, unsigned long), cudaFree(void *);
    void *take(long size, int device, void *stream) { void *p = 0; cudaMalloc(&p, size); return p; }
    void give(void *p, long size, int device, void *stream) { cudaFree(p); }
"""


def leaked(run):
    return {n: t["leak_check"]["bytes"] for n, t in run.tests.items() if t["outcome"] != "passed"}


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_leaks_are_found_and_named(project, backend):
    project.tests(f"""
        {IMPORT}
        def test_first_linear(): torch.nn.Linear(64, 64).cuda()(torch.ones(8, 64, device="cuda"))
        def test_one_element(): KEPT.append(torch.ones(1, device="cuda"))
        def test_on_cpu():
            which()
            KEPT.append(torch.empty(100))
        def test_clean(): torch.empty(1 << 20, device="cuda")
        def test_driver_once():
            if not hasattr(torch, "has_taken"): torch.has_taken = raw_malloc()
        def test_driver_always(): raw_malloc()
    """)
    project.env["PYTORCH_CUDA_ALLOC_CONF"] = f"backend:{backend}"
    run = project.rig("--leaks", "-j1")
    assert leaked(run) == {
        "test_one_element": {"cuda:0": 4},
        "test_on_cpu": {"cpu": 400},
        "test_driver_always": {"cuda:0 (driver only)": 1 << 24},
    }
    assert "KEPT -> list[" in run.failure("test_one_element")["details"]


@pytest.mark.cuda(devices=2)
def test_each_device_is_reported_by_itself_and_torchs_own_switch_holds(project):
    project.tests(f"""
        {IMPORT}
        import unittest
        def keep(index=0): KEPT.append(torch.empty(128, device=f"cuda:{{index}}"))
        def test_second_device():
            keep(1)
            torch.empty(9_000_000, dtype=torch.int8, device="cuda:0")
        class TorchsBase(unittest.TestCase):
            __module__ = "torch.testing._internal.common_utils"
            _do_cuda_memory_leak_check = False
        class TestInherits(TorchsBase):
            def test_class(self): keep()
            def test_method(self): keep()
            test_method._do_cuda_memory_leak_check = False
        class TestSaysNo(TorchsBase):
            _do_cuda_memory_leak_check = False
            def test_device(self): keep()
            def test_cpu(self): KEPT.append(torch.ones(1))
        class TestSaysYes(TorchsBase):
            _do_cuda_memory_leak_check = True
            def test_device(self): keep()
    """)
    run = project.rig("--leaks", "-j1", "--hungriest=1")
    assert leaked(run) == {
        "test_second_device": {"cuda:1": 512},
        "TestInherits::test_class": {"cuda:0": 512},
        "TestSaysNo::test_cpu": {"cpu": 4},
        "TestSaysYes::test_device": {"cuda:0": 512},
    }
    assert "by peak memory on cuda:0:\n      9 MB  test_it.py::test_second_device" in run.output
    run = project.rig("-j1", "-k", "not cpu")
    checked = [name for name, test in run.tests.items() if "leak_check" in test]
    assert checked == ["TestSaysYes::test_device"]


@pytest.mark.cuda(standin=True)
def test_an_allocator_with_no_statistics(project):
    project.write("alloc.c", PLUGGED_IN)
    assert project.run("cc", "-shared", "-fPIC", "-o", "alloc.so", "alloc.c").status == 0
    plug = 'change_current_allocator(CUDAPluggableAllocator("./alloc.so", "take", "give"))'
    project.write("conftest.py", f"from torch.cuda.memory import *\n{plug}")
    project.tests(f"""
        {IMPORT}
        def test_copies(): assert torch.arange(3).cuda().tolist() == [0, 1, 2]
        def test_keeps(): KEPT.append(torch.empty(128, device="cuda"))
    """)
    project.rig("-j1").assert_passed(2)
    run = project.rig("-j1", "--leaks")
    assert leaked(run) == {"test_keeps": {"cuda:0": 512}}
    assert "the CUDA allocator keeps no statistics" in run.output


@pytest.mark.parametrize("in_container", "01")
def test_a_new_context_makes_no_suspect(project, in_container):
    project.tests(f"""
        {IMPORT}
        @pytest.mark.parametrize("n", range(4))
        def test_clean(n):
            note(n)
            take(0.6)
    """)
    project.env["STANDIN_CONTAINER"] = in_container
    project.rig("--leaks", "-j1").assert_passed(4)
    ran = project.notes()
    # A real context takes much of the host's memory, so the test that makes it is repeated.
    assert ran == [0, 1, 2, 3] or not is_standin()
    assert [n for n in ran if n != 0] == [1, 2, 3]


def test_a_leak_on_the_device_hides_none_outside_tensors(project):
    project.tests(f"""
        {IMPORT}
        def test_both(): KEPT.append((torch.empty(1 << 20, device="cuda"), bytearray(2 << 20)))
    """)
    assert leaked(project.rig("--leaks", "-j1"))["test_both"].keys() == {
        "cuda:0",
        "outside tensors",
    }


@pytest.mark.parametrize("in_container", "01")
def test_a_neighbours_growth_is_no_leak_and_hides_none(project, in_container):
    project.tests(f"""
        {IMPORT}
        @pytest.mark.rig(group="a")
        def test_innocent():
            which()
            if first_time():
                meet("has a context")
                meet("has grown")
        @pytest.mark.rig(group="a")
        def test_guilty(): raw_malloc()
        @pytest.mark.rig(group="b", leaks=False)
        def test_neighbour():
            meet("has a context", "other")
            KEPT.append(take(0.1))
            meet("has grown", "other")
    """)
    project.env["STANDIN_CONTAINER"] = in_container
    run = project.rig("--leaks", "-j2", "--timeout=60")
    assert leaked(run) == {"test_guilty": {"cuda:0 (driver only)": 1 << 24}}
    assert run.tests["test_innocent"]["leak_check"]["verdict"] == "clean"


def test_no_leaks_gives_the_size_that_was_asked_for(project):
    run = project.python(f"""
        {IMPORT}
        import torchrig
        with torchrig.no_leaks():
            KEPT.append(torch.empty(3, device="cuda"))
    """)
    assert (run.status, "12 B on cuda:0" in run.output) == (1, True), run.output


def test_cublas_keeps_its_workspace_while_a_graph_is_alive(project):
    run = project.python("""
        import torch, torchrig
        x = torch.ones(64, 64, device="cuda")
        def left():
            with torchrig.no_leaks(): x @ x
            return torch.cuda.memory_allocated() - x.nbytes
        assert left() == 0
        graph = torch.cuda.CUDAGraph()
        assert left() > 0
        del graph
        assert left() == 0
    """)
    assert run.status == 0, run.output


@pytest.mark.cuda(standin=True)
def test_a_counter_that_cupti_could_not_feed_raises(project):
    run = project.python("""
        import pytest, torch, torchrig
        with torchrig.count() as ran: torch.ones(8) + 1
        assert ran["cuda.kernels"] == 0  # With no context, that much is certain.
        with torchrig.count() as ran: (torch.ones(8, device="cuda") + 1).cpu()
        for name in ("cuda.kernels", "cuda.syncs", "cuda.copies"):
            with pytest.raises(KeyError, match="CUPTI"): ran[name]
        assert ran["aten::add"] == 1 and not any("CUPTI" in name for name in ran)
    """)
    assert run.status == 0, run.output


@pytest.mark.cuda(standin=True)
def test_kernels_that_load_cost_one_more_worker_and_hide_no_small_leak(project):
    project.tests(f"""
        {IMPORT}
        @pytest.mark.parametrize("name", ["sin", "cos", "exp", "log", "tanh", "neg"])
        def test_kernel(name):
            note(os.getpid())
            getattr(torch.empty(8, device="cuda"), name)()
        def test_small_leak(): raw_malloc(2 << 20)
    """)
    project.env["STANDIN_KERNEL_MIB"] = "2"
    run = project.rig("--leaks", "-j1")
    assert len(set(project.notes())) <= 2
    assert leaked(run) == {"test_small_leak": {"cuda:0 (driver only)": 2 << 20}}
    assert run.tests["test_kernel[cos]"]["leak_check"]["verdict"] == "clean"


@pytest.mark.parametrize("setting", ["", ":4096:8"])
def test_a_workspace_that_a_graph_keeps_is_no_growth_on_any_torch(project, setting):
    project.tests(f"""
        {IMPORT}
        for library in ("Cublas", "CublasLt"):
            vars(torch._C).pop(f"_cuda_get{{library}}WorkspaceSize", None)
        @pytest.fixture(scope="module")
        def graph(): return torch.cuda.CUDAGraph()
        def test_product(graph):
            note(1)
            torch.nn.Linear(64, 64).cuda()(torch.empty(8, 64, device="cuda")).sum().backward()
        def test_leaks(graph): KEPT.append(torch.empty(1 << 18, device="cuda"))
    """)
    project.env |= {"CUBLAS_WORKSPACE_CONFIG": setting} if setting else {}
    run = project.rig("--leaks", "-j1")
    assert leaked(run) == {"test_leaks": {"cuda:0": 1 << 20}}
    assert project.notes() == [1] or not is_standin()  # A real cuBLAS takes more as it starts.


def test_a_kernel_that_triton_compiles_is_left_out_next_time(project):
    project.tests("""
        import triton, triton.language as tl
        from triton.backends.compiler import GPUTarget
        @triton.jit
        def kernel(p): tl.store(p, 1.0)
        def test_it():
            source = triton.compiler.ASTSource(kernel, {"p": "*fp32"})
            triton.compile(source, target=GPUTarget("cuda", 80, 32))
    """)
    (project.scratch / "temporary").mkdir()
    project.env["TMPDIR"] = str(project.scratch / "temporary")
    project.env["TRITON_CACHE_DIR"] = str(project.scratch / "kernels")
    project.rig("--changed").assert_passed(1)
    assert project.rig("--changed").last_line == "1 unchanged"


def test_changed_follows_a_backward_on_the_devices_own_thread(project):
    project.write(
        "lib.py",
        """
        import threading, torch
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            @staticmethod
            def backward(context, gradient):
                assert threading.current_thread() is not threading.main_thread()
                return gradient * 2
        """,
    )
    project.tests("""
        import lib, torch
        def apply(): return lib.Double.apply(torch.ones(2, device="cuda", requires_grad=True))
        def test_first(): apply().sum().backward()
        def test_forward(): apply()
        def test_second(): apply().sum().backward()
    """)
    selected(project)
    edit(project, "lib.py", "return gradient * 2", "raise ValueError")
    run = project.rig("--changed", "-j1")
    assert run.outcomes == {"test_first": "failed", "test_second": "failed"}, run.output
