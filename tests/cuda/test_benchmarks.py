"""Benchmarks on a device that is nearly full, slow to start, or shared."""

import pytest
from repositories import commit

pytestmark = pytest.mark.cuda
SPIN = """
    import torch
    @benchmark({devices})
    def spin({device}):
        x = torch.ones(1024, device="cuda")
        return lambda: (torch.cuda._sleep(10_000_000), x + 1)
"""


@pytest.mark.parametrize("fields", [("devices=['cuda']", "device"), ("", "")], ids=["named", "not"])
def test_any_device_in_use_is_waited_for_and_timed_cold(project, fields):
    project.benchmarks(SPIN.format(devices=fields[0], device=fields[1]))
    run = project.bench(".")
    (result,) = run.results.values()
    assert min(result["median_s"], result["device_median_s"]) > 1e-3  # At under 10 GHz.
    assert (result["peak_bytes"], list(run.record["machine"]["devices"])) == (4096, ["cuda:0"])
    assert "another process" not in run.output


def test_a_cpu_cases_figures_are_the_cpus_whatever_contexts_exist(project):
    project.benchmarks("""
        import torch
        @benchmark(devices=["cpu"])
        def add():
            torch.empty(1, device="cuda")
            x = torch.ones(1 << 18)
            return lambda: x + 1
    """)
    (result,) = project.bench(".").results.values()
    assert (result["peak_bytes"], result["device_median_s"]) == (
        pytest.approx(1 << 20, abs=64),
        None,
    )


def test_a_case_that_fills_most_of_the_device_is_compared(project):
    project.benchmarks("""
        import lib, on_cuda
        @benchmark(devices=["cuda"])
        def big(device):
            x = on_cuda.take(0.6)
            return lambda: lib.step(x)
    """)
    project.write("lib.py", "import torch\ndef step(x): torch.cuda._sleep(1_000_000)")
    git = "git -c user.name=n -c user.email=n@example.com"
    project.run("sh", "-c", f"git init -qb main && git add . && {git} commit -qm 1")
    project.write("lib.py", "import torch\ndef step(x): torch.cuda._sleep(20_000_000)")
    run = project.bench(".", "--against=main", "--budget=3")
    (result,) = run.results.values()
    assert result["verdict"] == "slower", run.output
    assert "did not fit in memory together" in run.output


@pytest.mark.cuda(standin=True)
def test_starting_contexts_does_not_use_up_the_budget(project):
    project.benchmarks("""
        import random, torch
        @benchmark(devices=["cuda"])
        def differs_by_process(device):
            torch.empty(1, device=device)
            cycles = random.SystemRandom().randrange(100_000, 1_000_000)
            return lambda: torch.cuda._sleep(cycles)
    """)
    project.env["STANDIN_CONTEXT_SECONDS"] = "0.7"
    (result,) = project.bench(".", "--budget=2").results.values()
    assert len(result["processes"]) > 3


def test_another_process_on_the_device_is_told_of(project, other_job):
    other_job(0.1)
    project.benchmarks(SPIN.format(devices="devices=['cuda']", device="device"))
    run = project.bench(".")
    assert (run.status, run.output.count("warning: another process is on GPU")) == (0, 1)


BEHIND_ITS_LAUNCH = """
    import lib, torch
    @benchmark(devices=["cuda"])
    def launch(device):
        x = torch.empty(1, device=device)
        def call():
            end = time.perf_counter() + 2e-3
            torch.cuda._sleep(lib.CYCLES) if lib.IS_EARLY else None
            while time.perf_counter() < end: pass
            torch.cuda._sleep(lib.CYCLES) if not lib.IS_EARLY else None
            lib.LAST(x)
        return call
"""


def kernel(project, cycles, is_early=False, last="id"):
    project.write("lib.py", f"CYCLES = {cycles}\nIS_EARLY = {is_early}\nLAST = {last}")
    project.benchmarks(BEHIND_ITS_LAUNCH)


def test_the_device_time_leaves_out_the_hosts(project):
    kernel(project, 100_000)
    (result,) = project.bench(".", "--budget=0").results.values()
    assert result["device_median_s"] < 5e-4 < result["median_s"]
    assert all(each["device_is_held"] for each in result["processes"])


def test_a_call_that_waits_for_the_device_is_timed_all_the_same(project):
    kernel(project, 100_000, last="lambda x: x.item()")
    (result,) = project.bench(".", "--budget=0").results.values()
    assert result["device_median_s"] > 1e-3
    assert "its device time is rough" in "".join(result["warnings"])


def test_a_kernel_that_slows_down_behind_its_launch_is_slower(project):
    kernel(project, 100_000, is_early=True)
    commit(project)
    project.bench(".", "--budget=0", "--json=old.json")
    kernel(project, 400_000, is_early=True)
    run = project.bench(".", "--against=main", "--budget=20")
    (result,) = run.results.values()
    assert (run.status, result["verdict"], result["ratio_of"]) == (1, "slower", "device")
    assert result["ratio"] == pytest.approx(4, rel=0.25)
    project.bench(".", "--budget=0", "--json=new.json")
    saved = project.run("torchrig", "compare", "old.json", "new.json")
    assert (saved.status, "on the device" in saved.output) == (1, True), saved.output


@pytest.mark.cuda(standin=True)
@pytest.mark.parametrize(("milliseconds", "recovers"), [(200, True), (60_000, False)])
def test_throttled_samples_are_taken_again(project, milliseconds, recovers):
    project.benchmarks(f"""
        import ctypes, torch
        @benchmark(devices=["cuda"])
        def spin(device):
            torch.empty(1, device=device)
            ctypes.CDLL("libcuda.so.1").standin_throttle({milliseconds})
            return lambda: torch.cuda._sleep(5_000_000)
    """)
    (result,) = project.bench(".", "--budget=0").results.values()
    assert result["device_median_s"] == pytest.approx(5e-3 if recovers else 1e-2, rel=0.2)
    assert ("clock was lowered" in "".join(result["warnings"])) != recovers


def test_work_that_is_left_on_another_stream_keeps_the_device_time_from_deciding(project):
    project.benchmarks("""
        import ctypes, on_cuda, torch
        @benchmark(devices=["cuda"])
        def aside(device):
            stream = torch.cuda.Stream()
            if on_cuda.is_standin(): ctypes.CDLL("libcuda.so.1").standin_separate_streams()
            def call():
                with torch.cuda.stream(stream): torch.cuda._sleep(50_000_000)
                torch.cuda._sleep(100_000)
            return call
    """)
    (result,) = project.bench(".", "--budget=0").results.values()
    assert not any(each["device_is_held"] for each in result["processes"])
