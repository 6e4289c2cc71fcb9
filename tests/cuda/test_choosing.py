"""Which device a test or a traced script gets."""

import json
import os

import pytest

pytestmark = pytest.mark.cuda
IMPORT = "import torch; from on_cuda import *"


def all_at_once(count, body, arguments=""):
    """Tests that each hold their lane until all have begun."""
    return f"""
        {IMPORT}
        @pytest.mark.parametrize("n", range({count}))
        def test_it(n{arguments}):
            {body}
            for other in range({count}):
                if other != n and first_time(f"{{n}} waits for {{other}}"):
                    meet(f"{{min(n, other)}}-{{max(n, other)}}", "inside" if n < other else "other")
    """


@pytest.mark.cuda(devices=2)
@pytest.mark.parametrize(
    ("at_import", "flags", "method"),
    [
        ("torch.cuda.is_available()", [], "collected-template"),
        ("torch.cuda.get_device_capability()", [], "torch-template"),
        ("ctypes.CDLL('libcuda.so.1').cuInit(0)", [], "torch-template"),
        ("", ["--start=spawn"], "spawn"),
    ],
)
def test_each_worker_sees_every_device_with_its_own_first(project, at_import, flags, method):
    project.tests(all_at_once(2, "note([which(0), which(1)])") + f"\n        {at_import}")
    run = project.rig("-j2", "--timeout=60", *flags)
    run.assert_passed(2)
    first, second = project.notes()
    assert first == second[::-1] != second
    assert run.record["start"] == method


@pytest.mark.cuda(devices=2)
def test_devices_all_leaves_the_list_alone(project):
    project.tests(all_at_once(2, "note([which(0), which(1)])"))
    run = project.rig("-j2", "--devices=all")
    first, second = project.notes()
    assert first == second
    assert "in one order, because --devices asks for it" in run.output


PICK = 'os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["PYTEST_XDIST_WORKER"][2:]'


@pytest.mark.cuda(devices=4, standin=True)
@pytest.mark.parametrize(
    ("conftest", "index"),
    [
        (PICK, "0"),
        (f"import torch\n{PICK}", "0"),
        (f"def pytest_configure(config):\n    if hasattr(config, 'workerinput'): {PICK}", "0"),
        (f"@pytest.fixture(scope='session', autouse=True)\ndef pick(): {PICK}", "0"),
        ("", "int(os.environ['PYTEST_XDIST_WORKER'][2:]) % torch.cuda.device_count()"),
        ("", "int(request.getfixturevalue('worker_id')[2:])"),
    ],
    ids=["conftest", "after torch", "hook", "fixture", "index", "worker_id"],
)
def test_a_suite_that_picks_gets_what_xdist_gives_it(project, conftest, index):
    project.tests(
        conftest.replace(
            'os.environ["PYTEST_XDIST_WORKER"]', "os.getenv('PYTEST_XDIST_WORKER', 'gw0')"
        ),
        "conftest.py",
    )
    body = f"note([which({index}), request.config.workerinput['workerid']])"
    project.tests(all_at_once(4, body, ", request"))
    project.rig("-j4", "--timeout=60").assert_passed(4)
    assert sorted(project.notes()) == [[n, f"gw{n}"] for n in range(4)]


@pytest.mark.cuda(devices=2, standin=True)
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_conftest_narrows_the_list(project, start):
    project.tests("os.environ.setdefault('CUDA_VISIBLE_DEVICES', '1')", "conftest.py")
    project.tests(all_at_once(2, "note([which(), torch.cuda.device_count()])"))
    project.rig("-j2", f"--start={start}").assert_passed(2)
    assert project.notes() == [[1, 1], [1, 1]]


@pytest.mark.cuda(devices=2, standin=True)
def test_jobs_default_to_the_inherited_devices_and_larger_reservations_skip(project):
    project.tests(f"""
        {IMPORT}
        @pytest.mark.rig(gpus=1)
        def test_one(): assert which() == 1
        @pytest.mark.rig(gpus=2)
        def test_two(): pass
    """)
    project.env["CUDA_VISIBLE_DEVICES"] = "1"
    run = project.rig()
    assert (run.record["jobs"], run.outcomes) == (1, {"test_one": "passed", "test_two": "skipped"})
    assert run.tests["test_two"]["reason"] == "needs 2 GPUs; 1 visible"


@pytest.mark.cuda(standin=True)
def test_a_gpu_that_cuda_cannot_use_is_no_gpu(project):
    project.tests("""
        import torch
        def test_falls_back(): torch.zeros(2, device="cuda" if torch.cuda.is_available() else "cpu")
        @pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        def test_needs_a_gpu(): torch.zeros(2, device="cuda")
        def test_trains_on_cpu():
            model = torch.nn.Linear(2, 2)
            model(torch.ones(2)).sum().backward()
            torch.optim.Adam(model.parameters()).step()
    """)
    project.env["STANDIN_DRIVER"] = "12040"
    run = project.rig()
    assert list(run.outcomes.values()) == ["passed", "skipped", "passed"]
    assert "no GPU is usable, because CUDA cannot start: CUDA driver version is" in run.output


@pytest.mark.parametrize("flags", [[], ["--leaks"]])
def test_nothing_of_ours_starts_the_driver(project, flags):
    project.tests("""
        import torch
        def test_first(): torch.rand(1)
        def test_second():
            assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != 0
    """)
    project.rig("-j1", *flags).assert_passed(2)


def test_a_dead_context_fails_the_test_that_killed_it_and_no_other(project):
    project.tests(f"""
        {IMPORT}
        def test_silent(): fault()
        def test_next(): which()
        @pytest.mark.xfail
        def test_xfail():
            fault()
            torch.cuda.synchronize()
        @pytest.mark.rig(crashes=True)
        def test_expected(): fault()
        def test_only_words():
            note([os.getpid(), which()])
            raise RuntimeError("CUDA error: device-side assert triggered")
        def test_same_worker(): note([os.getpid(), which()])
    """)
    run = project.rig("-j1")
    expected = ["crashed", "passed", "crashed", "passed", "failed", "passed"]
    assert list(run.outcomes.values()) == expected
    assert "lost its device context in call: cuda:0" in run.failure("test_silent")["message"]
    assert "torch.cuda.synchronize()" in run.failure("test_xfail")["details"]
    first, second = project.notes()
    assert first == second


CHOOSE = 'os.environ["CUDA_VISIBLE_DEVICES"] = "1"'


@pytest.mark.cuda(devices=2, standin=True)
@pytest.mark.parametrize(
    ("start", "device", "said"),
    [
        (CHOOSE, 1, None),
        ("torch.manual_seed(0); import chooser", 1, None),
        (f"torch.ones(1); {CHOOSE}", 1, "leaves out what ran before CUDA_VISIBLE_DEVICES was set"),
        ("torch.ones(1); import chooser", 0, "was set after tracing had started CUDA"),
    ],
)
def test_a_traced_script_chooses_its_device(project, start, device, said):
    project.write("chooser.py", f"import os\n{CHOOSE}")
    lines = ["import os, helpers, on_cuda, torch", start, "x = torch.empty(1024, device='cuda')"]
    project.write("train.py", "\n".join([*lines, "helpers.note(on_cuda.which())"]))
    run = project.run("torchrig", "trace", "train.py")
    assert (run.status, project.notes()) == (0, [device]), run.output
    assert said in run.output if said else "torchrig: " not in run.output
    assert "Child processes" not in run.output
    events = json.loads((project.path / "trace.json").read_text())["traceEvents"]
    assert 4096 in [each["args"]["Bytes"] for each in events if each["name"] == "[memory]"]


@pytest.mark.cuda(devices=2, standin=True)
def test_a_traced_test_chooses_its_device(project):
    project.tests(f"""
        {IMPORT}
        def test_it(monkeypatch):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
            assert which() == 1
    """)
    run = project.rig("-j1", "--traces=traces")
    run.assert_passed(1)
    assert os.path.getsize(run.tests["test_it"]["trace"])
