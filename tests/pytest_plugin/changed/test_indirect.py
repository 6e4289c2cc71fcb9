"""Inputs that no import statement, call or `open` in the test leads to."""

import pytest
from edits import edit, goes_red, selected


def test_a_module_that_is_loaded_already_or_only_looked_for(project):
    ways = {
        "skipping": "pytest.importorskip('lib.skipping')",
        "by_name": "importlib.import_module('.' + 'by_name', 'lib')",
        "pickled": "pickle.loads(b'clib.pickled\\nN\\n.')",
        "executed": "exec('def f(): from run import executed')",
        "found": "importlib.util.find_spec('lib.' + 'found')",
        "untouched": "pytest.importorskip('lib.untouched')",
    }
    modules = [
        "lib/skipping",
        "lib/by_name",
        "lib/pickled",
        "run/executed",
        "star/part",
        "doc/part",
    ]
    for name in [*modules, "lib/untouched"]:
        project.write(f"{name}.py", "N = 1")
        project.write(f"{name.partition('/')[0]}/__init__.py", "__all__ = ['part']")
    loaded = ", ".join(modules).replace("/", ".")
    project.tests(f"import {loaded}\ndef test_first(): pass", "test_a.py")
    for name, line in ways.items():
        project.tests(
            f"import importlib.util, pickle\ndef test_{name}(): {line}", f"test_{name}.py"
        )
    project.tests("from star import *\ndef test_star(): pass", "test_star.py")
    project.write("test_doc.txt", ">>> from doc import part")
    everything = selected(project)
    assert selected(project) == set()
    for name in modules:
        edit(project, f"{name}.py", "1", "2")
    project.write("lib/found.py", "")
    assert selected(project) == everything - {"untouched"} > {"doc.txt"}


def test_a_file_that_is_read_for_the_test(project):
    ways = {
        "by_a_tool": "subprocess.run([sys.executable, '-m', 'compileall', '-qf', 'by_a_tool'])",
        "tokenized": "tokenize.open('tokenized/a.py').close()",
        "as_data": "pkgutil.get_data('as_data', 'a.py')",
        "quoted": "import quoted.a; inspect.getsource(quoted.a.A)",
        "sized": "pathlib.Path('sized/a.py').stat()",
        "there": "pathlib.Path('there/a.py').exists()",
    }
    for name in [*ways, "one", "two", "a.triton.b"]:
        project.write(f"{name}/__init__.py", "")
        project.write(f"{name}/a.py", "class A:\n    def f(self): return 1")
    (project.path / "link").symlink_to("one")
    ways["like_a_cache"] = "open('a.triton.b/a.py').close()"
    ways["linked"] = "pathlib.Path('link/a.py').resolve().read_text()"
    for name, line in ways.items():
        source = f"import inspect, pathlib, pkgutil, tokenize\ndef test_{name}(): {line}"
        project.tests(source, f"test_{name}.py")
    everything = selected(project)
    assert selected(project) == set()
    for file in project.path.glob("*/a.py"):
        if file.parent.name not in ("link", "one"):
            edit(project, file, "1", "2")
    (project.path / "link").unlink()
    (project.path / "link").symlink_to("two")
    assert selected(project) == everything - {"there"}


def test_fixtures_parameters_and_defaults_pass_their_inputs_on(project):
    project.write(
        "lib.py",
        """
        import functools
        def close(): return 1
        def finalize(): return 2
        def inner(): return 3
        def build(): return 4
        def get(kept={}): kept or kept.update(it=build())
        class Model:
            @functools.cached_property
            def size(self): return 5
        """,
    )
    project.write(
        "conftest.py",
        """
        import lib, pytest
        @pytest.fixture(scope="session")
        def closing(request):
            yield request.addfinalizer
            lib.close()
        @pytest.fixture(scope="session")
        def inner(): lib.inner()
        @pytest.fixture(scope="session")
        def outer(request): request.getfixturevalue("inner")
        """,
    )
    project.tests("import lib\ndef test_user(closing): closing(lib.finalize)", "test_a.py")
    project.tests("""
        import lib
        twice = pytest.mark.parametrize("n", "ab")
        @twice
        def test_outer(outer, n): pass
        @twice
        def test_default(n): lib.get()
        @twice
        @pytest.mark.parametrize("model", [lib.Model()], ids="m")
        def test_parameter(model, n): model.size
        def test_last(): pass
    """)
    selected(project)
    for number, reached in enumerate(
        [
            {"user", "last"},
            {"user"},
            {"outer[a]", "outer[b]"},
            {"default[a]", "default[b]"},
            {"parameter[m-a]", "parameter[m-b]"},
        ],
        start=1,
    ):
        edit(project, "lib.py", f"return {number}", "return 0")
        assert reached <= selected(project) <= reached | {"last"}


def test_what_changes_a_whole_run(project):
    project.write("lib.py", "def unused(): return 'x'")
    project.write(
        "conftest.py",
        """
        import pytest
        class Case(pytest.Item):
            def runtest(self): pass
        class Cases(pytest.File):
            def collect(self): yield Case.from_parent(self, name=self.path.stem)
        def pytest_collect_file(parent, file_path):
            if file_path.suffix == ".case": return Cases.from_parent(parent, path=file_path)
        """,
    )
    project.tests("import lib\ndef test_it(): pass")
    selected(project)
    project.write("new.case", "")
    assert selected(project) == {"new"}
    edit(project, "lib.py", "'x'", r"'\d'")  # An import of it now warns.
    assert selected(project) == {"it"}
    for name in ("lib.egg-info/entry_points.txt", "_native.so"):
        project.write(name, "")
        assert selected(project) == {"it", "new"}


def test_the_watched_functions_of_os_behave_as_before(project):
    project.tests("""
        import pickle
        class Files: stat = os.stat
        def test_it():
            assert Files().stat(".") == pickle.loads(pickle.dumps(os.stat))(".")
            assert os.stat in os.supports_fd and os.stat.__name__ == "stat"
    """)
    assert selected(project) == {"it"}


def test_a_generator_that_is_made_and_never_started(project):
    project.write("lib.py", "def batches(): yield 1")
    project.tests("import lib\ndef test_it(): assert hasattr(lib.batches(), '__next__')")
    selected(project)
    edit(project, "lib.py", "yield 1", "return [1]")
    goes_red(project)


def test_a_new_import_reaches_a_test_that_imports_the_package_in_a_fresh_python(project):
    project.write("pkg/__init__.py", "")
    project.write("pkg/plots.py", "import colorsys")
    project.tests("""
        import pkg.plots
        PROGRAM = "import pkg, sys; assert 'colorsys' not in sys.modules"
        def test_light(): subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    """)
    selected(project)
    project.write("pkg/__init__.py", "from . import plots")
    goes_red(project)


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"])
def test_a_compilers_cache_is_no_input_wherever_it_is(project, variable):
    project.write("data.txt", "1")
    project.tests(f"""
        from pathlib import Path
        def test_it():
            kernel = Path(os.environ["{variable}"], "kernel.json")
            kernel.parent.mkdir(exist_ok=True)
            kernel.with_suffix(".part").write_text("{{}}")
            kernel.with_suffix(".part").replace(kernel)
            assert kernel.read_text() + Path("data.txt").read_text()[0] == "{{}}1"
    """)
    (project.scratch / "temporary").mkdir()
    project.env["TMPDIR"] = str(project.scratch / "temporary")
    project.env[variable] = str(project.scratch / "kernels")
    assert selected(project) == {"it"}
    assert selected(project) == set()
    project.env[variable] = str(project.path)
    edit(project, "test_it.py", "exist_ok=True", "exist_ok=1")
    assert selected(project) == {"it"}
    (project.path / "data.txt").write_text("2")
    assert project.rig("--changed").status == 1
