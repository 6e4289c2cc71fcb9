import os
import shutil
import signal

import extensions
import pytest


class Watch:
    def __init__(self, project, *command):
        self.process = project.start(*command)

    def next_run(self):
        """Block until it waits again, and return what it printed meanwhile."""
        lines = []
        while b"waiting for a save" not in (line := self.process.stdout.readline()):
            assert line, b"".join(lines).decode()
            lines.append(line)
        return b"".join(lines).decode()


@pytest.fixture
def watch(project):
    started = []

    def start(*args, command=("torchrig", "test", "--watch")):
        started.append(Watch(project, *command, "--rig-jobs=1", *args))
        return started[0]

    yield start
    started[0].process.send_signal(signal.SIGINT)
    assert project.finish(started[0].process).status == 2


def save_unseen_by_python(path, text):
    """The same size and the same time: a cached file would pass for current."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_projects_code_is_never_stale_and_torch_stays_warm(project, watch):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    editable = project.write(project.scratch / "editable" / "dependency.py", "VALUE = 1")
    project.env["PYTHONPATH"] += f":{editable.parent}"
    project.write("conftest.py", "import os\nos.environ['OMP_NUM_THREADS'] = '1'")
    library = project.write("lib.py", "VALUE = 1")
    project.tests("""
        was_warm = "libc10.so" in __import__("pathlib").Path("/proc/self/maps").read_text()
        import dependency, lib, torch
        def test_first(): note(["first", was_warm, torch.get_num_threads()])
        def test_second():
            note([lib.VALUE, dependency.VALUE])
            assert lib.VALUE == 2
    """)
    running = watch("-p", "hypothesispytest", "-W", "error")
    assert "1 failed, 1 passed" in running.next_run()
    assert project.notes() == [["first", False, 1], [1, 1]]
    save_unseen_by_python(library, "VALUE = 2\n")
    assert " 2 passed in" in running.next_run()
    last_failure_first = [[2, 1], ["first", True, 1]]
    then_as_it_had_failed = [["first", True, 1], [2, 1]]
    assert project.notes() == last_failure_first + then_as_it_had_failed
    save_unseen_by_python(editable, "VALUE = 3\n")
    running.next_run()
    assert project.notes() == [["first", True, 1], [2, 3]]
    library.write_text("VALUE = (")
    assert "SyntaxError" in running.next_run()
    library.write_text("import os\nos.environ['OMP_NUM_THREADS'] = '2'\nVALUE = 2")
    running.next_run()
    assert project.notes() == [["first", False, 2], [2, 3]]


def test_conftests_configuration_new_folders_and_a_save_in_mid_run(project, watch):
    project.write("conftest.py", "def (")
    project.tests(
        "def test_it(): open('made.py', 'w').write('')\ndef check_it(): hang() if first_time('hang') and not meet('hanging') else None"
    )
    running = watch()
    assert "SyntaxError" in running.next_run()
    project.write("conftest.py", "")
    assert "1 passed" in running.next_run()
    project.tests("def test_new(): pass", "new/deep/test_new.py")
    assert "1 passed, 1 unchanged" in running.next_run()
    project.write("pytest.ini", "[pytest]\npython_functions = check_*")
    project.wait_for("hanging")
    project.tests("def check_new(): pass", "new/deep/test_new.py")
    assert "2 passed" in running.next_run()


def test_under_plain_pytest_with_a_plugin_of_the_projects_own(project, watch):
    project.env["PYTHONPATH"] += f":{project.path}"
    plugin = "def pytest_report_header(): return 'edition {}'"
    project.write("plugin.py", plugin.format(1))
    project.tests("def test_it(): pass")
    running = watch("-p", "plugin", command=("pytest", "-p", "torchrig", "--rig", "--rig-watch"))
    assert "edition 1" in running.next_run()
    project.write("plugin.py", plugin.format(2))
    assert "edition 2" in running.next_run()
    project.tests("def test_it(): segfault()")
    assert "1 test crashed" in running.next_run()


def test_no_save_is_missed_and_the_suites_own_files_start_no_runs(project, watch):
    library = project.write(project.scratch / "src" / "lib.py", "")
    project.write("pytest.ini", f"[pytest]\npythonpath = {library.parent}")
    project.write("data/value.txt", "1")
    project.tests("""
        import lib
        def test_it(tmp_path):
            value = open("data/value.txt").read().strip()
            open("generated.py", "w").close()
            os.system(f"echo {tmp_path} > out.toml")  # Unseen by Python.
            if value == "2": meet("read")
            if value == "2": meet("saved")
            os.remove("generated.py")
            note([value, hasattr(lib, "NEW")])
    """)
    running = watch()
    running.next_run()
    library.write_text("NEW = 1")
    assert "out.toml changes during every run" in running.next_run()
    assert project.notes() == [["1", False], ["1", True], ["1", True]]
    shutil.rmtree(project.path / "data")
    project.write("data/value.txt", "4")
    running.next_run()
    project.write("data/value.txt", "2")
    project.wait_for("read")
    project.write("data/value.txt", "3")
    project.wait_for("saved")
    running.next_run()
    assert [value for value, _ in project.notes()][-3:] == ["4", "2", "3"]


def test_passes_count_from_a_plain_run_to_a_watch_and_back(project, watch):
    project.tests("def test_first(): pass")
    project.rig("--changed", "-j1").assert_passed(1)
    project.tests("def test_second(): pass", "test_more.py")
    assert "1 passed, 1 unchanged" in watch().next_run()
    assert project.rig("--changed", "-j1").outcomes == {}


def test_a_wrong_argument_ends_the_watch(project):
    assert project.run("torchrig", "test", "--watch", "--shard=5/4").status == 4


def test_it_hears_every_imported_file_and_nothing_that_tests_write(project, watch):
    hidden = project.write(".hidden/by_path.py", "VALUE = 1")
    linked = project.write(project.scratch / "elsewhere" / "late.py", "VALUE = 1")
    (project.path / "link").symlink_to(linked.parent)
    project.write("generated.py", "")
    project.tests("""
        import pathlib, runpy
        def test_it():
            from link import late
            note([runpy.run_path(".hidden/by_path.py")["VALUE"], late.VALUE])
            pathlib.Path("generated.py").write_text(f"STAMP = {time.time_ns()}")
            pathlib.Path(f"made_{time.time_ns()}.py").touch()
            subprocess.run(f"mkdir run{time.time_ns()} && cd $_ && touch config.py", shell=True, executable="bash")
    """)
    running = watch()
    assert running.next_run().count("1 passed") == 1
    for path, values in ((hidden, [2, 1]), (linked, [2, 2])):
        project.notes()
        save_unseen_by_python(path, "VALUE = 2\n")
        running.next_run()
        assert project.notes() == [values]


@extensions.needs_a_compiler
def test_a_native_source_is_built_again_after_each_save(project, watch):
    project.write("k.c", extensions.source("_C", "oops"))
    project.tests("import _C\ndef test_it(): note(_C.answer())")
    running = watch(f"--build={extensions.command('_C.so')}")
    assert "the build of the working tree ended with status 1" in running.next_run()
    for answer in (1, 22):
        project.write("k.c", extensions.source("_C", answer))
        assert running.next_run().count("torchrig: built the working tree") == 1
        assert project.notes() == [answer]
    project.tests("import _C\ndef test_it(): note(-_C.answer())")
    assert ("building" in running.next_run(), project.notes()) == (False, [-22])
