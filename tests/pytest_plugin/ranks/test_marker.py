"""`rig(ranks=N)`: one test on several processes, with one report."""

import json
import re
import shutil

import pytest
from projects import ROOT

CORPUS = ROOT / "tests" / "corpus" / "ranks"
HEADER = """
        import torch, torch.distributed as dist
        pytestmark = pytest.mark.rig(ranks=2, backend="gloo")
        rank = dist.get_rank
"""


def test_the_labelled_cases(project):
    shutil.copy(CORPUS / "test_ranks.py", project.path)
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    run, expected = project.rig("-j6"), json.loads((CORPUS / "expected.json").read_text())
    cases = {case.get("name"): case.find("failure") for case in run.junit.iter("testcase")}
    assert cases.keys() == expected.keys()
    for name, (outcome, *patterns) in expected.items():
        assert (run.outcomes[name] == "passed") == (outcome == "passed"), run.output
        assert all(re.search(each, cases[name].text, re.IGNORECASE) for each in patterns)
    assert "timeout" not in run.outcomes.values()


def test_the_example(project):
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    project.rig(ROOT / "examples" / "distributed", "-p", "no:cacheprovider").assert_passed(4)


def test_a_failure_starts_with_its_first_cause(project):
    project.tests(
        HEADER
        + """
        def test_destroys_on_its_way_out():
            print("said by", rank())
            try:
                assert rank() == 0, "bad shard"
                dist.barrier()
            finally: dist.destroy_process_group()
        def test_crashes():
            if rank(): print("last words") or segfault()
            dist.barrier()
        @pytest.fixture
        def torn():
            yield
            assert rank() == 0
        def test_teardown(torn): pass
        @pytest.fixture
        def cleans_up():
            yield
            note(rank())
        def test_all_fail(cleans_up): 1 / 0
        def test_one_skips():
            if rank(): pytest.skip("not here")
        def test_one_skips_and_one_waits():
            if rank(): pytest.skip("not here")
            dist.barrier()
        def test_all_skip(): pytest.skip("nowhere")
        @pytest.mark.xfail(strict=True)
        def test_one_fails_as_expected(): assert rank() == 0
        @pytest.mark.xfail(strict=True)
        def test_none_does(): pass
        @pytest.mark.xfail
        def test_a_crash_is_not_expected():
            if rank(): segfault()
            dist.barrier()
    """
    )
    run = project.rig("-j4", f"--html={project.scratch / 'page.html'}")
    assert list(run.outcomes.values()) == [
        *(
            "failed",
            "crashed",
            "error",
            "failed",
            "failed",
            "failed",
            "skipped",
            "xfailed",
            "failed",
            "crashed",
        )
    ], run.output
    assert all(len(test.get("failures", [1])) == 1 for test in run.tests.values())
    first = run.failure("test_destroys_on_its_way_out")
    assert (first["rank"], first["message"]) == (1, "rank 1: AssertionError: bad shard")
    assert "rank 0 then lost the connection" in first["details"]
    assert ("said by 1" in first["output"], "said by 0" in first["output"]) == (True, False)
    crash = run.failure("test_crashes")
    assert crash["message"].startswith("rank 1 crashed in call: the process was killed by SIGSEGV")
    assert ("last words" in crash["output"], "by peer" in crash["details"]) == (True, False)
    assert "failed at the same line" in run.failure("test_all_fail")["details"]
    assert sorted(project.notes()) == [0, 1]
    for name in ("test_one_skips", "test_one_skips_and_one_waits"):
        said = "disagree about skipping: rank 1 skipped (not here), and rank 0 did not"
        assert said in run.failure(name)["message"]
    assert "rank 1: AssertionError" in (project.scratch / "page.html").read_text()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_groups_that_run_at_once_keep_apart_and_on_loopback(project, start):
    project.tests(
        HEADER
        + """
        import psutil
        @pytest.mark.rig(backend=None)
        @pytest.mark.parametrize("side", ["inside", "other"])
        def test_it(side, tmp_path):
            for _ in range(3):
                dist.init_process_group("gloo")
                dist.barrier()
                dist.destroy_process_group()
            dist.init_process_group("gloo")
            if rank() == 0: meet("both", side)
            own = [each for each in psutil.net_connections() if each.pid == os.getpid()]
            assert {each.laddr.ip.removeprefix("::ffff:") for each in own} == {"127.0.0.1"}
            note([os.environ["MASTER_PORT"], str(tmp_path), torch.rand(1).item()])
            dist.barrier()
    """
    )
    project.rig("-j4", f"--start={start}", "--timeout=100").assert_passed(2)
    assert [len(set(column)) for column in zip(*project.notes(), strict=True)] == [2, 2, 4]


def test_ranks_count_against_the_jobs_and_the_threads(project):
    project.tests("""
        import fcntl, torch
        @pytest.mark.parametrize("size", [
            pytest.param(n, marks=[pytest.mark.rig(ranks=n)] if n else []) for n in [0, 2, 0, 0, 3, 1] * 2
        ])
        def test_it(size):
            assert int(os.getenv("WORLD_SIZE", 0)) == size
            assert torch.get_num_threads() <= max(1, os.cpu_count() // max(2, size))
            if os.getenv("RANK", "0") == "0":
                with open("lock", "w") as lock:
                    fcntl.flock(lock, (fcntl.LOCK_EX if size > 1 else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                    time.sleep(0.05)  # Gives an overlap the chance to happen.
    """)
    project.rig("-j2").assert_passed(12)


def test_leaks_coverage_and_traces_cover_every_rank(project):
    project.write("lib.py", "def work(rank):\n    if rank:\n        return 1\n    return 0")
    project.tests(
        HEADER
        + """
        import lib
        KEPT = []
        def test_leaks():
            dist.all_reduce(x := torch.ones(100))
            if rank(): KEPT.append(x)
        def test_clean():
            dist.all_reduce(torch.ones(100))
            lib.work(rank())
    """
    )
    run = project.rig(
        "--leaks", "-p", "pytest_cov", "--cov=lib", "--cov-fail-under=100", "--traces=t"
    )
    assert list(run.outcomes.values()) == ["leaked", "passed"], run.output
    assert run.failure("test_leaks")["message"].startswith("rank 1 leaked 400 B on cpu")
    assert (run.failure("test_leaks")["rank"], "Total coverage: 100" in run.output) == (1, True)
    assert len(list((project.path / "t").iterdir())) == 4


def test_the_memory_cap_is_the_groups_and_a_retry_has_the_same_seeds(project):
    project.tests(
        HEADER
        + """
        @pytest.mark.rig(max_memory="900MB")
        def test_too_much_together():
            kept = b"x" * (400_000_000 + 100_000_000 * rank())
            hang()
        def test_flaky():
            note([rank(), torch.rand(1).item()])
            dist.barrier()
            assert rank() == 0 or not first_time()
    """
    )
    run = project.rig("--retries=1", "--timeout=100")
    assert list(run.outcomes.values()) == ["out-of-memory", "flaky"]
    notes = project.notes()
    assert sorted(notes[:2]) == sorted(notes[2:])


def test_it_skips_where_it_cannot_run(project):
    project.tests(
        HEADER
        + """
        @pytest.mark.rig(backend="nccl")
        def test_it(): pass
    """
    )
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "nccl" in project.rig().tests["test_it"]["reason"]
    assert "it runs on several ranks: run it with `torchrig test`" in project.pytest("-rs").output


@pytest.mark.parametrize(
    ("marked", "flags", "said"),
    [
        ("ranks=0", [], "rig(ranks=): 0 is not a whole number of at least 1"),
        ("ranks=65", [], "more than the limit of 64"),
        ("ranks=2, backend='glue'", [], "rig(backend=): 'glue' is not None or one of auto, gloo"),
        ("backend='gloo'", [], "rig(backend=) needs ranks= too"),
        ("ranks=3", ["--ranks=2"], "rig(ranks=3) cannot run under --ranks 2"),
        ("", ["--ranks=0"], "--ranks: '0' is not a whole number"),
        ("", ["--ranks=2", "--ray=auto"], "--ranks and --ray cannot be used together"),
    ],
)
def test_bad_input_gets_one_line_before_anything_runs(project, marked, flags, said):
    project.tests(f"def test_first(): note(1)\n@pytest.mark.rig({marked})\ndef test_it(): pass")
    run = project.rig("-q", *flags)
    assert (run.status, project.notes(), run.output.count(said)) == (4, [], 1), run.output


@pytest.mark.gpu
def test_nccl(project):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    project.tests("""
        import torch, torch.distributed as dist
        pytestmark = pytest.mark.rig(ranks=2)
        def test_all_reduce():
            assert "nccl" in dist.get_backend() and torch.cuda.current_device() == dist.get_rank()
            dist.all_reduce(x := torch.ones(1, device="cuda"))
            assert x.item() == 2
        def test_returns_early():
            dist.all_reduce(x := torch.ones(1, device="cuda"))
            if x.item() and dist.get_rank():
                dist.all_reduce(x)
                x.item()
    """)
    run = project.rig("--timeout=60")
    assert list(run.outcomes.values()) == ["passed", "failed"], run.output
    assert "rank 0 returned" in run.failure("test_returns_early")["message"]


@pytest.mark.gpu
def test_nccl_on_one_gpu(project):
    project.tests("""
        import torch, torch.distributed as dist
        @pytest.mark.rig(ranks=1)
        def test_it():
            dist.all_reduce(x := torch.ones(1, device="cuda"))
            assert "nccl" in dist.get_backend() and x.item() == 1
    """)
    project.rig().assert_passed(1)
