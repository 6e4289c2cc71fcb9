"""Full disks, closed pipes, no privileges and odd paths."""

import os
import shlex
import subprocess

import pytest

TESTS = """
    @pytest.mark.parametrize("n", range(50))
    def test_it(n, tmp_path):
        print("output")
"""
BENCHMARKS = """
    @benchmark
    def nothing():
        return lambda: None
"""


def unshared(*options):
    command = ["unshare", *options]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return command


def on_a_full_disk(project, command):
    """Run where `full` is a copy of the project, on a file system that has no room left."""
    (project.path / "full").mkdir(exist_ok=True)
    fill = "mount -t tmpfs -o size=64k none full; cp *.* full; cat /dev/zero >full/fill 2>/dev/null"
    return project.run(*unshared("--map-root-user", "--mount"), "sh", "-c", f"{fill}; {command}")


@pytest.mark.parametrize(
    "command",
    [
        "test test_it.py --json",
        "test test_it.py --html",
        "bench bench_it.py --budget=0 --json",
        "bench bench_it.py --budget=0 --csv",
    ],
)
def test_a_report_that_does_not_fit_is_named(project, command):
    project.tests(TESTS)
    project.benchmarks(BENCHMARKS)
    run = on_a_full_disk(project, f"torchrig {command} full/report")
    assert run.status == 3, run.output
    assert "full/report" in run.output.splitlines()[-1]
    assert "No space left" in run.output.splitlines()[-1]
    assert "Traceback" not in run.output


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="its own cache may end the run")
def test_a_checkout_on_a_full_disk_still_runs(project):
    project.tests(TESTS)
    project.benchmarks(BENCHMARKS)
    run = on_a_full_disk(project, "cd full && torchrig test && torchrig bench . --budget=0")
    assert run.status == 0, run.output
    assert "50 passed" in run.output
    assert "1 ok" in run.output


def test_another_reporters_failure_does_not_cost_the_record(project):
    project.tests(TESTS)
    record = project.scratch / "record.json"
    run = on_a_full_disk(project, f"torchrig test test_it.py --junitxml full/x --json {record}")
    assert (run.status, len(run.outcomes)) == (3, 50), run.output


def test_a_closed_pipe_ends_the_run_and_keeps_the_record(project):
    project.tests("""
        def test_first(): pass
        def test_waits(): meet("closed")
        def test_last(): meet("never")
    """)
    process = project.start_rig("-j1", "-v")
    while b"test_waits" not in process.stdout.read1():
        assert process.poll() is None
    process.stdout.close()
    project.wait_for("closed")
    process.wait(60)
    assert process.returncode != 0
    record = (project.scratch / "record.json").read_text()
    assert '"passed"' in record
    assert '"not-run"' in record


@pytest.mark.parametrize("closed", [">&-", "<&- 2>&-"])
def test_closed_standard_streams_do_no_harm(project, closed):
    project.tests(TESTS)
    record = project.scratch / "record.json"
    project.run("sh", "-c", f"torchrig test --json {record} {closed}").assert_passed(50)


def test_no_privileges_in_a_read_only_checkout_with_spaces_and_accents(project):
    project.tests("""
        import torch
        KEPT = []

        def test_fine(): assert os.geteuid() != 0
        def test_crashes(): segfault()
        def test_leaks(): KEPT.append(torch.ones(100))
    """, "mes modèles/test_été.py")  # fmt: skip
    project.benchmarks(BENCHMARKS, "mes modèles/bench_été.py")
    git = "git -c user.name=n -c user.email=n@example.com"
    assert project.run("sh", "-c", f"git init -q && git add . && {git} commit -qm 1").status == 0
    project.path = project.path.rename(project.path.with_name("l'été à Zürich"))
    project.env["TMPDIR"] += "/déjà vu"
    os.mkdir(project.env["TMPDIR"])
    subprocess.run(["chmod", "-R", "a-w", project.path], check=True)
    user = unshared("--map-user=1000") if os.geteuid() == 0 else []
    try:
        assert project.run(*user, "touch", "file").status != 0
        record = f"--json={project.scratch / 'record.json'}"
        run = project.run(*user, "torchrig", "test", "--leaks", record)
        assert list(run.outcomes.values()) == ["passed", "crashed", "leaked"], run.output
        again = project.run(*user, *shlex.split(run.tests["test_crashes"]["reproduce"]))
        assert again.last_line.startswith("1 failed"), again.output
        run = project.run(*user, "torchrig", "bench", ".", "--against=HEAD", "--budget=0")
        assert (run.status, "inconclusive" in run.output) == (0, True), run.output
        run = project.run(*user, "torchrig", "test", "--json=here.json")
        assert (run.status, "no permission" in run.output) == (4, True), run.output
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.path], check=True)
