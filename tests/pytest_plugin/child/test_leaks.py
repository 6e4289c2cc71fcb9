"""`--leaks` fails what grows with every run, explains it, and passes everything else."""

import shutil

import pytest
import torch
from projects import ROOT

MIB = 2**20
# Bytes per run, and a part of the holder's chain.
LEAKS = {
    "test_append_to_global_list": (MIB, "test_leaky.py: PREDICTIONS -> list["),
    "test_running_loss_keeps_graph": (2 * MIB, "TOTALS -> dict['loss'] -> Tensor -> autograd"),
    "test_forward_hook_stores_outputs": (MIB, "Recorder.seen"),
    "test_lru_cache_on_method": (MIB, "Projector.parameter_count"),
    "test_autograd_function_keeps_outputs_on_ctx": (4 * MIB, "SinCosBackward.outputs"),
    "test_backward_with_create_graph": (2 * MIB + 4, "WEIGHTS -> Parameter.grad"),
    "test_numpy_view_keeps_storage": (MIB, "ndarray -> Tensor"),
    "test_tiny_view_of_big_tensor": (4 * MIB, "LAST_STEPS"),
    "test_stored_exception_traceback": (MIB, "frame of check_finite (test_leaky.py), by its values"),
    "test_held_only_from_cpp": (MIB + 4, "saved by NllLossBackward0"),
    "test_one_four_byte_tensor": (4, "HISTORY"),
    "test_leak_on_background_thread": (MIB, "PREFETCHED"),
}  # fmt: skip


SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")


def verdicts(run):
    assert run.record is not None, run.output
    return {name: test.get("leak_check", {}).get("verdict") for name, test in run.tests.items()}


def test_spawned_workers_find_leaks_too(project):
    shutil.copytree(ROOT / "tests" / "corpus" / "leaks", project.path, dirs_exist_ok=True)
    run = project.rig("--leaks", "-j1", "--start=spawn", "-k", "only_from_cpp or session_fixtures")
    assert list(verdicts(run).values()) == ["retained-once", "leaked"]
    assert run.tests["test_held_only_from_cpp"]["leak_check"]["bytes"] == {"cpu": MIB + 4}


@pytest.mark.parametrize("flags", [[], ["-p", "unproved_allocator"]])
def test_the_corpus(project, flags):
    shutil.copytree(ROOT / "tests" / "corpus" / "leaks", project.path, dirs_exist_ok=True)
    run = project.rig("--leaks", "-j2", *flags)
    assert {name for name, outcome in run.outcomes.items() if outcome == "leaked"} == set(LEAKS)
    assert run.last_line.startswith("12 failed")
    assert set(verdicts(run).values()) == {"leaked", "clean", "retained-once"}
    for name, (size, holder) in LEAKS.items():
        check = run.tests[name]["leak_check"]
        assert check["bytes"] == {"cpu": size}, name
        if SHOWS_SAVED_TENSORS or "autograd" not in holder + run.failure(name)["details"]:
            assert holder in run.failure(name)["details"], name
        assert check["kept"][0]["line"].startswith("test_leaky.py:"), name
    assert "float32[262144, 4]" in run.failure("test_tiny_view_of_big_tensor")["details"]
    assert "retained once: test_clean.py::test_module_and_session_fixtures: 2.1 MB" in run.output
    header = run.output.partition("FAILURES")[0]
    assert ("counted from the profiler's events" in header) == ("unproved_allocator" in flags)


def test_more_patterns(project):
    project.tests('''
        import atexit, collections, logging, numpy, torch, warnings
        KEPT, OLD, RING = [], [torch.ones(100)], collections.deque(maxlen=6)
        def test_leak_from_numpy(): KEPT.append(torch.from_numpy(numpy.ones(100)))
        def test_leak_shared_memory(): KEPT.append(torch.ones(100).share_memory_())
        def test_leak_bare_storage(): KEPT.append(torch.ones(100).untyped_storage())
        def test_leak_sparse(): KEPT.append(torch.eye(5).to_sparse())
        def test_leak_offset_by_a_free():
            OLD.clear()
            KEPT.append(torch.ones(100))
        GROWING = torch.ones(1)
        def test_leak_by_resizing(): GROWING.resize_(len(GROWING) + 100)
        LATEST = {"joined": torch.ones(1), "size": 3000}
        def test_leak_by_concatenating():
            LATEST["joined"] = torch.cat([LATEST["joined"], torch.ones(100)])
            test_traced()
        def test_leak_behind_a_cache_of_varying_size():
            LATEST["size"] = 4000 - LATEST["size"]
            LATEST["output"] = torch.ones(LATEST["size"])
            KEPT.append(torch.ones(1000))
        def test_leak_of_numpy_memory_held_from_cpp():
            KEPT.append(torch.futures.Future())
            KEPT[-1].set_result(torch.from_numpy(numpy.ones(100)))
        def test_leak_in_a_library(): atexit.register(id, torch.ones(100))
        def test_leak_global_hook():
            scale = torch.ones(100)
            torch.nn.modules.module.register_module_forward_hook(lambda *_: scale is None or None)
        def test_leak_hook_cycle():
            weight = torch.ones(100, requires_grad=True)
            weight.register_post_accumulate_grad_hook(lambda _: weight.sum())
        @pytest.fixture(scope="module")
        def history(): return []
        def test_leak_into_a_fixture(history): history.append(torch.ones(100))
        def test_leak_though_repeats_fail():
            KEPT.append(torch.ones(100))
            assert first_time()
        @pytest.mark.xfail
        def test_leak_under_xfail():
            KEPT.append(torch.ones(100))
            assert False
        def leak_in_a_doctest():
            """
            >>> KEPT.append(torch.ones(100))
            """
        def clean_doctest():
            """
            >>> x = torch.ones(2); x
            tensor([1., 1.])
            """
        def test_ring(): RING.append(torch.ones(100))
        def test_view_of_old_memory(): KEPT.append(GROWING[:1])
        def test_what_pytest_keeps(record_property, caplog, recwarn, request):
            record_property("loss", torch.ones(100))
            request.addfinalizer(lambda: logging.error("%s", torch.ones(100)))
        def test_warning_holds_a_tensor(): warnings.warn(UserWarning(torch.ones(100)))
        class TestInstance:
            def test_attribute(self): self.batch = torch.ones(100)
        def test_memoryless_and_odd_tensors():
            from torch._subclasses import FakeTensorMode
            class Loud(torch.Tensor):
                @classmethod
                def __torch_function__(cls, *args, **kwargs): os._exit(9)
            class Proxy:
                @property
                def __class__(self): os._exit(9)
            with FakeTensorMode(): KEPT.append(torch.ones(100))
            KEPT.extend([torch.ones(100, device="meta"), torch.ones(0), Proxy()])
            KEPT[0] = [
                torch.ones(3).as_subclass(Loud),
                torch.eye(3).to_sparse_csr(),
                torch.ones(3).to_mkldnn(),
                torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
                torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
                torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
                torch.nn.UninitializedParameter(),
            ]
        def test_traced():
            weight = torch.ones(100)
            if hasattr(torch.jit, "trace"):
                torch.jit.trace(lambda x: x * weight, torch.ones(100))
        def test_compiled():
            weight = torch.ones(100)
            scope = {"torch": torch}
            exec("def f(x): return x + torch.tensor([1.0] * 100)", scope)
            torch.compile(scope["f"], backend="aot_eager")(weight)
    ''')
    run = project.rig("--leaks", "-j1", "--doctest-modules", "test_it.py")
    found = verdicts(run)
    assert {name for name in found if found[name] == "leaked"} == {
        name for name in found if "leak_" in name
    }
    assert found["test_ring"] == "retained-once"
    assert found["test_traced"] == ("kept-by-torch" if hasattr(torch.jit, "trace") else "clean")
    assert found["TestInstance::test_attribute"] == found["test_it.clean_doctest"] == "clean"
    assert not {"not-confirmed", "not-checked"} & set(found.values()), run.output
    for name, text in {
        "test_leak_from_numpy": "800 B on cpu: float64[100]",
        "test_leak_by_concatenating": "held by test_it.py: LATEST -> dict['joined']",
        "test_leak_behind_a_cache_of_varying_size": "leaked 4 kB on cpu per run",
        "test_leak_into_a_fixture": "held by fixture history -> list[",
        "test_leak_global_hook": "torch.nn.modules.module: _global_forward_hooks",
        "test_leak_hook_cycle": "held by C++, as a tensor's hooks",
    }.items():
        assert text in run.failure(name)["details"]
    if hasattr(torch.jit, "trace"):
        assert "kept by torch: test_it.py::test_traced: 400 B on cpu per run" in run.output


def test_what_could_not_be_checked_says_so_and_repeats_are_unseen(project):
    project.tests("def pytest_runtest_logreport(report): note(report.when)", "conftest.py")
    project.tests("""
        import torch
        KEPT = []
        def test_once_only():
            assert not KEPT
            KEPT.append(torch.ones(1))
        def test_repeat_crashes():
            if not first_time(): segfault()
            KEPT.append(torch.ones(1))
        def test_fails():
            KEPT.append(torch.ones(1))
            assert False
        @pytest.mark.rig(leaks=False)
        def test_opts_out(): KEPT.append(torch.ones(1))
    """)
    run = project.rig("--leaks", "-j1")
    assert list(verdicts(run).values()) == ["not-confirmed"] * 2 + ["not-checked"] * 2
    assert run.last_line == "1 failed, 3 passed"
    assert "2 not confirmed, 2 not checked (1 failed, 1 opted out)" in run.output
    assert "test_once_only kept 4 B on cpu, but it cannot run twice" in run.output
    assert "but crashed in a repeat" in run.output
    assert project.notes().count("call") == 2 * 4  # Once in the worker, once in the controller.


def test_markers_opt_in_and_globs_allow(project):
    project.write("pytest.ini", "[pytest]\nrig_allow_leak =\n  CACHE\n  *::test_allowed[a]")
    project.tests("""
        import torch
        KEPT, CACHE, OLD = [], [], [torch.ones(1)]
        def test_unmarked(): KEPT.append(torch.ones(1))
        @pytest.mark.rig(leaks=True)
        class TestMarked:
            def test_frees_an_uncounted_block(self, capfd):
                OLD.clear()
                assert capfd.readouterr().err == ""
            @pytest.mark.parametrize("name", "ab")
            def test_allowed(self, name): KEPT.append(torch.ones(1))
            def test_holder(self): CACHE.append(torch.ones(1))
            def test_both(self): KEPT.append(torch.ones(1)), CACHE.append(torch.ones(9))
    """)
    run = project.rig("-j1")
    assert list(verdicts(run).values()) == [None, "clean", "allowed", "leaked", "allowed", "leaked"]
    assert run.tests["TestMarked::test_both"]["leak_check"]["bytes"] == {"cpu": 4}
    run = project.rig("--allow-leak", "test_it.py: KEPT*", "--allow-leak=CACHE", "--leaks")
    assert (run.status, verdicts(run)["test_unmarked"]) == (0, "allowed")


def test_a_shared_fixtures_teardown_neither_hides_a_leak_nor_stays_frozen(project):
    project.write("state.py", "REFS, KEPT = [], []")
    project.tests(
        """
        import state, torch, weakref
        @pytest.fixture(scope="module")
        def model():
            cycle = {"weight": torch.ones(10_000)}
            cycle["self"] = cycle
            state.REFS.append(weakref.ref(cycle["weight"]))
            return cycle
        @pytest.fixture(scope="module")
        def data(): return torch.ones(10_000)
        def test_first(model, data): pass
        LEAF = torch.ones(1, requires_grad=True)
        def test_last(model, data): state.KEPT.append(LEAF.exp().grad_fn)
        """,
        "test_a.py",
    )
    project.tests("import state\ndef test_freed(): assert state.REFS[0]() is None", "test_b.py")
    run = project.rig("--leaks", "-j1")
    assert run.outcomes == {"test_first": "passed", "test_last": "leaked", "test_freed": "passed"}


def test_a_confirmation_waits_for_a_fixture_that_cannot_be_had_twice(project):
    project.tests("""
        import fcntl, torch
        KEPT = []
        @pytest.fixture(scope="session")
        def port():
            with open("port", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield
        def test_leaks(port): KEPT.append(torch.ones(1))
        def test_next(port): pass
    """)
    assert project.rig("--leaks", "-j1").outcomes == {"test_leaks": "leaked", "test_next": "passed"}


def test_without_the_exact_count_a_tests_own_profiler_comes_first(project):
    project.tests("""
        import torch
        def test_profiles():
            with torch.autograd.profiler.profile(use_kineto=True) as profile: torch.ones(3).sum()
            assert "aten::sum" in [event.name for event in profile.function_events]
        def test_next(): pass
    """)
    run = project.rig("--leaks", "-j1", "-p", "unproved_allocator")
    run.assert_passed(2)
    assert list(verdicts(run).values()) == ["not-checked", "clean"]


def test_peaks_are_each_tests_own(project):
    project.tests("""
        KEPT = []
        def test_spike(): assert b"x" * 200_000_000
        def test_keeps(): KEPT.append(b"x" * 100_000_000)
        def test_light(): pass
    """)
    run = project.rig("-j1", "--hungriest=2")
    rises = [t["peak_bytes"]["resident"] - t["resident_before"] for t in run.tests.values()]
    assert rises == pytest.approx([2e8, 1e8, 0], abs=2e7)
    listed = run.output.partition("Hungriest 2 tests")[2]
    assert listed.index("test_spike") < listed.index("test_keeps")
    assert "test_light" not in listed


def test_a_suspect_that_skips_when_alone_is_not_called_clean(project):
    project.tests("""
        import torch
        READY, KEPT = [], []
        def test_prepares(): READY.append(1)
        def test_needs_it():
            if not READY: pytest.skip("not prepared")
            KEPT.append(torch.ones(1))
    """)
    assert verdicts(project.rig("--leaks", "-j1"))["test_needs_it"] == "not-confirmed"


@pytest.mark.parametrize("flags", [[], ["--leaks"]])
def test_a_tests_own_collection_frees_frozen_cycles(project, flags):
    project.tests("""
        import gc, torch, weakref
        class Node: pass
        OLD, CYCLES = torch.ones(1), [Node()]
        CYCLES[0].me = CYCLES[0]
        def test_it():
            note("ran")
            gone = weakref.ref(CYCLES.pop())
            gc.collect()
            assert gone() is None
    """)
    project.rig(*flags).assert_passed(1)
    assert project.notes() == ["ran"]
