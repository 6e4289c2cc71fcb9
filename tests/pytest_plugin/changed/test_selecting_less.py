"""Changes that select only the tests that could see them, and what the summary says of the rest."""

import pytest
from edits import edit, goes_red, selected

LIB = '''
    """The library."""
    import sys
    __all__ = ["scale"]
    def scale(x):
        """Doubles."""
        return max(x, 0) * 2
    def dispatch(op): return getattr(sys.modules[__name__], op + "_fused", None)
    class Layer:
        """A layer."""
'''
TESTS = """
    import lib
    def test_scale(): lib.scale(1)
    def test_apart(): lib.Layer()
    def test_named(): hasattr(lib, "shift")
    def test_listing(): dir(lib)
    def test_dispatch(): lib.dispatch("relu")
    def test_docstring(): lib.scale.__doc__
"""
SEARCHING = {"listing", "dispatch"}


def test_additions_and_docstrings(project):
    project.write("lib.py", LIB)
    project.write("helper.py", "def assist(): pass")
    project.write("acting.py", "print()")
    project.tests(TESTS)
    everything = selected(project)
    for old, new, reached in [
        ("Doubles.", "Doubles it.", {"docstring"}),
        ("A layer.", "One layer.", {"docstring"}),
        ("The library.", "A library.", {"docstring"}),
        ("class Layer", "def unused(n: int = 1): return n\nclass Layer", SEARCHING),
        ("class Layer", "def shift(): pass\nclass Layer", SEARCHING | {"named"}),
        ("class Layer", "def max(*n): return 0\nclass Layer", SEARCHING | {"scale"}),
        ('["scale"]', '["scale", "unused"]', SEARCHING),
        ("import sys", "import sys\nfrom math import tau", SEARCHING),
        ("import sys", "import sys\nfrom helper import assist", SEARCHING),
        ("import sys", "import sys\nimport acting", everything),
        ("class Layer", "LIMIT = 1\nclass Layer", everything),
    ]:
        edit(project, "lib.py", old, new)
        assert selected(project) == reached, new


@pytest.mark.parametrize("addition", ["def f(x: Undefined): pass", "from math import undefined"])
@pytest.mark.parametrize("where", ["import lib\ndef test_it(): pass", "def test_it(): import lib"])
def test_an_addition_that_cannot_be_imported_fails(project, addition, where):
    project.write("lib.py", "N = 1")
    project.tests(where)
    selected(project)
    project.write("lib.py", f"N = 1\n{addition}")
    assert project.rig("--changed").status == project.pytest().status


def test_a_new_method_in_a_class_of_tests_selects_only_itself(project):
    project.tests("class TestIt:\n    def test_old(self): pass")
    selected(project)
    edit(project, "test_it.py", "pass", "pass\n    def test_new(self): pass")
    assert list(project.rig("--changed").tests) == ["TestIt::test_new"]


def test_a_scan_of_the_environment_depends_on_what_it_could_be_asked_for(project):
    site = project.scratch / "site-packages"
    project.env["PYTHONPATH"] += f":{site}"
    project.write(
        site / "bars.py",
        "import os\nOWN = [p for p in os.environ.items() if p[0].startswith('BARS_')]",
    )
    project.write(
        site / "settings.py",
        "import os\ndef load(): return {k.lower(): v for k, v in os.environ.items()}",
    )
    project.tests("""
        import bars, settings
        def test_settings(): settings.load().get("precision")
        def test_copy(): dict(os.environ), os.environ.copy()
    """)
    everything = selected(project)
    for name, reached in [
        ("MY_JOB_NUMBER", set()),
        ("PRECISION", {"settings"}),
        ("BARS_ON", everything),
    ]:
        project.env[name] = "1"
        assert selected(project) == reached, name


def test_a_header_decides_no_outcome_unless_it_keeps_something(project):
    project.write("lib.py", "import functools\n@functools.cache\ndef device(): return 1")
    header = "import lib\ndef pytest_report_header(): return subprocess.getoutput('uname')"
    project.tests(header, "conftest.py")
    project.tests("import lib\ndef test_it(): assert lib.device() == 1")
    assert [selected(project), selected(project)] == [{"it"}, set()]
    edit(project, "conftest.py", "subprocess.getoutput('uname')", "str(lib.device())")
    selected(project, "--store=other.json")
    edit(project, "lib.py", "return 1", "return 22")
    assert project.rig("--changed", "--store=other.json").status == 1


def test_the_summary_names_each_cause_and_each_can_be_ruled_out(project):
    project.write(
        "zoo/__init__.py", "import pathlib\nTEXT = pathlib.Path('zoo/two.py').read_text()"
    )
    project.write("zoo/two.py", "def two(): return 2")
    project.write("version.py", "NUMBER = 1")
    project.tests("from zoo.two import two\ndef test_zoo(): assert two() == 2", "test_zoo.py")
    project.tests("import version\ndef test_version(): pass", "test_version.py")
    project.tests("""
        @pytest.mark.parametrize("n", "ab")
        def test_variable(n): os.getenv("JOB_NUMBER")
        def test_program(): subprocess.run(["true"])
    """)
    selected(project)
    edit(project, "zoo/two.py", "def", "# A remark.\ndef")
    edit(project, "version.py", "1", "22")
    project.env["JOB_NUMBER"] = "7"
    ignored = [f"--changed-ignore={each}" for each in ("zoo/*.py", "version.py", "$JOB_*", "true")]
    assert selected(project, *ignored) == set()
    lines = [line.strip() for line in project.rig("--changed").output.splitlines()]
    assert {
        "2  $JOB_NUMBER changed",
        "1  zoo/two.py changed, which zoo/__init__.py reads",
        "1  the top level of version.py changed",
        "1  it always runs, since it runs true",
    } <= set(lines)
    edit(project, "zoo/two.py", "return 2", "return 22")  # A wildcard never rules out code.
    assert project.rig("--changed", *ignored).outcomes == {"test_zoo": "failed"}
    goes_red(project)


def test_an_empty_pattern_is_refused(project):
    run = project.rig("--changed", "--changed-ignore=")
    assert (run.status, "single quotes" in run.output) == (4, True)


def test_a_wheel_that_was_only_unpacked_is_the_projects_code(project):
    project.write("lib.py", "def one(): return 1\ndef two(): return 2")
    project.write("lib-1.0.dist-info/RECORD", "lib.py,sha256=x,1")
    project.tests("import lib\ndef test_one(): lib.one()\ndef test_two(): lib.two()")
    selected(project)
    edit(project, "lib.py", "return 2", "return 22")
    assert selected(project) == {"two"}


def test_a_new_function_reaches_only_the_lookups_that_could_have_missed_it(project):
    project.write("ops.py", "def relu(): pass")
    project.write("names.txt", "relu gelu")
    project.tests("""
        import ops
        def names(): return open("names.txt").read().split()
        def test_finds(): getattr(ops, names()[0])
        def test_asks(): hasattr(ops, names()[1])
        def test_has_a_default(): getattr(ops, names()[1], None)
        def test_catches():
            try: getattr(ops, names()[1])
            except AttributeError: pass
    """)
    everything = selected(project)
    edit(project, "ops.py", "pass", "pass\ndef gelu(): pass")
    assert selected(project) == everything - {"finds"}
