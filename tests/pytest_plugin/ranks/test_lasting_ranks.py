"""`--ranks N`, on suites that were written for torchrun."""

import pytest

CONFTEST = """
    import os, pytest, torch, torch.distributed as dist
    RANK = int(os.environ["RANK"])
    dist.init_process_group("gloo")
    def pytest_addoption(parser):
        parser.addoption("--thorough", action="store_true")
        parser.addoption("--level")
        parser.addini("depth", "")
    @pytest.fixture(scope="session")
    def total():
        dist.all_reduce(x := torch.ones(1))
        yield x.item()
        dist.barrier()
    def pytest_sessionfinish():
        dist.barrier()
"""


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_group_lasts_until_a_failure_and_the_run_goes_on(project, start):
    project.write("conftest.py", CONFTEST)
    project.write("pytest.ini", "[pytest]\ndepth = 3")
    project.tests("""
        import torch.distributed as dist
        from conftest import RANK
        @pytest.fixture(autouse=True)
        def who(total, request):
            given = request.config.option
            assert (total, given.thorough, given.level) == (2, True, "9")
            if RANK == 0: note(os.getpid())
        def test_first(tmp_path): (tmp_path / "each has its own").mkdir()
        def test_fails(): assert RANK == 0
        def test_deadlocks():
            if RANK: dist.recv(__import__("torch").ones(1), src=0)
        def test_after(): dist.barrier()
        def test_last(): dist.barrier()
    """)
    flags = "--strict-config", "--level", "9", "--thorough", "test_it.py"
    run = project.rig("--ranks=2", f"--start={start}", *flags)
    assert list(run.outcomes.values()) == ["passed", "failed", "failed", "passed", "passed"], (
        run.output
    )
    assert "faults" not in run.record
    pids = project.notes()
    assert [pids.index(each) for each in pids] == [0, 0, 2, 3, 3]
    assert "--ranks=2" in run.tests["test_fails"]["reproduce"]


def test_a_group_that_a_test_makes_is_no_pollution_and_the_marker_works_too(project):
    project.tests("""
        import torch.distributed as dist
        def test_makes(): dist.init_process_group("gloo")
        def test_uses(): dist.barrier()
        @pytest.mark.rig(ranks=2, backend="gloo")
        def test_marked(tmp_path):
            (tmp_path / str(dist.get_rank())).touch()
            dist.barrier()
            assert len(os.listdir(tmp_path)) == 2
    """)
    project.rig("--ranks=2", "--leaks").assert_passed(3)


def test_ranks_that_collect_different_tests(project):
    project.tests("@pytest.mark.parametrize('n', [os.environ['RANK']])\ndef test_it(n): pass")
    run = project.rig("--ranks=2")
    said = "only rank 0 has test_it.py::test_it[0]; only rank 1 has test_it.py::test_it[1]"
    assert (run.status, said in run.output) == (4, True), run.output


@pytest.mark.parametrize(("fault", "status"), [("1 / 0", 2), ("segfault()", 1)])
def test_a_file_that_one_rank_cannot_import(project, fault, status):
    project.tests(f"{fault} if os.environ['RANK'] == '1' else hang()", "test_broken.py")
    project.tests("def test_it(): pass")
    run = project.rig("--ranks=2")
    assert [each["id"] for each in run.record["collection_errors"]] == ["test_broken.py"]
    assert (run.status, run.outcomes["test_it"] == "passed") == (status, status == 1), run.output
