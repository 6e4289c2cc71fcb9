"""Leak checks of odd storage, of methods under Hypothesis, and of functools caches."""


def test_mkldnn_and_mapped_tensors_have_their_holder_and_count_once(project):
    project.tests("""
        import torch
        KEPT = []
        def test_mkldnn(): KEPT.append(torch.ones(512, 512).to_mkldnn())
        def test_mmap(tmp_path):
            torch.save([torch.ones(2**17), torch.ones(2**17)], tmp_path / "a")
            KEPT.append(torch.load(tmp_path / "a", mmap=True))
    """)
    for test in project.rig("-j1", "--leaks").tests.values():
        (kept,) = test["leak_check"]["kept"]
        assert "KEPT" in kept["holder"]
        assert 2**20 <= test["leak_check"]["bytes"]["cpu"] < 1.01 * 2**20


def test_a_hypothesis_method_is_repeated(project):
    project.tests("""
        import torch
        from hypothesis import given, settings, strategies
        KEPT = []
        class TestIt:
            @settings(deadline=None, max_examples=3, database=None)
            @given(strategies.integers(1, 8))
            def test_it(self, n): KEPT.append(torch.ones(1000 * n))
    """)
    run = project.rig("-p", "hypothesispytest", "--leaks")
    assert run.outcomes == {"TestIt::test_it": "leaked"}


def test_a_cache_spares_the_repeats_only_where_growth_must_stop(project):
    project.tests("""
        import functools, itertools, uuid, torch
        KEPT, COUNTER = [], itertools.count(1)
        @functools.lru_cache
        def bounded(n, dtype, device): return torch.eye(n, dtype=dtype, device=device)
        @functools.cache
        def unbounded(n, tag=None, dtype=None): return torch.ones(n, dtype=dtype), torch.ones(n)
        @functools.cache
        def a_list(n): return [torch.ones(n)]
        def test_bounded(): bounded(64, torch.float32, torch.device("cpu"))
        def test_unbounded(): unbounded(100, "hann", dtype=torch.float64)
        def test_counted(): unbounded(1000 + next(COUNTER))
        def test_counted_in_a_bounded_one(): bounded(9 + next(COUNTER), None, "cpu")
        def test_counted_in_the_environment():
            os.environ["RUNS"] = os.environ.get("RUNS", "") + "."
            unbounded(2000 + len(os.environ["RUNS"]))
        def test_named_at_random(): unbounded(7, uuid.uuid4().hex)
        def test_by_the_clock(): unbounded(7, time.time_ns())
        def test_by_identity(): unbounded(7, object())
        def test_appends_to_it(): a_list(5).append(torch.ones(5))
        def test_leaks_beside_it(): bounded(8, None, "cpu"); KEPT.append(torch.ones(3))
        def test_a_cycle_beside_it():
            bounded(9, None, "cpu")
            x = torch.ones(50, requires_grad=True)
            x.register_post_accumulate_grad_hook(lambda _: x)
    """)
    checks = {
        name: test["leak_check"] for name, test in project.rig("-j1", "--leaks").tests.items()
    }
    for name in ("bounded", "unbounded"):
        check = checks.pop(f"test_{name}")
        assert (check["verdict"], check["runs"]) == ("retained-once", 1)
        assert check["reason"] == f"by the cache of test_it.py: {name}"
    check = checks.pop("test_counted_in_a_bounded_one")
    assert (check["verdict"], check["runs"]) == ("retained-once", 10)
    assert checks.pop("test_a_cycle_beside_it")["runs"] > 1
    assert {name for name, check in checks.items() if check["verdict"] != "leaked"} == set()


def test_the_variables_that_each_worker_is_given_cost_a_cache_no_repeat(project):
    project.tests("""
        import functools, torch
        @functools.cache
        def buffer(n): return torch.zeros(n)
        @pytest.mark.parametrize("n", [10, 20])
        def test_it(n): buffer(n)
    """)
    run = project.rig("--leaks", "-j2")
    assert [test["leak_check"]["runs"] for test in run.tests.values()] == [1, 1]


def test_a_cache_that_is_keyed_by_its_own_size_leaks(project):
    project.tests("""
        import functools, torch
        @functools.cache
        def buffer(n): return torch.zeros(n)
        def test_it(): buffer(100 + buffer.cache_info().currsize)
    """)
    assert project.rig("--leaks").outcomes == {"test_it": "leaked"}
