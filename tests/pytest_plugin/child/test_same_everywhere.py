"""A test is the same test, in the same surroundings, whichever process runs it."""

import shutil

import pytest

DTYPES = "{torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int32}"
# As a list made from a set has, but surely.
BY_PROCESS = """
    import torch
    DTYPES = [torch.float16, torch.int8, torch.float32][:: 1 if first_time("order") else -1]
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_it(dtype):
        note(str(dtype))
        assert dtype != torch.float16
"""


def test_a_set_of_dtypes_is_sorted(project):
    project.tests(
        f"import torch\n@pytest.mark.parametrize('dtype', {DTYPES})\ndef test_it(dtype): note(str(dtype))"
    )
    project.rig("-j1").assert_passed(6)
    notes = project.notes()
    assert (len(notes), notes) == (6, sorted(notes))


def test_a_retry_gets_the_same_value_under_another_id(project):
    project.tests(BY_PROCESS)
    run = project.rig("-j1", "--start=spawn", "--retries=1")
    assert list(run.outcomes.values()) == ["failed", "passed", "passed"]
    assert project.notes() == ["torch.float16", "torch.float16", "torch.int8", "torch.float32"]


def test_shards_that_disagree_about_values_are_not_whole(project):
    project.tests(BY_PROCESS)
    for number in (1, 2):
        project.run("torchrig", "test", f"--shard={number}/2", f"--json={number}.json")
    shown = project.run("torchrig", "show", "1.json", "2.json")
    assert (shown.status, "one id to different parameters" in shown.output) == (1, True)


def test_settings_are_put_back_where_a_conftest_remembers_tests(project):
    project.tests("RAN = []\ndef pytest_runtest_setup(item): RAN.append(item.name)", "conftest.py")
    changes = [
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_device('meta')",
        "torch.set_default_device('cpu')",
        "torch.set_grad_enabled(False)",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.use_deterministic_algorithms(True)",
        "torch.set_num_threads(torch.get_num_threads() + 1)",
        "os.chdir('/')",
    ]
    project.tests(f"""
        import conftest, torch
        @pytest.mark.parametrize("change", {changes})
        def test_changes(change):
            assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.allow_tf32
            assert torch.as_tensor(torch.ones(1, device="meta")).is_meta
            exec(change)
        def test_remembers(): assert len(conftest.RAN) == {len(changes) + 1}
        def test_needs_a_fresh_one(): threading.Thread(target=hang, daemon=True).start()
        def test_last(): pass
    """)
    run = project.rig("-j1")
    run.assert_passed(len(changes) + 3)
    assert sum("pollution" in test for test in run.tests.values()) == len(changes) + 1
    assert "what conftest.py had kept from its tests was lost" in run.output


def test_a_default_device_that_was_set_back_is_seen(project):
    project.tests("""
        import torch
        def test_sets(): torch.set_default_device("meta"); torch.set_default_device("cpu")
        def test_later(): assert torch.as_tensor(torch.ones(2, device="meta")).is_meta
    """)
    run = project.rig("-j1")
    run.assert_passed(2)
    assert run.tests["test_sets"]["pollution"][0].startswith("default device: cpu -> cpu, set")


def test_the_worker_that_confirms_a_leak_has_an_id_of_its_own(project):
    project.tests("""
        import torch
        CACHE = {}
        def test_caches(worker_id):
            note(worker_id)
            CACHE.setdefault("w", torch.ones(1000))
    """)
    project.rig("-j1", "--leaks").assert_passed(1)
    first, *repeats = project.notes()
    assert (first, set(repeats)) == ("gw0", {"gw1"})


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_native_thread_rules_out_forking_after_collection(project):
    project.write(
        "echo.c",
        """
        #include <pthread.h>
        #include <semaphore.h>
        static sem_t asked, answered;
        static void *serve(void *unused) { for (;;) sem_wait(&asked), sem_post(&answered); }
        __attribute__((constructor)) static void start(void) {
            pthread_t thread;
            sem_init(&asked, 0, 0), sem_init(&answered, 0, 0), pthread_create(&thread, 0, serve, 0);
        }
        int ask(void) { return sem_post(&asked) || sem_wait(&answered); }
        """,
    )
    project.run("cc", "-shared", "-fPIC", "-pthread", "-o", "echo.so", "echo.c")
    project.tests("echo = ctypes.CDLL('./echo.so')\ndef test_it(): assert echo.ask() == 0")
    run = project.rig("-j1", "--timeout=20")
    run.assert_passed(1)
    assert "a native thread was started by echo.so" in run.record["start_reason"]


def test_the_threads_of_numpy_and_openmp_do_not(project):
    project.env |= {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    project.tests(
        "import numpy, torch\nnumpy.ones((600, 600)) @ numpy.ones((600, 600))\ntorch.set_num_threads(3)\ntorch.ones(1 << 20).sum()\ndef test_it(): pass"
    )
    assert project.rig().record["start"] == "collected-template"


@pytest.mark.parametrize("header", ["", "threading.Thread(target=hang, daemon=True).start()"])
def test_the_timeout_is_not_for_imports(project, header):
    project.tests(f"{header}\ntime.sleep(1)\ndef test_a(): pass\ndef test_b(): pass")
    project.rig("-j1", "--timeout=0.5", "--isolate=test").assert_passed(2)


def test_values_that_are_each_processs_own_are_no_disagreement(project):
    project.tests(
        "def test_other(): pass\n@pytest.mark.parametrize('case', [(os.getpid(), None)])\ndef test_it(case): pass"
    )
    project.rig("--start=spawn", "--isolate=test", "-j1").assert_passed(2)
    for number in (1, 2):
        project.run("torchrig", "test", f"--shard={number}/2", f"--json={number}.json")
    assert project.run("torchrig", "show", "1.json", "2.json").status == 0


def test_an_idle_process_pool_is_not_waited_for(project):
    project.tests("""
        from concurrent.futures import ProcessPoolExecutor
        POOLS = []
        def test_it():
            POOLS.append(ProcessPoolExecutor(1))
            POOLS[0].submit(int).result()
    """)
    run = project.rig()
    assert (run.status, run.record["notes"]) == (0, [])
