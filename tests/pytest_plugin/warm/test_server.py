"""The warm server as a guest, and what becomes of a run when it fails."""

import os
import select
import shutil
import signal
import socket
import stat
import sys

import pytest
from projects import ROOT
from warm_projects import why_cold

from torchrig._process import linux_calls
from torchrig._process.warm import address


def has_ended(pid):
    try:
        process = linux_calls.pidfd_open(pid)
    except ProcessLookupError:
        return True
    with os.fdopen(process):
        return bool(select.select([process], [], [], 60)[0])


@pytest.fixture
def started(project, warm):
    project.tests("def test_it():\n    if os.getenv('WAITS'): meet('in'); meet('out')")
    warm.warm_up()
    return warm.server()


def test_status_and_stop(project, warm, started):
    assert f"{project.path}\n  pid {started}, " in warm.status()
    (path,) = warm.sockets()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    assert f"Stopped the server for {project.path}" in warm.command("stop").output
    assert (has_ended(started), warm.sockets()) == (True, [])
    assert warm.status() == "No warm server is running.\n"


def test_a_folder_that_others_can_enter_is_not_used(project, warm, started):
    folder = warm.sockets()[0].parent
    folder.chmod(0o755)
    run = warm.run()
    folder.chmod(0o700)
    assert (run.status, why_cold(run)) == (0, f"{folder} is not this user's alone")


def test_another_users_end_of_a_socket_is_refused(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert address.peer_of(ours) == os.getpid()
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(address.UnusableError, match="another user's"):
            address.peer_of(ours)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_server_costs_a_cold_run(warm, started, number):
    os.kill(started, number)
    run = warm.run()
    assert (run.status, bool(why_cold(run)), why_cold(warm.run())) == (0, True, None)
    if number == signal.SIGSTOP:
        os.kill(started, signal.SIGCONT)
    assert has_ended(started)


def test_a_server_that_speaks_otherwise_costs_a_cold_run(project, warm, started):
    (path,) = warm.sockets()
    warm.command("stop")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(path))
        listener.listen()
        client = project.start_rig("--warm")
        with listener.accept()[0] as connection:
            connection.send(b"version 9")
            run = project.finish(client)
    assert (run.status, why_cold(run)) == (0, "the warm server gave no answer")


def test_a_question_that_is_not_ours_does_no_harm(warm, started):
    for message in (b"", b"nonsense", b"{\xda\x03ask\xda\x03run0"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(str(warm.sockets()[0]))
            connection.send(message)
    assert warm.server() == started


def test_a_run_outlasts_its_server(project, warm, started):
    project.env["WAITS"] = "1"
    client = project.start_rig("--warm")
    project.wait_for("in")
    os.kill(started, signal.SIGKILL)
    project.wait_for("out")
    project.finish(client).assert_passed(1)


def test_two_first_runs_at_once_share_one_server(project, warm):
    project.tests("def test_it(): meet('both', side=os.environ['SIDE'])")
    clients = [
        project.start("env", f"SIDE={side}", "torchrig", "test", "--warm")
        for side in ("inside", "other")
    ]
    assert [project.finish(client).status for client in clients] == [0, 0]
    assert "  2 runs, idle" in warm.status()


def test_it_ends_when_its_project_has_gone(project, warm, started):
    shutil.rmtree(project.path)
    assert (has_ended(started), warm.sockets()) == (True, [])
    project.path.mkdir()


def test_it_ends_when_idle(project, warm):
    patch = "import sys\nif 'warm.server' in sys.orig_argv[-1]:\n"
    patch += "    from torchrig._process.warm import server\n    server.MOST_IDLE_SECONDS = 1"
    project.write(warm.site / "sitecustomize.py", patch)
    project.tests("def test_it(): pass")
    warm.run()
    assert has_ended(warm.server())


def test_where_there_is_no_fork_the_run_is_cold(project, warm):
    project.tests("def test_it(): pass")
    start = "import os; del os.fork; from torchrig._cli.main import main; main()"
    run = project.run(sys.executable, "-c", start, "test", "--warm")
    assert (run.status, why_cold(run), warm.sockets()) == (0, "a warm server needs Linux", [])


def test_the_example_is_cold_once_and_sees_its_edit(project):
    output = project.run(ROOT / "examples/warm/edit_and_run.sh").output
    assert output.count("this run is cold") == 1, output
    assert "ImportError: edited" in output
    assert "Stopped the server" in output
