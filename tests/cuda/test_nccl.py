"""Ranks on NCCL, whose calls only queue work. On the stand-in no data moves."""

import json

import nccl_programs
import pytest
from projects import ROOT

pytestmark = pytest.mark.cuda(devices=2)
HEADER = """
        import hashlib, torch, torch.distributed as dist
        pytestmark = pytest.mark.rig(ranks=2)
        rank, one = dist.get_rank, lambda n=1: torch.ones(n).cuda()
        def slow(): torch.cuda._sleep(35 * 10**8)
        def greet():
            dist.all_reduce(one())
            (dist.recv if rank() else dist.send)(one(), 1 - rank())
        def exchange():
            calls = [dist.P2POp(call, one(), 1 - rank()) for call in (dist.isend, dist.irecv)]
            for work in dist.batch_isend_irecv(calls): work.wait()
"""


def messages(run):
    return {name: run.failure(name)["message"] for name in run.tests}


def test_the_default_backend_takes_tensors_of_either_device(project):
    project.tests(
        HEADER
        + """
        def test_it():
            assert torch.cuda.current_device() == rank()
            for group in (None, dist.new_group()):
                dist.all_reduce(value := torch.ones(2), group=group)
                assert value.tolist() == [2, 2]
                dist.all_reduce(one(), group=group)
    """
    )
    project.rig().assert_passed(1)


@pytest.mark.parametrize(
    "body",
    [
        "rank() or slow(); greet(); one().item()",
        "greet(); exchange(); rank() or slow(); exchange(); torch.cuda.synchronize()",
        # Rank 0 waits for its own kernel, and not for the receive that is pending.
        """greet(); other = dist.new_group()
            if rank(): dist.recv(one(), 0, other); dist.send(one(), 0); one().item()
            else: work = dist.irecv(one(), 1); slow(); one().item(); dist.send(one(), 1, other)""",
        """greet(); rank() or slow()
            if rank(): dist.all_gather([one(), one()], one())
            else: dist.all_gather_into_tensor(one(2), one())
            dist.broadcast(one().int() if rank() else one(), 0); one().item()""",
        # Rank 0 is in torch.distributed, where it reads its argument from the device.
        """greet(); root = torch.tensor(0).cuda(); rank() or slow()
            if rank(): dist.all_reduce(torch.ones(1))
            dist.broadcast(one(), root, async_op=True)
            if not rank(): dist.all_reduce(torch.ones(1))""",
    ],
    ids=["a send", "a batch", "behind a receive", "other names", "inside a call"],
)
def test_a_slow_device_is_no_deadlock(project, body):
    project.tests(f"{HEADER}\n        def test_it():\n            {body}")
    project.rig().assert_passed(1)


@pytest.mark.cuda(devices=2, standin=True)
def test_a_communicator_that_is_slow_to_make_is_no_deadlock(project):
    project.tests(f"{HEADER}\n        def test_it(): exchange(); greet()")
    project.env["STANDIN_NCCL_SECONDS"] = "3.2"
    project.rig().assert_passed(1)


def test_work_may_stay_queued_from_one_phase_to_the_next(project):
    project.tests(
        HEADER
        + """
        @pytest.fixture
        def listening():
            groups = [dist.new_group() for _ in range(2)]
            for source, group in enumerate(groups):
                (dist.send if rank() == source else dist.recv)(one(), 1 - rank(), group)
            work = dist.irecv(one(), 1 - rank(), groups[1 - rank()])
            yield
            dist.send(one(), 1 - rank(), groups[rank()])
            work.wait()
        def test_it(listening): pass
    """
    )
    project.rig().assert_passed(1)


def test_each_kind_of_deadlock_is_proved_and_explained(project):
    project.tests(
        HEADER
        + """
        def test_first_collective():
            if rank(): dist.all_reduce(one())
        def test_first_of_ddp():
            if rank(): torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
        def test_later_collective():
            greet(); exchange()
            if rank(): dist.all_reduce(one(3))
        def test_both_receive():
            greet(); dist.recv(value := one(), 1 - rank()); value.item()
        def test_two_communicators():
            greet()
            dist.recv(one(), 0) if rank() else dist.all_reduce(one())
            torch.cuda.synchronize()
        def test_half_a_batch():
            exchange()
            if rank(): exchange(); one().item()
    """
    )
    run = project.rig("--timeout=60")
    assert set(run.outcomes.values()) == {"failed"}, run.output
    assert {
        name: text.removeprefix("deadlock in call: ") for name, text in messages(run).items()
    } == {
        "test_first_collective": "rank 0 returned; rank 1 in all_reduce",
        "test_first_of_ddp": "rank 0 returned; rank 1 in a wait for other ranks",
        "test_later_collective": "rank 0 returned; rank 1 in all_reduce of float32[3]",
        "test_both_receive": "rank 0 in recv from rank 1; rank 1 in recv from rank 0",
        "test_two_communicators": "rank 0 in all_reduce of float32[1]; rank 1 in recv from rank 0",
        "test_half_a_batch": "rank 0 returned; rank 1 in send to rank 0",
    }
    assert "if rank(): dist.all_reduce(one(3))" in run.failure("test_later_collective")["details"]


@pytest.mark.parametrize("flags", [[], ["--leaks"], ["--traces=traces"]])
def test_an_exception_is_reported_though_work_is_queued(project, flags):
    project.tests(
        HEADER
        + """
        def stage(x): raise ValueError("the real " + "cause")
        @pytest.mark.parametrize("raisers", [[0], [0, 1]], ids=["one", "both"])
        def test_it(raisers):
            greet()
            dist.recv(value := one(), 1 - rank())
            stage(value) if rank() in raisers else value.item()
    """
    )
    run = project.rig("--timeout=60", *flags)
    assert all("ValueError: the real cause" in text for text in messages(run).values()), run.output
    assert "A worker failed" not in run.output


def test_a_failure_is_named_though_showing_it_or_clearing_up_would_wait(project):
    project.tests(
        HEADER
        + """
        import unittest
        def test_assert():
            greet()
            if rank():
                dist.all_reduce(value := one())
                assert value.shape == (5,), "the real " + "cause"
        def test_finally():
            try:
                if rank(): raise ValueError("the real " + "cause")
            finally:
                if rank(): dist.barrier()
        class TestIt(unittest.TestCase):
            def tearDown(self): rank() and dist.barrier()
            def test_tear_down(self): self.assertFalse(rank(), "the real " + "cause")
    """
    )
    run = project.rig("--timeout=60")
    assert len(run.tests) == 3
    for name in run.tests:
        assert "the real cause" in run.failure(name)["details"], run.output


def test_a_capture_is_not_broken_by_the_watch(project):
    project.tests(
        HEADER
        + """
        def test_it():
            greet()
            value = one()
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                value + 1
                time.sleep(1)
    """
    )
    project.rig().assert_passed(1)


def test_sends_prove_nothing_once_the_recorder_has_lost_count(project):
    project.tests(
        HEADER
        + """
        def test_it():
            for _ in range(4): greet()
            for _ in range(rank() * 3): dist.send(one(), 0)
            rank() or slow()
            for _ in range(3 - rank() * 3): dist.recv(one(), 1)
    """
    )
    project.env["TORCH_FR_BUFFER_SIZE"] = "7"
    project.rig().assert_passed(1)


@pytest.mark.cuda(devices=3, standin=True)
def test_the_timing_cases_of_the_corpus(project):
    corpus = ROOT / "tests" / "corpus" / "ranks"
    source = (corpus / "test_ranks.py").read_text().replace("ranks=3", "ranks=3, backend='nccl'")
    project.write("test_ranks.py", source.replace("torch.ones(2)", "torch.ones(2).cuda()"))
    needs_data = "test_all_reduce or test_ddp_keeps_replicas_alike"
    run = project.rig("-k", f"not ({needs_data})")
    expected = json.loads((corpus / "expected.json").read_text())
    assert len(run.tests) == len(expected) - 3
    for name, outcome in run.outcomes.items():
        wanted, *words = expected[name]
        assert (outcome == "passed") == (wanted == "passed"), run.output
        for word in words:
            assert word in "".join(map(str, run.failure(name).values())).lower(), run.output


@pytest.mark.cuda(devices=3, standin=True)
@pytest.mark.parametrize("is_broken", [False, True])
def test_seeded_programs(project, is_broken):
    fates = nccl_programs.fates(project, range(3), is_broken=is_broken)
    right = {"a deadlock", "a timeout that names the ranks"} if is_broken else {"passed"}
    assert fates.keys() <= right
