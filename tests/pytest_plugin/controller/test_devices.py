"""Threads, bad words about devices, and real CUDA. The rest is in `tests/cuda`."""

import os

import pytest

from torchrig._probes import machine


@pytest.mark.parametrize(
    ("marked", "flags", "said"),
    [
        ("'lots'", [], "test_it.py::test_it: rig(gpu_memory=): 'lots' is not"),
        ("'1GB'", ["--devices=first"], "--devices: 'first' is not one of spread, all"),
    ],
)
def test_a_bad_word_gets_one_line_before_anything_runs(project, marked, flags, said):
    project.tests(f"@pytest.mark.rig(gpu_memory={marked})\ndef test_it(): note('ran')")
    run = project.rig("-q", *flags)
    assert (run.status, project.notes(), run.output.count(said)) == (4, [], 1), run.output


def test_a_test_that_needs_gpu_memory_skips_without_a_gpu(project):
    project.tests("@pytest.mark.rig(gpu_memory='2GB')\ndef test_it(): pass")
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    reason = project.rig().tests["test_it"]["reason"]
    assert reason == "needs 2 GB of GPU memory; no GPU is visible"


@pytest.mark.parametrize(
    ("env", "conftest", "threads"),
    [
        ({}, "", None),
        ({"OMP_NUM_THREADS": "3", "MKL_DYNAMIC": "false"}, "", 3),
        ({}, "import torch; torch.set_num_threads(2)", 2),
    ],
)
def test_cores_are_divided_unless_the_user_chose(project, env, conftest, threads):
    project.env |= env
    project.write("conftest.py", conftest)
    project.tests("import torch\ndef test_it(): note(torch.get_num_threads())")
    project.rig(f"-j{os.cpu_count() + 1}" if threads else f"-j{machine.usable_cores() + 1}")
    assert project.notes() == [threads or 1]


@pytest.mark.parametrize("chosen", [None, 5])
@pytest.mark.parametrize("at_import", ["", "import torch._inductor.config"])
def test_inductors_processes_are_divided_too(project, chosen, at_import):
    project.env.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
    project.env |= {"TORCHINDUCTOR_COMPILE_THREADS": str(chosen)} if chosen else {}
    project.tests(f"""
        {at_import}
        def test_it():
            from torch._inductor import config
            note(config.compile_threads)
    """)
    project.rig(f"-j{machine.usable_cores() + 1}")
    assert project.notes() == [chosen or 1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("condition", "method"),
    [
        ("torch.cuda.is_available()", "collected-template"),
        ("torch.cuda.get_device_capability() >= (1, 0)", "torch-template"),
    ],
)
def test_a_device_side_assert_costs_one_test_on_real_cuda(project, condition, method):
    project.tests(f"""
        import torch
        pytestmark = pytest.mark.skipif(not ({condition}), reason="no GPU")
        def fault(): torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")]
        def test_untouched(): note(torch.cuda.device_count())
        def test_asserts(): fault()
        def test_after():
            x = torch.ones(2, device="cuda", requires_grad=True)
            x.sum().backward()
            note(torch.cuda.device_count())
        @pytest.mark.rig(crashes=True)
        def test_expected(): fault()
    """)
    run = project.rig("-j2")
    assert list(run.outcomes.values()) == ["passed", "crashed", "passed", "passed"]
    assert run.record["start"] == method
    assert len(set(project.notes())) == 1
