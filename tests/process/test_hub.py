import contextlib
import os
import signal

import jobs
import psutil
import pytest

from torchrig._process import tasks
from torchrig._process.hub import Hub


@pytest.fixture(params=[pytest.param("supervisors", marks=pytest.mark.linux), "direct"])
def hub(request):
    me = psutil.Process()
    count_descriptors = getattr(me, "num_fds", int)  # Windows has no such count.
    before = count_descriptors(), me.children()
    with contextlib.closing(Hub(use_supervisors=request.param == "supervisors")) as made:
        yield made
    assert (count_descriptors(), me.children()) == before


def receive(hub, process):
    return tasks.run(hub, tasks.receive(process))


def test_messages_of_any_size_cross_both_ways_at_once(hub):
    process = hub.spawn(jobs.echo, os.environ)
    messages = [b"", os.urandom(30_000_000), "small", os.urandom(65_536)]
    for message in messages:
        process.send(message)
    assert [receive(hub, process) for _ in messages] == messages


def test_everything_said_before_death_arrives_before_the_ending(hub):
    process = hub.spawn(jobs.last_words, os.environ)
    assert [receive(hub, process) for _ in range(1000)] == list(range(1000))
    ending = receive(hub, process)
    assert (ending.cause, ending.status, ending.stderr) == ("exit", 5, "goodbye")


@pytest.mark.posix
def test_a_peer_stopped_in_mid_message_holds_up_nobody(hub):
    stuck, healthy = (hub.spawn(job, os.environ) for job in (jobs.stop_in_mid_message, jobs.echo))
    healthy.send("still here")
    assert receive(hub, healthy) == "still here"
    stuck.limit_time(0.3)
    assert receive(hub, stuck).cause == "timeout"


@pytest.mark.linux
def test_a_stopped_fork_server_does_not_hide_its_forks_death():
    with contextlib.closing(Hub()) as hub:
        fork_server = hub.spawn(jobs.fork_server, os.environ)
        fork = hub.fork(fork_server)
        fork.send(jobs.echo)
        fork.send("up")
        assert receive(hub, fork) == "up"
        os.kill(fork_server.pid, signal.SIGSTOP)
        fork.limit_time(0.1)
        assert receive(hub, fork).cause == "timeout"
