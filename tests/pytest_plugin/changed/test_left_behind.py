"""What a test leaves behind passes its inputs on, and decides which tests run with it."""

import types

import pytest
from edits import edit, goes_red, selected

from torchrig._pytest.features.changed.probes import journal, names, slots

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


# The library, what the first test does, what the second asserts, and an edit to the library.
NEIGHBOURS = {
    "a variable": (
        "def prepare(): os.environ['BACKEND'] = 'gloo'",
        "lib.prepare()",
        "os.environ['BACKEND'] == 'gloo'",
        ("gloo", "nccl2"),
    ),
    "a variable that it begins to set": (
        "def prepare(): pass",
        "lib.prepare()",
        "'BACKEND' not in os.environ",
        ("pass", "os.environ['BACKEND'] = 'gloo'"),
    ),
    "a registration by an import that goes": (
        "MODELS = {}\ndef prepare(): import vit",
        "lib.prepare()",
        "lib.MODELS['vit']",
        ("import vit", "pass"),
    ),
    "a submodule whose import goes": (
        "def prepare(): import pkg.sub",
        "lib.prepare()",
        "pkg.sub.VALUE",
        ("import pkg.sub", "pass"),
    ),
    "a reload": (
        "class Kind: pass\ndef make(): return Kind()\ndef prepare(): pass\nFIRST = Kind",
        "global KIND; KIND = lib.Kind; lib.prepare()",
        "isinstance(lib.make(), KIND)",
        ("prepare(): pass", "prepare(): importlib.reload(sys.modules['lib'])"),
    ),
    "a file in pytest's base folder": (
        "def prepare(folder): (folder / 'saved').write_text('1')",
        "lib.prepare(tmp_path_factory.getbasetemp())",
        "(tmp_path_factory.getbasetemp() / 'saved').read_text() == '1'",
        ("'1'", "'22'"),
    ),
    "a warning that is given once": (
        "SAID = []\n@functools.cache\ndef warn_once(): SAID.append(1)\ndef prepare(): pass\n"
        "def warns():\n    SAID.clear()\n    warn_once()\n    return SAID.pop()",
        "lib.prepare()",
        "lib.warns()",
        ("prepare(): pass", "prepare(): warn_once(), SAID.clear()"),
    ),
    "a logger's level": (
        "LOG = logging.getLogger('lib')\ndef prepare(): pass",
        "lib.prepare()",
        "lib.LOG.isEnabledFor(30)",
        ("pass", "LOG.setLevel(50)"),
    ),
}


@pytest.mark.parametrize("case", NEIGHBOURS)
def test_an_edit_reaches_a_test_through_what_its_neighbour_does(project, case):
    library, first, second, (old, new) = NEIGHBOURS[case]
    project.write("lib.py", f"import functools, importlib, logging, os, sys\n{library}")
    project.write("vit.py", "import lib\nlib.MODELS['vit'] = 1")
    project.write("pkg/__init__.py", "")
    project.write("pkg/sub.py", "VALUE = 1")
    project.tests(f"""
        import lib, pkg
        def test_first(tmp_path_factory): {first}
        def test_apart(): pass
        def test_second(tmp_path_factory): assert {second}
    """)
    selected(project)
    edit(project, "lib.py", old, new)
    assert "test_apart" not in goes_red(project).tests


def test_a_variable_that_an_earlier_test_sets_is_there_for_the_one_that_reads_it(project):
    project.tests("""
        def test_sets(): os.environ["PORT"] = "1"
        def test_reads(): assert os.environ["PORT"] == "1"
    """)
    selected(project)
    edit(project, "test_it.py", '== "1"', "")
    assert selected(project) == {"sets", "reads"}


def test_what_a_fixture_patches_for_each_test_ties_none_together(project):
    project.write("lib.py", "MODE = 0\ndef mode(): return MODE")
    project.tests("""
        import colorsys, lib
        @pytest.fixture(autouse=True)
        def patched(monkeypatch):
            monkeypatch.setattr(lib, "MODE", 1)
            monkeypatch.setattr(colorsys, "rgb_to_hls", lambda: 1)
            monkeypatch.setenv("MODE", "1")
        def look(): return lib.mode(), colorsys.rgb_to_hls(), os.environ["MODE"]
        def test_a(): look(), 1
        def test_b(): look(), 2
        def test_c(): look(), 3
    """)
    selected(project)
    for name, number in [("a", 1), ("c", 3)]:
        edit(project, "test_it.py", f"look(), {number}", "look()")
        assert selected(project) == {name}


def test_a_new_subclass_in_another_file_reaches_the_test_that_lists_them(project):
    project.write("lib.py", "class Base: pass\ndef kinds(): return Base.__subclasses__()")
    project.tests("import lib\ndef test_it(): assert not lib.kinds()\ndef test_apart(): pass")
    selected(project)
    project.tests("import lib\nclass Dummy(lib.Base): pass", "test_new.py")
    assert list(goes_red(project).tests) == ["test_it"]


def test_new_tests_keep_their_place_among_those_that_share_something(project):
    project.write("lib.py", "import itertools\nNUMBERS = itertools.count()")
    project.tests("import lib\ndef test_first(): assert next(lib.NUMBERS) == 0", "test_a.py")
    selected(project)
    edit(project, "test_a.py", "== 0", "< 1")
    project.tests("import lib\ndef test_new(): assert next(lib.NUMBERS) == 1", "test_b.py")
    assert selected(project) == {"first", "new"}


def test_a_test_that_runs_only_for_anothers_sake_brings_in_no_more(project):
    project.write(
        "lib.py",
        "import functools\nLOADED = {}\n@functools.cache\ndef table(): return 1\n"
        "def load(): LOADED['cpu'] = table()",
    )
    project.tests("""
        import lib
        def test_warms(): lib.table()
        def test_loads(): lib.load()
        def test_edited(): assert len(lib.LOADED) == 1
        def test_other(): assert lib.LOADED
    """)
    selected(project)
    edit(project, "test_it.py", "== 1", "> 0")
    assert selected(project) == {"loads", "edited"}


def test_a_function_that_runs_has_only_its_own_state_looked_at_and_not_its_namesakes(monkeypatch):
    watched = slots.Slots(journal.Journal())
    modules = [types.ModuleType(f"m{number}") for number in range(50)]
    for module in modules:
        source = "def remember(seen=[]): seen.append(1)"
        exec(compile(source, f"/{module.__name__}.py", "exec"), vars(module))
        watched.add_module(module, f"/{module.__name__}.py", ())
    looked_at = []
    fingerprint = slots.fingerprint
    monkeypatch.setattr(slots, "fingerprint", lambda f: looked_at.append(f) or fingerprint(f))
    function = modules[7].remember
    function()
    changed = watched.changed(set(names.names_in(function.__code__)), {"/m7.py"})
    assert [(slot.file, slot.name) for slot in changed] == [("/m7.py", "remember")]
    assert looked_at == [function]


def test_a_variable_is_left_though_a_later_test_that_ran_first_had_set_it(project):
    project.tests("@pytest.fixture\ndef mode(): os.environ['MODE'] = 'x'", "conftest.py")
    project.tests("def test_a(): pass", "test_a.py")
    project.tests("def test_b(): assert os.getenv('MODE') is None", "test_b.py")
    project.tests("def test_c(mode): assert False", "test_c.py")
    project.rig("--changed", "-j1")
    edit(project, "test_a.py", "test_a()", "test_a(mode)")
    assert project.rig("--changed", "-j1").outcomes["test_b"] == "failed"


USERS_OF_A_FIXTURE = """
    @pytest.fixture(scope="session")
    def ranks(): os.environ["RANKS"] = "3"
    def test_first(ranks): pass
    def test_middle(): assert os.getenv("RANKS") == "3"
    def test_second(ranks): assert 1
    def test_last(): assert os.getenv("RANKS") == "3"
"""


def test_a_fixtures_change_falls_to_its_next_user_when_the_first_has_gone(project):
    project.tests(USERS_OF_A_FIXTURE.replace('os.getenv("RANKS") == "3"', "1", 1))
    selected(project)
    edit(project, "test_it.py", "def test_first(ranks): pass", "")
    assert selected(project) == {"second", "last"}
    assert selected(project) == set()


def test_a_later_user_of_a_fixture_is_not_put_before_a_test_that_sees_its_change(project):
    source = USERS_OF_A_FIXTURE.replace("first(ranks): pass", "first(ranks): LEVEL")
    project.tests(f"{source}\n    LEVEL = abs(1)")
    selected(project)
    edit(project, "test_it.py", "abs(1)", "abs(2)")
    edit(project, "test_it.py", "second(ranks): assert 1", "second(ranks): assert 2")
    run = project.rig("--changed", "-j1")
    assert list(run.outcomes.items()) == [
        (f"test_{name}", "passed") for name in ("first", "middle", "second", "last")
    ]


@pytest.mark.parametrize("instead", ["", "colorsys.gamma = 9"])
def test_setting_what_an_import_had_set_is_a_change_once_that_import_differs(project, instead):
    project.tests("import colorsys\ndef test_sets(): colorsys.gamma = 8", "test_a.py")
    source = "import colorsys\ncolorsys.gamma = 8\ndef test_sees(): assert colorsys.gamma == 8"
    project.tests(source, "test_b.py")
    selected(project)
    edit(project, "test_b.py", "colorsys.gamma = 8", instead)
    assert selected(project) == {"sets", "sees"}


def test_a_failed_test_stays_behind_a_changed_one_that_may_now_prepare_it(project):
    project.tests("def test_one(): os.environ['RANKS'] = '1'", "test_a.py")
    project.tests("def test_two(): pass", "test_b.py")
    project.tests("def test_sees(): assert os.getenv('RANKS') == '2'", "test_c.py")
    assert project.rig("--changed", "-j1").status == 1
    edit(project, "test_b.py", "pass", "os.environ['RANKS'] = '2'")
    assert selected(project) == {"one", "two", "sees"}


def test_a_failure_that_no_change_reaches_waits_for_the_changed_tests_before_it(project):
    project.tests("def test_one(): pass", "test_a.py")
    project.tests("def test_sees(): assert os.getenv('RANKS') == '2'", "test_b.py")
    assert project.rig("--changed", "-j1").status == 1
    edit(project, "test_a.py", "pass", "os.environ['RANKS'] = '2'")
    assert selected(project) == {"one", "sees"}


def test_a_failure_that_comes_of_running_a_changed_test_first_is_not_reported(project):
    project.tests("LEVEL = abs(1)\ndef test_sees(): assert not os.getenv('RANKS')", "test_a.py")
    project.tests("def test_sets(): pass", "test_b.py")
    selected(project)
    edit(project, "test_a.py", "abs(1)", "abs(2)")
    edit(project, "test_b.py", "pass", "os.environ['RANKS'] = '2'")
    assert selected(project) == {"sees", "sets"}


def test_workers_that_are_not_forks_have_the_modules_that_other_files_import(project):
    project.tests(
        "threading.Thread(target=threading.Event().wait, daemon=True).start()", "conftest.py"
    )
    project.write("lib/__init__.py", "")
    project.write("lib/extra.py", "")
    project.tests("import lib\ndef test_sees(): assert not hasattr(lib, 'extra')", "test_a.py")
    project.tests("import lib.extra\ndef test_imports(): pass", "test_b.py")
    goes_red(project)
