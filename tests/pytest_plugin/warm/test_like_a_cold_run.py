"""A warm run cannot be told from a cold one."""

import os
import pty
import re
import select
import signal
import subprocess

import pytest
from warm_projects import why_cold

from torchrig._process import linux_calls


def test_torch_is_held_and_the_projects_code_is_not(project, warm):
    project.write("lib.py", "VALUE = 1")
    project.tests("""
        import pathlib
        was_mapped = "libc10.so" in pathlib.Path("/proc/self/maps").read_text()
        was_imported = "torch" in sys.modules
        import lib, torch
        def test_it():
            note([was_mapped, was_imported, "torch._dynamo" in sys.modules, lib.VALUE])
            note(torch.rand(1).item())
    """)
    assert why_cold(warm.warm_up()) == "no warm server was running"
    project.write("lib.py", "VALUE = 22")
    run = warm.run()
    facts, drawn = project.notes()
    assert (why_cold(run), facts) == (None, [True, False, False, 22]), run.output
    project.rig("-j1", f"--seed={run.record['seed']}")
    assert project.notes()[1] == drawn
    assert re.search(r"holds .*torch", warm.status())


def test_a_run_has_only_the_modules_that_it_imports(project, warm):
    warm.install("pack/__init__.py", "def work(): return 'plain'")
    warm.install("pack/extra.py", "import helper")
    warm.install("helper.py")
    warm.install("patcher.py", "import pack\ndef work(): return 'patched'\npack.work = work")
    project.tests("import pack.extra, patcher\ndef test_it(): note(pack.work())", "test_a.py")
    project.tests(
        """
        import pack
        def test_it():
            note([pack.work(), hasattr(pack, "extra"), "helper" in sys.modules])
            import pack.extra as extra
            note([pack.extra is extra, "helper" in sys.modules])
        """,
        "test_b.py",
    )
    warm.warm_up("test_a.py")
    runs = warm.run("test_a.py"), warm.run("test_b.py")
    assert project.notes() == ["patched", ["plain", False, False], [True, True]]
    assert ([why_cold(run) for run in runs], warm.imported()) == ([None, None], set())


def test_what_an_import_does_is_done_again(project, warm):
    warm.install(
        "noisy.py",
        """
        import atexit, sys, warnings
        print("a banner")
        warnings.warn("going away", FutureWarning)
        warnings.warn("do not import me", DeprecationWarning, stacklevel=2)
        warnings.filterwarnings("ignore", "hushed")
        os.environ["SET_BY_NOISY"] = "1"
        sys.path.append("/noisy/vendor")
        atexit.register(print, "goodbye")
        """,
    )
    project.write("conftest.py", "def pytest_configure(): pass")
    project.tests("""
        import noisy, warnings
        warnings.warn("hushed")
        def test_it(): note([os.environ["SET_BY_NOISY"], sys.path[-1]])
    """)

    def told(run):
        return re.sub(r"seed \d+|in [\d.]+s", "", run.output), project.notes()

    cold = told(project.rig("-j1", "-s"))
    warm.warm_up("-s")
    assert (told(warm.run("-s")), warm.imported()) == (cold, set())
    assert "test_it.py:5: DeprecationWarning: do not import me" in cold[0]
    assert warm.run("-Werror::FutureWarning").status == project.rig("-Werror::FutureWarning").status


def test_an_imports_temporary_files_cost_no_cold_run(project, warm):
    warm.install(
        "templates.py",
        """
        import atexit, tempfile
        FOLDER = tempfile.TemporaryDirectory()
        atexit.register(FOLDER.cleanup)
        with tempfile.TemporaryDirectory() as spent, tempfile.NamedTemporaryFile() as file:
            open(os.path.join(spent, "probe"), "w").close()
            os.stat(os.path.join(spent, "probe")), os.stat(file.name)
        """,
    )
    project.tests("import templates\ndef test_it(): assert os.path.isdir(templates.FOLDER.name)")
    warm.warm_up()
    runs = [warm.run(), warm.run()]
    assert [(run.status, why_cold(run)) for run in runs] == [(0, None), (0, None)]


def test_it_has_the_callers_surroundings(project, warm):
    project.tests(
        """
        import resource, tempfile
        def test_it():
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            note([os.getcwd(), os.getenv("OWN_FLAG"), os.umask(0), limit, tempfile.gettempdir()])
            note([input(), sys.argv[1:3]])
        """,
        "sub/test_it.py",
    )
    warm.warm_up("--co")
    folder = project.path / "sub"
    shell = (
        f"umask 027; ulimit -Sn 300; echo typed | OWN_FLAG=1 TMPDIR={folder} "
        "torchrig test --warm -j1 -s --junitxml=/dev/fd/7 7>report.xml"
    )
    run = project.run("bash", "-c", shell, cwd=folder)
    assert (run.status, why_cold(run)) == (0, None), run.output
    assert project.notes() == [
        [str(folder), "1", 0o27, 300, str(folder)],
        ["typed", ["test", "--warm"]],
    ]
    assert "<testsuite" in (folder / "report.xml").read_text()


def test_a_terminal_gets_colours(project, warm):
    project.tests("def test_it(): pass")
    warm.warm_up()
    ours, theirs = pty.openpty()
    env = {**project.env, "TERM": "xterm"}
    env.pop("NO_COLOR", None)
    command = ["torchrig", "test", "--warm", "-j1", "-q"]
    subprocess.run(command, cwd=project.path, env=env, stdout=theirs, check=True, timeout=100)
    os.close(theirs)
    assert b"\x1b[32m" in os.read(ours, 10_000)
    os.close(ours)


def test_a_printed_command_repeats_a_failure_that_needs_the_hash_seed(project, warm):
    project.tests("def test_it(): note(hash('text')); assert False")
    warm.warm_up()
    runs = [warm.run() for _ in range(3)]
    assert len({run.record["seed"] for run in runs}) > 1
    command = runs[-1].tests["test_it"]["reproduce"]
    assert ("--warm" in command, project.repeat(command).status) == (False, 1)
    assert len(set(project.notes())) == 1


@pytest.mark.parametrize("configured", [False, True])
def test_a_given_seed_has_its_own_hash_seed(project, warm, configured):
    project.tests("def test_it(): note(hash('text'))")
    warm.warm_up()
    flags = [] if configured else ["--seed=7"]
    if configured:
        project.write("pytest.ini", "[pytest]\nrig_seed = 7")
    assert why_cold(warm.run(*flags)) == "its seed needs another hash seed"
    assert why_cold(warm.run(*flags)) is None
    project.rig(*flags)
    assert len(set(project.notes())) == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 2), (signal.SIGKILL, -9)])
def test_a_signal_to_the_client_ends_the_run(project, warm, number, status):
    project.tests("def test_it():\n    if not first_time(): note(os.getpid()); meet('in'); hang()")
    warm.warm_up()
    client = project.start_rig("--warm", "-j1")
    project.wait_for("in")
    worker = linux_calls.pidfd_open(*project.notes())
    client.send_signal(number)
    assert project.finish(client).status == status
    assert select.select([worker], [], [], 60)[0]
    os.close(worker)


@pytest.mark.parametrize(("ending", "status"), [("os._exit(7)", 7), ("os.abort()", -6)])
def test_a_controller_that_dies_gives_its_own_status(project, warm, ending, status):
    project.tests("def test_it(): pass")
    warm.warm_up()
    project.tests(
        f"def pytest_sessionfinish(session):\n    if not hasattr(session.config, 'workerinput'): {ending}",
        "conftest.py",
    )
    assert warm.run().status == status


def test_pytest_hands_over_before_any_conftest(project, warm):
    warm.install("heavy.py")
    project.write("pytest.ini", "[pytest]\nrig_warm = true")
    project.write(
        "conftest.py", "import heavy\ndef pytest_addoption(parser): parser.addoption('--own')"
    )
    project.tests("def test_it(request): assert request.config.option.own == 'yes'")
    project.pytest("--rig", "--own", "yes")
    warm.status()
    warm.imported()
    assert [project.pytest("--rig", "--own", word).status for word in ("yes", "no")] == [0, 1]
    assert project.rig("--own=yes").status == 0
    assert warm.imported() == set()
    project.env["CI"] = "true"
    project.pytest("--rig", "--own", "yes")
    assert warm.imported() == {"heavy"}


@pytest.mark.parametrize("where", ["typed", "configured"])
def test_a_debugger_runs_cold(project, warm, where):
    project.tests("def test_it(): secret = 41; assert False")
    if where == "configured":
        project.write("pytest.ini", "[pytest]\naddopts = --pdb")
    flags = ["--pdb"] if where == "typed" else []
    process = project.start("torchrig", "test", "--warm", *flags, stdin=subprocess.PIPE)
    run = project.finish(process, b"p secret + 1\nc\n")
    assert (run.status, "42" in run.output, "--pdb" in run.output) == (1, True, True)


def test_changed_hears_what_a_held_import_read(project, warm):
    warm.install("settings.py", "MODE = os.getenv('LIB_MODE')")
    project.tests("import settings\ndef test_it(): assert settings.MODE is None")
    warm.warm_up()
    assert (why_cold(warm.run("--changed")), warm.imported()) == (None, set())
    assert project.rig("--changed").record["unchanged"] == ["test_it.py::test_it"]
    project.env["LIB_MODE"] = "other"
    assert project.rig("--changed").status == 1


def test_leaks_ranks_and_spawn(project, warm):
    project.tests("""
        import torch
        KEPT = []
        def test_leaks(): KEPT.append(torch.ones(9))
        def test_crashes(): segfault()
        @pytest.mark.rig(ranks=2, leaks=False)
        def test_ranks(): torch.distributed.all_reduce(torch.ones(1))
    """)
    expected = {"test_leaks": "leaked", "test_crashes": "crashed", "test_ranks": "passed"}
    warm.warm_up("--leaks")
    run = warm.run("--leaks")
    assert (run.outcomes, why_cold(run)) == (expected, None), run.output
    assert warm.run("--start=spawn", "-k", "leaks").outcomes == {"test_leaks": "passed"}


def test_modules_stand_in_a_cold_runs_order_since_pickle_searches_them_in_turn(warm):
    warm.install("outer/__init__.py", "import sys, outer.first; sys.modules['outer.own'] = sys")
    warm.install("outer/first.py", "import outer.second")
    warm.install("outer/second.py")
    warm.project.tests("""
        import outer
        def test_it(): note([name for name in sys.modules if name.startswith("outer")])
    """)
    warm.warm_up()
    warm.run().assert_passed(1)
    assert warm.imported() == set()
    assert warm.project.notes() == [["outer.second", "outer.first", "outer.own", "outer"]]
