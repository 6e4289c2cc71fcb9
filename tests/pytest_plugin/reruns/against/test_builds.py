"""`--build`, and what is done with an extension where that is not given."""

import os
import shutil
import signal
import sys

import extensions
import pytest
from repositories import assert_changes, commit

pytestmark = extensions.needs_a_compiler
NEW, ALIKE = "newly-fails", "fails-alike"
FALLBACK = "try:\n    from ._C import answer\nexcept ImportError:\n    def answer(): return 42"
TESTS = """
    import pkg
    def test_it(): assert pkg.answer() == 42
    def test_old(): assert pkg.answer() is None
"""
# It notes each of its runs, outside the project.
BUILD = f'--build=echo $PWD >> "$PROJECTS_PARENT/builds"; {extensions.command("pkg/_C.so")}'


def kernel(project, answer):
    project.write("k.c", extensions.source("_C", answer))


def package(project, answer=42):
    project.write("pkg/__init__.py", FALLBACK)
    project.tests(TESTS)
    kernel(project, answer)
    return commit(project)


def builds(project):
    """Return, and forget, how many have run."""
    file = project.path.parent / "builds"
    count = len(file.read_text().splitlines()) if file.exists() else 0
    file.unlink(missing_ok=True)
    return count


def test_todays_extension_serves_only_while_its_sources_are_the_same(project):
    package(project, 41)
    extensions.build(project, "pkg/_C.so")
    project.write("README", "new")
    project.write("pkg/__init__.py", f"{FALLBACK}\nMORE = 1")
    assert_changes(project.rig("--against=main", "--bisect"), 0, test_it=ALIKE, test_old=ALIKE)
    kernel(project, 40)
    extensions.build(project, "pkg/_C.so")
    run = project.rig("--against=main")
    assert_changes(run, 1, test_it="unknown", test_old="unknown")
    assert "its own build of pkg/_C.so, since k.c differs; add --build COMMAND" in run.output


def test_an_extension_that_no_test_opens_is_no_obstacle(project):
    package(project)
    project.tests("def test_old(): assert False")
    commit(project)
    kernel(project, 40)
    extensions.build(project, "pkg/_C.so")
    assert_changes(project.rig("--against=main"), 0, test_old=ALIKE)


@pytest.mark.parametrize("how", ["module", "variable", "fixed path"])
def test_an_extension_outside_the_tree(project, how):
    (outside := project.scratch / "outside").mkdir()
    finding = {
        "module": "from _C import answer",
        "variable": "import ctypes, os\nanswer = ctypes.CDLL(os.environ['LIBRARY']).raw",
        "fixed path": f"import ctypes\nanswer = ctypes.CDLL('{outside}/_C.so').raw",
    }
    package(project)
    project.write("pkg/__init__.py", finding[how])
    commit(project)
    kernel(project, 41)
    extensions.build(project, outside / "_C.so")
    if how == "module":
        project.env["PYTHONPATH"] += f":{outside}"
    elif how == "variable":
        project.env["LIBRARY"] = str(outside / "_C.so")
    run = project.rig("--against=main")
    assert_changes(run, 1, test_it="unknown", test_old="unknown")
    assert "add --build COMMAND" in run.output
    built = project.rig("--against=main", BUILD)
    if how == "fixed path":
        assert_changes(built, 1, test_it="unknown", test_old="unknown")
    else:
        assert_changes(built, 1, test_it=NEW, test_old=ALIKE)


def test_builds_are_kept_by_their_sources(project):
    package(project)
    kernel(project, 41)
    run = project.rig("--against=main", BUILD)
    assert_changes(run, 1, test_it=NEW, test_old=ALIKE)
    assert "torchrig: building main: echo" in run.output
    assert builds(project) == 2
    project.write("pkg/more.py", "")
    assert_changes(project.rig("--against=main", BUILD), 1, test_it=NEW, test_old=ALIKE)
    kernel(project, 42)
    commit(project)
    kernel(project, 41)
    assert_changes(project.rig("--against=main", BUILD), 1, test_it=NEW, test_old=ALIKE)
    assert builds(project) == 0
    project.env["CFLAGS"] = "-O1"
    project.rig("--against=main", BUILD)
    assert builds(project) == 2


def test_a_python_file_that_the_build_reads_is_a_source(project):
    package(project, "ANSWER")
    project.write("tools/make.sh", f"{extensions.command('pkg/_C.so')} -DANSWER=$(python tools/n*)")
    first = None
    for answer in (42, 42, 41, 41):
        project.write("tools/number.py", f"print({answer})")
        last = commit(project)
        first = first or last
    run = project.rig(f"--against={first}", "--bisect", "--build=sh tools/make.sh")
    assert_changes(run, 1, test_it=NEW, test_old=ALIKE)
    assert run.tests["test_it"]["first_bad_commit"] not in (None, first, last)


def test_bisecting_builds_each_kernel_once_and_passes_over_a_broken_one(project):
    first = package(project)
    kernels = {3: "42 + 0", 8: "42 +", 9: "42 - 0", 20: "41", 27: "41 + 0"}
    commits = []
    for number in range(32):
        project.write("pkg/notes.py", f"N = {number}")
        if number in kernels:
            kernel(project, kernels[number])
        commits.append(commit(project))
    run = project.rig(f"--against={first}", "--bisect", BUILD, "-j2")
    assert run.tests["test_it"]["first_bad_commit"] == commits[20], run.output
    assert builds(project) <= len(kernels) + 1


def test_a_build_that_fails(project):
    first = package(project)
    kernel(project, "oops")
    broken = commit(project)
    run = project.rig(BUILD)
    assert (run.status, "the build of the working tree ended with status 1" in run.output) == (
        4,
        True,
    )
    kernel(project, 41)
    last = commit(project)
    run = project.rig(f"--against={broken}", BUILD)
    assert_changes(run, 1, test_it="unknown", test_old="unknown")
    log = run.tests["test_it"]["on_baseline"].rpartition("its log is ")[2]
    with open(log) as file:
        assert "oops" in file.read()
    assert "oops" in run.output.partition("= torchrig =")[2]
    run = project.rig(f"--against={first}", "--bisect", BUILD)
    assert run.tests["test_it"]["suspect_commits"] == [broken, last], run.output


def test_a_build_that_reads_todays_sources_is_no_baseline(project):
    package(project)
    kernel(project, 41)
    project.write(
        project.scratch / "make.sh", extensions.command("pkg/_C.so", project.path / "k.c")
    )
    run = project.rig("--against=main", f"--build=sh {project.scratch}/make.sh")
    assert_changes(run, 1, test_it="unknown", test_old="unknown")
    assert "the build of main opened today's k.c" in run.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_build_that_is_cut_short_is_never_used(project, number):
    waits = "python -c \"import helpers; helpers.first_time() and (helpers.meet('building'), helpers.meet('over'))\""
    script = f"cp pkg/__init__.py pkg/_C.so\nif grep -q 42 k.c; then {waits}; fi\n{extensions.command('pkg/_C.so')}"
    project.write("make.sh", script)
    package(project)
    kernel(project, 41)
    process = project.start_rig("--against=main", "--build=sh make.sh")
    project.wait_for("building")
    process.send_signal(number)
    assert project.finish(process).status == (-number if number == signal.SIGKILL else 2)
    left = project.survivors()
    assert number == signal.SIGKILL or left == []
    run = project.rig("--against=main", "--build=sh make.sh")
    assert_changes(run, 1, test_it=NEW, test_old=ALIKE)
    assert "built main" in run.output


def test_pip_builds_the_baseline_and_leaves_the_users_install_alone(project):
    setup = "from setuptools import *\nsetup(name='pkg', packages=['pkg'], package_dir={'': 'src'}, ext_modules=[Extension('pkg._C', ['k.c'])])"
    project.write("setup.py", setup)
    project.write("src/pkg/__init__.py", FALLBACK)
    project.write(".gitignore", "build\n*.egg-info\n__pycache__\n*.so")
    project.tests(TESTS)
    kernel(project, 42)
    commit(project)
    kernel(project, 41)
    prefix = project.scratch / "prefix"
    site = prefix / f"lib/python3.{sys.version_info.minor}/site-packages"
    site.mkdir(parents=True)
    project.env["PYTHONPATH"] += f":{site}"
    project.env |= {"PIP_PREFIX": str(prefix), "PIP_NO_INDEX": "1"}
    run = project.rig("--against=main", "--build=python -m pip install --no-build-isolation .")
    assert_changes(run, 1, test_it=NEW, test_old=ALIKE)
    assert project.run(sys.executable, "-c", "import pkg; print(pkg.answer())").output == "41\n"


def test_changed_rebuilds_or_says_that_it_has_not(project):
    package(project)
    shutil.rmtree(project.path / ".git")
    flags = "--changed", "-k", "test_it and not old"
    project.rig(*flags, BUILD).assert_passed(1)
    assert (project.rig(*flags, BUILD).last_line, builds(project)) == ("1 unchanged", 1)
    kernel(project, 41)
    run = project.rig(*flags)
    assert "pkg/_C.so is older than k.c, so the tests have not seen that edit" in run.output
    run = project.rig(*flags, BUILD)
    assert (run.outcomes, "is older" in run.output) == ({"test_it": "failed"}, False)
    os.unlink(project.path / "pkg/_C.so")
    assert (project.rig(*flags, BUILD).outcomes, builds(project)) == ({"test_it": "failed"}, 2)


def test_a_baselines_build_never_replaces_todays_library(project):
    library = project.scratch / "_C.so"
    package(project)
    project.write("pkg/__init__.py", f"import ctypes\nanswer = ctypes.CDLL('{library}').raw")
    commit(project)
    kernel(project, 41)
    for _ in range(2):
        run = project.rig("--against=main", f"--build={extensions.command(library)}")
        assert_changes(run, 1, test_it="unknown", test_old="unknown")
        assert "which has been put back" in run.output


def test_a_configured_command_runs_beside_the_configuration(project):
    project.tests("def test_it(): pass", "below/test_it.py")
    project.write("pytest.ini", "[pytest]\nrig_build = touch made.so")
    project.rig(cwd=project.path / "below").assert_passed(1)
    assert (project.path / "made.so").exists()
    project.write("pytest.ini", "[pytest]\nrig_build = touch a\0b")
    run = project.rig()
    assert (run.status, "cannot be given to a shell" in run.output) == (4, True), run.output


def test_changed_looks_at_the_project_only_once_it_is_built(project):
    project.write(".gitignore", "gen.py")
    source = project.write("gen.in", "VALUE = 1")
    project.tests("import gen\ndef test_it(): assert gen.VALUE == 1")
    commit(project)
    flags = ["--changed", "--build=cp gen.in gen.py"]
    project.rig(*flags).assert_passed(1)
    assert project.rig(*flags).last_line == "1 unchanged"
    source.write_text("VALUE = 22")
    assert project.rig(*flags).outcomes == {"test_it": "failed"}


def test_what_one_rank_has_loaded_counts_though_another_had_to_be_ended(project):
    (project.scratch / "y/z/w").mkdir(parents=True)
    project.env["KERNELS"] = str(project.scratch)
    project.write("k.c", extensions.source("k", 42))
    project.tests("""
        @pytest.mark.rig(ranks=2, backend=None)
        def test_it():
            if os.environ["RANK"] == "1": hang()
            library = os.path.join(os.environ["KERNELS"], "y", "z", "w", "libk.so")
            answer = ctypes.CDLL(library).raw()
            assert answer == 42
    """)
    commit(project)
    project.write("k.c", extensions.source("k", 41))
    extensions.build(project, project.scratch / "y/z/w/libk.so")
    assert_changes(project.rig("--against=HEAD"), 1, test_it="unknown")
