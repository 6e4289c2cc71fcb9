"""A smaller run never overrules a larger one."""

import pytest
from edits import edit, goes_red, selected


def test_a_failure_that_needs_its_neighbour_stays_red(project):
    project.write("lib.py", "CACHE = {}\ndef get(shape): return CACHE.setdefault(shape, [*shape])")
    project.tests("""
        import lib
        def test_first(): assert lib.get((2, 3)) == [2, 3]
        def test_second(): assert lib.get((2, 4)) == [2, 4]
    """)
    selected(project)
    edit(project, "lib.py", "setdefault(shape,", "setdefault(shape[0],")
    goes_red(project)
    assert project.rig("--changed", "-k", "second").status == 0
    goes_red(project)


def test_so_does_one_whose_neighbour_leaves_nothing_that_can_be_seen(project):
    project.tests("""
        import decimal
        def test_first(): decimal.getcontext().prec = 3
        def test_second(): assert decimal.getcontext().prec > 3
    """)
    run = goes_red(project)
    assert "passed by itself, and then failed after the tests that come before it" in run.output
    assert project.rig("--changed", "test_it.py::test_second").status == 0
    goes_red(project)
    edit(project, "test_it.py", "> 3", "== 3")
    project.rig("--changed", "-j1", "-k", "first")
    edit(project, "test_it.py", "== 3", ">= 3")
    assert "second" in selected(project)
    assert selected(project) == set()


@pytest.fixture
def zoo(project):
    project.write("zoo/__init__.py", "WIDTHS = {}")
    project.write("zoo/vit.py", "from zoo import WIDTHS as ALL\nALL['vit'] = 8")
    project.tests("import zoo.vit\ndef test_vit(): pass", "test_a.py")
    project.tests("import zoo\ndef test_all(): assert all(n % 8 == 0 for n in zoo.WIDTHS.values())")
    return project


@pytest.mark.parametrize("has_a_thread", [False, True], ids=["forked", "importing lazily"])
def test_a_registry_is_as_full_as_in_the_whole_suite(zoo, has_a_thread):
    zoo.tests("threading.Thread(target=hang, daemon=True).start()" * has_a_thread, "conftest.py")
    selected(zoo)
    edit(zoo, "test_it.py", "% 8", "% 16")
    goes_red(zoo)


def test_what_another_files_import_registers_is_an_input(zoo):
    selected(zoo)
    zoo.tests("def test_harmless(): pass", "test_new.py")
    assert selected(zoo) == {"harmless"}
    zoo.tests("import zoo\nzoo.WIDTHS['odd'] = 3", "test_z.py")
    assert "the import of test_z.py changes WIDTHS" in zoo.rig("--changed", "-v").output
    (zoo.path / "test_z.py").unlink()
    selected(zoo)
    edit(zoo, "zoo/vit.py", "8", "9")
    goes_red(zoo)


@pytest.mark.parametrize("part", [["test_it.py"], ["--ignore=test_a.py"]])
def test_a_pass_with_fewer_files_imported_is_not_the_whole_suites(project, part):
    project.tests("import decimal\ndecimal.getcontext().prec = 3", "test_a.py")
    project.tests("import decimal\ndef test_it(): assert decimal.getcontext().prec > 3")
    assert selected(project, *part) == {"it"}
    goes_red(project)


def test_a_larger_run_does_excuse_a_smaller_one_whatever_stands_before_its_path(project):
    project.tests("def test_a(): pass", "test_a.py")
    project.tests("def test_it(): pass")
    selected(project, "--strict-markers")
    assert selected(project, "--strict-markers", "test_a.py") == set()


def test_a_star_import_copies_a_new_test(project):
    project.tests("@pytest.fixture\ndef n(): return 2\ndef test_two(n): pass", "test_eager.py")
    project.tests("from test_eager import *\n@pytest.fixture\ndef n(): return 3", "test_fused.py")
    selected(project)
    edit(project, "test_eager.py", "def test_two", "def test_new(n): assert n == 2\ndef test_two")
    goes_red(project)


def test_a_case_in_a_folder_that_the_project_makes_sure_of(project):
    project.write("cases/a.txt", "2")
    project.tests("""
        import pathlib
        (CASES := pathlib.Path("cases")).mkdir(exist_ok=True)
        @pytest.mark.parametrize("path", sorted(CASES.glob("*.txt")), ids=str)
        def test_even(path): assert int(path.read_text()) % 2 == 0
    """)
    selected(project)
    project.write("cases/b.txt", "3")
    goes_red(project)


@pytest.mark.parametrize(
    "conftest",
    [
        "def pytest_collection_modifyitems(config, items):\n"
        "    if not config.option.markexpr: items[0].add_marker(pytest.mark.skip)",
        "@pytest.fixture(autouse=True)\n"
        "def gate(request): request.config.option.markexpr or pytest.skip()",
    ],
    ids=["a marker", "a call"],
)
def test_a_skip_excuses_a_test_only_while_its_cause_stands(project, conftest):
    project.tests(conftest, "conftest.py")
    project.tests("@pytest.mark.slow\ndef test_slow(): assert False")
    assert [selected(project), selected(project)] == [{"slow"}, set()]
    goes_red(project, "-m", "slow")


def test_a_skip_for_want_of_a_program_ends_wherever_that_is_installed(project):
    project.tests(
        "import shutil\n@pytest.mark.skipif(not shutil.which('x9'), reason='')\ndef test_it(): 1 / 0"
    )
    assert [selected(project), selected(project)] == [{"it"}, set()]
    project.write(project.scratch / "x9", "").chmod(0o755)
    project.env["PATH"] += f":{project.scratch}"
    goes_red(project)


@pytest.mark.parametrize("where", ["True", "not hasattr(session.config, 'workerinput')"])
def test_a_session_hook_has_inputs(project, where):
    project.write("limit.txt", "1")
    project.tests(
        "def pytest_sessionfinish(session):\n"
        f"    if {where} and int(open('limit.txt').read()) > 1: session.exitstatus = 1",
        "conftest.py",
    )
    project.tests("def test_it(): pass")
    assert [selected(project), selected(project)] == [{"it"}, set()]
    project.write("limit.txt", "2")
    goes_red(project)


def test_a_hook_that_judges_the_whole_run_gets_the_whole_run(project):
    project.tests(
        """
        def pytest_sessionfinish(session):
            stats = session.config.pluginmanager.get_plugin("terminalreporter").stats
            if len(stats.get("skipped", ())) > 1: session.exitstatus = 1
        """,
        "conftest.py",
    )
    project.tests("def test_a(): pytest.skip()\ndef test_b(): pass")
    selected(project)
    edit(project, "test_it.py", "pass", "pytest.skip()")
    assert "pytest_sessionfinish in conftest.py judges the whole run" in goes_red(project).output


def test_what_only_the_controller_prepares_is_an_input(project):
    project.write("lib.py", "def level(): return '1'")
    project.tests(
        "import lib\ndef pytest_configure(config):\n"
        "    if not hasattr(config, 'workerinput'): os.environ['LEVEL'] = lib.level()",
        "conftest.py",
    )
    project.tests("def test_it(): assert os.environ['LEVEL'] == '1'")
    assert [selected(project), selected(project)] == [{"it"}, set()]
    edit(project, "lib.py", "'1'", "'22'")
    goes_red(project)


def test_a_coverage_gate_gets_every_test(project):
    project.write("lib.py", "def f():\n    return 1\ndef g():\n    a = 1\n    return a")
    project.tests("import lib\ndef test_f(): lib.f()\ndef test_g(): lib.g()")
    flags = "-ppytest_cov", "--cov=lib", "--cov-fail-under=90"
    assert selected(project, *flags) == selected(project, *flags) == {"f", "g"}


def test_every_seeds_inputs_count(project):
    project.write(
        "lib.py",
        "import random\ndef flip(x): return -x\n"
        "def augment(x): return flip(x) if random.random() < 0.3 else x",
    )
    project.tests("import lib\ndef test_it(): assert abs(lib.augment(2)) == 2")
    flags = "--seeds=12", "--seed=5"
    assert [selected(project, *flags), selected(project, *flags)] == [{"it"}, set()]
    edit(project, "lib.py", "-x", "oops")
    assert project.rig("--changed", *flags).status == 1


def test_a_registration_that_another_file_no_longer_imports(project):
    project.write("lib.py", "MODELS = {}")
    project.write("vit.py", "import lib\nlib.MODELS['vit'] = 1")
    project.tests("import lib\ndef test_it(): assert 'vit' in lib.MODELS", "test_a.py")
    project.tests("import vit\ndef test_other(): pass", "test_b.py")
    selected(project)
    edit(project, "test_b.py", "import vit", "")
    assert "test_it" in goes_red(project).tests


def test_a_plugins_branch_for_the_controller_alone_has_inputs_too(project):
    project.env["PYTHONPATH"] += f":{project.path}"
    project.write("mode.txt", "fast")
    project.write(
        "preparing.py",
        """
        import os
        def pytest_configure(config):
            if not hasattr(config, "workerinput") and "fast" not in open("mode.txt").read():
                os.environ["BROKEN"] = "1"
        """,
    )
    project.tests("def test_it(): assert 'BROKEN' not in os.environ")
    assert [selected(project, "-ppreparing"), selected(project, "-ppreparing")] == [{"it"}, set()]
    edit(project, "mode.txt", "fast", "slow")
    goes_red(project, "-ppreparing")


def test_a_failure_that_a_new_neighbour_mends_does_not_come_back_without_it(project):
    project.write("lib.py", "READY = []")
    project.tests("import lib\ndef test_first(): pass\ndef test_last(): assert lib.READY")
    goes_red(project)
    edit(
        project, "test_it.py", "def test_last", "def test_new(): lib.READY.append(1)\ndef test_last"
    )
    assert selected(project) >= {"new", "last"}
