"""`--changed` sees each kind of input, and nothing else."""

import pytest
from edits import edit, selected

LIB = """
    import functools, os, pathlib
    LIMIT = 1
    def plain(): return 1
    def other(): return 2
    def with_default(n=3, pair=(-1, 2)): return n
    def inspected(n=4): return n
    def helper(): return 5
    @functools.cache
    def cached(): return helper()
    MEMO = {}
    def slow(): return 6
    def memoised():
        if "k" not in MEMO: MEMO["k"] = slow()
        return MEMO["k"]
    def for_fixture(): return 7
    def costly(): return 8
    def in_thread(): return 9
    def in_fork(): return 10
    def in_python(): return 11
    def in_spawn(): return 12
    class Base:
        def name(self): return "base"
        @functools.cached_property
        def lazy(self): return costly()
    class Derived(Base):
        pass
"""
TESTS = """
    import inspect, multiprocessing, pathlib, lib
    from concurrent import futures
    @pytest.fixture(scope="module")
    def shared(): return lib.for_fixture(), lib.Base()
    def test_plain(): lib.plain()
    def test_other(): lib.other()
    def test_default(): lib.with_default()
    def test_signature(): inspect.signature(lib.inspected)
    def test_override(): lib.Derived().name()
    @pytest.mark.parametrize("n", "ab")
    def test_cached(n): lib.cached()
    @pytest.mark.parametrize("n", "ab")
    def test_memo(n): lib.memoised()
    @pytest.mark.parametrize("n", "ab")
    def test_fixture(shared, n): shared[1].lazy
    def test_thread():
        with futures.ThreadPoolExecutor() as pool: pool.submit(lib.in_thread).result()
    def run(method, function):
        (child := multiprocessing.get_context(method).Process(target=function)).start()
        child.join()
    def test_fork(): run("fork", lib.in_fork)
    def test_python(): subprocess.run([sys.executable, "-c", "import lib; lib.in_python()"], check=True)
    def test_file(): pathlib.Path("data/a.txt").read_text()
    def test_folder(): os.listdir("data")
    def test_missing(): os.path.exists("maybe.cfg")
    def test_native(): os.close(ctypes.CDLL(None).open(b"data/weights" + b".bin", 0))
    def test_variable(): os.environ.get("MODE")
    def test_own_files(tmp_path):
        (tmp_path / "x").write_text("x")
        (tmp_path / "x").read_text()
    def test_traced():
        sys.settrace(None)
        lib.other()
    def test_spawn(): run("spawn", lib.in_spawn)
"""


def test_each_edit_selects_the_tests_that_it_reaches(project):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    project.write("lib.py", LIB)
    project.write("data/a.txt", "a")
    project.write("data/weights.bin", "a")
    project.tests(TESTS)
    project.write("apart.py", "def build(): return 1\nTABLE = build()")
    project.tests("from apart import TABLE\ndef test_first_importer(): pass", "test_a.py")
    project.tests("from apart import TABLE\ndef test_second_importer(): pass", "test_b.py")
    project.tests(
        "try: import extra\nexcept ImportError: pass\ndef test_optional(): pass", "test_c.py"
    )
    everything = selected(project)
    of_lib = everything - {"first_importer", "second_importer", "optional"}
    assert selected(project) == set()
    edit(
        project, "lib.py", "def plain(): return 1", "\n\n# A remark.\ndef plain():\n    return (1)"
    )
    assert selected(project) == set()
    for name, old, new, reached in [
        ("lib.py", "return 2", "return 0", {"other", "traced"}),
        ("lib.py", "n=3", "n=0", {"default"}),
        ("lib.py", "(-1, 2)", "(1, 2)", {"default"}),
        ("lib.py", "n=4", "n=0", {"signature"}),
        ("lib.py", "return 5", "return 0", {"cached[a]", "cached[b]"}),
        ("lib.py", "return 6", "return 0", {"memo[a]", "memo[b]"}),
        ("lib.py", "return 7", "return 0", {"fixture[a]", "fixture[b]"}),
        ("lib.py", "return 8", "return 0", {"fixture[a]", "fixture[b]"}),
        ("lib.py", "return 9", "return 0", {"thread"}),
        ("lib.py", "return 10", "return 0", {"fork"}),
        ("lib.py", "return 11", "return 0", {"python"}),
        ("lib.py", "return 12", "return 0", {"spawn"}),
        ("lib.py", "LIMIT = 1", "LIMIT = 2", of_lib),
        ("lib.py", "    pass", "    def name(self): pass", of_lib),
        ("apart.py", "return 1", "return 2", {"first_importer", "second_importer"}),
        ("data/a.txt", "a", "b", {"file"}),
        ("data/weights.bin", "a", "b", {"native"}),
        ("test_it.py", "def test_other", "def test_added(): pass\ndef test_other", {"added"}),
    ]:
        edit(project, name, old, new)
        assert selected(project) == reached, (name, old)
    for name, reached in [
        ("data/b.txt", "folder"),
        ("maybe.cfg", "missing"),
        ("extra.py", "optional"),
    ]:
        project.write(name, "")
        assert selected(project) == {reached}
    project.env["MODE"] = "fast"
    assert "test_it.py::test_variable: $MODE changed" in project.rig("--changed", "-v").output
    for change in (
        lambda: project.write("conftest.py", ""),
        lambda: project.write("pytest.ini", "[pytest]\nxfail_strict=1"),
    ):
        change()
        assert selected(project) == everything | {"added"}
    assert selected(project, "-Werror::ImportWarning") == everything | {"added"}


@pytest.mark.torchscript
@pytest.mark.parametrize(
    "flags", [[], ["-p", "pytest_cov", "--cov=lib"]], ids=["plain", "coverage"]
)
def test_what_torch_reads_and_python_never_runs(project, flags):
    project.write(
        "lib.py",
        """
        import torch
        def inlined(x): return x + 1
        def compiled(x): return inlined(x) * 2
        def callee(x): return x + 2
        def scripted(x): return callee(x)
        def exported(x): return x + 3
        class Model(torch.nn.Module):
            def forward(self, x): return exported(x)
        def item(n): return n + 4
        class Data:
            def __len__(self): return 2
            def __getitem__(self, n): return item(n)
        def on_rank(): return 5
    """,
    )
    project.tests("""
        import lib, torch
        x, fast = torch.ones(2), torch.compile(lib.compiled, backend="eager", fullgraph=True)
        def test_eager(): x + 1
        def test_loader(): list(torch.utils.data.DataLoader(lib.Data(), num_workers=1))
        @pytest.mark.rig(ranks=2, backend="gloo")
        def test_ranks():
            if torch.distributed.get_rank(): lib.on_rank()
        @pytest.mark.parametrize("n", "ab")
        def test_compiled(n):
            fast(x)
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
        @pytest.mark.parametrize("n", "ab")
        def test_scripted(n): torch.jit.script(lib.scripted)(x)
        def test_exported(): torch.export.export(lib.Model(), (x,), strict=True)
    """)
    assert len(selected(project, *flags)) == 8
    rounds = [
        (["x + 3", "n + 4", "return 5"], {"exported", "loader", "ranks"}),
        (["x + 2"], {"scripted[a]", "scripted[b]"}),
        (["x + 1"], {"compiled[a]", "compiled[b]"}),
    ]
    for edits, reached in rounds[-1:] if flags else rounds:
        for old in edits:
            edit(project, "lib.py", old, f"{old}0")
        assert reached <= (found := selected(project, *flags))
        assert "eager" not in found


def test_results_kept_in_any_kind_of_object_are_followed(project):
    project.write(
        "lib.py",
        """
        import collections, functools, threading, typing
        T = typing.TypeVar("T")
        class Proxy:
            @property
            def __dict__(self): raise SystemExit
            def __getattr__(self, name): raise SystemExit
        class Slotted: __slots__ = ("kept",)
        class Owner:
            def __init__(self): self.get = functools.cache(lambda: third())
        def first(): return 1
        def second(): return 2
        def third(): return 3
        def fourth(): return 4
        PROXY, SLOTTED, QUEUE, OWNER = Proxy(), Slotted(), collections.deque(), Owner()
        LOCAL = threading.local()
        def slot():
            if not hasattr(SLOTTED, "kept"): SLOTTED.kept = first()
        def queue(): QUEUE or QUEUE.append(second())
        def inner_cache(): OWNER.get()
        def local():
            if not hasattr(LOCAL, "kept"): LOCAL.kept = fourth()
        """,
    )
    kinds = ["slot", "queue", "inner_cache", "local"]
    tests = [f"def test_{kind}{n}(): lib.{kind}()" for n in range(2) for kind in kinds]
    project.tests("\n".join(["import lib", *tests]))
    selected(project)
    for number, kind in enumerate(kinds, 1):
        edit(project, "lib.py", f"return {number}", "return 0")
        assert selected(project) == {f"{kind}0", f"{kind}1"}


def test_a_fault_in_recording_costs_the_test_its_excuse_and_not_its_pass(project):
    project.write("lib.py", "def work(): pass")
    project.tests("""
        import lib
        from torchrig._pytest.features.changed.probes import slots
        def test_it():
            slots.Slots.changed = None
            lib.work()
    """)
    assert selected(project) == selected(project) == {"it"}


def test_what_cannot_be_followed_always_runs_and_says_why(project):
    project.write("state.txt", "")
    project.tests("""
        def test_shell(): subprocess.run(["true"])
        def test_isolated(): subprocess.run([sys.executable, "-I", "-c", ""])
        def test_writes(): open("state.txt", "w").close()
        def test_reads(): open("state.txt").read()
        def test_cleared(): subprocess.run([sys.executable, "-c", ""], env={})
        @pytest.mark.rig(crashes=True)
        def test_crashes(): segfault()
    """)
    selected(project)
    run = project.rig("--changed", "-v", "-j1")
    assert list(run.tests) == [
        "test_shell",
        "test_isolated",
        "test_writes",
        "test_reads",
        "test_cleared",
        "test_crashes",
    ]
    assert "test_shell: it always runs, since it runs true" in run.output
    assert "since state.txt changed while the run was under way" in run.output


def test_a_plugin_may_import_torch_before_the_recording_begins(project):
    pytest.importorskip("torch")
    project.env["PYTHONPATH"] += f":{project.path}"
    project.write("early.py", "import torch")
    project.tests("def test_it(): pass")
    assert [selected(project, "-pearly"), selected(project, "-pearly")] == [{"it"}, set()]
