"""Ranks that can never go on, and ranks that only look so."""

import pytest

HEADER = """
        import datetime, torch, torch.distributed as dist
        pytestmark = pytest.mark.rig(ranks=3)
        rank, one = dist.get_rank, lambda n=1: torch.ones(n)
"""


def test_each_kind_is_proved_and_explained(project):
    project.tests(
        HEADER
        + """
        def test_circle(): dist.recv(one(), src=(rank() + 1) % 3)
        def test_subgroups():
            a, b = dist.new_group([0, 1]), dist.new_group([1, 2])
            if rank() == 0: dist.all_reduce(one(), group=a)
            if rank() == 1: dist.all_reduce(one(), group=b)
            if rank() == 2: dist.recv(one(), src=0)
        def test_shapes(): dist.all_reduce(one(8 if rank() == 1 else 4))
        def test_later_wait():
            if rank(): dist.all_reduce(one(), async_op=True).wait()
        def test_roots(): dist.broadcast(one(), src=(rank() + 1) % 3)
        def test_one_makes_no_group():
            if rank() != 2: dist.new_group()
        @pytest.fixture
        def uneven():
            yield
            if rank(): dist.barrier()
        def test_in_teardown(uneven): pass
        @pytest.mark.xfail
        def test_xfail_is_no_excuse():
            if rank(): dist.barrier()
        def test_destroys_early():
            if rank(): dist.barrier()
            dist.destroy_process_group()
    """
    )
    run = project.rig("-j6", "--timeout=100")
    said = {name[5:]: test["failures"][0]["details"] for name, test in run.tests.items()}
    assert "timeout" not in run.outcomes.values()
    assert (
        "rank 0 in recv from rank 1; rank 1 in recv from rank 2; rank 2 in recv from rank 0"
        in said["circle"]
    )
    assert (
        "rank 1: in all_reduce of float32[1] among ranks 1 and 2\n  test_it.py:"
        in said["subgroups"]
    )
    assert all(f"all_reduce of float32[{n}]" in said["shapes"] for n in (4, 8)), said["shapes"]
    assert "rank 0 returned; ranks 1 and 2 in all_reduce" in said["later_wait"]
    assert said["roots"].startswith("deadlock in call: ranks 0, 1 and 2 in broadcast")
    assert "rank 2 returned; ranks 0 and 1 in new_group" in said["one_makes_no_group"]
    assert said["in_teardown"].startswith("deadlock in teardown: rank 0 returned")
    assert run.outcomes["test_xfail_is_no_excuse"] == "failed"
    assert "rank 0 returned; ranks 1 and 2 in barrier" in said["destroys_early"]
    assert run.failure("test_later_wait")["rank"] == 0


def test_a_rank_that_will_go_on_is_no_deadlock(project):
    # Each wait is longer than any proof takes.
    project.tests(
        HEADER
        + """
        def test_sleeps_with_work_pending():
            group = dist.new_group()
            if rank(): dist.barrier()
            work = dist.all_reduce(one(), group=group, async_op=True)
            if not rank():
                time.sleep(4)
                dist.barrier()
            work.wait()
        def test_a_thread_will_send():
            if rank() == 0:
                (timer := threading.Timer(4, dist.send, (one(), 1))).start()
            if rank() == 1: dist.recv(one(), src=0)
            dist.barrier()
            if rank() == 0: timer.join()
        def test_a_child_holds_it_up():
            if rank() == 0: subprocess.run(["sleep", "4"])
            dist.barrier()
        def test_is_stopped_for_a_while():
            if rank() == 0:
                subprocess.Popen(["sh", "-c", f"sleep 1; kill -STOP {os.getpid()}; sleep 4; kill -CONT {os.getpid()}"])
            else: time.sleep(2)
            dist.barrier()
        def test_counts_on_a_timeout():
            group = dist.new_group(timeout=datetime.timedelta(seconds=4))
            if rank() == 0:
                with pytest.raises(RuntimeError): dist.barrier(group)
    """
    )
    project.rig("-j15").assert_passed(5)


@pytest.mark.parametrize(
    "wait", ["hang()", "ctypes.PyDLL(None).pause()"], ids=["idle", "holding the GIL"]
)
def test_at_the_timeout_the_slow_rank_is_named(project, wait):
    project.tests(
        HEADER
        + f"""
        def test_it():
            if rank() == 1: {wait}
            dist.barrier()
    """
    )
    failure = project.rig("--timeout=3").failure("test_it")
    assert (failure["message"], failure["rank"]) == ("rank 1 timed out in call after 3 s", 1)
    assert "rank 2: in barrier\n  test_it.py:" in failure["details"]


def test_a_deadlocked_ranks_output_is_given_once(project):
    project.tests(
        HEADER
        + """
        def test_it():
            print("said", "by", rank(), flush=True)
            if rank(): dist.barrier()
    """
    )
    run = project.rig("--timeout=100")
    failure = run.failure("test_it")
    for text in (run.output, failure["details"] + failure["output"]):
        assert [text.count(f"said by {rank}") for rank in range(3)] == [1, 1, 1], text
