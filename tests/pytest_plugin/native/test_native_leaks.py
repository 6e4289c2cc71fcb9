"""`--leaks` and the memory outside tensors."""

import re

import pytest


def test_what_is_kept_at_every_repeat_and_what_is_not(kernels):
    kernels.tests("""
        import collections, mmap, numpy, torch
        from native import kernels
        KEPT, LATEST = [], collections.deque(maxlen=20)
        def test_malloc(): [kernels.scratch(1000) for _ in range(1500)]
        def test_mmap(): KEPT.append(mmap.mmap(-1, 2 << 20, flags=mmap.MAP_PRIVATE))
        def test_array(): KEPT.append(numpy.ones(250_000))
        def test_both(): KEPT.append(torch.ones(10**6)); kernels.scratch(2_000_000)
        def test_tensor(): KEPT.append(torch.ones(10**6))
        def test_small(): kernels.scratch(100_000)
        def test_bounded(): LATEST.append(bytes(2_000_000))
        def test_once(): import sympy
        @pytest.fixture(scope="module")
        def table(): return numpy.ones(10**6)
        def test_shared_fixture(table): pass
    """)
    run = kernels.rig("--leaks", "-j1")
    leaked = {
        name: {
            place: round(size / 500_000) / 2 for place, size in test["leak_check"]["bytes"].items()
        }
        for name, test in run.tests.items()
        if test["outcome"] != "passed"
    }
    assert leaked == {
        "test_malloc": {"outside tensors": 1.5},
        "test_mmap": {"outside tensors": 2},
        "test_array": {"outside tensors": 2},
        "test_both": {"cpu": 4, "outside tensors": 2},
        "test_tensor": {"cpu": 4},
    }, run.output
    both = run.failure("test_both")["message"]
    assert re.match(r"leaked 4 MB on cpu and 2\S* MB outside tensors per run", both)
    assert "held by native code" in run.failure("test_malloc")["details"]
    assert "test_it.py:10\n  held by Python objects" in run.failure("test_array")["details"]
    assert kernels.rig("--leaks", "--allow-leak=native code", "-k", "malloc").status == 0


@pytest.mark.torchscript
def test_what_torchscript_keeps_of_each_trace_fails_no_test(project):
    project.tests("""
        import torch
        def test_traces():
            layers = [torch.nn.Linear(2, 2) for _ in range(20)]
            torch.jit.trace(torch.nn.Sequential(*layers), torch.ones(2))
    """)
    run = project.rig("--leaks", "-j1")
    check = run.tests["test_traces"]["leak_check"]
    assert (run.status, check["verdict"]) == (0, "not-confirmed"), run.output
    assert "torch's compiler keeps memory" in check["reason"]


def test_the_buffers_of_a_first_product_make_no_suspect(project):
    project.tests("""
        import torch
        LARGE = torch.eye(512, dtype=torch.float64)
        torch.linalg.qr(torch.eye(2))
        def test_products():
            note(torch.backends.mkl.is_available())
            torch.linalg.qr(LARGE @ LARGE)
    """)
    project.env["OMP_NUM_THREADS"] = "1"
    project.rig("--leaks", "-j1").assert_passed(1)
    has_mkl, *repeats = project.notes()
    assert not (has_mkl and repeats)


def test_what_is_taken_from_mkl_and_never_returned_is_a_leak(project):
    project.tests("""
        import ctypes, pathlib, torch
        def test_takes():
            if torch.backends.mkl.is_available():
                library = pathlib.Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
                ctypes.CDLL(library).mkl_serv_allocate(ctypes.c_size_t(2_000_000), 64)
            else:
                ctypes.CDLL(None).malloc(2_000_000)
    """)
    assert project.rig("--leaks", "-j1").outcomes == {"test_takes": "leaked"}
