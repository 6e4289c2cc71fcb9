import re
import signal

import pytest

LINE = re.compile(r"\d\d:\d\d:\d\d\.\d{6} (\S+) +(start|order|reply|exit|decision) +(.*)")


def entries(project, name="out/run.log"):
    return [
        LINE.fullmatch(line).groups() for line in (project.path / name).read_text().splitlines()
    ]


def said(log, process, kind):
    return "\n".join(text for who, what, text in log if who.startswith(process) and what == kind)


@pytest.mark.parametrize("how", ["command", "plugin", "configuration"])
def test_a_run_that_falls_back_and_crashes_tells_all_but_its_secrets(project, how):
    project.env["API_TOKEN"] = "hunter2"
    project.tests("""
        import torch
        threading.Thread(target=hang, name="pump", daemon=True).start()
        def test_dies(): print("two\\nlines", flush=True); segfault()
        def test_lives(): pass
    """)
    project.write("out/run.log", "an earlier run")
    if how == "configuration":
        project.write("pytest.ini", "[pytest]\nrig_debug_log = out/run.log")
        run = project.rig("-j1")
    elif how == "plugin":
        run = project.pytest("--rig", "--rig-jobs=1", "--rig-debug-log=out/run.log")
    else:
        run = project.rig("-j1", "--debug-log", "out/run.log")
    assert run.last_line == "1 failed, 1 passed"
    assert "debug-log" not in run.output
    log = entries(project)
    assert "thread 'pump' was started" in said(log, "controller", "decision")
    assert "status=-11" in said(log, "collector", "exit")
    assert "forked from fork-server" in said(log, "worker", "start")
    assert "test_lives" in said(log, "worker", "order")
    assert "Done(" in said(log, "worker", "reply")
    assert said(log, "gw0", "decision").count("-> CLOSE") == 2
    started, ended = ({who for who, what, _ in log if what == kind} for kind in ("start", "exit"))
    assert started - ended == {"controller"}
    assert "hunter2" not in str(log)


def test_a_hung_run_that_is_killed_has_logged_where_it_was(project):
    project.tests("def test_hangs(): meet('hanging'); hang()")
    process = project.start_rig("-j1", "--debug-log=out/run.log")
    project.wait_for("hanging")
    process.send_signal(signal.SIGKILL)
    project.finish(process)
    assert "test_hangs" in said(entries(project), "worker", "order")


def test_bench_logs_its_processes_and_each_choice_to_go_on(project):
    project.benchmarks("@benchmark\ndef case(): return int")
    assert project.bench(".", "--debug-log=out/run.log").status == 0
    log = entries(project)
    # Three time the case, and one weighs it.
    assert said(log, "worker", "start").count("forked from collector") == 4
    assert said(log, "controller", "decision").endswith("case wants_more=False")


@pytest.mark.parametrize("command", ["test", "bench"])
def test_a_log_is_never_written_over_an_input_and_a_full_disk_ends_no_run(project, command):
    file = project.benchmarks("@benchmark\ndef case(): return int\ndef test_it(): pass")
    source = file.read_text()
    run = project.run("torchrig", command, "--debug-log", file.name)
    assert (run.status, "looks like an input" in run.output, file.read_text()) == (4, True, source)
    assert project.run("torchrig", command, "--debug-log=/dev/full", file.name).status == 0
