"""Each command and option either works without fork and /proc, or is refused by name."""

import json
import re
import shutil
import sys

import pytest
from projects import ROOT
from repositories import assert_changes, commit


def test_printed_commands_repeat_their_failures(project):
    project.tests("""
        STATE = []
        def test_pollutes(): STATE.append(1)
        @pytest.mark.parametrize("word", ["a b&c"])
        def test_victim(word): assert not STATE
    """)
    run = project.rig("-j1", "--blame")
    assert run.tests["test_victim[a b&c]"]["blame"]["culprits"] == ["test_it.py::test_pollutes"]
    (command,) = re.findall(r"^Repeat the failure: (.*)", run.output, re.MULTILINE)
    assert "1 failed, 1 passed" in project.repeat(command).output
    (command,) = re.findall(r": (torchrig replay .*)", run.output)
    assert "test_pollutes" in project.repeat(command).output


def test_seeds_find_a_flaky_test(project):
    project.tests("""
        import random
        def test_flaky(): assert random.random() < 0.5
        def test_sound(): assert random.random() < 1
    """)
    run = project.rig("-j1", "--seeds=12", "--seed=1")
    assert run.status == 1
    assert 0 < len(run.tests["test_flaky"]["seeds"]["failed"]) < 12, run.output
    assert run.outcomes["test_sound"] == "passed"


def test_changed_hears_of_code_files_variables_and_children(project):
    project.write("library.py", "def one():\n    return 1\n\ndef two():\n    return 2")
    project.write("data.txt", "first")
    project.tests("""
        import library, multiprocessing
        def test_code(): assert library.one() == 1
        def test_looks(): assert not os.path.isfile("marker")
        def test_variable(): assert "Wanted" not in os.environ
        def test_child():
            subprocess.run([sys.executable, "-c", "import library; assert library.two() == 2"], check=True)
        def test_apart(): pass
    """)

    def failing_after_a_change():
        run = project.rig("--changed", "-j1")
        return {name for name, outcome in run.outcomes.items() if outcome == "failed"}, run

    project.rig("--changed", "-j1").assert_passed(5)
    assert project.rig("--changed", "-j1").outcomes == {}
    project.write("library.py", "def one():\n    return 1\n\ndef two():\n    return 22")
    failing, run = failing_after_a_change()
    assert failing == {"test_child"}
    assert "test_apart" not in run.outcomes
    project.write("library.py", "def one():\n    return 11\n\ndef two():\n    return 2")
    assert failing_after_a_change()[0] == {"test_code"}
    project.env["Wanted"] = "1"
    assert failing_after_a_change()[0] == {"test_code", "test_variable"}
    (project.path / "marker").mkdir()
    assert failing_after_a_change()[0] == {"test_code", "test_variable"}
    (project.path / "marker").rmdir()
    project.write("marker", "")
    assert failing_after_a_change()[0] == {"test_code", "test_variable", "test_looks"}


def test_changed_hears_of_a_copy_that_opens_no_file(project):
    """shutil copies so on Windows, by a call that Wine lacks."""
    project.write("template.py", "SIZE = 1")
    project.tests("""
        def test_copies(tmp_path): sys.audit("_winapi.CopyFile2", "template.py", str(tmp_path / "a"), 0)
        def test_apart(): pass
    """)
    project.rig("--changed", "-j1").assert_passed(2)
    project.write("template.py", "SIZE = 22")
    assert project.rig("--changed", "-j1").outcomes == {"test_copies": "passed"}


def test_against_names_a_new_failure_and_its_commit(project):
    project.write("library.py", "VALUE = 1")
    project.tests("import library\ndef test_it(): assert library.VALUE == 1")
    commit(project)
    project.write("library.py", "VALUE = 22")
    commit(project, message="Break it")
    run = project.rig("-j1", "--against=HEAD~", "--bisect")
    assert run.status == 1
    assert "Break it" in run.output


@pytest.mark.parametrize(
    ("deed", "doubt"),
    [
        ("pass", None),
        (
            "open(os.path.join(os.environ['PROJECTS_PARENT'], 'project', 'library.py')).close()",
            "opened today's",
        ),
        ("subprocess.run([sys.executable, '-I', '-c', ''])", "started another program"),
    ],
    ids=["keeps to itself", "opens today's source", "starts a program"],
)
def test_an_old_failure_is_excused_only_if_python_saw_all(project, deed, doubt):
    project.write("library.py", "VALUE = 1")
    project.tests(f"import library\ndef test_it():\n    {deed}\n    assert object() is None")
    commit(project)
    project.write("library.py", "VALUE = 22")
    run = project.rig("-j1", "--against=HEAD")
    assert_changes(run, int(bool(doubt)), test_it="unknown" if doubt else "fails-alike")
    assert (doubt or "") in run.output


def test_a_new_file_with_no_suffix_is_not_lent_to_the_baseline(project):
    project.write("cases/one", "good")
    project.tests("""
        from pathlib import Path
        def test_it(): assert all("good" in each.read_text() for each in Path("cases").iterdir())
    """)
    commit(project)
    project.write("cases/two", "bad")
    assert_changes(project.rig("-j1", "--against=HEAD"), 1, test_it="newly-fails")


def test_nothing_is_excused_if_a_file_differs_that_native_code_could_read(project):
    project.write("weights.bin", "old")
    project.tests("def test_it(): assert False")
    commit(project)
    project.write("weights.bin", "newer")
    run = project.rig("-j1", "--against=HEAD")
    assert_changes(run, 1, test_it="unknown")
    assert "weights.bin differs" in run.output


def test_ranks_reduce_together_and_a_crash_names_its_rank(project):
    project.tests("""
        import torch, torch.distributed as dist
        pytestmark = pytest.mark.rig(ranks=2)
        def test_sum():
            dist.all_reduce(total := torch.ones(1))
            assert total.item() == 2
        def test_crash():
            if dist.get_rank() == 1:
                segfault()
            dist.barrier()
    """)
    run = project.rig("-j2")
    assert run.outcomes == {"test_sum": "passed", "test_crash": "crashed"}, run.output
    assert "rank 1" in run.failure("test_crash")["message"]


@pytest.mark.windows
def test_the_leak_corpus(project):
    shutil.copytree(ROOT / "tests" / "corpus" / "leaks", project.path, dirs_exist_ok=True)
    run = project.rig("--leaks", "-j1")
    leaked = [test["id"] for test in run.tests.values() if test["outcome"] == "leaked"]
    assert [each.partition("::")[0] for each in leaked] == ["test_leaky.py"] * 12, run.output
    assert run.last_line.startswith("12 failed, 11 passed, 1 xfailed")
    assert "profiler's events" not in run.output


def test_a_leak_check_says_what_it_cannot_see(project):
    project.tests("""
        import torch
        KEPT, OLD = [], []
        def test_leaks(): KEPT.append(torch.ones(100))
        def test_fills(): OLD[:] = [torch.ones(1_000_000)]
        def test_frees(): OLD.clear()
        def test_delegates(): subprocess.run([sys.executable, "-c", "import torch"], check=True)
    """)
    run = project.rig("--leaks", "-j1", "--tolerances")
    assert list(run.outcomes.values()) == ["leaked", *["passed"] * 3], run.output
    assert run.tests["test_delegates"]["leak_check"]["verdict"] == "not-checked"
    assert run.tests["test_frees"]["leak_check"]["verdict"] == "clean"
    assert "memory outside tensors is not checked" in run.record["leak_caveat"]


def test_shards_and_reports(project):
    project.tests("def test_a(): print('\\N{SNOWMAN}'); assert 0\ndef test_b(): pass")
    for index in (1, 2):
        project.run("torchrig", "test", f"--shard={index}/2", f"--json={index}.json")
    run = project.run(
        "torchrig", "show", "1.json", "2.json", "--html=all.html", "--markdown=all.md"
    )
    assert "1 passed, 1 failed" in run.output
    assert "test_a" in (project.path / "all.md").read_text(encoding="utf-8")
    assert (project.path / "all.html").stat().st_size > 0


@pytest.mark.parametrize(
    "flag", ["--sanitize", pytest.param("--ray=127.0.0.1:1", marks=pytest.mark.windows)]
)
def test_what_cannot_work_is_refused_by_name(project, flag):
    project.tests("def test_it(): note('ran')")
    run = project.rig(flag)
    assert run.status == 4, run.output
    assert re.search(rf"{flag.partition('=')[0]}.*(Linux|Windows)", run.output)
    assert "Traceback" not in run.output
    assert project.notes() == []


def test_a_watch_runs_again_at_a_save(project):
    project.write("library.py", "VALUE = 1")
    project.tests("import library\ndef test_it(): note(library.VALUE)")
    watch = project.start("torchrig", "test", "--watch", "-j1")

    def await_rest():
        assert any(b"waiting for a save" in line for line in watch.stdout)

    try:
        await_rest()
        project.write("library.py", "VALUE = 22")
        await_rest()
    finally:
        watch.terminate()
        project.finish(watch)
    assert project.notes() == [1, 22]


def test_a_warm_run_is_cold_and_says_why(project):
    project.tests("def test_it(): pass")
    run = project.rig("--warm")
    run.assert_passed(1)
    assert "a warm server needs Linux" in run.output
    assert "No warm server is running" in project.run("torchrig", "warm", "status").output


def test_a_benchmark_that_crashes_or_hangs_costs_one_case(project):
    project.benchmarks("""
        @benchmark()
        def crashes(): return segfault
        @benchmark()
        def sums(): return lambda: sum(range(1000))
    """)
    run = project.bench("bench_it.py", "--html=report.html", "--csv=table.csv")
    assert list(run.statuses.values()) == ["crashed", "ok"], run.output
    assert b"\r\r" not in (project.path / "table.csv").read_bytes()


def test_a_comparison_finds_what_is_slower_and_clears_what_is_not(project):
    project.write("library.py", "SIZE = 2000")
    project.benchmarks("""
        import library
        @benchmark()
        def grown(): return lambda: sum(range(library.SIZE))
        @benchmark()
        def shrunk(): return lambda: sum(range(40_000_000 // library.SIZE))
    """)
    commit(project)
    project.write("library.py", "SIZE = 20_000")
    run = project.bench("bench_it.py", "--against=HEAD", "--budget=5")
    assert [each["verdict"] for each in run.results.values()] == ["slower", "faster"], run.output
    assert run.status == 1


def test_another_python_is_compared(project):
    project.benchmarks("@benchmark()\ndef sums(): return lambda: sum(range(1000))")
    run = project.bench("bench_it.py", f"--against-python={sys.executable}")
    (result,) = run.results.values()
    assert (result["status"], result["baseline"]["status"]) == ("ok", "ok"), run.output


def test_a_trace_finds_the_line_of_the_peak(project):
    project.write("train.py", "import torch\nkept = torch.ones(1_000_000)")
    run = project.run("torchrig", "trace", "train.py")
    assert run.status == 0, run.output
    assert re.search(r"4 MB.*train\.py:2", run.output), run.output


def test_a_worker_answers_crashes_times_out_and_restarts(project):
    run = project.python("""
        import json, torchrig
        from helpers import hang, segfault
        found = []
        with torchrig.Worker(timeout=2) as worker:
            found.append(worker.call(sum, [1, 2]))
            worker.call(print, "one line")
            for fault in (segfault, hang):
                try:
                    worker.call(fault)
                except torchrig.WorkerError as error:
                    found.append([type(error).__name__, fault.__name__ in error.stacks])
                worker.restart()
            found.append(len(worker.call(bytes, 20_000_000)))
        print(json.dumps(found))
    """)
    assert run.output.startswith("one line\n"), run.output
    faults = [["WorkerCrashed", True], ["WorkerTimeout", True]]
    assert json.loads(run.output.splitlines()[-1]) == [3, *faults, 20_000_000]
