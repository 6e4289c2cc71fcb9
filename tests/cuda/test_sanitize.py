"""`--sanitize` on a device, where a copy or a memset can overrun as a kernel does."""

import shutil

import pytest
from projects import ROOT

pytestmark = pytest.mark.cuda
ON_A_DEVICE = """
    import torch
    def memset(tensor, start, size):
        torch.cuda.synchronize()
        maps = open("/proc/self/maps").read().split()
        runtime = ctypes.CDLL(next(each for each in maps if "libcudart" in each))
        function = getattr(ctypes.CDLL(None), "cudaMemset", runtime.cudaMemset)
        assert function(ctypes.c_void_p(tensor.data_ptr() + start), 0, ctypes.c_size_t(size)) == 0
    KEPT = []
    def test_filled(): assert torch.empty(9, device="cuda").cpu().isnan().all()
    def test_exact(): memset(torch.empty(9, device="cuda"), 0, 36)
    def test_past(): memset(torch.empty(3, 3, device="cuda"), 0, 44)
    def test_before_and_kept():
        KEPT.append(torch.empty(9, device="cuda"))
        memset(KEPT[0], -4, 8)
    def test_unwritten():
        out = torch.empty(9, device="cuda")
        memset(out, 0, 32)
        assert not out.cpu().isnan().any()
    def test_more_than_fits_at_once():
        for _ in range(8): torch.empty(torch.cuda.mem_get_info()[1] // 4, dtype=torch.int8, device="cuda")
    def test_a_graph():
        x, graph = torch.empty(9, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = torch.empty_like(x)
            del x
        graph.replay()
        assert torch.empty(9, device="cuda").cpu().isnan().all()
    @pytest.mark.rig(sanitize=False)
    def test_opted_out():
        x = torch.empty(9, device="cuda")
        assert torch.cuda.memory_allocated() >= 512
"""


def test_fills_and_guards(project):
    project.tests(ON_A_DEVICE)
    run = project.rig("--sanitize", "-j1")
    failed = [name for name, outcome in run.outcomes.items() if outcome != "passed"]
    assert failed == ["test_past", "test_before_and_kept", "test_unwritten"], run.output
    past, before, unwritten = (run.failure(name)["details"] for name in failed)
    assert "wrote 8 bytes past the end of float32[3, 3] on cuda:0" in past
    assert "wrote 4 bytes before the start of float32[9] on cuda:0" in before
    assert "float32[9] on cuda:0 that was never written" in unwritten


def test_a_leak_on_the_device_is_still_found(project):
    project.tests("""
        import torch
        KEPT = []
        def test_leaks(): KEPT.append(torch.empty(9, device="cuda"))
        def test_clean(): torch.empty(9, device="cuda")
    """)
    run = project.rig("--sanitize", "--leaks", "-j1")
    assert run.outcomes == {"test_leaks": "leaked", "test_clean": "passed"}, run.output


def test_an_allocator_that_cannot_be_guarded_does_not_pass(project):
    project.env["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    project.tests("import torch\ndef test_it(): torch.empty(9, device='cuda')")
    run = project.rig("--sanitize")
    assert (run.status, "Some tensors were not sanitized" in run.output) == (1, True), run.output


@pytest.mark.parametrize("interpreted", ["1", pytest.param("0", marks=pytest.mark.gpu)])
def test_a_triton_store_with_no_mask(project, interpreted):
    shutil.copy(ROOT / "examples/kernels/test_triton.py", project.path)
    project.env["TRITON_INTERPRET"] = interpreted
    run = project.rig("--sanitize")
    assert "wrote 96 bytes past the end of float32[1000]" in run.failure("test_add_one")["message"]
