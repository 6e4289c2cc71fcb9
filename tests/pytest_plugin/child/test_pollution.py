"""A worker that a test has left changed is replaced; what fixtures and imports set stands."""

CHANGES = {
    "torch.set_default_dtype(torch.float64)": "default dtype: torch.float32 -> torch.float64",
    "torch.set_default_device('meta')": "default device: cpu -> meta",
    "keep(torch.device('meta'))": "function mode stack: [] -> ['DeviceContext']",
    "torch.set_grad_enabled(False)": "grad mode: True -> False",
    "keep(torch.inference_mode())": "inference mode: False -> True",
    "keep(torch.autocast('cpu'))": "cpu autocast: False -> True",
    "torch.use_deterministic_algorithms(True)": "deterministic algorithms: False -> True",
    "torch.backends.cuda.matmul.allow_tf32 = True": "cuda.matmul float32 precision (TF32): ieee -> tf32",
    "torch.backends.cudnn.allow_tf32 = False": "cudnn.conv float32 precision (TF32): tf32 -> ieee",
    "torch.backends.cudnn.benchmark = True": "cudnn.benchmark: False -> True",
    "torch.set_num_threads(torch.get_num_threads() + 1)": "thread count",
    "keep(torch.overrides.BaseTorchFunctionMode())": "function mode stack: [] -> ['BaseTorchFunctionMode']",
    "keep(TorchDispatchMode())": "dispatch mode stack: [] -> ['TorchDispatchMode']",
    "os.chdir('/')": "working directory",
    "threading.Thread(target=hang, name='pump').start()": "thread 'pump' still running",
}  # fmt: skip


def test_each_change_is_named_and_the_next_test_gets_a_fresh_worker(project):
    project.tests(f"""
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode
        KEPT = []
        def keep(context):
            KEPT.append(context)
            context.__enter__()
        @pytest.mark.parametrize("change", {list(CHANGES)}, ids=range({len(CHANGES)}))
        def test_changes(change):
            note(os.getpid())
            exec(change)
    """)
    run = project.rig("-j1")
    run.assert_passed(len(CHANGES))
    assert len(set(project.notes())) == len(CHANGES)
    for test, change in zip(run.tests.values(), CHANGES.values(), strict=True):
        assert any(each.startswith(change) for each in test["pollution"]), test
        assert f"{test['id']}: {test['pollution'][0]}" in run.output


def test_deliberate_and_undone_changes_keep_the_worker(project):
    project.tests("""
        import concurrent.futures, unittest, weakref, torch
        torch.backends.cudnn.benchmark = True
        POOL = []
        @pytest.fixture(autouse=True)
        def pid(): note(os.getpid())
        @pytest.fixture(scope="class")
        def double():
            torch.set_default_dtype(torch.float64)
            stop = threading.Event()
            server = threading.Thread(target=stop.wait)
            server.start()
            yield server
            stop.set()
            server.join()
            torch.set_default_dtype(torch.float32)
        class TestDouble:
            @pytest.mark.parametrize("n", range(2))
            def test_holds(self, double, n):
                assert torch.ones(1).dtype == torch.float64 and double.is_alive()
        def test_undone(monkeypatch, tmp_path):
            monkeypatch.chdir(tmp_path)
            with torch.no_grad(), torch.device("meta"), torch.autocast("cpu"):
                torch.set_float32_matmul_precision("high")
                torch.set_float32_matmul_precision("highest")
        def test_idle_pool():
            POOL.append(concurrent.futures.ThreadPoolExecutor(1))
            POOL[0].submit(int).result()
        @pytest.mark.parametrize("expected", [False, pytest.param(True, marks=pytest.mark.xfail)])
        def test_fails_holding_a_tensor(expected):
            activations = torch.ones(1000)
            POOL.append(weakref.ref(activations))
            raise ValueError
        @pytest.fixture
        def at_setup(): return [ref() for ref in POOL[1:]]
        def test_last(at_setup):
            assert at_setup == [None, None]
            assert torch.ones(1).dtype == torch.float32 and torch.backends.cudnn.benchmark
    """)
    run = project.rig("-j1")
    assert list(run.outcomes.values()) == ["passed"] * 4 + ["failed", "xfailed", "passed"]
    assert len(set(project.notes())) == 1
    assert "left state behind" not in run.output


def test_a_fixture_is_rebuilt_after_pollution_and_its_leftovers_go_with_it(project):
    project.tests(
        """
        @pytest.fixture(scope="module", autouse=True)
        def elsewhere(): os.chdir("/usr")
        def test_pollutes(): os.chdir("/")
        def test_still_holds(): assert os.getcwd() == "/usr"
        """,
        "test_a.py",
    )
    project.tests("def test_other_file(): assert os.getcwd() == os.environ['PROJECT']", "test_b.py")
    run = project.rig("-j1")
    run.assert_passed(3)
    assert [name for name, test in run.tests.items() if "pollution" in test] == ["test_pollutes"]


def test_torch_first_imported_inside_a_test_is_watched_and_seeded(project):
    project.tests("""
        def test_imports():
            import torch
            note(torch.rand(1).item())
            torch.set_grad_enabled(False)
    """)
    first, _ = (project.rig("--seed=5") for _ in range(2))
    assert first.tests["test_imports"]["pollution"] == ["grad mode: True -> False"]
    assert len(set(project.notes())) == 1


def test_what_a_fork_handler_changes_is_no_tests_doing(project):
    project.tests("os.register_at_fork(after_in_child=lambda: os.chdir('/'))", "conftest.py")
    project.tests("def test_a(): pass\ndef test_b(): pass")
    run = project.rig("-j1")
    run.assert_passed(2)
    assert run.record["workers_started"] == 1
