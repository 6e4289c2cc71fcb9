import covered
import pytest

THREAD = "threading.Thread(target=time.sleep, args=[60], daemon=True).start()"
NO_CONTEXTS = [flag for flag in covered.FLAGS if "context" not in flag]


@pytest.mark.parametrize(
    ("header", "start", "method"),
    [
        ("", "auto", "collected-template"),
        (THREAD, "auto", "torch-template"),
        ("", "spawn", "spawn"),
    ],
    ids=["after collection", "after torch", "spawn"],
)
def test_lines_branches_and_contexts_equal_plain_pytest_covs(project, header, start, method):
    covered.write(project, header)
    project.pytest(*covered.FLAGS)
    plain = covered.measured(project)
    assert plain["lib/__init__.py"]["missing_lines"] == [7, 9, 10, 11]
    for isolate in ("worker", "file", "test"):
        run = project.rig(
            *covered.FLAGS, "-j2", f"--start={start}", f"--isolate={isolate}", "--cov-fail-under=99"
        )
        assert (run.status, run.last_line, run.record["start"]) == (1, "3 passed", method)
        assert covered.measured(project) == plain
        assert "Warning" not in run.output


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_a_crash_costs_only_its_own_tests_coverage_and_says_so(project, start):
    covered.write(project)
    project.tests(
        """
        import lib
        def test_finished(): lib.again()
        def test_dies(): segfault()
        @pytest.fixture
        def zero(): lib.sign(0)
        @pytest.mark.rig(crashes=True)
        def test_meant_to_die(zero): segfault()
    """,
        "test_z.py",
    )
    run = project.rig(*NO_CONTEXTS, "-j1", f"--start={start}")
    assert covered.measured(project)["lib/__init__.py"]["missing_lines"] == [10]
    assert "The coverage of 1 test was lost" in run.output


def test_a_leak_checks_repeats_add_no_lines(project):
    covered.write(project)
    project.tests(
        """
        import lib, torchrig
        NPU = torchrig.Backend("npu")
        def test_caches():
            if not lib.again(): NPU.allocated(1, 100)
    """,
        "test_z.py",
    )
    run = project.rig(*NO_CONTEXTS, "--leaks")
    assert run.tests["test_caches"]["leak_check"]["runs"] > 1
    assert covered.measured(project)["lib/__init__.py"]["missing_lines"] == [7, 10]


def test_no_cover_with_a_dynamic_context(project):
    covered.write(project)
    project.write(
        ".coveragerc", "[json]\nshow_contexts = true\n[run]\ndynamic_context = test_function"
    )
    project.tests(
        "import lib\n@pytest.mark.no_cover\ndef test_unseen(): lib.sign(0)\ndef test_last(): pass",
        "test_z.py",
    )
    project.rig(*NO_CONTEXTS, "-j1")
    assert covered.measured(project)["lib/__init__.py"]["missing_lines"] == [7, 9, 10, 11]


def test_coverages_default_core(project):
    covered.write(project)
    del project.env["COVERAGE_CORE"]
    flags = [flag for flag in covered.FLAGS if "context" not in flag]
    project.pytest(*flags)
    plain = covered.measured(project)
    project.rig(*flags, "-j2", "--isolate=test").assert_passed(3)
    assert covered.measured(project) == plain


def test_coverage_run_follows_workers_or_says_that_it_does_not(project):
    project.write("lib/__init__.py", "def a():\n    return 1\ndef b():\n    return 2")
    project.tests("import lib\ndef test_a(): lib.a()\ndef test_b(): lib.b()")
    command = ["coverage", "run", "-m", "pytest", "-p", "torchrig", "--rig", "-n2"]
    project.write(".coveragerc", "[run]\nsource = lib\nparallel = true")
    assert "Set `patch = subprocess`" in project.run(*command).output
    project.write(".coveragerc", "[run]\nsource = lib\nparallel = true\npatch = subprocess")
    assert project.run(*command).status == 0
    project.run("coverage", "combine")
    assert project.run("coverage", "report", "--fail-under=100").status == 0
