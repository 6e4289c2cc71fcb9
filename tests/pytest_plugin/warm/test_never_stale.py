"""Whatever a held import depended on, a change of it is seen."""

import os
import shutil

import pytest
from warm_projects import why_cold


def noting(project, imports, value):
    project.tests(f"{imports}\ndef test_it(): note({value})")


def after_a_change(warm, *arguments):
    """Return what the test noted and why the run was cold. The next must be warm, and agree."""
    run = warm.run(*arguments)
    notes = warm.project.notes()
    warm.status()
    again = warm.run(*arguments)
    assert (warm.project.notes(), why_cold(again)) == (notes, None), again.output
    return notes, why_cold(run)


def test_an_edit_that_keeps_the_size_and_the_time(project, warm):
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"
    file = warm.install("lib.py", "VALUE = 1")
    noting(project, "import lib", "lib.VALUE")
    warm.warm_up()
    before = file.stat()
    warm.install("lib.py", "VALUE = 2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    notes, why = after_a_change(warm)
    assert (notes, why.endswith("lib.py has changed")) == ([2], True)


OPTIONAL = "try:\n    import fast\nexcept ImportError:\n    fast = None"


@pytest.mark.parametrize("where", ["installed", "in the project"])
def test_an_optional_module_comes_and_goes(project, warm, where):
    warm.install("lib.py", OPTIONAL)
    noting(project, "import lib", "lib.fast is not None")
    warm.warm_up()
    file = warm.install("fast.py") if where == "installed" else project.write("fast.py", "")
    assert after_a_change(warm)[0] == [True]
    file.unlink()
    warm.run()
    assert project.notes() == [False]


@pytest.mark.parametrize("name", ["lib", "inner", "colorsys"])
def test_a_projects_module_that_would_now_shadow_one(project, warm, name):
    warm.install("inner.py")
    warm.install("lib.py", "import inner, colorsys")
    noting(project, "import lib", f"hasattr(sys.modules['{name}'], 'OURS')")
    warm.warm_up()
    project.write(f"{name}.py", "OURS = 1")
    notes, why = after_a_change(warm)
    assert (notes, f"{name} is now found" in why) == ([True], True)


@pytest.mark.parametrize(
    "reading",
    [
        "os.getenv('LIB_MODE')",
        "next((v for k, v in os.environ.items() if k.startswith('LIB_')), None)",
        "dict(os.environ).get('LIB_MODE')",
    ],
)
@pytest.mark.parametrize("setter", ["shell", "conftest"])
def test_a_variable_that_an_import_read(project, warm, reading, setter):
    warm.install("lib.py", f"MODE = {reading}")
    noting(project, "import lib", "lib.MODE")
    warm.warm_up()
    if setter == "shell":
        project.env["LIB_MODE"] = "new"
    else:
        project.tests("os.environ['LIB_MODE'] = 'new'", "conftest.py")
    assert after_a_change(warm) == (["new"], "lib was imported ahead, and $LIB_MODE has changed")


def test_a_variable_that_only_native_code_read_and_one_that_nothing_did(project, warm):
    noting(project, "import torch", "torch.get_num_threads()")
    project.env["OMP_NUM_THREADS"] = "1"
    warm.warm_up()
    project.env["A_FLAG_OF_THE_PROJECTS"] = "1"
    assert (why_cold(warm.run()), project.notes()) == (None, [1])
    project.env["OMP_NUM_THREADS"] = "2"
    run = warm.run()
    assert (project.notes(), "$OMP_NUM_THREADS" in why_cold(run)) == ([2], True)


def test_a_variable_that_a_test_sets_before_its_import(project, warm):
    warm.install("lib.py", "MODE = os.getenv('LIB_MODE')")
    project.tests("import lib\ndef test_it(): pass", "test_a.py")
    project.tests(
        "def test_it():\n    os.environ['LIB_MODE'] = 'late'\n    import lib\n    note(lib.MODE)",
        "test_b.py",
    )
    warm.warm_up("test_a.py")
    assert after_a_change(warm, "test_b.py")[0] == ["late"]


def test_a_variable_that_is_new_in_every_run_stops_costing_a_fresh_start(project, warm):
    warm.install("lib.py", "MODE = os.getenv('LIB_MODE')")
    noting(
        project,
        "os.environ['LIB_MODE'] = str(time.time())\nimport lib",
        "lib.MODE == os.environ['LIB_MODE']",
    )
    reasons = []
    for _ in range(4):
        reasons.append(bool(why_cold(warm.run())))
        warm.status()
    assert (reasons, project.notes()) == ([True, True, True, False], [True] * 4)


@pytest.mark.parametrize(
    "reading",
    [
        "open('settings.txt').read().strip() if os.path.exists('settings.txt') else None",
        "'new' if 'settings.txt' in os.listdir() else None",
    ],
)
def test_a_file_that_an_import_looked_for(project, warm, reading):
    warm.install("lib.py", f"MODE = {reading}")
    noting(project, "import lib", "lib.MODE")
    warm.warm_up()
    project.write("settings.txt", "new")
    assert after_a_change(warm)[0] == ["new"]


def test_the_folder_that_an_import_was_in(project, warm):
    warm.install("lib.py", "HOME = os.getcwd()")
    project.tests("import lib\ndef test_it(): note(lib.HOME)", "sub/test_it.py")
    warm.warm_up()
    warm.run(cwd=project.path / "sub")
    assert project.notes() == [str(project.path / "sub")]


@pytest.mark.parametrize(
    "preparing",
    [
        "import types; sys.modules['base'] = types.SimpleNamespace(kind=lambda: 'ours')",
        "import base; base.kind = lambda: 'ours'",
        "import base; from unittest import mock; base.kind = mock.Mock(return_value='ours')",
    ],
)
def test_what_a_conftest_replaces_before_an_import(project, warm, preparing):
    warm.install("base.py", "def kind(): return 'theirs'")
    warm.install("lib.py", "import base\nKIND = base.kind()")
    noting(project, "import lib", "lib.KIND")
    warm.warm_up()
    project.tests(preparing, "conftest.py")
    assert after_a_change(warm)[0] == ["ours"]
    assert "does not hold lib: the suite" in warm.status()


@pytest.mark.parametrize(
    ("doing", "why"),
    [
        ("import own", "it imports own"),
        (
            "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
            "thread",
        ),
        ("import random; random.seed(3)", "it seeds or draws"),
        ("import sys; VERBOSE = '-v' in sys.argv", "it reads the command's arguments"),
        ("import signal; signal.signal(signal.SIGUSR1, print)", "it handles a signal"),
    ],
)
def test_an_import_that_cannot_be_repeated_is_not_held(project, warm, doing, why):
    project.write("own.py", "")
    warm.install("fine.py")
    warm.install("lib.py", f"import fine\n{doing}")
    noting(project, "import lib", "1")
    warm.warm_up()
    assert (why_cold(warm.run()), warm.imported()) == (None, {"lib"})
    assert f"does not hold lib: {why}" in warm.status()


def test_a_plugin_that_is_installed_and_removed(project, warm):
    del project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    project.tests("def test_it(checked): checked(1)")
    assert warm.warm_up().outcomes == {"test_it": "error"}
    warm.install(
        "plug.py",
        "import pytest\ndef check(n): assert n == 2\n@pytest.fixture\ndef checked(): return check",
    )
    folder = warm.site / "plug-1.dist-info"
    project.write(folder / "METADATA", "Name: plug\nVersion: 1")
    project.write(folder / "RECORD", "plug.py,,")
    project.write(folder / "entry_points.txt", "[pytest11]\nplug = plug")
    assert warm.warm_up().outcomes == {"test_it": "failed"}
    assert ("assert 1 == 2" in warm.run().output, warm.imported()) == (True, set())
    assert warm.run("-pno:plug").outcomes == {"test_it": "error"}
    shutil.rmtree(folder)
    assert warm.run().outcomes == {"test_it": "error"}


def test_pythons_own_options(project, warm):
    noting(project, "", "sys.flags.optimize")
    warm.warm_up()
    project.env["PYTHONOPTIMIZE"] = "1"
    assert after_a_change(warm)[0] == [1]


def test_a_package_is_held_once_the_projects_module_that_it_imported_has_gone(project, warm):
    warm.install("lib.py", OPTIONAL)
    file = project.write("fast.py", "")
    noting(project, "import lib", "lib.fast is not None")
    warm.warm_up()
    assert "does not hold lib: it imports fast" in warm.status()
    file.unlink()
    assert after_a_change(warm)[0] == [False]
    assert "does not hold" not in warm.status()
