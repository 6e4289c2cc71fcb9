"""Decisions about devices and threads, on two simulated devices and on real CUDA."""

import os

import pytest

from torchrig._probes import machine

SIM = ("-p", "simulated_devices")
IMPORT = "from simulated_devices import sim"


@pytest.mark.parametrize(
    ("at_import", "flags", "method"),
    [
        ("", [], "collected-template"),
        ("sim.use()", [], "torch-template"),
        ("sim.use(); sim.shows_hazard = False", [], "torch-template"),
        ("", ["--start=spawn"], "spawn"),
    ],
)
def test_each_worker_sees_every_device_with_its_own_first(project, at_import, flags, method):
    project.tests(f"""
        {IMPORT}
        {at_import}
        @pytest.mark.parametrize("side", ["inside", "other"])
        def test_it(side):
            meet("both", side)
            note([sim.use(0), sim.use(1)])
    """)
    project.env["SIM_VISIBLE_DEVICES"] = "1,0"
    run = project.rig(*SIM, "-j2", "--timeout=30", *flags)
    run.assert_passed(2)
    assert sorted(project.notes()) == [["0", "1"], ["1", "0"]]
    assert run.record["start"] == method
    assert not at_import or run.record["start_reason"].startswith("SIM was initialised")


def test_jobs_default_to_the_inherited_devices_and_larger_reservations_skip(project):
    project.tests(f"""
        {IMPORT}
        @pytest.mark.rig(gpus=1)
        def test_one(): assert sim.use() == "1"
        @pytest.mark.rig(gpus=2)
        def test_two(): pass
    """)
    project.env["SIM_VISIBLE_DEVICES"] = "1"
    run = project.rig(*SIM)
    assert (run.record["jobs"], run.outcomes) == (1, {"test_one": "passed", "test_two": "skipped"})
    assert run.tests["test_two"]["reason"] == "needs 2 GPUs; 1 visible"


def test_a_reservation_has_its_devices_to_itself(project):
    project.tests(f"""
        {IMPORT}
        import fcntl
        @pytest.mark.parametrize("gpus", [
            pytest.param(n, marks=[pytest.mark.rig(gpus=n)] if n else []) for n in [0, 0, 2, 1] * 6
        ])
        def test_it(gpus):
            locks = [open(f"device{{sim.use(i)}}", "w") for i in range(gpus or 1)]
            for lock in locks:
                fcntl.flock(lock, (fcntl.LOCK_EX if gpus else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            time.sleep(0.02)  # Gives an overlap the chance to happen.
            for lock in locks: lock.close()
    """)
    project.rig(*SIM, "-j4").assert_passed(24)


def test_a_dead_context_fails_the_test_that_killed_it_and_no_other(project):
    project.tests(f"""
        {IMPORT}
        def test_untouched(): pass
        def test_probe_started_nothing(): assert sim.started_in is None
        def test_silent(): sim.launch_faulty_kernel(1)
        def test_next(): sim.use(1)
        @pytest.mark.xfail
        def test_xfail():
            sim.launch_faulty_kernel()
            sim.use()
        @pytest.mark.rig(crashes=True)
        def test_expected(): sim.launch_faulty_kernel()
        def test_only_words():
            note(os.getpid())
            sim.use()
            raise RuntimeError("CUDA error: device-side assert triggered")
        def test_same_worker(): note(os.getpid())
    """)
    run = project.rig(*SIM, "-j1")
    assert list(run.outcomes.values()) == [
        *("passed", "passed", "crashed", "passed", "crashed", "passed", "failed", "passed")
    ]
    assert "lost its device context in call: sim:1" in run.failure("test_silent")["message"]
    assert "sim.use()" in run.failure("test_xfail")["details"]
    assert len(set(project.notes())) == 1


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


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_conftest_chooses_the_devices(project, start):
    project.tests("os.environ.setdefault('SIM_VISIBLE_DEVICES', '1')", "conftest.py")
    project.tests(f"{IMPORT}\ndef test_a(): note(sim.visible())\ndef test_b(): note(sim.visible())")
    project.rig(*SIM, "-j2", f"--start={start}").assert_passed(2)
    assert project.notes() == [["1"], ["1"]]
