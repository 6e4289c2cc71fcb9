"""On a real two-node cluster, in a network namespace that has only loopback."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile

import covered
import psutil
import pytest
from projects import SUPPORT

pytestmark = pytest.mark.xdist_group("ray")
UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class Cluster:
    def __init__(self, folder):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "OMP_", "COV_"))}
        self.holder = subprocess.Popen(
            [*UNSHARE, sys.executable, SUPPORT / "ray_cluster.py"],
            env=env | SETTINGS | {"PYTHONPATH": str(SUPPORT), "TMPDIR": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address = self.holder.stdout.readline().strip()

    def order(self, word):
        print(word, file=self.holder.stdin, flush=True)
        assert self.holder.stdout.readline() == "done\n"

    def start(self, project, command, *args, address=None):
        project.env |= SETTINGS
        # Nodes do not get the controller's variables.
        project.write("conftest.py", f"import os\nos.environ['PROJECT'] = {str(project.path)!r}")
        enter = [
            "nsenter",
            f"--target={self.holder.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        record = f"--json={project.scratch / 'record.json'}"
        return project.start(
            *enter, "torchrig", command, f"--ray={address or self.address}", record, *args
        )

    def run(self, project, *args, **options):
        return project.finish(self.start(project, *args, **options))


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    if not shutil.which("nsenter") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("no network namespace can be made here, and Ray must not reach outside")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        made = Cluster(folder)
        yield made
        made.holder.communicate(timeout=60)


def test_faults_leaks_coverage_and_junit_are_as_they_are_locally(cluster, project):
    covered.write(project)
    project.tests(
        """
        import torchrig
        NPU = torchrig.Backend("npu")
        @pytest.mark.parametrize("side", ["inside", "outside"])
        def test_meet(side):
            note([os.environ["NODE"], os.getcwd()])
            meet("both", side=side)
        def test_dies(): segfault()
        @pytest.mark.rig(timeout=0.5)
        def test_hangs(): hang()
        def test_leaks(addresses=iter(range(99))): NPU.allocated(next(addresses), 2000)
        def test_traced():
            import torch
            torch.ones(1)
    """,
        "test_z.py",
    )
    project.pytest(*covered.FLAGS, "test_it.py", "test_late.py")
    plain = covered.measured(project)
    run = cluster.run(
        project, "test", *covered.FLAGS, "--leaks", "--traces=out", project._junit, project.path
    )
    failed = {name: outcome for name, outcome in run.outcomes.items() if outcome != "passed"}
    assert failed == {"test_dies": "crashed", "test_hangs": "timeout", "test_leaks": "leaked"}, (
        run.output
    )
    nodes, folders = zip(*project.notes(), strict=True)
    assert (len(set(nodes)), str(project.path) in folders, len(run.verdicts)) == (2, False, 9)
    assert covered.measured(project) == plain
    assert os.path.isfile(run.tests["test_traced"]["trace"])
    assert run.tests["test_dies"]["reproduce"].endswith(" test_z.py::test_dies")


def test_a_node_killed_in_mid_run_costs_no_test_and_doubles_none(cluster, project):
    pytest.importorskip("ray", "2.61")  # On 2.40 the loss often ends the run; see docs/versions.md.
    project.tests("""
        @pytest.mark.parametrize("n", range(40))
        def test_it(n):
            if os.environ["NODE"] == "head":
                first_time("killed") and meet("killed")
            elif not first_time("one") and not first_time("two"):
                meet("under way")
                hang()
    """)
    process = cluster.start(project, "test", project._junit)
    project.wait_for("under way")
    cluster.order("kill")
    project.wait_for("killed")
    run = project.finish(process)
    cluster.order("add")
    run.assert_passed(40)
    assert (run.last_line, len(set(run.verdicts)), len(run.verdicts)) == ("40 passed", 40, 40)
    assert "lost its node" in run.output


def test_a_test_that_keeps_losing_its_actor_fails_in_the_end(cluster, project):
    project.tests("""
        import psutil
        def test_deadly():
            note("tried")
            next(each for each in psutil.Process().parents() if each.name().startswith("ray::")).kill()
            hang()
        def test_other(): pass
    """)
    run = cluster.run(project, "test", "-j1")
    assert (run.outcomes, project.notes()) == (
        {"test_deadly": "crashed", "test_other": "passed"},
        ["tried"] * 3,
    )
    assert "its node was lost 3 times" in run.output


def test_both_versions_of_a_comparison_run_on_one_node(cluster, project):
    source = "import os\nfrom helpers import *\ndef make(n):\n    note([n, os.environ['NODE'], {}])\n    return int"
    project.write("src/lib.py", source.format(0))
    git = ["git", "-c", "user.name=test", "-c", "user.email=none"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Change"]):
        project.run(*git, *words)
    project.write("src/lib.py", source.format(1))
    project.benchmarks(
        f"os.environ['PROJECT'] = {str(project.path)!r}\nimport lib\n@benchmark(grid(n=range(5)))\ndef case(n): return lib.make(n)"
    )
    run = cluster.run(project, "bench", ".", "--against=HEAD", "--budget=0", "--margin=500")
    assert run.statuses == {f"case[n={n}]": "ok" for n in range(5)}, run.output
    seen = set(map(tuple, project.notes()))
    assert (len(seen), len({each[:2] for each in seen})) == (10, 5)


def test_cases_from_files_that_git_ignores_do_not_vanish(cluster, project):
    project.tests("""
        import pathlib
        @pytest.mark.parametrize("path", pathlib.Path(__file__).parent.glob("data/*"), ids=str)
        def test_case(path): pass
    """)
    project.write("data/one.json", "1")
    project.write(".gitignore", "data/\nnotes.txt")
    project.write("notes.txt", "")
    project.run("git", "init", "-q")
    run = cluster.run(project, "test", "-j1")
    assert (run.status, "did not collect 1 test" in run.output) == (1, True), run.output
    project.run("git", "add", "-f", "data")
    cluster.run(project, "test", "-j1").assert_passed(1)


def test_a_ray_that_cannot_outlive_a_node_is_refused(project):
    project.write("old/ray.py", "__version__ = '2.40.0'")
    project.env["PYTHONPATH"] += f":{project.path / 'old'}"
    run = project.rig("--ray=auto")
    assert (run.status, "needs Ray 2.61 or later" in run.output) == (4, True)


def test_tracked_files_are_shipped_subprocesses_covered_and_a_killed_run_swept(cluster, project):
    covered.write(project)
    project.write(".coveragerc", "[json]\nshow_contexts = true\n[run]\npatch = subprocess")
    project.tests(
        "def test_tracked(): subprocess.run([sys.executable, '-c', 'import lib; lib.sign(0)'])",
        "data/test_in.py",
    )
    project.tests("def test_ignored(): pass", "deep/data/test_out.py")
    project.write(".gitignore", "data/")
    project.run("git", "init", "-q")
    project.run("git", "add", "-f", "data")
    run = cluster.run(project, "test", "-j1", *covered.FLAGS)
    assert run.outcomes["test_tracked"] == "passed"
    assert "deep/data/test_out.py::test_ignored" in run.record["faults"][0]
    assert covered.measured(project)["lib/__init__.py"]["missing_lines"] == [9, 10, 11]
    project.tests(
        "def test_it():\n    note(subprocess.Popen(['sleep', '200']).pid)\n    meet('started')\n    hang()"
    )
    process = cluster.start(project, "test", "-j1", "test_it.py")
    project.wait_for("started")
    child = psutil.Process(*project.notes())
    process.kill()
    project.finish(process)
    child.wait(60)


def test_a_cluster_that_does_not_answer_and_ray_not_installed(cluster, project):
    project.benchmarks("")
    for command in ("test", "bench"):
        run = cluster.run(project, command, ".", address="127.0.0.1:9")
        assert (run.status, run.output.strip().count("\n"), "no cluster answers" in run.output) == (
            4,
            0,
            True,
        ), run.output
    project.write(project.scratch / "hidden" / "ray.py", "raise ModuleNotFoundError('ray')")
    project.env["PYTHONPATH"] += f":{project.scratch / 'hidden'}"
    run = cluster.run(project, "test")
    assert (run.status, run.output.strip()) == (
        4,
        "ERROR: --ray needs Ray: pip install 'torchrig[ray]'",
    )
