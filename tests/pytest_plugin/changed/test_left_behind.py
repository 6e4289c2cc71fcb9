"""What a test leaves behind passes its inputs on, and decides which tests run with it."""

import pytest
from edits import edit, goes_red, selected

# Each builds 1 in its first test, and hands the kept result to its second.
HOLDERS = {
    "a cached singleton's property": (
        "class Tokenizer:\n    @functools.cached_property\n    def vocab(self): return build()\n"
        "@functools.cache\ndef get(): return Tokenizer()\nget()",
        "lib.get().vocab",
    ),
    "a module with no functions": (
        "import state\ndef get():\n    state.table = state.table or build()\n    return state.table",
        "lib.get()",
    ),
    "the end of a long and deep structure": (
        "DEEP = [[[{n: [[0]] for n in range(500)}]]]\ndef get():\n    last = DEEP[0][0][0][499][0]\n"
        "    last[0] = last[0] or build()\n    return last[0]",
        "lib.get()",
    ),
    "a structure too large to look through": (
        "HUGE = [0] * 100_000\ndef get():\n    HUGE[-1] = HUGE[-1] or build()\n    return HUGE[-1]",
        "lib.get()",
    ),
    "a function's attribute": (
        "def get():\n    if not hasattr(get, 'kept'): get.kept = build()\n    return get.kept",
        "lib.get()",
    ),
    "a name that is worked out": (
        "class Kept: pass\ndef get(name):\n"
        "    if not hasattr(Kept, name): setattr(Kept, name, build())\n    return getattr(Kept, name)",
        "lib.get('a' * 2)",
    ),
    "a buffer": (
        "BYTES = bytearray(1)\ndef get():\n    BYTES[0] = BYTES[0] or build()\n    return BYTES[0]",
        "lib.get()",
    ),
    "pytest's configuration": (
        "def get(config):\n    if not hasattr(config, 'kept'): config.kept = build()\n"
        "    return config.kept",
        "lib.get(request.config)",
    ),
    "a method that only Python calls": (
        "class Data:\n    @functools.cache\n    def __len__(self): return build()\nDATA = Data()",
        "len(lib.DATA)",
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_kept_result_selects_the_test_that_only_used_it(project, holder):
    source, use = HOLDERS[holder]
    project.write("state.py", "table = None")
    project.write("lib.py", f"import functools\ndef build(): return 1\n{source}")
    project.tests(f"""
        import lib
        def test_first(request): {use}
        def test_apart(): pass
        def test_second(request): assert {use} == 1
    """)
    selected(project)
    edit(project, "lib.py", "return 1", "return 22")
    assert "test_apart" not in goes_red(project).tests


@pytest.mark.parametrize(
    "forward",
    [
        "if self.cos is None: self.cos = self.table()",
        "if not self.filled.any(): self.filled.data += self.table()\n        self.cos = self.filled",
    ],
    ids=["an attribute", "a tensor's data"],
)
def test_a_layer_deep_in_a_shared_model(project, forward):
    pytest.importorskip("torch")
    project.write(
        "lib.py",
        "import torch\nclass Rotary(torch.nn.Module):\n    def __init__(self):\n"
        "        super().__init__()\n        self.filled = torch.zeros(1)\n"
        f"        self.cos = {'None' if 'None' in forward else 'self.filled'}\n"
        f"    def table(self): return torch.ones(1)\n    def forward(self, x):\n        {forward}\n"
        "        return x * self.cos",
    )
    project.tests("""
        import lib, torch
        @pytest.fixture(scope="module")
        def model(): return torch.nn.Sequential(torch.nn.Sequential(lib.Rotary()))
        def test_shape(model): model(torch.ones(1))
        def test_value(model): assert model(torch.ones(1)) == 1
    """)
    selected(project)
    edit(project, "lib.py", "return torch.ones(1)", "return torch.ones(1) * 2")
    assert project.rig("--changed", "-j1").outcomes["test_value"] == "failed"


def test_a_fixture_does_not_inherit_all_that_the_first_test_ran(project):
    project.write("lib.py", "def work(): return 1\ndef offered(): return 2")
    project.tests(
        "import lib\n@pytest.fixture(autouse=True)\ndef offer(doctest_namespace):\n"
        "    if not doctest_namespace: doctest_namespace['it'] = lib.offered()",
        "conftest.py",
    )
    project.tests("import lib\ndef test_first(): lib.work()\ndef test_second(): pass")
    selected(project)
    edit(project, "lib.py", "return 1", "return 11")
    assert selected(project) == {"first"}
    edit(project, "lib.py", "return 2", "return 22")
    assert selected(project) == {"first", "second"}


def test_a_list_that_tests_only_add_to_ties_none_of_them_together(project):
    project.tests(
        "TIMES = []\ndef pytest_runtest_logreport(report): TIMES.append(report.duration)",
        "conftest.py",
    )
    project.tests("def test_a(): 1\ndef test_b(): 2\ndef test_c(): 3")
    selected(project)
    edit(project, "test_it.py", ": 2", ": 22")
    assert selected(project) == {"b"}


MODE = "MODE = 1\ndef set_mode(n):\n    global MODE\n    MODE = n\ndef work(): pass"


def test_an_edit_that_begins_to_leave_something_runs_the_later_tests_that_see_it(project):
    project.write("lib.py", MODE)
    project.tests("import lib\ndef test_first(): lib.work()", "test_a.py")
    project.tests("import lib\ndef test_sees(): assert lib.MODE == 1\ndef test_apart(): pass")
    selected(project)
    edit(project, "lib.py", "pass", "set_mode(2)")
    run = project.rig("--changed", "-j2")
    assert run.outcomes == {"test_first": "passed", "test_sees": "failed"}
    assert (run.status, run.last_line) == (1, "1 failed, 1 passed, 1 unchanged")
    assert "it could see MODE, which test_a.py::test_first changes" in run.output
    assert project.repeat(run.tests["test_sees"]["reproduce"]).status == 1
    goes_red(project)


@pytest.mark.parametrize(("expected", "status"), [(1, 1), (2, 0)])
def test_a_test_that_begins_to_look_gets_the_verdict_that_it_has_after_the_others(
    project, expected, status
):
    project.write("lib.py", MODE)
    project.tests("import lib\ndef test_first(): lib.set_mode(2)\ndef test_second(): pass")
    selected(project)
    edit(project, "test_it.py", "pass", f"assert lib.MODE == {expected}")
    run = project.rig("--changed", "-j1")
    assert run.status == run.record["exit_status"] == project.pytest().status == status, run.output
    assert run.outcomes["test_second"] == ("failed" if status else "passed")


def test_a_write_that_changed_nothing_runs_again_when_the_one_before_it_goes(project):
    project.write("lib.py", MODE)
    project.tests("""
        import lib
        def test_first(): lib.set_mode(2) or 0
        def test_again(): lib.set_mode(2)
        def test_sees(): assert lib.MODE == 2
    """)
    selected(project)
    edit(project, "test_it.py", "lib.set_mode(2) or 0", "pass")
    assert selected(project) == {"first", "again", "sees"}


def test_a_file_that_an_earlier_test_writes_is_there_for_the_one_that_reads_it(project):
    project.tests("""
        @pytest.fixture(scope="session")
        def folder(tmp_path_factory): return tmp_path_factory.mktemp("shared")
        def test_saves(folder): (folder / "weights").write_text("1")
        def test_own(tmp_path): (tmp_path / "weights").write_text("1")
        def test_loads(folder): assert (folder / "weights").read_text() == "1"
    """)
    selected(project)
    edit(project, "test_it.py", '== "1"', '< "2"')
    assert selected(project) == {"saves", "loads"}
