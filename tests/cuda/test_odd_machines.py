"""Devices that NVML miscounts, that others have filled, or that take one process."""

import pytest

pytestmark = pytest.mark.cuda(standin=True)
IMPORT = "import torch; from on_cuda import *"
USES_A_DEVICE = f"""
    {IMPORT}
    @pytest.mark.parametrize("n", range(6))
    def test_it(n):
        x = take(0.2)
        note(which())
        time.sleep(0.2)  # Gives an overlap the chance to happen.
"""


@pytest.mark.cuda(devices=2, standin=True)
@pytest.mark.parametrize("by_nvml", [-1, 0, 1, 8])
def test_cuda_says_how_many_there_are(project, by_nvml):
    project.tests(f"""
        {IMPORT}
        def test_torch_has_one(): assert torch.cuda.is_available()
        @pytest.mark.rig(gpus=2)
        def test_two(): assert which(0) != which(1)
        @pytest.mark.rig(gpus=3)
        def test_three(): pass
    """)
    project.env["STANDIN_NVML_DEVICES"] = str(by_nvml)
    run = project.rig("-k", "not test_two" if by_nvml in (0, 1) else "")
    assert run.status == 0, run.output
    assert run.tests["test_three"]["reason"] == "needs 3 GPUs; 2 visible"


def test_a_benchmark_runs_without_nvml(project):
    project.benchmarks("""
        import torch
        @benchmark()
        def add(device):
            x = torch.empty(8, device=device)
            return lambda: x + x
    """)
    project.env["STANDIN_NVML_DEVICES"] = "-1"
    run = project.bench(".", "--device=cuda", "--budget=0")
    assert list(run.statuses.values()) == ["ok"], run.output


@pytest.mark.cuda(devices=2, standin=True)
@pytest.mark.parametrize(("share", "flags"), [(0.8, []), (0.8, ["-j3"]), (0.92, ["-j1"])])
def test_a_device_that_another_job_has_filled_gets_no_test(project, other_job, share, flags):
    other_job(share)
    project.tests(USES_A_DEVICE)
    for _ in range(2):
        run = project.rig(*flags)
        run.assert_passed(6)
        assert project.notes() == [1] * 6
        assert "other jobs fill GPU 0" in run.output


@pytest.mark.cuda(devices=2, standin=True)
def test_a_test_moves_when_a_job_takes_its_room_during_the_run(project, other_job):
    project.tests(f"""
        {IMPORT}
        def test_it():
            if first_time(): meet("started"), meet("filled")
            x = take(0.6)
            note(which())
    """)
    process = project.start_rig("-j1")
    project.wait_for("started")
    other_job(0.4)
    project.wait_for("filled")
    project.finish(process).assert_passed(1)
    assert project.notes() == [1]


@pytest.mark.parametrize(
    ("flags", "at_import"),
    [([], ""), (["-j3"], ""), (["--leaks"], "KEPT = torch.empty(1, device='cuda')")],
)
def test_a_device_in_exclusive_mode_takes_one_process(project, flags, at_import):
    project.tests(f"{USES_A_DEVICE}\n    {at_import}")
    project.env["STANDIN_EXCLUSIVE"] = "1"
    for _ in range(2):
        run = project.rig(*flags)
        run.assert_passed(6)
        assert not any(test.get("ran_again_alone") for test in run.tests.values())


def test_on_unified_memory_the_page_cache_is_no_neighbour(project):
    project.tests(USES_A_DEVICE)
    project.env["STANDIN_PAGE_CACHE_MIB"] = "800"
    project.rig().assert_passed(6)
    run = project.rig()
    assert (run.record["jobs"] > 1, "1.07 GB free" in run.output) == (True, True), run.output


IN_A_CHILD = "[sys.executable, '-c', 'import on_cuda; on_cuda.take(0.5)']"


@pytest.mark.parametrize(
    "crowded",
    [
        "x @ x",
        f"subprocess.run({IN_A_CHILD}, check=True)",
        f"subprocess.run({IN_A_CHILD}, check=True, capture_output=True)",
        f"child = subprocess.run({IN_A_CHILD}, capture_output=True); assert not child.returncode",
        "if is_first: os.write(2, b'CUDA error: out of memory'), meet('tried', 'other'), os.abort()",
    ],
    ids=["cuBLAS", "a child", "its output kept", "its status checked", "an abort"],
)
def test_running_out_in_other_words_earns_a_run_alone(project, crowded):
    project.tests(f"""
        {IMPORT}
        def test_holds():
            x = take(0.75)
            meet("full")
            meet("tried")
        def test_crowded():
            x = torch.empty(8, 8, device="cuda")
            is_first = first_time()
            if is_first: meet("full", "other")
            try:
                {crowded}
            finally:
                if is_first: meet("tried", "other")
    """)
    project.env["STANDIN_CUBLAS_MIB"] = "200"
    run = project.rig("-j2", "--timeout=60")
    run.assert_passed(2)
    assert run.tests["test_crowded"]["ran_again_alone"]
    assert run.tests["test_crowded"]["error_beside_others"].partition(". ")[0] in run.output
