"""Workers start in the fastest way that is safe, and the suite cannot tell which."""

import pytest

THREAD = "threading.Thread(target=hang, name='pump', daemon=True).start()"


@pytest.mark.parametrize(
    ("at_import", "reason"),
    [
        (THREAD, "thread 'pump' was started"),
        ("import socket; KEPT = socket.socketpair()", "a socket was opened"),
        ("KEPT = open(__file__)", "test_it.py was opened"),
        ("import tempfile; KEPT = tempfile.TemporaryFile()", "forks would share it"),
        ("PORT = os.environ.get('PYTEST_XDIST_WORKER')", "reads its xdist worker id"),
    ],
)
def test_what_forks_would_lose_or_share_slows_the_start_method(project, at_import, reason):
    project.tests(f"{at_import}\ndef test_a(): pass\ndef test_b(): pass")
    run = project.rig("-j2")
    run.assert_passed(2)
    assert "workers fork after importing torch" in run.output
    assert reason in run.record["start_reason"]


def test_copying_the_environment_is_not_reading_the_worker_id(project):
    project.tests("ENV = os.environ.copy()\ndef test_a(): pass")
    assert project.rig("-j2").record["start"] == "collected-template"


def test_a_throwaway_fork_that_dies_slows_the_start_method(project):
    project.tests("os.register_at_fork(after_in_child=segfault)\ndef test_a(): pass")
    run = project.rig()
    run.assert_passed(1)
    assert run.record["start"] == "torch-template"
    assert "a throwaway fork" in run.record["start_reason"]


def test_a_fork_after_torch_imports_torch_as_the_conftest_did_and_only_the_files_it_runs(project):
    project.tests(
        """
        os.environ.setdefault("OMP_NUM_THREADS", "3")
        os.environ["MKL_DYNAMIC"] = "false"
        os.environ["TORCH_SHOW_CPP_STACKTRACES"] = os.environ.get("TORCH_SHOW_CPP_STACKTRACES", "") + "0"
        WARM = "torch" in sys.modules
        import torch
        @pytest.fixture
        def warm(): return WARM
        def pytest_collection_modifyitems(items):
            for item in items:
                if "skipped" in item.name: item.add_marker(pytest.mark.skip)
        """,
        "conftest.py",
    )
    project.tests(
        """
        import torch
        if hasattr(torch.jit, "trace"):
            torch.jit.wait(torch.jit.fork(torch.jit.trace(torch.neg, torch.ones(1)), torch.ones(1)))
        threading.Thread(target=hang, daemon=True).start()
        def test_first(): pass
        """,
        "test_a.py",
    )
    project.tests(
        """
        import torch
        @pytest.mark.parametrize("function", [lambda: 1, lambda: 2], ids=repr)
        def test_second(warm, function):
            assert warm and "test_a" not in sys.modules
            assert torch.get_num_threads() == 3
            assert os.environ["TORCH_SHOW_CPP_STACKTRACES"] == "0"
            note(function())
        def test_skipped(): assert False
        """,
        "test_b.py",
    )
    run = project.rig("-j1", "--isolate=test")
    assert list(run.outcomes.values()) == ["passed", "passed", "passed", "skipped"], run.output
    assert run.record["start"] == "torch-template"
    assert project.notes() == [1, 2]


def test_a_file_that_needs_another_imported_first_falls_back_on_spawning(project):
    project.write("vendored/thing.py", "")
    project.tests(f"{THREAD}\nsys.path.append('vendored')\ndef test_a(): pass", "test_a.py")
    project.tests("import thing\ndef test_b(): pass", "test_b.py")
    run = project.rig("-j1", "--isolate=file")
    run.assert_passed(2)
    assert "Later workers had to spawn" in run.output


def test_a_conftest_that_must_come_before_torch_falls_back_on_spawning(project):
    project.tests("assert 'torch' not in sys.modules\nimport torch", "conftest.py")
    project.tests(f"{THREAD}\ndef test_a(): pass\ndef test_b(): pass")
    run = project.rig("-j1", "--isolate=test")
    run.assert_passed(2)
    assert run.record["start"] == "spawn"


def test_a_test_that_only_the_collector_collects_is_an_error_not_a_pass(project):
    project.tests("def test_a(): pass\nif first_time():\n    def test_b(): pass")
    run = project.rig("-j1", "--isolate=test", "--start=spawn")
    assert run.outcomes == {"test_a": "passed", "test_b": "error"}
    assert "collection differs" in run.failure("test_b")["message"]


def test_parameters_from_sets_agree_across_spawned_workers(project):
    project.tests("""
        @pytest.mark.parametrize("word", set("abcdef"), ids=map(str, range(6)))
        def test_word(word): note(word)
    """)
    project.rig("-j2", "--start=spawn").assert_passed(6)
    assert sorted(project.notes()) == list("abcdef")


def test_the_fork_server_imports_what_its_workers_keep_importing(project):
    project.write("ours.py", "")
    project.tests("""
        import torch
        @pytest.mark.parametrize("n", range(4))
        def test_lazy(n):
            note(["torch.utils.cpp_extension" in sys.modules, "ours" in sys.modules])
            import torch.utils.cpp_extension, ours
    """)
    project.rig("-j1", "--isolate=test").assert_passed(4)
    assert project.notes() == [[False, False], [False, False], [True, False], [True, False]]


def test_without_fork_there_is_only_spawn(project):
    project.write("site/sitecustomize.py", "import os\ndel os.fork")
    project.env["PYTHONPATH"] += f":{project.path / 'site'}"
    project.tests("""
        def test_crash(): segfault()
        @pytest.mark.rig(timeout=0.3)
        def test_hang():
            subprocess.Popen(["sleep", "600"])
            hang()
        def test_after(): pass
    """)
    run = project.rig("-j1")
    assert list(run.outcomes.values()) == ["crashed", "timeout", "passed"]
    assert run.record["start"] == "spawn"


def test_buffered_files_and_exit_handlers_are_neither_lost_nor_doubled(project):
    project.tests("""
        import atexit
        LOG = open("log.txt", "a")
        LOG.write("import\\n")
        atexit.register(note, "template")
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            LOG.write(f"test {n}\\n")
            atexit.register(note, "worker")
    """)
    project.rig("-j1", "--isolate=test").assert_passed(2)
    assert (project.path / "log.txt").read_text() == "import\ntest 0\ntest 1\n"
    assert project.notes() == ["worker", "worker", "template"]


def test_a_fork_after_torch_never_runs_another_test_under_an_id(project):
    project.write("registry.py", "NAMES = []")
    project.tests(
        f"{THREAD}\nimport registry\nregistry.NAMES.append('bad')\ndef test_a(): pass", "test_a.py"
    )
    project.tests(
        """
        import registry
        @pytest.mark.parametrize("name", registry.NAMES or ["default"])
        def test_b(name): assert name != "bad"
        """,
        "test_b.py",
    )
    assert project.rig("-j1", "--isolate=file").outcomes == {
        "test_a": "passed",
        "test_b[bad]": "failed",
    }


def test_a_fork_after_torch_keeps_skips_that_depend_on_the_whole_collection(project):
    project.tests(
        "def pytest_collection_modifyitems(items):\n    for item in items[1:]: item.add_marker('skip')",
        "conftest.py",
    )
    project.tests(f"{THREAD}\ndef test_a(): pass", "test_a.py")
    project.tests("def test_b(): pass", "test_b.py")
    assert project.rig("-j1", "--isolate=file").outcomes == {
        "test_a": "passed",
        "test_b": "skipped",
    }


def test_a_worker_removes_its_own_temporary_files_and_not_the_fork_servers(project):
    project.tests("""
        import tempfile
        KEPT = [tempfile.TemporaryDirectory(dir=".", prefix="tmp-import")]
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            assert os.path.isdir(KEPT[0].name)
            KEPT.extend([tempfile.TemporaryDirectory(dir="."), tempfile.NamedTemporaryFile(dir=".")])
    """)
    project.rig("-j1", "--isolate=test").assert_passed(2)
    assert list(project.path.glob("tmp*")) == []


def test_a_progress_bar_and_a_socket_that_forks_close_keep_the_fastest_start(project):
    project.tests("""
        import socket, tqdm
        list(tqdm.tqdm(range(3)))
        assert threading.active_count() == 2
        SESSION, OTHER = socket.socketpair()
        os.register_at_fork(after_in_child=lambda: (SESSION.close(), OTHER.close()))
        def test_it(): list(tqdm.tqdm(range(3)))
    """)
    run = project.rig()
    run.assert_passed(1)
    assert (run.record["start"], "pollution" in run.tests["test_it"]) == (
        "collected-template",
        False,
    )


def test_a_process_that_was_started_at_import_is_the_workers_child(project):
    project.tests("""
        import atexit
        HELPER = subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        atexit.register(HELPER.kill)
        @pytest.mark.parametrize("n", range(2))
        def test_it(n): assert HELPER.poll() is None
    """)
    run = project.rig("-j1", "--isolate=test")
    run.assert_passed(2)
    assert "process 'sleep' was started" in run.record["start_reason"]


@pytest.mark.parametrize("harm", ["segfault()", "os._exit(3)", "hang()"])
def test_a_library_that_cannot_be_forked_changes_the_start_method(project, harm):
    project.tests(f"""
        IMPORTED_IN = os.getpid()
        @pytest.mark.parametrize("n", range(3))
        def test_it(n): os.getpid() == IMPORTED_IN or {harm}
    """)
    run = project.rig("-j2", "--timeout=2")
    run.assert_passed(3)
    assert "ran in a fresh interpreter, but in two forks it" in run.record["start_reason"]


def test_a_crash_that_does_not_come_back_in_a_fork_stands(project):
    project.tests("def test_it(): first_time() and segfault()")
    run = project.rig()
    assert (run.outcomes, run.record["start"]) == ({"test_it": "crashed"}, "collected-template")


def test_numbas_openmp_layer(project):
    project.use_plugins()
    project.env["NUMBA_THREADING_LAYER"] = "omp"
    project.tests("""
        import numba, numpy
        @numba.njit("f8(f8[:])", parallel=True)
        def total(values): return values.sum()
        def test_total(): assert total(numpy.ones(100)) == 100
    """)
    project.rig("-j1").assert_passed(1)


def test_a_process_that_is_made_at_import_can_be_started(project):
    project.tests(
        "import multiprocessing\nP = multiprocessing.Process(target=int)\ndef test_it(): P.start(); P.join()"
    )
    project.rig().assert_passed(1)
