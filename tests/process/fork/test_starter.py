import contextlib
import os
import signal
from functools import partial

import jobs
import psutil
import pytest

from torchrig._process import tasks
from torchrig._process.fork.fork_server import ForkServer, Site
from torchrig._process.fork.starter import Job, Needs, Starter
from torchrig._process.hub import Hub
from torchrig._process.process import CannotStartError
from torchrig._records.status import StartMethod

RANKS = [Needs({"RANK": str(rank)}, [str(rank), "7"]) for rank in range(3)]


@pytest.fixture(params=["forks", "cannot fork"])
def starter(request):
    async def warm_up():
        return ForkServer.spawn(site, None, ["wave"])

    before = psutil.Process().children()
    with contextlib.closing(Hub(use_supervisors=request.param == "forks")) as hub:
        site = Site(hub, dict(os.environ))
        yield Starter(site, {StartMethod.AFTER_TORCH: warm_up})
    assert psutil.Process().children() == before


def start(starter, job):
    return [each.process for each in tasks.run(starter.site.hub, starter.start_group(job, RANKS))]


def test_a_group_gets_its_variables_and_devices_and_ends_together(starter):
    hub = starter.site.hub
    group, other = (start(starter, lambda *_: Job([jobs.tell_surroundings])) for _ in range(2))
    parents, ranks, devices = zip(*map(hub.receive, group), strict=True)
    assert (ranks, devices) == (("0", "1", "2"), ("0,7", "1,7", "2,7"))
    assert len(set(parents)) == 1
    assert (parents[0] != os.getpid()) == hub.can_fork
    while group[1].pid is None:
        hub.wait()
    os.kill(group[1].pid, signal.SIGKILL)
    assert [hub.receive(each).cause for each in group] == ["killed", "exit", "killed"]
    assert [hub.receive(each)[1] for each in other] == ["0", "1", "2"]
    for each in other:
        each.send(None)
    assert [hub.receive(each).status for each in other] == [0, 0, 0]


def test_if_one_cannot_load_as_a_fork_the_whole_group_is_spawned(starter):
    group = start(starter, lambda _, rank: Job([partial(jobs.load_unless_forked, rank)], True))
    assert starter.choice.method is StartMethod.SPAWN
    assert [starter.site.hub.receive(each)[1] for each in group] == ["0", "1", "2"]
    assert [each for each in starter.site.hub.live if each.name.startswith("worker")] == group


def test_a_group_that_no_method_can_start_is_an_error_with_its_cause(starter):
    with pytest.raises(CannotStartError, match=r"(?s)start-up.*status 1.*TypeError"):
        start(starter, lambda _, rank: Job([int if rank == 2 else jobs.tell_surroundings], True))


def test_a_dead_fork_server_is_replaced(starter):
    hub, parents = starter.site.hub, []
    for _ in range(6 * hub.can_fork):
        worker = tasks.run(hub, starter.start(lambda _: Job([jobs.tell_surroundings])))
        parents.append(hub.receive(worker.process)[0])
        os.kill(parents[-1], signal.SIGKILL)
        assert hub.receive(worker.process).cause == "lost-parent"
    assert len(set(parents)) == len(parents)
    assert (starter.choice.method is StartMethod.AFTER_TORCH) == hub.can_fork
