"""Tests that share a device by their memory."""

import pytest

pytestmark = pytest.mark.cuda
IMPORT = "import torch; from on_cuda import *"
# The sleep gives an overlap the chance to happen.
EACH_TAKES_MOST = f"""
    {IMPORT}
    @pytest.mark.parametrize("n", range(6))
    def test_it(n):
        note(n)
        x = take(0.6)
        time.sleep(0.3)
"""


def ran_again(run):
    return [name for name, test in run.tests.items() if test.get("ran_again_alone")]


def test_a_first_run_is_right_and_a_second_runs_no_test_twice(project):
    project.tests(EACH_TAKES_MOST)
    run = project.rig("-j4")
    run.assert_passed(6)
    assert len(project.notes()) == 6 + len(ran_again(run))
    assert {test["attempts"] for test in run.tests.values()} == {1}
    project.rig("-j4").assert_passed(6)
    assert sorted(project.notes()) == [*range(6)]


def test_running_out_beside_another_costs_no_retry(project):
    project.tests(f"""
        {IMPORT}
        def test_holds():
            x = take(0.6)
            meet("full")
            meet("tried")
        def test_crowded():
            if not first_time(): return take(0.6) is None or None
            meet("full", "other")
            try: take(0.6)
            finally: meet("tried", "other")
    """)
    run = project.rig("-j2", "--retries=1", "--timeout=60")
    run.assert_passed(2)
    assert ran_again(run) == ["test_crowded"]
    assert "rerun" not in run.last_line


def test_a_reserved_device_is_empty(project):
    project.tests(EACH_TAKES_MOST + "    pytestmark = pytest.mark.rig(gpus=1)")
    project.rig("-j2").assert_passed(6)
    assert len(project.notes()) == 6


@pytest.mark.cuda(devices=2)
def test_a_reservation_has_its_devices_to_itself(project):
    project.tests(f"""
        {IMPORT}
        import fcntl
        @pytest.mark.parametrize("gpus", [
            pytest.param(n, marks=[pytest.mark.rig(gpus=n)] if n else []) for n in [0, 0, 2, 1] * 4
        ])
        def test_it(gpus):
            locks = [open(f"device{{which(i)}}", "w") for i in range(gpus or 1)]
            for lock in locks:
                fcntl.flock(lock, (fcntl.LOCK_EX if gpus else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            time.sleep(0.02)  # Gives an overlap the chance to happen.
            for lock in locks: lock.close()
    """)
    project.rig("-j4").assert_passed(16)


@pytest.mark.cuda(standin=True)
def test_a_stated_size_holds_on_a_first_run_and_counts_other_jobs(project, other_job):
    other_job(0.3)
    marked = "    pytestmark = pytest.mark.rig(gpu_memory='350MB')"
    project.tests(EACH_TAKES_MOST.replace("0.6", "0.32") + marked)
    run = project.rig("-j3")
    run.assert_passed(6)
    assert len(project.notes()) == 6
    assert "1 GPU with 684 MB free" in run.output


def test_too_large_skips_if_it_says_so_and_else_fails_once(project):
    project.tests(f"""
        {IMPORT}
        @pytest.mark.rig(gpu_memory="9TB")
        def test_says_so(): pass
        def test_never_fits(): take(1.1)
        def test_small(): take(0.1)
    """)
    run = project.rig("-j2")
    assert list(run.outcomes.values()) == ["skipped", "failed", "passed"]
    assert run.tests["test_says_so"]["reason"].startswith(
        "needs 9 TB of GPU memory; the largest GPU has"
    )
    (failure,) = run.tests["test_never_fits"]["failures"]
    assert "CUDA out of memory. Tried to allocate" in failure["message"]


def test_jobs_are_chosen_from_the_sizes_and_small_tests_run_together(project):
    project.tests(f"""
        {IMPORT}
        @pytest.mark.parametrize("side", ["inside", "other"])
        def test_it(side):
            x = take(0.1)
            if os.getenv("TOGETHER"): meet("both", side)
    """)
    run = project.rig()
    assert (run.record["jobs"], "sizes are not known yet" in run.output) == (1, True)
    project.env["TOGETHER"] = "1"
    run = project.rig("--timeout=60")
    run.assert_passed(2)
    assert "chose 2 jobs, because tests need" in run.output


def test_an_idle_workers_fixture_makes_way(project):
    project.tests(f"""
        {IMPORT}
        @pytest.fixture(scope="session")
        def model(): return take(0.5)
        @pytest.mark.parametrize("n", range(4))
        def test_it(model, n): time.sleep(0.1)
    """)
    for _ in range(2):
        project.rig("-j2", "--timeout=60").assert_passed(4)
