"""Comparisons through the real command. Verdicts are asked only of changes of 50 times or more."""

import csv
import itertools
import os
import sys
import sysconfig
import venv
from pathlib import Path

import extensions
import pytest
from records import bench_record, result, save
from repositories import commit, git

QUICK, SLOW = "def work(): return sum(range(100))", "def work(): return sum(range(20_000))"
USES_IT = """
    from mylib import ops
    @benchmark()
    def case(): return ops.work
"""


def library(project, ops, root=""):
    project.write(f"{root}mylib/__init__.py", "")
    project.write(f"{root}mylib/ops.py", ops)


def against(project, *args):
    return project.bench("--against=HEAD", "--budget=20", "--margin=300", *args)


def environment(project, name="env"):
    """A venv with nothing in it, not even what torchrig needs."""
    venv.create(folder := project.path / name, symlinks=True)
    return folder, Path(sysconfig.get_path("purelib", vars={"base": folder}))


def test_a_slowdown_fails_the_run_and_the_repository_is_left_alone(project):
    library(project, QUICK, "src/")
    project.write(".gitattributes", "src export-ignore")
    commit(project)
    project.write("src/mylib/ops.py", "stashed")
    git(project, "stash")
    library(project, SLOW, "src/")
    project.benchmarks(USES_IT, "benchmarks/bench_it.py")
    git(project, "add", "benchmarks")
    os.utime(project.path / "pytest.ini", (1, 1))  # So that git would like to refresh its index.
    is_kept = lambda path: path.is_file() and path.suffix != ".pyc"  # noqa: E731
    files = lambda: {p: p.read_bytes() for p in project.path.rglob("*") if is_kept(p)}  # noqa: E731
    before, table, page = files(), project.scratch / "out.csv", project.scratch / "out.md"
    run = against(project, "benchmarks", f"--csv={table}", f"--markdown={page}", project._junit)
    assert (run.status, run.results["case"]["verdict"]) == (1, "slower"), run.output
    assert files() == before
    assert run.record["commit"] == git(project, "rev-parse", "HEAD").strip() + "-dirty"
    assert list(Path(project.env["TMPDIR"]).iterdir()) == []
    assert (
        f"mylib: HEAD:src/mylib/__init__.py -> {project.path}/src/mylib/__init__.py" in run.output
    )
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert 1 < float(row["ratio_low"]) < float(row["ratio"]) < float(row["ratio_high"])
    assert float(row["median_s"]) > float(row["baseline_median_s"])
    assert "| slower |" in page.read_text()
    assert [verdict for *_, verdict in run.verdicts] == ["failed"]


@pytest.mark.parametrize("install", ["path", "finder", "copy", "by hand"])
def test_no_kind_of_install_gives_the_ref_the_working_trees_code(project, install):
    root = "src/" if install == "copy" else "python/"
    library(project, SLOW, root)
    commit(project)
    library(project, QUICK, root)
    site, header = project.scratch / "site-packages", ""
    site.mkdir()
    project.env["PYTHONPATH"] += f":{project.path / root if install == 'path' else site}"
    if install == "copy":
        library(project, "raise ImportError('stale')", f"{site}/")
    elif install == "by hand":
        header = "    sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'python'))"
    elif install == "finder":
        finder = f"""
            import sys, importlib.util
            class Editable:
                def find_spec(name, path=None, target=None):
                    if name == "mylib": return importlib.util.spec_from_file_location(name, "{project.path}/python/mylib/__init__.py")
            sys.meta_path.append(Editable)
        """
        project.write(site / "sitecustomize.py", finder)
    project.benchmarks(header + USES_IT)
    run = against(project, ".")
    assert (run.status, run.results["case"]["verdict"]) == (0, "faster"), run.output


def test_a_moved_layout_a_submodule_a_generated_file_and_a_new_helper(project):
    project.write(project.scratch / "inner/__init__.py", SLOW)
    commit(project, project.scratch / "inner")
    library(project, "from .inner import work\nfrom ._version import VERSION")
    git(project, "init", "-q")
    git(project, "submodule", "add", project.scratch / "inner", "mylib/inner")
    commit(project)
    project.write("mylib/inner/__init__.py", QUICK)
    project.write("mylib/_version.py", "VERSION = 1")
    project.write("benchmarks/shapes.py", "")
    project.benchmarks("    import shapes" + USES_IT, "benchmarks/bench_it.py")
    run = against(project, "benchmarks")
    assert run.results["case"]["verdict"] == "faster", run.output
    library(project, QUICK, "src/")
    (project.path / "mylib").rename(project.scratch / "gone")
    git(project, "update-index", "--force-remove", "mylib/inner")
    library(project, SLOW)
    commit(project)
    (project.path / "mylib").rename(project.scratch / "gone too")
    git(project, "rm", "-rq", "--cached", "src")
    git(project, "commit", "-qm", "Flat")
    assert against(project, "benchmarks").results["case"]["verdict"] == "faster"


@pytest.mark.parametrize(
    "layout", ["beside it", "named like benchmarks", "a project so named", "loaded by path"]
)
def test_a_changed_file_is_compared_or_named(project, layout):
    changed, file, header = {
        "beside it": ("ml/model.py", "ml/bench_it.py", "from model import work"),
        "named like benchmarks": (
            "benchlib/core.py",
            "benchlib/perf/bench_it.py",
            "from benchlib.core import work",
        ),
        "a project so named": ("bench-kit/kit.py", "bench-kit/bench_it.py", "from kit import work"),
        "loaded by path": (
            "kernels/k.py",
            "bench_it.py",
            "import runpy\nwork = runpy.run_path('kernels/k.py')['work']",
        ),
    }[layout]
    library(project, "")
    project.write("bench-kit/pyproject.toml", "")
    project.write(changed, QUICK)
    commit(project)
    project.write(changed, SLOW)
    project.benchmarks(f"import mylib\n{header}\n@benchmark()\ndef case(): return work", file)
    run = against(project, file)
    assert run.results["case"]["verdict"] == ("inconclusive" if "path" in layout else "slower")
    assert ("it opened today's kernels/k.py" in run.output) == ("path" in layout)
    assert run.status == 1


def test_a_baseline_that_opens_todays_file_is_unknown_for_that_case_alone(project):
    library(project, QUICK)
    project.write("data/size.txt", "1")
    commit(project)
    project.write("data/size.txt", "22")
    project.write("data/new.txt", "")
    project.env["DATA"] = str(project.path / "data/size.txt")
    project.benchmarks("""
        import subprocess
        from mylib import ops
        def reading(file):
            note([file == "data/new.txt" or int(subprocess.check_output(["cat", file], env={}))])
            return ops.work
        @benchmark()
        def relative(): return reading("data/size.txt")
        @benchmark()
        def by_variable(): return reading(os.environ["DATA"])
        @benchmark()
        def new_file(): open("data/new.txt").close(); return ops.work
    """)
    run = against(project, ".")
    found = {name: each["change"] or each["verdict"] for name, each in run.results.items()}
    assert found == {"relative": "unknown", "by_variable": "same", "new_file": "same"}, run.output
    assert (run.status, {size for (size,) in project.notes()}) == (1, {1, 22})


def test_each_version_compiles_into_its_own_caches(project):
    library(project, "NAME = 'old'\ndef work(): pass")
    commit(project)
    library(project, "NAME = 'newer'\ndef work(): pass")
    project.env["TORCHINDUCTOR_CACHE_DIR"] = users = str(project.scratch / "users")
    project.benchmarks("""
        import torch
        from torch._inductor.runtime.cache_dir_utils import cache_dir
        from mylib import ops
        @benchmark()
        def case(): note([ops.NAME, cache_dir()]); return ops.work
    """)
    against(project, ".")
    seen = set(map(tuple, project.notes()))
    assert len(seen) == len({folder for _, folder in seen} - {users}) == 2


def test_cases_that_exist_or_run_in_one_version_only(project):
    old = "dict(kept=ok, removed=ok, moved=ok, broken=ok, mended=bad, never=bad, dropped=ok)"
    new = "dict(moved=ok, added=ok, kept=ok, broken=segfault, mended=ok, never=bad, dropped=skip)"
    header = "from helpers import *\nok, bad = int, lambda: 1 / 0\ndef skip(): raise NotImplementedError\n"
    library(project, f"{header}OPS = {old}\nRIVALS = dict(a=ok, b=ok, c=ok)")
    commit(project)
    library(project, f"{header}OPS = {new}\nRIVALS = dict(a=ok, b=segfault, d=ok)")
    project.write("mylib/fresh.py", QUICK)
    project.benchmarks("""
        from mylib import ops
        @benchmark({"name": name} for name in ops.OPS)
        def op(name): return ops.OPS[name]
        @benchmark()
        def rivals(): return ops.RIVALS
    """)
    project.benchmarks(
        "from mylib.fresh import work\n@benchmark()\ndef fresh(): return work", "bench_new.py"
    )
    run = against(project, ".", "--budget=0")
    said = {
        label: each["change"] or each["ratio"] is not None for label, each in run.results.items()
    }
    assert said == {
        "op[name=kept]": True,
        "op[name=moved]": True,
        "op[name=added]": "added",
        "op[name=removed]": "removed",
        "op[name=broken]": "newly-fails",
        "op[name=mended]": "newly-runs",
        "op[name=dropped]": "newly-skips",
        "op[name=never]": False,
        "rivals a": True,
        "rivals b": "newly-fails",
        "rivals c": "removed",
        "rivals d": "added",
        "fresh": "added",
    }, run.output
    assert run.status == 1
    assert "HEAD cannot load bench_new.py:4: ModuleNotFoundError" in run.output
    run = against(project, ".", "--budget=0", "-k", "never or added or mended")
    assert (run.status, "nothing was compared" in run.output) == (5, True)


def test_versions_alternate_in_fresh_pairs_and_the_idle_one_is_stopped(project):
    source = "import os\nfrom helpers import note\ndef work(): note([{!r}, os.getpid()])"
    library(project, source.format("old"))
    commit(project)
    library(project, source.format("new"))
    project.benchmarks("""
        import threading
        from mylib import ops
        @benchmark()
        def case():
            def spin():
                while True: note(["spinning", os.getpid()]); time.sleep(0.0002)
            threading.Thread(target=spin, daemon=True).start()
            return ops.work
    """)
    against(project, ".", "--budget=0", "--iterations=1", "--warmup-iterations=0")
    notes = project.notes()
    calls = [(side, pid) for side, pid in notes if side != "spinning"]
    assert sorted(side for side, _ in set(calls)) == ["new"] * 5 + ["old"] * 5  # One is untimed.
    turns = len(list(itertools.groupby(calls)))
    assert turns >= 4 * 5
    # A thread that ran on while its worker was idle would break up the other's turns.
    assert len(list(itertools.groupby(pid for _, pid in notes))) <= turns + 10


def test_torch_is_shared_after_the_files_variables_and_memory_is_compared(project):
    source = "import torch\ndef work(): return torch.ones({})"
    library(project, source.format(1000))
    commit(project)
    library(project, source.format(2000))
    project.benchmarks("""
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        from mylib import ops
        @benchmark()
        def case():
            note([torch.get_num_threads(), id(torch.Tensor)])
            return ops.work
    """)
    run = against(project, ".", "--budget=0")
    case = run.results["case"]
    assert (case["baseline"]["peak_bytes"], case["peak_bytes"], case["memory_verdict"]) == (
        4000,
        8000,
        "same",
    )
    ((threads, _),) = set(map(tuple, project.notes()))
    assert threads == 1
    record = project.scratch / "saved.json"
    (project.scratch / "record.json").rename(record)
    save(bench_record([result("case", peak_bytes=4000)]), project.path / "old.json")
    assert "4 kB -> 8 kB (more)" in project.run("torchrig", "compare", "old.json", record).output


def test_the_same_files_in_both_versions_are_never_a_quiet_same(project):
    library(project, QUICK)
    commit(project)
    project.benchmarks("@benchmark()\ndef case(): return int")
    run = against(project, ".")
    assert run.results["case"]["verdict"] == "inconclusive"
    assert "both versions imported the very same files" in run.output
    project.benchmarks(USES_IT)
    assert against(project, ".").results["case"]["verdict"] == "same"
    folder, site = environment(project)
    (site / "editable.pth").write_text(str(project.path))
    run = project.bench(".", f"--against-python={folder}", "--margin=300")
    assert run.results["case"]["verdict"] != "same"
    assert "both versions imported" in run.output


def test_another_environment_runs_what_it_has_installed(project):
    library(project, SLOW)
    folder, site = environment(project)
    library(project, QUICK, f"{site}/")
    project.benchmarks(USES_IT)
    run = project.bench("bench_it.py", f"--against-python={folder}/bin/python", "--budget=20")
    assert (run.status, run.results["case"]["verdict"]) == (1, "slower"), run.output
    assert run.record["comparison"]["imports"]["mylib"][0] == str(site / "mylib/__init__.py")
    library(project, "def work(): import torch", f"{site}/")
    run = project.bench("bench_it.py", f"--against-python={folder}")
    assert (run.status, "cannot run the cases: ModuleNotFoundError" in run.output) == (4, True)


def assert_refused(run, cause):
    assert (run.status, run.output.count("\n"), run.record) == (4, 1, None), run.output
    assert cause in run.output


def kernel(project, steps):
    loop = f"({{ volatile long n = 0; while (n < {steps}) n++; n; }})"
    project.write("k.c", extensions.source("_C", loop))


@extensions.needs_a_compiler
@pytest.mark.parametrize("how", ["imported", "loaded", "not built"])
def test_todays_extension_is_refused_once_a_source_differs(project, how):
    load = "import ctypes, os\ntry: ctypes.CDLL(os.path.dirname(__file__) + '/_C.so')\nexcept OSError: pass"
    library(project, f"{load if how == 'loaded' else 'from . import _C'}\n{QUICK}")
    kernel(project, 1)
    commit(project)
    project.benchmarks(USES_IT)
    if how != "not built":
        extensions.build(project, "mylib/_C.so")
        assert against(project, ".").results["case"]["verdict"] == "same"
    kernel(project, 22)
    assert_refused(against(project, "."), "--build")


@extensions.needs_a_compiler
def test_building_and_bisecting_a_kernel(project):
    library(project, "from ._C import answer as work")
    project.benchmarks(USES_IT)
    commits = []
    for steps in (1, 1, "broken", 2, 2, 100_000, 100_000):
        kernel(project, steps)
        commits.append(commit(project))
    build = f"--build={extensions.command('mylib/_C.so')}"
    run = against(project, ".", build, "--bisect", f"--against={commits[0]}")
    assert (run.status, run.results["case"]["first_bad_commit"]) == (1, commits[5]), run.output
    run = against(project, ".", build, f"--against={commits[2]}")
    assert (run.status, "its log is" in run.output, "broken" in run.output) == (4, True, True)


def test_bad_input_gets_one_line(project):
    project.benchmarks("import torch")
    assert_refused(against(project, "."), "not a git repository")
    commit(project)
    folder, _ = environment(project)
    project.write("broken", "#!/bin/sh\necho no >&2; exit 3").chmod(0o755)
    for args, cause in (
        (["--against=nowhere"], "'nowhere' is no branch, tag or commit"),
        (["--against=--output=x"], "'--output=x' is no branch"),
        (["--against="], "'' is no branch"),
        (["--against=HEAD", "--check"], "--against and --check cannot be used together"),
        (["--build=make", "--ray=local"], "--build and --ray cannot be used together"),
        (["--margin=-1"], "'-1' is not a percentage"),
        (["--against-python=nowhere"], "nowhere is not a Python interpreter"),
        (["--against-python=./broken"], "./broken is no working Python 3: no"),
        (
            [f"--against-python={folder}"],
            "cannot run the cases: bench_it.py:4: ModuleNotFoundError: No module named 'torch'",
        ),
    ):
        assert_refused(project.bench("bench_it.py", *args), cause)


def test_noise_reports_what_can_be_detected_and_rivals_get_the_same_method(project):
    project.benchmarks("""
        @benchmark()
        def rivals(): return {"quick": lambda: sum(range(100)) * 0, "slow": lambda: sum(range(20_000)) * 0}
    """)
    run = project.bench(".", "--noise")
    assert (run.status, len(run.results["rivals slow"]["baseline"]["processes"])) == (0, 4)
    assert (
        f"{max(each['detectable'] for each in run.results.values()):.1%} for the worst"
        in run.output
    )
    run = project.bench(".", "--budget=20")
    slow = run.results["rivals slow"]
    assert (run.status, slow["verdict"], len(slow["processes"]) in (4, 8, 12, 16)) == (
        0,
        "slower",
        True,
    )
    listed = project.run("torchrig", "bench", "--noise", "--list", "--device=cpu")
    assert (listed.status, len(listed.output.splitlines())) == (0, 5)


def test_saved_runs(project):
    old = [result("steady"), result("slowed"), result("removed"), result("broken")]
    new = [
        result("steady"),
        result("slowed", [2, 2.01, 2.02]),
        result("broken", [], status="crashed"),
    ]
    save(bench_record(old), project.path / "old.json")
    save(bench_record(new, threads=2), project.path / "new.json")
    run = project.run(
        sys.executable,
        "-m",
        "torchrig",
        "compare",
        "old.json",
        "new.json",
        "--json",
        project.scratch / "record.json",
    )
    assert run.status == 1
    assert [each["verdict"] or each["change"] for each in run.results.values()] == [
        "inconclusive",
        "slower",
        "newly-fails",
        "removed",
    ]
    assert "the weaker test" in run.output
    assert "the number of threads differs between the runs: 1, then 2" in run.output
    assert project.run("torchrig", "compare", "old.json", "old.json").status == 0
    assert_refused(
        project.run("torchrig", "compare", "old.json", "new.json", "--html=old.json"),
        "looks like an input",
    )


def test_a_case_that_newly_skips_fails_the_run(project):
    library(project, QUICK)
    project.benchmarks(USES_IT)
    commit(project)
    library(project, "def work(): raise NotImplementedError('no CPU kernel')")
    run = against(project, ".")
    assert (run.status, run.results["case"]["change"]) == (1, "newly-skips")


def test_a_baselines_child_processes_run_the_baseline(project):
    library(project, "NAME = 'old'\ndef work(): return NAME")
    project.write(project.scratch / "site" / "sitecustomize.py", "import sys; sys.users = 'own'")
    project.env["PYTHONPATH"] += f":{project.scratch / 'site'}"
    project.benchmarks("""
        import multiprocessing, subprocess
        from mylib import ops
        @benchmark()
        def case():
            program = "import sys, mylib.ops; print(mylib.ops.NAME, sys.users)"
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                said = subprocess.check_output([sys.executable, "-c", program], text=True).split()
                note([ops.NAME, pool.apply(ops.work), *said])
            return ops.work
    """)
    commit(project)
    library(project, "NAME = 'newer'\ndef work(): return NAME")
    against(project, ".")
    assert set(map(tuple, project.notes())) == {
        (name, name, name, "own") for name in ("old", "newer")
    }
