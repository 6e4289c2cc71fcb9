"""A baseline runs its own files, or else its result is `unknown`."""

import os
import shutil
import sys

import pytest
from repositories import assert_changes, commit, git

NEW, ALIKE = "newly-fails", "fails-alike"
PROGRAM = "import mylib; print(mylib.VALUE)"


def library(project, value, root="src"):
    project.write(f"{root}/mylib/__init__.py", f"VALUE = {value!r}")


def install(project, how):
    """Return the folder that today's package is imported from."""
    site = project.scratch / "site-packages"
    site.mkdir(exist_ok=True)
    if how == "copy":
        shutil.copytree(project.path / "src/mylib", site / "mylib")
    elif how == "finder":
        finder = f"""
            import sys, importlib.util
            class Editable:
                def find_spec(name, path=None, target=None):
                    if name == "mylib": return importlib.util.spec_from_file_location(name, "{project.path}/src/mylib/__init__.py")
            sys.meta_path.append(Editable)
        """
        project.write(site / "sitecustomize.py", finder)
    folder = project.path / "src" if how == "path" else site
    project.env["PYTHONPATH"] += f":{folder}"
    project.write(project.scratch / "where", str(folder))
    return folder


@pytest.mark.parametrize("how", ["path", "finder", "copy"])
def test_imports_and_children_are_redirected(project, how):
    project.tests(f"""
        def said(**options): return subprocess.check_output([sys.executable, "-c", {PROGRAM!r}], text=True, **options)
        def test_import(): assert __import__("mylib").VALUE == "old"
        def test_child(): assert said() == "old\\n"
        def test_own_variables(): assert said(env={{"PYTHONPATH": open("{project.scratch}/where").read().strip()}}) == "old\\n"
        def test_old(): assert __import__("mylib").VALUE is None, "never"
    """)
    project.write("pytest.ini", "[pytest]\naddopts = --assert=plain")
    library(project, "old")
    commit(project)
    library(project, "newer")
    install(project, how)
    expected = dict.fromkeys(["test_import", "test_child", "test_own_variables"], NEW)
    assert_changes(project.rig("--against=main"), 1, **expected, test_old=ALIKE)


@pytest.mark.parametrize("how", ["path", "copy"])
def test_what_cannot_be_redirected_is_unknown_and_spoils_no_other_test(project, how):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    project.tests(f"""
        import runpy
        WHERE = open("{project.scratch}/where").read().strip()
        def isolated(program): return subprocess.check_output([sys.executable, "-Ic", f"import sys; sys.path.append({{WHERE!r}}); {{program}}"])
        def test_isolated_child(): assert isolated({PROGRAM!r}) == b"old\\n"
        def test_by_path(): assert runpy.run_path(WHERE + "/mylib/__init__.py")["VALUE"] == "old"
        def test_program(): assert b"old" in subprocess.check_output(["cat", WHERE + "/mylib/__init__.py"], env={{}})
        def test_removed_module(): isolated("import mylib.gone")
        def test_removed_file(): open(WHERE + "/mylib/gone.py").close()
        def test_listing(): assert "gone.py" in os.listdir(WHERE + "/mylib")
        def test_old(): assert False
    """)
    library(project, "old")
    gone = project.write("src/mylib/gone.py", "")
    commit(project)
    library(project, "newer")
    gone.unlink()
    install(project, how)
    run = project.rig("--against=main", "-j2")
    assert_changes(run, 1, **dict.fromkeys(run.tests, "unknown") | {"test_old": ALIKE})
    said = run.tests["test_isolated_child"]["on_baseline"]
    assert said.startswith("it opened today's "), said
    assert said.endswith("mylib/__init__.py, and not its own"), said


def test_a_conftest_that_takes_todays_code_spoils_every_test(project):
    project.write("conftest.py", f"import runpy\nrunpy.run_path('{project.path}/lib.py')")
    project.tests("def test_it(): assert False")
    project.write("lib.py", "")
    commit(project)
    assert_changes(project.rig("--against=main"), 0, test_it=ALIKE)
    project.write("lib.py", "NEW = 1")
    run = project.rig("--against=main")
    assert_changes(run, 1, test_it="unknown")
    assert "it opened today's lib.py" in run.output


def test_variables_follow_the_commit_but_ignored_data_stays(project):
    project.write(".gitignore", "w.txt\n__pycache__")
    project.write("weights/.gitkeep", "")
    project.write("weights/w.txt", "heavy")
    project.write("configs/base.txt", "1")
    (link := project.scratch / "link").symlink_to(project.path)
    project.env |= {"ROOT": str(link), "WEIGHTS": f"{project.path}/weights"}
    project.env["OPTIONS"] = f"--config={project.path}/configs/base.txt"
    project.tests("""
        def test_root(): assert open(os.environ["ROOT"] + "/configs/base.txt").read() == "1\\n"
        def test_option(): assert open(os.environ["OPTIONS"].partition("=")[2]).read() == "1\\n"
        def test_weights(): assert open(os.environ["WEIGHTS"] + "/w.txt").read() == "light"
    """)
    commit(project)
    project.write("configs/base.txt", "22")
    run = project.rig("--against=main")
    assert_changes(run, 1, test_root=NEW, test_option=NEW, test_weights=ALIKE)


def test_nothing_that_todays_run_has_prepared_is_inherited(project):
    conftest = """
        import os, lib, pytest
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): os.environ["PREPARED"] = lib.VALUE
        @pytest.fixture
        def computed_once(tmp_path_factory):
            file = tmp_path_factory.getbasetemp().parent / "shared"
            if not file.exists(): file.write_text(lib.VALUE)
            return file.read_text()
    """
    project.write("conftest.py", conftest)
    project.tests("""
        def test_variable(): assert os.environ["PREPARED"] == "old"
        def test_file(computed_once): assert computed_once == "old"
    """)
    project.write("lib.py", "VALUE = 'old'")
    commit(project)
    project.write("lib.py", "VALUE = 'newer'")
    run = project.rig("--against=main")
    assert_changes(run, 1, test_variable="fails-differently", test_file=NEW)


@pytest.mark.parametrize("flags", [[], ["--bisect"]], ids=["plain", "bisecting"])
def test_torch_is_imported_under_the_baselines_own_variables(project, flags):
    project.write("conftest.py", "")
    project.tests("import torch\ndef test_it(): assert torch.get_num_threads() == 1")
    commit(project)
    project.write(
        "conftest.py",
        "import os\nos.environ['MKL_NUM_THREADS'] = '2'\nos.environ['MKL_DYNAMIC'] = 'FALSE'",
    )
    bad = commit(project)
    project.env["OMP_NUM_THREADS"] = "1"
    run = project.rig("--against=HEAD~", *flags)
    assert_changes(run, 1, test_it=NEW)
    assert run.tests["test_it"].get("first_bad_commit") == (bad if flags else None)


def test_with_no_word_from_the_kernel_nothing_is_excused(project):
    project.tests("import lib\ndef test_old(): assert False\ndef test_new(): assert not lib.NEW")
    deaf = """
        from torchrig._probes import opens
        def refuse(*_): raise opens.CannotWatchError("it is switched off")
        opens._watching = refuse
    """
    project.write("conftest.py", deaf)
    project.write("lib.py", "NEW = False")
    commit(project)
    project.write("lib.py", "NEW = True")
    run = project.rig("--against=main")
    assert_changes(run, 1, test_old="unknown", test_new=NEW)
    assert "nothing proves that it kept to its own files, since it is switched off" in run.output


def test_an_edit_in_the_same_second_is_seen(project):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    project.tests("import lib\ndef test_it(): assert lib.VALUE == 1")
    file = project.write("lib.py", "VALUE = 1")
    commit(project)
    second = int(file.stat().st_mtime)
    project.pytest()
    project.write("lib.py", "VALUE = 2")
    for cached in project.path.glob("__pycache__/lib.*"):
        os.utime(cached, (second + 0.1, second + 0.1))
    os.utime(file, (second + 0.2, second + 0.2))
    assert_changes(project.rig("--against=main"), 1, test_it=NEW)


def test_the_baseline_is_a_repository_at_its_commit(project):
    project.env["XDG_CACHE_HOME"] = str(project.path / ".cache")
    project.tests(
        "def test_it(): note(subprocess.getoutput('git log -1 --format=%s; git status -s')); 1 / 0"
    )
    commit(project, message="old")
    commit(project, message="new")
    assert_changes(project.rig("--against=HEAD~"), 0, test_it=ALIKE)
    assert project.notes() == ["new", "old"]


BACKWARD = """
    import torch
    @torch.library.custom_op("mylib::project", mutates_args=())
    def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x @ w
    project.register_fake(lambda x, w: x @ w)
    def save(ctx, inputs, output): ctx.save_for_backward(inputs[1])
    def backward(ctx, grad): return grad @ ctx.saved_tensors[0].T, None
    project.register_autograd(backward, setup_context=save)
"""


def test_neither_version_is_served_the_others_graph(project):
    project.env["TORCHINDUCTOR_CACHE_DIR"] = str(users := project.scratch / "inductor")
    project.write("ops.py", BACKWARD)
    project.tests("""
        import torch, ops
        def test_it():
            x, w, g = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8), torch.randn(8, 8)
            torch.compile(lambda x, w: ops.project(x, w))(x, w).backward(g)
            torch.testing.assert_close(x.grad, g @ w.T)
    """)
    commit(project)
    project.rig().assert_passed(1)  # Now the user's own cache has the old graph.
    entries = set(users.rglob("*"))
    project.write("ops.py", BACKWARD.replace("[0].T", "[0]"))
    assert_changes(project.rig("--against=main"), 1, test_it=NEW)
    assert set(users.rglob("*")) == entries


def test_each_versions_caches_are_kept_by_content(project):
    project.write(
        "conftest.py", f"import os\nos.environ['TRITON_CACHE_DIR'] = '{project.scratch}/one'"
    )
    project.tests("""
        import lib, pathlib
        def test_it():
            found = []
            for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
                os.makedirs(os.environ[name], exist_ok=True)
                with open(os.environ[name] + "/entries", "a+") as file:
                    file.write(lib.VERSION); file.seek(0); found.append(file.read())
            note(found)
            assert False
    """)
    project.write("lib.py", "VERSION = 'a'")
    commit(project)
    for version in "bbc":
        project.write("lib.py", f"VERSION = {version!r}  # {version * ord(version)}")
        project.rig("--against=main")
    assert project.notes() == [
        *(["b", "b", "b"], ["a"] * 3),
        *(["bb", "bb", "bb"], ["aa"] * 3),
        *(["c", "bbc", "c"], ["aaa"] * 3),
    ]


def test_a_removed_submodule(project):
    project.write(project.scratch / "inner/data.txt", "")
    commit(project, project.scratch / "inner")
    project.tests("def test_it(): open('vendor/data.txt').close()")
    commit(project)
    git(project, "submodule", "add", project.scratch / "inner", "vendor")
    commit(project)
    git(project, "rm", "-q", "vendor")
    assert_changes(project.rig("--against=main"), 1, test_it="unknown")


@pytest.mark.parametrize(("script", "module"), [("tools/emit.py", "_ops"), ("setup.py", "version")])
def test_a_generated_module_serves_only_while_its_script_is_the_same(project, script, module):
    def generate(value):
        project.write(script, f"open('pkg/{module}.py', 'w').write('X = {value}')")
        project.run(sys.executable, script)

    project.write(".gitignore", f"pkg/{module}.py\n__pycache__")
    project.write("pkg/__init__.py", "")
    project.tests(f"def test_it():\n    from pkg.{module} import X\n    assert X == 0")
    generate(1)
    commit(project)
    project.write("pkg/__init__.py", "NEW = 1")
    assert_changes(project.rig("--against=main"), 0, test_it=ALIKE)
    generate(22)
    assert_changes(project.rig("--against=main"), 1, test_it="unknown")


def test_entry_points_are_the_baselines_own_or_unknown(project):
    recipe = '[project]\nname = "mylib"\nversion = "1"\n[project.entry-points.backends]\n{} = "mylib:VALUE"'
    project.write(".gitignore", "build\n*.egg-info\n__pycache__")
    project.write("pyproject.toml", recipe.format("mine"))
    library(project, 1)
    project.tests(
        "from importlib.metadata import *\ndef test_it(): entry_points(group='backends')['mine']"
    )
    commit(project)
    project.write("pyproject.toml", recipe.format("typo"))
    site = project.scratch / f"prefix/lib/python3.{sys.version_info.minor}/site-packages"
    site.mkdir(parents=True)
    project.env["PYTHONPATH"] += f":{site}"
    project.env |= {"PIP_PREFIX": str(project.scratch / "prefix"), "PIP_NO_INDEX": "1"}
    build = "--build=python -m pip install --no-build-isolation ."
    assert_changes(project.rig("--against=main", build), 1, test_it=NEW)
    run = project.rig("--against=main")
    assert_changes(run, 1, test_it="unknown")
    assert "today's entry points, which differ in pyproject.toml" in run.output
